"""Per-pixel reconstruction error under a PCA of the normal images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpuad.backend import Array, Backend
from gpuad.interfaces import HELD_OUT_MAP_COUNT, Scorer, ScorerFitResult, register_serializable
from gpuad.numerics.leave_one_out import LeaveOneOut
from gpuad.numerics.pca import Subspace
from gpuad.numerics.reconstruction import (
    compute_mean_squared_error,
    compute_nested_squared_errors,
    compute_pixel_errors,
    compute_weighted_residual_errors,
)
from gpuad.scorers.components import PCAConfig, flatten_pixels, group_by_decomposition


@register_serializable("reconstruction")
@dataclass(frozen=True)
class FittedReconstructionScorer:
    """Each pixel's squared reconstruction error in gray levels, averaged over its channels."""

    subspace: Subspace

    def compute_patch_scores(
        self, features: Array, backend: Backend, mean_only: bool = False
    ) -> Array:
        """Return (n, h, w) errors of (n, h, w, c) pixels, or (n, 1, 1) means with `mean_only`."""
        rows = flatten_pixels(features, backend)
        embeddings = self.subspace.project(rows, backend)
        if mean_only:
            mean_errors = compute_mean_squared_error(self.subspace, rows, embeddings, backend)
            return mean_errors[:, None, None]
        errors = compute_pixel_errors(self.subspace, rows, embeddings, features.shape[3], backend)
        return backend.xp.reshape(errors, features.shape[:3])

    def describe(self) -> dict[str, Any]:
        """Return this scorer's entries of the model summary."""
        return {"n_components": self.subspace.count}


@dataclass(frozen=True)
class ReconstructionScorer(Scorer):
    """Fits a PCA on flattened images, and scores each pixel by its reconstruction error."""

    pca_config: PCAConfig

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise UsageError if pixels of `shape` cannot support an explicit `n_components`."""
        self.pca_config.check_shape(shape)

    def estimate_working_bytes(self, shape: tuple[int, ...]) -> float:
        """Return the bytes that a fit on pixels of `shape` needs, excluding the pixels."""
        return self.pca_config.estimate_working_bytes(shape)

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Fit the PCA. `chunks` must be a single chunk of all (n, h, w, c) pixels."""
        [pixels] = chunks
        rows = flatten_pixels(pixels, backend)
        image_count = rows.shape[0]
        decomposition = self.pca_config.decompose(rows, backend)
        variances = backend.to_numpy(decomposition.subspace.variances)
        component_count = self.pca_config.resolve_component_count(
            variances, decomposition.subspace.total_variance
        )
        subspace = decomposition.subspace.truncate(component_count)
        spectrum = decomposition.gram_spectrum
        if spectrum is None:
            return ScorerFitResult(self, FittedReconstructionScorer(subspace))

        @cache
        def compute_leave_one_out_errors(map_count: int) -> tuple[Array, Array]:
            """Return all mean errors and the first `map_count` error maps, in one pass."""
            with backend.limit_threads(image_count):
                weights = LeaveOneOut(spectrum, subspace.count, backend).compute_residual_weights()
            return compute_weighted_residual_errors(
                subspace.scaling, rows, weights, map_count, pixels.shape[3], backend
            )

        def score_out_of_fold(features: Array, start_index: int, mean_only: bool) -> Array:
            stop_index = start_index + features.shape[0]
            map_count = min(HELD_OUT_MAP_COUNT, image_count)
            if not mean_only and stop_index > map_count:
                map_count = image_count
            mean_errors, error_maps = compute_leave_one_out_errors(map_count)
            if mean_only:
                return mean_errors[start_index:stop_index, None, None]
            return backend.xp.reshape(error_maps[start_index:stop_index, :], features.shape[:3])

        return ScorerFitResult(self, FittedReconstructionScorer(subspace), score_out_of_fold)

    @classmethod
    def sweep(
        cls, scorers: Sequence[Any], train: Array, test: Array, backend: Backend, mean_only: bool
    ) -> Iterator[tuple[list[int], Array]]:
        """Yield indices into `scorers` with their stacked errors on `test`, sharing PCA fits."""
        train_rows = flatten_pixels(train, backend)
        test = backend.upload_if_small(test)
        configs = [scorer.pca_config for scorer in scorers]
        for shared_config, indices in group_by_decomposition(configs, train_rows):
            subspace = shared_config.decompose(train_rows, backend).subspace
            variances = backend.to_numpy(subspace.variances)
            component_counts = [
                configs[index].resolve_component_count(variances, subspace.total_variance)
                for index in indices
            ]
            if mean_only:
                test_rows = flatten_pixels(test, backend)
                embeddings = subspace.project(test_rows, backend)
                errors = compute_nested_squared_errors(subspace, test_rows, embeddings, backend)
                mean_errors = backend.xp.take(errors, backend.asarray(component_counts), axis=0)
                yield indices, mean_errors[:, :, None, None]
                continue
            for index, component_count in zip(indices, component_counts, strict=True):
                fitted_scorer = FittedReconstructionScorer(subspace.truncate(component_count))
                error_maps = fitted_scorer.compute_patch_scores(test, backend)
                yield [index], error_maps[None, ...]
