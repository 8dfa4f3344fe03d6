"""Mahalanobis distance scorers. Each first reduces features to `n_components` dimensions by PCA."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

from gpuad.backend import Array, Backend
from gpuad.interfaces import Scorer, ScorerFitResult, register_serializable
from gpuad.memory import check_available_memory
from gpuad.numerics.coreset import fit_k_means, select_coreset_indices, subsample
from gpuad.numerics.gaussians import Gaussians, Moments, compute_leave_one_out_distances
from gpuad.numerics.projection import (
    Projection,
    as_vectors,
    concatenate_projections,
    fit_projection,
)
from gpuad.numerics.spectrum import compute_spectrum, count_components
from gpuad.scorers import sampling

_MIN_VECTORS_PER_CLUSTER = 64
# Large feature maps keep fewer components, so that all covariances fit in this many values.
_MAX_COVARIANCE_VALUE_COUNT = 1 << 25
_MIN_COMPONENT_LIMIT = 16
# The multiple of the pose deviations' second moment that is added to a position's covariance.
_POSE_WEIGHT = 2.0
_FOLD_COUNT = 20
# With fewer images, out-of-fold scores come from a refit, not from subtracting a fold's moments.
_MIN_DOWNDATE_IMAGE_COUNT = 9
# A mean so distant that its cluster is never the nearest.
_DISABLED_CLUSTER_MEAN = 1e9


@register_serializable("gaussian-distances")
@dataclass(frozen=True)
class FittedGaussianScorer:
    """Mahalanobis distances of projected patch features.

    Attributes:
        name: The `scorer` option's value. With "position", each patch is compared with the Gaussian
            of its position; otherwise with the nearest Gaussian.
        projection: Maps features to embeddings.
        gaussians: One set of Gaussians for each subvector of the embeddings.
    """

    name: str
    projection: Projection
    gaussians: tuple[Gaussians, ...]

    def compute_patch_scores(
        self, features: Array, backend: Backend, mean_only: bool = False
    ) -> Array:
        """Return the Mahalanobis distance of each patch, shape (n, rows, columns)."""
        embeddings = self.projection(features, backend)
        if self.name == "position":
            squared_distances = self.gaussians[0].compute_squared_mahalanobis(
                sampling.flatten_positions(embeddings, backend), backend
            )
        else:
            widths = [gaussians.means.shape[1] for gaussians in self.gaussians]
            subvectors = _split_columns(as_vectors(embeddings, backend), widths)
            squared_distances = sum(
                gaussians.compute_min_squared_mahalanobis(vectors, backend)
                for gaussians, vectors in zip(self.gaussians, subvectors, strict=True)
            )
        return backend.xp.reshape(backend.xp.sqrt(squared_distances), features.shape[:3])

    def describe(self) -> dict[str, Any]:
        """Return this scorer's entries of the model summary."""
        return {"scorer": self.name, "bank_size": 0}


@dataclass(frozen=True)
class PositionalGaussianScorer(Scorer):
    """One Gaussian per patch position, as in PaDiM.

    Attributes:
        n_components: PCA component count, explained variance fraction, or None for all.
        shrinkage: Multiple of the pooled covariance added to each covariance; None is 0.1.
        random_state: Seed for subsampling.
        get_pose_deviations: Computes changes of the features that the Gaussians must tolerate.
    """

    n_components: float | None = None
    shrinkage: float | None = None
    random_state: int | None = 0
    get_pose_deviations: Callable[[], Array] | None = None

    def with_pose_deviations(self, get_deviations: Callable[[], Array]) -> Self:
        return replace(self, get_pose_deviations=get_deviations)

    def fit_projection(self, features: Array, backend: Backend) -> Projection:
        """Fit the PCA projection, limiting the component count for large feature maps."""
        sample = sampling.sample_vectors(features, self.random_state, backend)
        position_count = math.prod(features.shape[1:3])
        max_components = max(
            math.isqrt(_MAX_COVARIANCE_VALUE_COUNT // position_count), _MIN_COMPONENT_LIMIT
        )
        n_components = self.n_components
        if min(n_components or math.inf, features.shape[3]) > max_components:
            n_components = max_components
        return fit_projection(sample, n_components, backend, whiten=False)

    def fit(
        self, chunks: Iterable[Array], backend: Backend, projection: Projection | None = None
    ) -> ScorerFitResult:
        """Fit the Gaussians, reusing `projection` if it is provided."""
        first_chunk, chunks = sampling.peek_first_chunk(chunks)
        projection = projection or self.fit_projection(first_chunk, backend)
        if not backend.is_gpu:
            position_count = math.prod(first_chunk.shape[1:3])
            required_bytes = 8 * position_count * projection.matrix.shape[1] ** 2
            check_available_memory(
                f"Fitting one Gaussian at each of {position_count} patch positions",
                required_bytes,
                "Set a smaller size.",
            )
        embedding_chunks = (
            sampling.flatten_positions(projection(chunk, backend), backend) for chunk in chunks
        )
        moments, image_count = _accumulate_moments(embedding_chunks, backend)
        tangents = self._compute_tangents(projection, backend)
        gaussians = moments.fit_gaussians(self.shrinkage or 0.1, tangents)
        fitted_scorer = FittedGaussianScorer("position", projection, (gaussians,))

        def score_out_of_fold(features: Array, start_index: int, mean_only: bool) -> Array:
            squared_distances = fitted_scorer.compute_patch_scores(features, backend) ** 2
            return backend.xp.sqrt(
                compute_leave_one_out_distances(squared_distances, image_count, backend)
            )

        if sampling.has_many_vectors(first_chunk) or sampling.is_representative(first_chunk):
            return ScorerFitResult(self, fitted_scorer, score_out_of_fold)
        return ScorerFitResult(self, fitted_scorer)

    def _compute_tangents(self, projection: Projection, backend: Backend) -> Array | None:
        """Return the weighted pose deviations of the embeddings, shape (positions, poses, k)."""
        if self.get_pose_deviations is None:
            return None
        deviations = sampling.flatten_positions(self.get_pose_deviations(), backend)
        weight = math.sqrt(_POSE_WEIGHT / deviations.shape[0])
        return backend.xp.permute_dims(deviations @ (weight * projection.matrix), (1, 0, 2))


@dataclass(frozen=True)
class GaussianMixtureScorer(Scorer):
    """One Gaussian per k-means cluster.

    Attributes:
        n_components: PCA component count, explained variance fraction, or None for all; applies to
            each subvector.
        clusters: Maximum number of clusters.
        shrinkage: Multiple of the pooled covariance added to each covariance; None is 0.5.
        parts: Number of equal-length subvectors of a feature vector, each modeled independently.
        random_state: Seed for subsampling.
    """

    n_components: float | None = None
    clusters: int = 48
    shrinkage: float | None = None
    parts: int = 1
    random_state: int | None = 0

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Cluster a sample of the first chunk, then fit each cluster's Gaussian on all chunks."""
        first_chunk, chunks = sampling.peek_first_chunk(chunks)
        sample = sampling.sample_vectors(first_chunk, self.random_state, backend)
        projections = [
            fit_projection(vectors, self.n_components, backend, whiten=False)
            for vectors in _split_columns(sample, [sample.shape[1] // self.parts] * self.parts)
        ]
        widths = [subvector_projection.matrix.shape[1] for subvector_projection in projections]
        projection = concatenate_projections(projections, backend)
        cluster_sample = subsample(
            sample, sampling.MAX_SAMPLE_VECTOR_COUNT // 2, self.random_state, backend
        )
        max_cluster_count = max(cluster_sample.shape[0] // _MIN_VECTORS_PER_CLUSTER, 1)
        cluster_count = min(self.clusters, max_cluster_count)
        subvector_moments = []
        for vectors in _split_columns(projection(cluster_sample, backend), widths):
            # Farthest-point initialization: random centers would mostly be uniform background.
            center_indices = select_coreset_indices(vectors, cluster_count, backend)
            initial_centers = backend.xp.take(vectors, center_indices, axis=0)
            centers = fit_k_means(vectors, initial_centers, backend)
            subvector_moments.append(Moments(centers, backend))

        def iter_subvectors(features: Array) -> Iterator[tuple[Moments, Array]]:
            embeddings = as_vectors(projection(features, backend), backend)
            return zip(subvector_moments, _split_columns(embeddings, widths), strict=True)

        image_count = 0
        shrinkage = self.shrinkage or 0.5
        for chunk in chunks:
            image_count += chunk.shape[0]
            for moments, vectors in iter_subvectors(chunk):
                moments.add_to_nearest(vectors)

        def score_fold(fold_features: Array) -> Array:
            fold_gaussians = tuple(
                _fit_gaussians_excluding(moments, vectors, shrinkage)
                for moments, vectors in iter_subvectors(fold_features)
            )
            fold_scorer = FittedGaussianScorer("mixture", projection, fold_gaussians)
            return fold_scorer.compute_patch_scores(fold_features, backend)

        def score_out_of_fold(features: Array, start_index: int, mean_only: bool) -> Array:
            fold_size = max(image_count // _FOLD_COUNT, 1)
            batch_size = features.shape[0]
            fold_scores = [
                score_fold(features[start : min(start + fold_size, batch_size), ...])
                for start in range(0, batch_size, fold_size)
            ]
            return backend.xp.concat(fold_scores)

        gaussians = tuple(moments.fit_gaussians(shrinkage) for moments in subvector_moments)
        fitted_scorer = FittedGaussianScorer("mixture", projection, gaussians)
        if image_count >= _MIN_DOWNDATE_IMAGE_COUNT:
            return ScorerFitResult(self, fitted_scorer, score_out_of_fold)
        return ScorerFitResult(self, fitted_scorer)


def _fit_gaussians_excluding(moments: Moments, vectors: Array, shrinkage: float) -> Gaussians:
    """Fit the clusters' Gaussians after subtracting the (m, d) `vectors` from `moments`.

    A cluster that loses at least 75% of its members is disabled, since an outlier image forms a
    cluster of its own.
    """
    remaining_moments = moments.subtract(vectors)
    gaussians = remaining_moments.fit_gaussians(shrinkage)
    is_disabled = 4 * remaining_moments.counts <= moments.counts
    means = moments.backend.xp.where(is_disabled[:, None], _DISABLED_CLUSTER_MEAN, gaussians.means)
    return Gaussians(means, gaussians.whiteners)


@dataclass(frozen=True)
class AutoScorer(Scorer):
    """Selects `positional_scorer` if the normal images are aligned, otherwise `mixture_scorer`."""

    positional_scorer: PositionalGaussianScorer
    mixture_scorer: GaussianMixtureScorer

    def with_pose_deviations(self, get_deviations: Callable[[], Array]) -> Self:
        scorer = self.positional_scorer.with_pose_deviations(get_deviations)
        return replace(self, positional_scorer=scorer)

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Test the first chunk for alignment, and fit the selected scorer."""
        first_chunk, chunks = sampling.peek_first_chunk(chunks)
        projection = self.positional_scorer.fit_projection(first_chunk, backend)
        sample = sampling.select_alignment_sample(first_chunk)
        if sampling.is_aligned(projection(sample, backend), backend):
            return self.positional_scorer.fit(chunks, backend, projection)
        return self.mixture_scorer.fit(chunks, backend)


@dataclass(frozen=True)
class AlignedOnlyScorer(Scorer):
    """Enables `scorer` only if the normal images are aligned."""

    scorer: Scorer

    def with_pose_deviations(self, get_deviations: Callable[[], Array]) -> Self:
        return replace(self, scorer=self.scorer.with_pose_deviations(get_deviations))

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult | None:
        """Fit `scorer` if the first chunk is aligned; otherwise return None."""
        first_chunk, chunks = sampling.peek_first_chunk(chunks)
        if sampling.is_aligned(first_chunk, backend):
            return self.scorer.fit(chunks, backend)
        return None


@dataclass(frozen=True)
class GaussianScorer(Scorer):
    """A single Gaussian for the patches at all positions."""

    n_components: float | None = None
    random_state: int | None = 0

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Fit the projection on the first chunk, and the Gaussian on all chunks."""
        first_chunk, projection, moments = _fit_pooled_moments(
            chunks, self.n_components, self.random_state, backend
        )
        fitted_scorer = FittedGaussianScorer("gaussian", projection, (moments.fit_gaussians(0),))
        return _build_pooled_fit_result(self, fitted_scorer, first_chunk, backend)


@dataclass(frozen=True)
class PCAResidualScorer(Scorer):
    """The norm of the residual after reconstruction from `n_components` principal components.

    `n_components=None` keeps 99% of the variance.
    """

    n_components: float | None = None
    random_state: int | None = 0

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Fit the PCA on all chunks, and store the trailing components, at least one."""
        xp = backend.xp
        first_chunk, projection, moments = _fit_pooled_moments(
            chunks, None, self.random_state, backend
        )
        variances, eigenvectors, total_variance = compute_spectrum(
            moments.compute_pooled_covariance(), xp.float64, backend
        )
        requested_count = count_components(variances, self.n_components or 0.99, total_variance)
        component_count = min(requested_count, len(variances) - 1)
        residual_basis = xp.astype(eigenvectors[None, :, component_count:], xp.float32)
        gaussians = Gaussians(moments.compute_means(), residual_basis)
        fitted_scorer = FittedGaussianScorer("residual", projection, (gaussians,))
        return _build_pooled_fit_result(self, fitted_scorer, first_chunk, backend)


def _split_columns(vectors: Array, widths: list[int]) -> list[Array]:
    return [vectors[:, start:end] for start, end in pairwise([0, *accumulate(widths)])]


def _accumulate_moments(chunks: Iterable[Array], backend: Backend) -> tuple[Moments, int]:
    """Return the moments of (n, groups, d) chunks, and the number of vectors per group."""
    first_chunk, chunks = sampling.peek_first_chunk(chunks)
    moments = Moments(backend.xp.mean(first_chunk, axis=0), backend)
    vector_count = 0
    for chunk in chunks:
        moments.add_to_each(chunk)
        vector_count += chunk.shape[0]
    return moments, vector_count


def _fit_pooled_moments(
    chunks: Iterable[Array], n_components: float | None, seed: int | None, backend: Backend
) -> tuple[Array, Projection, Moments]:
    """Return the first chunk, its PCA projection, and the moments of all patches as one group."""
    first_chunk, chunks = sampling.peek_first_chunk(chunks)
    sample = sampling.sample_vectors(first_chunk, seed, backend)
    projection = fit_projection(sample, n_components, backend, whiten=False)
    embedding_chunks = (
        as_vectors(projection(chunk, backend), backend)[:, None, :] for chunk in chunks
    )
    moments, _ = _accumulate_moments(embedding_chunks, backend)
    return first_chunk, projection, moments


def _build_pooled_fit_result(
    scorer: Scorer, fitted_scorer: FittedGaussianScorer, first_chunk: Array, backend: Backend
) -> ScorerFitResult:
    """With many images, use a single Gaussian's in-sample scores as its out-of-fold scores."""
    if not sampling.has_many_images(first_chunk):
        return ScorerFitResult(scorer, fitted_scorer)

    def score_in_sample(features: Array, start_index: int, mean_only: bool) -> Array:
        return fitted_scorer.compute_patch_scores(features, backend)

    return ScorerFitResult(scorer, fitted_scorer, score_in_sample)
