"""A grid of One-Class SVMs on the same points, sharing distances, kernels and solver launches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from gpuad.backend import Array, Backend, take_rows
from gpuad.numerics.kernels import Kernel
from gpuad.numerics.one_class import compute_anomaly_scores, solve_one_class

# Total size of a batch's kernel matrices on a CPU: enough to keep every core busy.
_MIN_BATCH_BYTES = 16 << 20


class SvmCandidate(NamedTuple):
    """One grid point. `scale_index` is the row of `scales` that multiplies the features."""

    scale_index: int
    kernel: Kernel
    nu: float


class _MatrixKey(NamedTuple):
    """Identifies a kernel matrix, which candidates that differ only in `nu` share."""

    scale_index: int
    kernel: Kernel


def score_grid(
    train_points: Array,
    test_points: Array,
    scales: np.ndarray,
    candidates: Sequence[SvmCandidate],
    tol: float,
    backend: Backend,
) -> Iterator[tuple[list[int], Array]]:
    """Fit every candidate on `train_points`, and score `test_points`, in batches.

    Args:
        train_points: Shape (n, d).
        test_points: Shape (m, d).
        scales: Per-feature factors, shape (scale_count, d). A factor of 0 drops the feature.
        candidates: The parameter combinations.
        tol: Stopping tolerance, as in `solve_one_class`.
        backend: Backend that holds the arrays.

    Yields:
        The b indices into `candidates` of one batch, and their anomaly scores (b, m).
    """
    xp = backend.xp
    indices_by_key: dict[_MatrixKey, list[int]] = {}
    for index, candidate in enumerate(candidates):
        key = _MatrixKey(candidate.scale_index, candidate.kernel)
        indices_by_key.setdefault(key, []).append(index)
    keys = sorted(indices_by_key, key=lambda key: (_get_kernel_family(key), key.scale_index))
    points = xp.concat([train_points, test_points])
    train_count = train_points.shape[0]
    batch_bytes = max(backend.block_bytes, _MIN_BATCH_BYTES)
    batch_size = max(batch_bytes // (8 * train_count * points.shape[0]), 1)
    for start in range(0, len(keys), batch_size):
        batch_keys = keys[start : start + batch_size]
        index_groups = [indices_by_key[key] for key in batch_keys]
        group_sizes = np.array([len(group) for group in index_groups])
        max_group_size = group_sizes.max()
        # A shorter group, as in a resumed sweep, is padded by repeating its values.
        nu_groups = [[candidates[index].nu for index in group] for group in index_groups]
        nu_values = np.stack([np.resize(group, max_group_size) for group in nu_groups])
        scores = _score_batch(points, train_count, scales, batch_keys, nu_values, tol, backend)
        unpadded_rows = np.flatnonzero(np.arange(max_group_size) < group_sizes[:, None])
        scores = take_rows(xp.reshape(scores, (nu_values.size, -1)), unpadded_rows)
        yield [index for group in index_groups for index in group], scores


def _get_kernel_family(key: _MatrixKey) -> tuple[str, int, float]:
    """Return the kernel's parameters other than `gamma`, the only one that can be batched."""
    return key.kernel.name, key.kernel.degree, key.kernel.coef0


def _score_batch(
    points: Array,
    train_count: int,
    scales: np.ndarray,
    keys: list[_MatrixKey],
    nu_values: np.ndarray,
    tol: float,
    backend: Backend,
) -> Array:
    """Return the scores (g, v, m) for g `keys` and `nu_values` (g, v).

    `points` holds `train_count` training points followed by the m test points.
    """
    xp = backend.xp
    points = backend.asarray(points, xp.float64)
    bytes_per_key = 8 * points.shape[0] * max(train_count, points.shape[1])
    key_chunks: list[list[_MatrixKey]] = []
    for _, family in groupby(keys, _get_kernel_family):
        family_keys = list(family)
        for chunk in backend.get_chunk_slices(len(family_keys), bytes_per_key, 4):
            key_chunks.append(family_keys[chunk])

    def compute_chunk_kernels(chunk_keys: list[_MatrixKey]) -> tuple[Kernel, Array, Array]:
        """Return the batched kernel, the training matrices and the test points' pairwise terms."""
        scale_indices, inverse_indices = np.unique(
            [key.scale_index for key in chunk_keys], return_inverse=True
        )
        feature_count = np.flatnonzero(scales[scale_indices].any(axis=0))[-1].item() + 1
        chunk_scales = scales[scale_indices, None, :feature_count]
        scaled_points = points[:, :feature_count] * backend.asarray(chunk_scales)
        gammas = backend.asarray(np.array([[[key.kernel.gamma]] for key in chunk_keys]))
        kernel = replace(chunk_keys[0].kernel, gamma=gammas)
        pairwise_terms = kernel.compute_pairwise_terms(
            scaled_points, scaled_points[:, :train_count, :], backend
        )
        pairwise_terms = xp.take(pairwise_terms, backend.asarray(inverse_indices), axis=0)
        train_matrices = kernel.evaluate(pairwise_terms[:, :train_count, :], backend)
        return kernel, train_matrices, pairwise_terms[:, train_count:, :]

    chunk_results = backend.map(compute_chunk_kernels, key_chunks)
    kernels, train_matrices, test_terms = zip(*chunk_results, strict=True)
    duals = solve_one_class(xp.concat(train_matrices), nu_values, tol, backend)
    chunk_starts = [0, *accumulate(map(len, key_chunks))]

    def score_chunk(index: int) -> Array:
        chunk_duals = duals[chunk_starts[index] : chunk_starts[index + 1], ...]
        return compute_anomaly_scores(kernels[index], test_terms[index], chunk_duals, backend)

    return xp.concat(backend.map(score_chunk, range(len(key_chunks))))
