"""Distances from query vectors to a memory bank, computed in chunks in float32."""

import math
from collections.abc import Callable
from functools import partial

from gpuad.backend import Array, Backend, run_with_fallback

# With fewer rows per chunk, the matrix product is memory-bound on reading the memory bank.
_ROW_STEP = 288
_MASKED_SIMILARITY = -1e30

#: Group ids of the queries (m,) and of the memory bank's entries (b,). A query ignores the entries
#: that have the same id.
GroupIds = tuple[Array, Array]


def compute_similarity(queries: Array, memory_bank: Array, half_squared_norms: Array) -> Array:
    """Return `(|query|^2 - |query - entry|^2) / 2`, which is largest for the nearest entry.

    Args:
        queries: Shape (m, d).
        memory_bank: Shape (b, d).
        half_squared_norms: `compute_half_squared_norms` of `memory_bank`, shape (b,).

    Returns:
        Array of shape (m, b).
    """
    similarity = queries @ memory_bank.T
    similarity -= half_squared_norms
    return similarity


def compute_half_squared_norms(vectors: Array, backend: Backend) -> Array:
    """Return half the squared L2 norm along the last axis."""
    return backend.compute_squared_norms(vectors) / 2


def compute_norms(vectors: Array, backend: Backend) -> Array:
    """Return the L2 norm along the last axis."""
    return backend.xp.sqrt(backend.compute_squared_norms(vectors))


def _reduce_similarity(
    reduce: Callable[[Array, Array], Array],
    queries: Array,
    memory_bank: Array,
    backend: Backend,
    group_ids: GroupIds | None,
) -> Array:
    """Concatenate `reduce(query_chunk, similarity)` over chunks of `queries`."""
    half_squared_norms = compute_half_squared_norms(memory_bank, backend)

    def reduce_chunk(rows: slice) -> Array:
        similarity = compute_similarity(queries[rows, :], memory_bank, half_squared_norms)
        if group_ids:
            query_ids, entry_ids = group_ids
            is_same_group = query_ids[rows, None] == entry_ids
            similarity = backend.xp.where(is_same_group, _MASKED_SIMILARITY, similarity)
        return reduce(queries[rows, :], similarity)

    chunks = backend.get_chunk_slices(queries.shape[0], 4 * memory_bank.shape[0], _ROW_STEP)
    return backend.xp.concat(backend.map(reduce_chunk, chunks))


def find_nearest(
    queries: Array, memory_bank: Array, backend: Backend, group_ids: GroupIds | None = None
) -> Array:
    """Return the index (m,) of the nearest `memory_bank` entry for each of `queries` (m, d)."""

    def find_most_similar(_: Array, similarity: Array) -> Array:
        return backend.xp.argmax(similarity, axis=1)

    return _reduce_similarity(find_most_similar, queries, memory_bank, backend, group_ids)


def _find_nearest_with_cuml(queries: Array, memory_bank: Array, backend: Backend) -> Array:
    """Search with cuML, and verify its result on a sample of `queries`."""
    assert backend.cuml
    xp = backend.xp
    indices = backend.asarray(backend.cuml.find_nearest_indices(queries, memory_bank), xp.int64)
    sample_rows = slice(None, None, max(queries.shape[0] // 64, 1))
    similarity = compute_similarity(
        queries[sample_rows, :], memory_bank, compute_half_squared_norms(memory_bank, backend)
    )
    selected_similarity = xp.take_along_axis(similarity, indices[sample_rows, None], axis=1)[:, 0]
    max_similarity = xp.max(similarity, axis=1)
    tolerance = 1e-3 * xp.max(xp.abs(similarity), axis=1)
    if not bool(xp.all(selected_similarity >= max_similarity - tolerance)):
        raise ArithmeticError("the returned indices are not the nearest neighbours.")
    return indices


def compute_nn_residuals(
    queries: Array, memory_bank: Array, backend: Backend, group_ids: GroupIds | None = None
) -> Array:
    """Return each of `queries` (m, d) minus its nearest `memory_bank` entry.

    Unlike the similarities used in the search, the residuals have no cancellation error.
    """
    search = partial(find_nearest, queries, memory_bank, backend, group_ids)
    if backend.cuml and not group_ids and 4 * queries.size <= backend.block_bytes:
        search_with_cuml = partial(_find_nearest_with_cuml, queries, memory_bank, backend)
        indices = run_with_fallback("cuML's neighbour search", search_with_cuml, search, backend)
    elif backend.allow_half_precision and not group_ids:
        indices = backend.find_nearest_in_half_precision(queries, memory_bank)
    else:
        indices = search()
    return queries - backend.xp.take(memory_bank, indices, axis=0)


def compute_density_distances(
    queries: Array,
    memory_bank: Array,
    bandwidth: float,
    backend: Backend,
    group_ids: GroupIds | None = None,
) -> Array:
    """Estimate the Gaussian kernel density at each query, expressed as a distance.

    Args:
        queries: Shape (m, d).
        memory_bank: Kernel centers, shape (b, d).
        bandwidth: Standard deviation of each kernel, in the vectors' units.
        backend: Backend that holds the arrays.
        group_ids: If provided, each query ignores the entries of its group.

    Returns:
        The distance at which a single kernel has the same density, shape (m,).
    """
    xp = backend.xp

    def compute_distances(query_chunk: Array, similarity: Array) -> Array:
        max_similarity = xp.max(similarity, axis=1, keepdims=True)
        similarity -= max_similarity
        kernel_values = xp.exp(xp.maximum(similarity / bandwidth**2, -60.0))
        log_mean = xp.log(xp.sum(kernel_values, axis=1)) - math.log(memory_bank.shape[0])
        squared_norms = backend.compute_squared_norms(query_chunk)
        soft_max_similarity = max_similarity[:, 0] + bandwidth**2 * log_mean
        return xp.sqrt(xp.maximum(squared_norms - 2 * soft_max_similarity, 0.0))

    return _reduce_similarity(compute_distances, queries, memory_bank, backend, group_ids)


def compute_min_squared_distances(queries: Array, memory_bank: Array, backend: Backend) -> Array:
    """Return the squared distance (m,) from each of `queries` (m, d) to its nearest entry.

    The rounding error is proportional to the query's squared norm.
    """

    def compute_squared_distances(query_chunk: Array, similarity: Array) -> Array:
        return backend.compute_squared_norms(query_chunk) - 2 * backend.xp.max(similarity, axis=1)

    return _reduce_similarity(compute_squared_distances, queries, memory_bank, backend, None)
