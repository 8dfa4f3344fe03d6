"""How feedback changes a fused score: benign marks lower it, and known defects raise it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gpuad.backend import Array, Backend
from gpuad.feedback.patch_samples import TOP_K
from gpuad.feedback.similarity import (
    DefectSimilarity,
    compute_match_confidence,
    embed_patches,
    iter_kernel_sums,
)
from gpuad.interfaces import BranchScores, ScoreBatch, Shape, register_serializable
from gpuad.numerics.maps import resample
from gpuad.numerics.projection import Projection
from gpuad.postprocessing.aggregators import TopKMean
from gpuad.postprocessing.fusion import ScoreFusion

# A mark raises its neighbors by this fraction of its own excess. A defect there keeps the rest.
_NEIGHBOR_FRACTION = 0.7
# Prevents division by 0 for an image whose patches resemble no defect.
_MIN_INCREASE = 1e-12


def get_statistics(branch: BranchScores) -> tuple[float, float]:
    """Return the center and scale of a branch, which every model with feedback has."""
    assert branch.statistics is not None
    return branch.statistics


@register_serializable("feedback")
@dataclass(frozen=True)
class FeedbackModel:
    """Exemplar patches of the primary branch's feature map.

    Attributes:
        whitening: Fitted on the normal images' patches.
        normal_exemplars: Embeddings of benign marks, shape (m, d).
        synthetic_anomaly_exemplars: Embeddings that compete with those in the ratio test.
        defect_stages: One for each update with defects. A score rises by the largest of their
            increases, so a later update cannot lower it.
    """

    whitening: Projection
    normal_exemplars: Array | None = None
    synthetic_anomaly_exemplars: Array | None = None
    defect_stages: tuple[DefectSimilarity, ...] = ()

    def aggregate(
        self,
        fusion: ScoreFusion,
        branches: Sequence[BranchScores],
        features: Array,
        shape: Shape,
        with_maps: bool,
        backend: Backend,
    ) -> ScoreBatch:
        """Return `fusion.aggregate` with the feedback applied. `features` are the primary ones."""
        embeddings = embed_patches(features, self.whitening, backend)
        branches = self.suppress_known_normal(branches, embeddings, backend)
        scores, maps = fusion.aggregate(branches, shape, with_maps, backend)
        if not self.defect_stages:
            return ScoreBatch(scores, maps)

        aggregator = fusion.primary_aggregator
        increases, offsets = self._match_defects(aggregator, branches[0], embeddings, backend)
        if maps is not None:
            maps = maps + aggregator.compute_maps(offsets, shape, backend)
        return ScoreBatch(scores + increases, maps)

    def _match_defects(
        self, aggregator: TopKMean, primary: BranchScores, embeddings: Array, backend: Backend
    ) -> tuple[Array, Array]:
        """Return the non-negative increases of the image scores (n,) and of the patch scores."""
        xp = backend.xp
        patch_scores = primary.values
        _, scale = get_statistics(primary)
        # Only the top patches are raised, since the calibration images kept only those.
        flat_scores = xp.reshape(patch_scores, (patch_scores.shape[0], -1))
        top_scores = backend.select_top_k(flat_scores, min(TOP_K, flat_scores.shape[1]))
        is_top = xp.astype(patch_scores >= xp.min(top_scores, axis=1)[:, None, None], xp.float32)

        primary_scores = aggregator.compute_scores(patch_scores, backend)
        kernel_sums = iter_kernel_sums(self.defect_stages, embeddings, backend)
        stage_increases = []
        stage_offsets = []
        for stage, kernel_sum in zip(self.defect_stages, kernel_sums, strict=True):
            offsets = stage.compute_score_offset(kernel_sum, scale, backend)
            offsets = xp.reshape(offsets, patch_scores.shape) * is_top
            increases = aggregator.compute_scores(patch_scores + offsets, backend) - primary_scores
            excess = xp.maximum(increases - stage.margin, 0.0)
            stage_increases.append(excess)
            # A map rises in proportion to its score, so the calibrated map quantiles hold too.
            excess_fraction = excess / xp.maximum(increases, _MIN_INCREASE)
            stage_offsets.append(offsets * excess_fraction[:, None, None])
        return reduce(xp.maximum, stage_increases), reduce(xp.maximum, stage_offsets)

    def suppress_known_normal(
        self, branches: Sequence[BranchScores], embeddings: Array, backend: Backend
    ) -> Sequence[BranchScores]:
        """Return the branches, lowered to normal scores around patches that match a benign mark."""
        if self.normal_exemplars is None:
            return branches
        xp = backend.xp
        primary = branches[0]
        defect_exemplars = [stage.exemplars for stage in self.defect_stages]
        negatives = xp.concat([self.synthetic_anomaly_exemplars, *defect_exemplars])
        confidence = compute_match_confidence(embeddings, self.normal_exemplars, negatives, backend)
        confidence = xp.reshape(confidence, primary.values.shape)
        # A match with a low score cannot explain what a coarser branch finds.
        primary_center, primary_scale = get_statistics(primary)
        salience = (primary.values - primary_center) / primary_scale - 1
        salient = _dilate(confidence * xp.minimum(xp.maximum(salience, 0.0), 1.0), backend)

        def suppress(branch: BranchScores) -> BranchScores:
            center, scale = get_statistics(branch)
            excess = xp.maximum(branch.values - (center - scale), 0.0)
            if branch.values.shape == confidence.shape:
                spill = _NEIGHBOR_FRACTION * _dilate(confidence * excess, backend)
                reduction = xp.maximum(confidence * excess, xp.minimum(spill, excess))
            else:
                reduction = _downsample(salient, branch.values.shape[1:], backend) * excess
            return branch._replace(values=branch.values - reduction)

        return [suppress(branch) for branch in branches]


def _dilate(values: Array, backend: Backend) -> Array:
    """Return the maximum of each patch and its eight neighbors."""
    xp = backend.xp
    for _ in range(2):  # Each pass dilates the last axis, and transposes.
        length = values.shape[2]
        padded = xp.concat([values[..., :1], values, values[..., -1:]], axis=2)
        values = xp.maximum(xp.maximum(padded[..., :length], padded[..., 2:]), values).mT
    return values


def _downsample(confidence: Array, shape: Shape, backend: Backend) -> Array:
    """Return `confidence` on a coarser grid, where even a small overlap affects a whole patch."""
    if shape == (1, 1):
        return backend.xp.max(confidence, axis=(1, 2), keepdims=True)
    ratio = (confidence.shape[1] * confidence.shape[2] / (shape[0] * shape[1])) ** 0.5
    blurred = resample(confidence, shape, max(ratio, 1), backend)
    return backend.xp.minimum(max(ratio**2, 6) * blurred, 1.0)
