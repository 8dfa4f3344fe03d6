"""PCA reconstruction errors, in the data's original units.

Throughout, `data` has shape (n, d), and `embeddings` (n, k) is its projection onto `subspace`.
"""

from gpuad.backend import Array, Backend
from gpuad.numerics.pca import Subspace
from gpuad.numerics.standardize import Scaling, get_column_chunks, get_gram_chunks


def _compute_residual(
    subspace: Subspace, data: Array, embeddings: Array, columns: slice, backend: Backend
) -> Array:
    # Reconstruct explicitly: a difference of two large norms would lose a small error to rounding.
    reconstruction = embeddings @ subspace.components[:, columns]
    if subspace.scaling.scale is not None:
        reconstruction *= subspace.scaling.scale[columns]
    residual = subspace.scaling.center(data, backend, columns)
    residual -= reconstruction
    return residual


def compute_mean_squared_error(
    subspace: Subspace, data: Array, embeddings: Array, backend: Backend
) -> Array:
    """Return the float64 mean squared reconstruction error of each row, shape (n,)."""

    def compute_chunk_errors(columns: slice) -> Array:
        residual = _compute_residual(subspace, data, embeddings, columns, backend)
        return backend.compute_squared_norms(residual)

    squared_errors = backend.sum_chunks(compute_chunk_errors, get_column_chunks(data, backend))
    return squared_errors / data.shape[1]


def compute_nested_squared_errors(
    subspace: Subspace, data: Array, embeddings: Array, backend: Backend
) -> Array:
    """Return the mean squared errors (k + 1, n) with the first 0, 1, ..., k components.

    The residual with fewer components is the residual with all k plus the omitted terms, so its
    squared norm follows from their inner products, with no cancellation.
    """
    xp = backend.xp
    sample_count, component_count = embeddings.shape
    scale = subspace.scaling.scale

    def compute_chunk_products(columns: slice) -> Array:
        residual = _compute_residual(subspace, data, embeddings, columns, backend)
        basis = subspace.components[:, columns] * (1 if scale is None else scale[columns])
        products = [backend.compute_squared_norms(residual), residual @ basis.T, basis @ basis.T]
        return xp.concat(products, axis=None)

    packed_products = backend.sum_chunks(compute_chunk_products, get_column_chunks(data, backend))
    gram_start = sample_count * (component_count + 1)
    min_errors = packed_products[:sample_count, None]
    residual_products = xp.reshape(packed_products[sample_count:gram_start], embeddings.shape)
    basis_gram = xp.reshape(packed_products[gram_start:], (component_count, component_count))

    embeddings = xp.astype(embeddings, xp.float64)
    trailing_products = embeddings @ (xp.tril(basis_gram) + xp.tril(basis_gram, k=-1))
    error_increments = embeddings * (2 * residual_products + trailing_products)
    reversed_terms = xp.concat([min_errors, xp.flip(error_increments, axis=1)], axis=1)
    return xp.flip(xp.cumulative_sum(reversed_terms, axis=1), axis=1).T / data.shape[1]


def compute_pixel_errors(
    subspace: Subspace, data: Array, embeddings: Array, channel_count: int, backend: Backend
) -> Array:
    """Return the squared errors (n, d / channel_count), averaged over interleaved channels."""

    def compute_chunk_errors(columns: slice) -> Array:
        residual = _compute_residual(subspace, data, embeddings, columns, backend)
        return _average_squared_channels(residual, channel_count)

    column_chunks = get_column_chunks(data, backend, channel_count)
    return backend.xp.concat(backend.map(compute_chunk_errors, column_chunks), axis=1)


def compute_weighted_residual_errors(
    scaling: Scaling,
    data: Array,
    weights: Array,
    map_count: int,
    channel_count: int,
    backend: Backend,
) -> tuple[Array, Array]:
    """Compute the errors of the m residuals `weights @ (data - scaling.mean)`.

    Args:
        scaling: Provides the mean.
        data: Shape (n, d).
        weights: Shape (m, n).
        map_count: Number of leading residuals for which to compute per-pixel errors.
        channel_count: Number of interleaved channels per pixel.
        backend: Backend that runs the computation.

    Returns:
        The mean squared errors (m,), and the per-pixel errors (map_count, d / channel_count), as
        `compute_pixel_errors` defines them.
    """
    xp = backend.xp
    map_weights = xp.astype(weights[:map_count, :], scaling.mean.dtype)
    pixel_errors = backend.zeros((map_weights.shape[0], data.shape[1] // channel_count), xp.float32)
    has_all_maps = map_weights.shape == weights.shape

    def process_chunk(columns: slice) -> Array:
        """Fill `pixel_errors`, and return the chunk's Gram matrix unless `has_all_maps`."""
        chunk = scaling.center(data, backend, columns)
        pixels = slice(columns.start // channel_count, columns.stop // channel_count)
        pixel_errors[:, pixels] = _average_squared_channels(map_weights @ chunk, channel_count)
        if has_all_maps:
            return None
        return chunk @ chunk.T  # symmetric, so half the cost of computing every residual

    column_chunks = get_gram_chunks(data, backend, channel_count)
    if has_all_maps:
        backend.map(process_chunk, column_chunks)
        return xp.mean(pixel_errors, axis=1), pixel_errors
    gram_matrix = backend.sum_chunks(process_chunk, column_chunks)
    squared_errors = xp.vecdot(weights @ gram_matrix, weights)
    return xp.maximum(squared_errors, 0.0) / data.shape[1], pixel_errors


def _average_squared_channels(residual: Array, channel_count: int) -> Array:
    """Square `residual` in place, and return its mean over each pixel's channels."""
    residual *= residual
    channels = [residual[:, channel::channel_count] for channel in range(channel_count)]
    return sum(channels[1:], start=channels[0]) / channel_count
