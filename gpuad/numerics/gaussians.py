"""Gaussians over groups of feature vectors: a single group, one per cluster or one per position."""

from dataclasses import dataclass
from functools import partial

from gpuad.backend import Array, Backend
from gpuad.interfaces import register_serializable
from gpuad.numerics.neighbors import find_nearest
from gpuad.numerics.projection import shrink_covariance

# The pooled covariance is the prior for each group's covariance, weighted as this many vectors.
_PRIOR_COUNT = 10
# Clusters are split into tiles of this many vectors, so that one batched product covers them all.
_TILE_SIZE = 128


@register_serializable("gaussians")
@dataclass(frozen=True)
class Gaussians:
    """One multivariate Gaussian for each of g groups.

    Attributes:
        means: Shape (g, d).
        whiteners: Matrices that map deviations from the mean to standard normal variables, shape
            (g, d, k).
    """

    means: Array
    whiteners: Array

    def compute_squared_mahalanobis(self, vectors: Array, backend: Backend) -> Array:
        """Return the squared distances (n, g) of `vectors` (n, g, d) to their groups' Gaussians."""
        xp = backend.xp
        sample_count, group_count, feature_count = vectors.shape

        def compute_chunk(groups: slice) -> Array:
            deviations = xp.permute_dims(vectors[:, groups, :] - self.means[groups, :], (1, 0, 2))
            whitened = deviations @ self.whiteners[groups, ...]
            return backend.compute_squared_norms(whitened).T

        bytes_per_group = 4 * feature_count * (2 * sample_count + feature_count)
        chunks = backend.get_chunk_slices(group_count, bytes_per_group)
        return xp.concat(backend.map(compute_chunk, chunks), axis=1)

    def compute_min_squared_mahalanobis(self, vectors: Array, backend: Backend) -> Array:
        """Return the squared distances (m,) of `vectors` (m, d) to their nearest Gaussians."""
        xp = backend.xp
        group_count, feature_count, component_count = self.whiteners.shape
        column_count = group_count * component_count
        stacked_whiteners = xp.reshape(
            xp.permute_dims(self.whiteners, (1, 0, 2)), (feature_count, column_count)
        )
        whitened_means = xp.reshape(self.means[:, None, :] @ self.whiteners, (column_count,))

        def compute_chunk(rows: slice) -> Array:
            whitened = vectors[rows, :] @ stacked_whiteners
            whitened -= whitened_means
            whitened = xp.reshape(whitened, (-1, group_count, component_count))
            return xp.min(backend.compute_squared_norms(whitened), axis=1)

        chunks = backend.get_chunk_slices(vectors.shape[0], 4 * column_count, 64)
        return xp.concat(backend.map(compute_chunk, chunks))


class Moments:
    """Accumulator of the first and second moments of g groups of vectors.

    Attributes:
        origins: Reference point of each group, shape (g, d). Deviations are measured from it to
            avoid cancellation.
        counts: Number of vectors in each group, float64, shape (g,).
        sums: Sums of the deviations, shape (g, d).
        products: Sums of the deviations' outer products, shape (g, d, d).
    """

    def __init__(self, origins: Array, backend: Backend) -> None:
        group_count, feature_count = origins.shape
        self.origins = origins
        self.backend = backend
        self.counts = backend.zeros(group_count, backend.xp.float64)
        self.sums = backend.zeros((group_count, feature_count), origins.dtype)
        self.products = backend.zeros((group_count, feature_count, feature_count), origins.dtype)

    def add_to_each(self, vectors: Array) -> None:
        """Accumulate `vectors` (n, g, d), which holds n vectors for each group."""
        backend = self.backend
        xp = backend.xp
        sample_count, group_count, feature_count = vectors.shape

        def accumulate_chunk(groups: slice) -> None:
            deviations = xp.permute_dims(vectors[:, groups, :] - self.origins[groups, :], (1, 0, 2))
            self.sums[groups, :] += xp.sum(deviations, axis=1)
            self.products[groups, ...] += deviations.mT @ deviations

        bytes_per_group = 4 * feature_count * (2 * sample_count + feature_count)
        backend.map(accumulate_chunk, backend.get_chunk_slices(group_count, bytes_per_group))
        self.counts += sample_count

    def add_to_nearest(self, vectors: Array) -> None:
        """Accumulate each of `vectors` (m, d) in the group with the nearest origin.

        No array shape depends on the data, so the device is never synchronized.
        """
        backend = self.backend
        xp = backend.xp
        arange = partial(xp.arange, device=backend.device)
        group_count, feature_count = self.origins.shape
        vector_count = vectors.shape[0]
        # NumPy's `take` would copy a non-contiguous view on every call.
        vectors = xp.asarray(vectors, copy=True)

        labels = xp.astype(find_nearest(vectors, self.origins, backend), xp.int16)
        label_order = xp.argsort(labels)
        group_starts = xp.searchsorted(
            xp.take(labels, label_order), arange(group_count + 1, dtype=xp.int16)
        )
        group_sizes = group_starts[1:] - group_starts[:-1]
        tiles_per_group = (group_sizes + _TILE_SIZE - 1) // _TILE_SIZE
        first_tile_ids = xp.cumulative_sum(tiles_per_group, include_initial=True)

        # An upper bound: the surplus tiles are empty, and belong to the last group.
        tile_count = vector_count // _TILE_SIZE + group_count
        tile_ids = arange(tile_count)
        tile_groups = xp.searchsorted(first_tile_ids[1:-1], tile_ids, side="right")
        tile_starts = xp.take(group_starts, tile_groups)
        tile_starts = tile_starts + _TILE_SIZE * (tile_ids - xp.take(first_tile_ids, tile_groups))
        tile_group_ends = xp.take(group_starts, tile_groups + 1)
        tile_origins = xp.take(self.origins, tile_groups, axis=0)

        def compute_chunk_moments(tiles: slice) -> Array:
            sorted_indices = tile_starts[tiles, None] + arange(_TILE_SIZE)
            clipped_indices = xp.reshape(xp.minimum(sorted_indices, vector_count - 1), (-1,))
            row_indices = xp.take(label_order, clipped_indices)
            deviations = xp.reshape(
                xp.take(vectors, row_indices, axis=0), (-1, _TILE_SIZE, feature_count)
            )
            deviations -= tile_origins[tiles, None, :]
            is_in_group = sorted_indices < tile_group_ends[tiles, None]
            row_mask = xp.astype(is_in_group, vectors.dtype)[:, None, :]
            deviations *= row_mask.mT
            tile_moments = xp.concat([deviations.mT @ deviations, row_mask @ deviations], axis=1)
            membership = xp.astype(
                tile_groups[tiles] == arange(group_count)[:, None], vectors.dtype
            )
            return membership @ xp.reshape(tile_moments, (tile_moments.shape[0], -1))

        bytes_per_tile = 4 * feature_count * max(_TILE_SIZE, feature_count)
        chunks = backend.get_chunk_slices(tile_count, bytes_per_tile, group_count)
        moments = xp.astype(backend.sum_chunks(compute_chunk_moments, chunks), vectors.dtype)
        moments = xp.reshape(moments, (group_count, feature_count + 1, feature_count))
        self.products += moments[:, :feature_count, :]
        self.sums += moments[:, feature_count, :]
        self.counts += xp.astype(group_sizes, xp.float64)

    def subtract(self, vectors: Array) -> "Moments":
        """Return new moments that exclude `vectors` (m, d), which `add_to_nearest` accumulated."""
        result = Moments(self.origins, self.backend)
        result.add_to_nearest(vectors)
        result.counts = self.counts - result.counts
        result.sums = self.sums - result.sums
        result.products = self.products - result.products
        return result

    def _compute_mean_offsets(self) -> Array:
        """Return each group's mean minus its origin, shape (g, d)."""
        xp = self.backend.xp
        return self.sums / xp.astype(xp.maximum(self.counts, 1.0), self.sums.dtype)[:, None]

    def compute_means(self) -> Array:
        """Return each group's mean, shape (g, d). An empty group's mean is its origin."""
        return self.origins + self._compute_mean_offsets()

    def compute_pooled_covariance(self) -> Array:
        """Return the float64 within-group covariance, shape (d, d)."""
        xp = self.backend.xp
        scatter = xp.sum(self.products, axis=0, dtype=xp.float64)
        transposed_sums = xp.astype(self.sums, xp.float64).T
        scatter -= transposed_sums @ xp.astype(self._compute_mean_offsets(), xp.float64)
        return scatter / self._count_degrees_of_freedom()

    def _count_degrees_of_freedom(self) -> Array:
        xp = self.backend.xp
        return xp.maximum(xp.sum(xp.maximum(self.counts - 1, 0.0)), 1.0)

    def fit_gaussians(self, shrinkage: float, tangents: Array | None = None) -> Gaussians:
        """Fit a Gaussian per group, adding `shrinkage` times the pooled covariance to each.

        The outer products of each group's `tangents` (g, m, d) are added to its covariance too.
        """
        backend = self.backend
        xp = backend.xp
        dtype = self.sums.dtype
        group_count, feature_count = self.sums.shape
        pooled_covariance = shrink_covariance(
            self.compute_pooled_covariance(), self._count_degrees_of_freedom(), backend
        )
        if group_count == 1:
            whitener = backend.compute_inverse_factor(pooled_covariance[None, ...])
            return Gaussians(self.compute_means(), xp.astype(whitener, dtype))
        mean_offsets = self._compute_mean_offsets()
        whiteners = xp.empty_like(self.products)
        effective_counts = self.counts[:, None, None] - 1 + _PRIOR_COUNT

        def fill_whiteners(groups: slice) -> None:
            scatter = (
                self.products[groups, ...]
                - self.sums[groups, :, None] * mean_offsets[groups, None, :]
            )
            effective_count = effective_counts[groups, ...]
            covariance = xp.astype(scatter, xp.float64) / effective_count
            covariance += (shrinkage + _PRIOR_COUNT / effective_count) * pooled_covariance
            if tangents is not None:
                group_tangents = xp.astype(tangents[groups, ...], xp.float64)
                covariance += group_tangents.mT @ group_tangents
            whiteners[groups, ...] = xp.astype(backend.compute_inverse_factor(covariance), dtype)

        backend.map(fill_whiteners, backend.get_chunk_slices(group_count, 32 * feature_count**2))
        return Gaussians(self.compute_means(), whiteners)


def compute_leave_one_out_distances(
    squared_distances: Array, group_size: int, backend: Backend
) -> Array:
    """Convert in-sample squared Mahalanobis distances to leave-one-out ones.

    Uses the Sherman-Morrison formula, with the pooled covariance held fixed.

    Args:
        squared_distances: `Gaussians.compute_squared_mahalanobis` of training vectors, any shape.
        group_size: Number of training vectors in each group, at least 2.
        backend: Backend that holds the arrays.

    Returns:
        Each vector's squared distance to the Gaussian fitted without it, in the same shape.
    """
    effective_count = group_size - 1 + _PRIOR_COUNT
    mean_correction = group_size / (group_size - 1)
    leverage = backend.xp.minimum(mean_correction * squared_distances / effective_count, 0.999)
    return (effective_count - 1) * mean_correction * leverage / (1 - leverage)


def compute_positional_variance_ratio(features: Array, backend: Backend) -> float:
    """Return the fraction of the variance of `features` (n, positions, d) that position explains.

    It is near 1 for a part in a fixture, and near 0 for a texture or a freely rotated part.
    """
    xp = backend.xp
    image_count = features.shape[0]
    if image_count < 2 or features.shape[1] < 2:
        return 0.0
    within_variances = xp.var(features, axis=0, correction=1)
    between_variances = xp.var(xp.mean(features, axis=0), axis=0)
    mean_variances = xp.stack([xp.mean(within_variances), xp.mean(between_variances)])
    within_variance, between_variance = backend.to_numpy(mean_variances).tolist()
    explained_variance = max(between_variance - within_variance / image_count, 0)
    total_variance = explained_variance + within_variance
    if total_variance == 0:
        return 0.0
    return float(explained_variance / total_variance)
