"""Representative vectors of a large set: a greedy coreset, a random sample, and k-means."""

import numpy as np

from gpuad.backend import Array, Backend, get_backend, run_with_fallback
from gpuad.numerics.neighbors import (
    compute_half_squared_norms,
    compute_min_squared_distances,
    compute_similarity,
    find_nearest,
)

_MAX_BATCH_SIZE = 512
_CANDIDATES_PER_SELECTION = 4
_K_MEANS_ITERATIONS = 8


def select_coreset_indices(vectors: Array, coreset_size: int, backend: Backend) -> Array:
    """Select a coreset, so that every vector is close to a selected one.

    This is farthest-point sampling in batches: k-center greedy runs on the farthest vectors only,
    and one matrix product then updates every distance. No data is transferred to the host.

    Args:
        vectors: Shape (m, d).
        coreset_size: Maximum number of vectors to select.
        backend: Backend that holds the arrays.

    Returns:
        Row indices into `vectors`, shape (min(m, coreset_size),).
    """
    xp = backend.xp
    vector_count = vectors.shape[0]
    all_indices = xp.arange(vector_count, device=backend.device)
    if vector_count <= coreset_size:
        return all_indices
    batches = [all_indices[:1]]
    selected_count = 1
    min_squared_distances = backend.zeros(vector_count, xp.float32) + xp.inf
    while selected_count < coreset_size:
        last_batch = xp.sort(batches[-1])
        min_squared_distances = xp.minimum(
            min_squared_distances,
            compute_min_squared_distances(vectors, xp.take(vectors, last_batch, axis=0), backend),
        )
        insertion_indices = xp.searchsorted(last_batch[:-1], all_indices)
        is_in_last_batch = xp.take(last_batch, insertion_indices) == all_indices
        min_squared_distances = xp.where(is_in_last_batch, -xp.inf, min_squared_distances)

        # Early batches are small, because the farthest vectors then all lie in one direction.
        batch_size = min(_MAX_BATCH_SIZE, coreset_size - selected_count, selected_count)
        candidate_count = min(batch_size * _CANDIDATES_PER_SELECTION, vector_count - selected_count)
        distance_order = xp.argsort(min_squared_distances, stable=False)
        candidate_indices = xp.sort(distance_order[-candidate_count:])
        candidates = xp.take(vectors, candidate_indices, axis=0)
        with backend.limit_threads(0):
            half_squared_norms = compute_half_squared_norms(candidates, backend)
            pairwise_squared_distances = 2 * (
                half_squared_norms[:, None]
                - compute_similarity(candidates, candidates, half_squared_norms)
            )
        selected_candidates = _select_k_center_greedy(
            pairwise_squared_distances,
            xp.take(min_squared_distances, candidate_indices),
            batch_size,
            backend,
        )
        batches.append(xp.take(candidate_indices, selected_candidates))
        selected_count += selected_candidates.shape[0]
    return xp.concat(batches)


def _select_k_center_greedy(
    pairwise_distances: Array, min_distances: Array, center_count: int, backend: Backend
) -> Array:
    """Run the backend's k-center greedy selection, with the CPU's as the fallback."""

    def select_on_device() -> Array:
        return backend.select_k_center_greedy(pairwise_distances, min_distances, center_count)

    def select_on_host() -> Array:
        indices = get_backend("cpu").select_k_center_greedy(
            backend.to_numpy(pairwise_distances), backend.to_numpy(min_distances), center_count
        )
        return backend.asarray(indices)

    return run_with_fallback("The coreset's kernel", select_on_device, select_on_host, backend)


def subsample(vectors: Array, max_count: int, seed: int | None, backend: Backend) -> Array:
    """Return at most `max_count` rows of `vectors` (m, d), in their original order.

    The sample is random, because a fixed stride would cover only a few patch positions.
    """
    if vectors.shape[0] <= max_count:
        return vectors
    indices = np.random.default_rng(seed).choice(vectors.shape[0], max_count, replace=False)
    return backend.xp.take(vectors, backend.asarray(np.sort(indices)), axis=0)


def fit_k_means(vectors: Array, initial_centers: Array, backend: Backend) -> Array:
    """Run Lloyd's algorithm on `vectors` (m, d), and return the cluster centers (g, d).

    An empty cluster keeps its previous center.
    """
    xp = backend.xp
    centers = initial_centers
    for _ in range(_K_MEANS_ITERATIONS):
        membership = compute_cluster_membership(vectors, centers, backend)
        cluster_sizes = xp.sum(membership, axis=1, keepdims=True)
        with backend.limit_threads(centers.shape[0]):
            is_nonempty = cluster_sizes > 0
            cluster_means = membership @ vectors / xp.maximum(cluster_sizes, 1.0)
            centers = xp.where(is_nonempty, cluster_means, centers)
    return centers


def compute_cluster_membership(vectors: Array, centers: Array, backend: Backend) -> Array:
    """Return the one-hot assignment (g, m) of `vectors` (m, d) to the nearest `centers` (g, d)."""
    cluster_ids = backend.xp.arange(centers.shape[0], device=backend.device)[:, None]
    labels = find_nearest(vectors, centers, backend)
    return backend.xp.astype(labels[None, :] == cluster_ids, vectors.dtype)
