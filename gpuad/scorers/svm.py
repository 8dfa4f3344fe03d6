"""A One-Class SVM on the principal components of flattened images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.interfaces import Scorer, ScorerFitResult, register_serializable
from gpuad.numerics.kernel_pca import fit_kernel_pca
from gpuad.numerics.kernels import Kernel
from gpuad.numerics.leave_one_out import LeaveOneOut
from gpuad.numerics.one_class import OneClassSvmModel, compute_leave_one_out_scores, fit_one_class
from gpuad.numerics.one_class_grid import SvmCandidate, score_grid
from gpuad.numerics.pca import Basis, Subspace
from gpuad.numerics.spectrum import Spectrum, compute_inverse_sqrt, whiten_embeddings
from gpuad.numerics.standardize import Scaling, fit_scaling
from gpuad.scorers.components import PCAConfig, flatten_pixels, group_by_decomposition


@register_serializable("svm")
@dataclass(frozen=True)
class FittedOneClassSvmScorer:
    """A PCA projection followed by a One-Class SVM.

    Attributes:
        subspace: Linear or kernel PCA basis.
        scaling: Standardization applied before kernel PCA. None for linear PCA, which standardizes
            during projection.
        whiten: Whether embeddings are scaled to unit variance.
        svm: The fitted SVM.
    """

    subspace: Basis
    scaling: Scaling | None
    whiten: bool
    svm: OneClassSvmModel

    def compute_patch_scores(
        self, features: Array, backend: Backend, mean_only: bool = False
    ) -> Array:
        """Return one anomaly score per image of (n, h, w, c) pixels, shape (n, 1, 1)."""
        embeddings = _project_pixels(self.subspace, self.scaling, features, backend)
        if self.whiten:
            embeddings = whiten_embeddings(embeddings, self.subspace.variances, backend)
        return self.svm.compute_anomaly_scores(embeddings, backend)[:, None, None]

    def describe(self) -> dict[str, Any]:
        """Return this scorer's entries of the model summary."""
        support_vector_count, component_count = self.svm.vectors.shape
        return {"n_components": component_count, "support_vectors": support_vector_count}


@dataclass(frozen=True)
class OneClassSvmScorer(Scorer):
    """Fits a PCA on flattened images, and a One-Class SVM on their embeddings.

    Attributes:
        pca_config: Options of the PCA.
        whiten: Whether embeddings are scaled to unit variance.
        kernel: Kernel of the SVM.
        nu: Upper bound on the fraction of training errors, in (0, 1].
        tol: Stopping tolerance of the SVM solver.
        pca_kernel: Kernel name for kernel PCA; None selects linear PCA.
        pca_gamma: Coefficient of `pca_kernel`; None is 1 / (h * w * c).
    """

    pca_config: PCAConfig
    whiten: bool
    kernel: Kernel
    nu: float
    tol: float
    pca_kernel: str | None
    pca_gamma: float | None

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise UsageError if pixels of `shape` cannot support an explicit `n_components`."""
        self.pca_config.check_shape(shape)

    def estimate_working_bytes(self, shape: tuple[int, ...]) -> float:
        """Return the bytes that a fit on pixels of `shape` needs, excluding the pixels."""
        return self.pca_config.estimate_working_bytes(shape)

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Fit the PCA and the SVM. `chunks` must be a single chunk of all (n, h, w, c) pixels."""
        xp = backend.xp
        [rows] = (flatten_pixels(pixels, backend) for pixels in chunks)
        full_subspace, scaling, embeddings, spectrum = self._decompose(rows, backend)
        component_count = self.pca_config.resolve_component_count(
            backend.to_numpy(full_subspace.variances), full_subspace.total_variance
        )
        subspace = full_subspace.truncate(component_count)
        embeddings = embeddings[:, :component_count]
        if self.whiten:
            embeddings = whiten_embeddings(embeddings, subspace.variances, backend)
        svm, support_indices = fit_one_class(embeddings, self.kernel, self.nu, self.tol, backend)
        fitted_scorer = FittedOneClassSvmScorer(subspace, scaling, self.whiten, svm)
        if spectrum is None:
            return ScorerFitResult(self, fitted_scorer)

        @cache
        def score_training_images() -> Array:
            leave_one_out = LeaveOneOut(spectrum, component_count, backend)
            if isinstance(subspace, Subspace):
                leave_one_out.correct_scaling(rows, subspace.scaling)
            squared_norms, inner_products = leave_one_out.compute_embedding_products(self.whiten)
            kernel_inputs = xp.take(inner_products, support_indices, axis=1)
            if self.kernel.name == "rbf":  # takes squared distances, not inner products
                kernel_inputs = (
                    squared_norms[:, None]
                    + backend.compute_squared_norms(svm.vectors)
                    - 2 * kernel_inputs
                )
            image_indices = xp.arange(rows.shape[0], device=backend.device)
            is_same_image = image_indices[:, None] == support_indices
            scores = compute_leave_one_out_scores(svm, kernel_inputs, is_same_image, backend)
            return scores[:, None, None]

        def score_out_of_fold(features: Array, start_index: int, mean_only: bool) -> Array:
            return score_training_images()[start_index : start_index + features.shape[0], ...]

        return ScorerFitResult(self, fitted_scorer, score_out_of_fold)

    def _decompose(
        self, rows: Array, backend: Backend
    ) -> tuple[Basis, Scaling | None, Array, Spectrum | None]:
        """Return the subspace, its input scaling, the training embeddings and the Gram spectrum."""
        if self.pca_kernel is None:
            decomposition = self.pca_config.decompose(rows, backend)
            embeddings = decomposition.get_training_embeddings(rows, backend)
            return decomposition.subspace, None, embeddings, decomposition.gram_spectrum
        scaling = fit_scaling(rows, True, backend.xp.float32, backend)
        kernel = Kernel(self.pca_kernel, self.pca_gamma or 1 / rows.shape[1], coef0=1.0)
        standardized_rows = scaling.apply(rows, backend)
        subspace, embeddings, spectrum = fit_kernel_pca(
            standardized_rows, self.pca_config.n_components, kernel, backend, padded=False
        )
        return subspace, scaling, embeddings, spectrum

    @classmethod
    def sweep(
        cls, scorers: Sequence[Any], train: Array, test: Array, backend: Backend, mean_only: bool
    ) -> Iterator[tuple[list[int], Array]]:
        """Yield indices into `scorers` with their stacked scores on `test`, sharing PCA fits."""
        train_rows = flatten_pixels(train, backend)
        groups: dict[object, list[int]] = {}
        for index, scorer in enumerate(scorers):
            groups.setdefault((scorer.tol, scorer.pca_kernel, scorer.pca_gamma), []).append(index)
        for group_indices in groups.values():
            configs = [scorers[index].pca_config for index in group_indices]
            for shared_config, config_indices in group_by_decomposition(configs, train_rows):
                scorer_indices = [group_indices[index] for index in config_indices]
                grid_scorers = [scorers[index] for index in scorer_indices]
                base_scorer = replace(grid_scorers[0], pca_config=shared_config)
                batches = base_scorer._score_grid(grid_scorers, train_rows, test, backend)
                for batch_indices, scores in batches:
                    indices = [scorer_indices[index] for index in batch_indices]
                    yield indices, scores[:, :, None, None]

    def _score_grid(
        self,
        scorers: Sequence["OneClassSvmScorer"],
        train_rows: Array,
        test: Array,
        backend: Backend,
    ) -> Iterator[tuple[list[int], Array]]:
        """Score `test` with all `scorers`, which must be able to reuse this scorer's PCA."""
        subspace, scaling, train_embeddings, _ = self._decompose(train_rows, backend)
        variances = backend.to_numpy(subspace.variances)
        # Each distinct (pca_config, whiten) has one row of scales, which whitens and truncates.
        scale_indices: dict[tuple[PCAConfig, bool], int] = {}
        candidates = []
        for scorer in scorers:
            scale_key = scorer.pca_config, scorer.whiten
            scale_index = scale_indices.setdefault(scale_key, len(scale_indices))
            candidates.append(SvmCandidate(scale_index, scorer.kernel, scorer.nu))
        whitening_scales = compute_inverse_sqrt(variances)
        scales = np.ones((len(scale_indices), len(variances)), whitening_scales.dtype)
        for row, (config, whiten) in zip(scales, scale_indices, strict=True):
            if whiten:
                row[:] = whitening_scales
            row[config.resolve_component_count(variances, subspace.total_variance) :] = 0
        test_embeddings = _project_pixels(subspace, scaling, test, backend)
        return score_grid(train_embeddings, test_embeddings, scales, candidates, self.tol, backend)


def _project_pixels(
    subspace: Basis, scaling: Scaling | None, pixels: Array, backend: Backend
) -> Array:
    rows = flatten_pixels(pixels, backend)
    if scaling is not None:
        rows = scaling.apply(rows, backend)
    return subspace.project(rows, backend)
