"""Fitting the similarity to known defects, and cross-validating it on stored patches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.feedback.patch_samples import PatchSampleStore
from gpuad.feedback.similarity import (
    DefectSimilarity,
    compute_kernel,
    embed_patches,
    fit_whitening,
    iter_kernel_sums,
)
from gpuad.numerics.projection import Projection

_FOLD_COUNT = 5
# The n-th known defect contributes at most this many patches divided by n, so that the number of
# exemplars grows logarithmically.
_EXEMPLAR_BUDGET = 512
_MIN_EXEMPLARS_PER_DEFECT = 2
# A standard deviation of similarity adds this many of the score. A higher weight detects few more
# defects, and rejects more of the normal images that exceed `DefectSimilarity.margin`.
_OFFSET_WEIGHT = 0.7


class DefectFit(NamedTuple):
    """The result of `DefectLearner.fit`.

    Attributes:
        similarity: The stage to append to the model's.
        out_of_fold_increases: What it adds to each known defect's score if that is held out.
        new_increases: What it adds to each new defect's score.
    """

    similarity: DefectSimilarity
    out_of_fold_increases: np.ndarray
    new_increases: np.ndarray


@dataclass(frozen=True)
class DefectLearner:
    """Fits and evaluates `DefectSimilarity` on stored patches.

    Attributes:
        normal: The calibration images' patches.
        top_fraction: The fraction of an image's patches that its score averages.
        score_scale: The standard deviation of the primary branch's normal scores.
        backend: The backend to compute on.
    """

    normal: PatchSampleStore
    top_fraction: float
    score_scale: float
    backend: Backend

    def fit(
        self,
        defects: PatchSampleStore,
        is_new: np.ndarray,
        whitening: Projection,
        stages: Sequence[DefectSimilarity],
    ) -> DefectFit:
        """Fit the stage that follows `stages`, for the `defects` that the mask `is_new` selects."""
        normal_embeddings = self._embed_top_patches(self.normal, whitening)
        similarity = self._fit_similarity(normal_embeddings, defects, is_new, whitening, stages)
        normal_increases, defect_increases = self._cross_validate(defects)
        similarity = replace(similarity, margin=float(normal_increases.max()))
        new_defects = defects.select_rows(is_new)
        *_, new_increases = self._list_increases(new_defects, whitening, [*stages, similarity])
        return DefectFit(
            similarity, np.maximum(defect_increases - similarity.margin, 0.0), new_increases
        )

    def compute_increases(
        self, store: PatchSampleStore, whitening: Projection, stages: Sequence[DefectSimilarity]
    ) -> np.ndarray:
        """Return what `FeedbackModel.aggregate` adds to the scores of the images in `store`."""
        if not (store.scores and stages):
            return np.zeros(len(store.scores))
        return np.asarray(np.max(self._list_increases(store, whitening, stages), axis=0))

    def _list_increases(
        self, store: PatchSampleStore, whitening: Projection, stages: Sequence[DefectSimilarity]
    ) -> list[np.ndarray]:
        backend = self.backend
        patch_scores = store.arrays["patch_scores"][:, : store.top_k]
        top_count = max(round(store.patch_count * self.top_fraction), 1)
        top_sums = np.sort(patch_scores)[:, -top_count:].sum(axis=1)
        kernel_sums = iter_kernel_sums(stages, self._embed_top_patches(store, whitening), backend)
        increases = []
        for stage, kernel_sum in zip(stages, kernel_sums, strict=True):
            offsets = stage.compute_score_offset(kernel_sum, self.score_scale, backend)
            raised = patch_scores + backend.to_numpy(offsets).reshape(patch_scores.shape)
            increase = (np.sort(raised)[:, -top_count:].sum(axis=1) - top_sums) / top_count
            increases.append(np.maximum(increase - stage.margin, 0.0))
        return increases

    def _cross_validate(self, defects: PatchSampleStore) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal images' and the defects' out-of-fold increases, without a margin."""
        normal_increases = np.zeros(len(self.normal.scores))
        defect_increases = np.zeros(len(defects.scores))
        all_defects = np.ones(len(defects.scores), bool)
        for fold in range(_FOLD_COUNT):
            is_held_normal = np.arange(len(normal_increases)) % _FOLD_COUNT == fold
            training = self.normal.select_rows(~is_held_normal)
            whitening = fit_whitening(training.upload_embeddings(self.backend), self.backend)
            embeddings = self._embed_top_patches(training, whitening)
            # The margin must hold for every exemplar, so no defect is held out with normal images.
            similarity = self._fit_similarity(embeddings, defects, all_defects, whitening)
            normal_increases[is_held_normal] = self.compute_increases(
                self.normal.select_rows(is_held_normal), whitening, [similarity]
            )
            is_held_defect = np.arange(len(defect_increases)) % _FOLD_COUNT == fold
            if is_held_defect.any() and not is_held_defect.all():
                similarity = self._fit_similarity(embeddings, defects, ~is_held_defect, whitening)
                defect_increases[is_held_defect] = self.compute_increases(
                    defects.select_rows(is_held_defect), whitening, [similarity]
                )
        return normal_increases, defect_increases

    def _fit_similarity(
        self,
        normal_embeddings: Array,
        defects: PatchSampleStore,
        is_selected: np.ndarray,
        whitening: Projection,
        stages: Sequence[DefectSimilarity] = (),
    ) -> DefectSimilarity:
        """Weight a defect's patches by rank, and inversely to their similarity to normal ones."""
        backend = self.backend
        xp = backend.xp
        ranks = np.arange(1, defects.top_k + 1)
        defect_numbers = np.arange(1, len(defects.scores) + 1)
        max_ranks = np.maximum(_EXEMPLAR_BUDGET // defect_numbers, _MIN_EXEMPLARS_PER_DEFECT)
        rows, columns = np.nonzero(is_selected[:, None] & (ranks <= max_ranks[:, None]))
        features = defects.arrays["embeddings"][rows, columns].astype(np.float32)
        exemplars = embed_patches(backend.asarray(features), whitening, backend)

        kernel = compute_kernel(normal_embeddings, exemplars, backend)
        exemplar_ranks = backend.asarray(ranks[columns].astype(np.float32))
        weights = 1 / (exemplar_ranks * xp.mean(kernel, axis=0))
        kernel_sum = kernel @ weights
        if stages:
            *_, previous_sum = iter_kernel_sums(stages, normal_embeddings, backend)
            kernel_sum = kernel_sum + previous_sum
        values = xp.log(kernel_sum)
        return DefectSimilarity(
            exemplars,
            weights,
            center=float(xp.mean(values)),
            scale=float(xp.std(values)) or 1.0,
            offset_weight=_OFFSET_WEIGHT,
        )

    def _embed_top_patches(self, store: PatchSampleStore, whitening: Projection) -> Array:
        features = store.upload_embeddings(self.backend)[:, : store.top_k, :]
        return embed_patches(features, whitening, self.backend)
