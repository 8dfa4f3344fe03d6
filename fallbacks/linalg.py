"""Linear algebra for which NumPy or SciPy is faster than the array API implementation."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Smaller triangular matrices are inverted directly, which ends the recursion.
_MIN_BLOCK_INVERSION_ORDER = 16
# Lanczos iteration is tried if the matrix order is at least this many times the eigenpair count.
_MIN_LANCZOS_ORDER_RATIO = 40
_MAX_LANCZOS_RESTARTS = 30


def compute_squared_column_norms(matrix: NDArray[Any]) -> NDArray[Any]:
    """Return the squared L2 norm of each column of an (n, d) `matrix`, shape (d,)."""
    squared_norms: NDArray[Any] = np.einsum("ij,ij->j", matrix, matrix)
    return squared_norms


def select_top_k(values: NDArray[Any], k: int) -> NDArray[Any]:
    """Return the `k` largest entries of each row of (n, m) `values`, unsorted, shape (n, k)."""
    return np.partition(values, -k, axis=1)[:, -k:]


def select_k_center_greedy(
    pairwise_distances: NDArray[Any], min_distances: NDArray[Any], center_count: int
) -> NDArray[np.int64]:
    """Select centers by farthest-first traversal.

    Args:
        pairwise_distances: Distances between the candidates, shape (n, n).
        min_distances: Each candidate's distance to its nearest existing center, shape (n,).
        center_count: Number of candidates to select.

    Returns:
        Candidate indices in order of selection, shape (center_count,).
    """
    min_distances = min_distances.copy()
    center_indices = np.empty(center_count, np.int64)
    for step in range(center_count):
        farthest_index = min_distances.argmax()
        center_indices[step] = farthest_index
        np.minimum(min_distances, pairwise_distances[farthest_index], out=min_distances)
        min_distances[farthest_index] = -np.inf
    return center_indices


def compute_inverse_factor(matrices: NDArray[Any]) -> NDArray[Any]:
    """Return `inv(cholesky(A)).T` for each of the positive definite `matrices`, shape (b, d, d)."""
    return _invert_lower_triangular(np.linalg.cholesky(matrices)).mT


def _invert_lower_triangular(lower: NDArray[Any]) -> NDArray[Any]:
    """Invert (b, d, d) matrices by recursive 2 x 2 block inversion.

    The work is then batched matrix products, whereas `np.linalg.inv` would factorize each matrix.
    """
    order = lower.shape[-1]
    if order < _MIN_BLOCK_INVERSION_ORDER:
        return np.linalg.inv(lower)
    half = order // 2
    top_inverse = _invert_lower_triangular(lower[:, :half, :half])
    bottom_inverse = _invert_lower_triangular(lower[:, half:, half:])
    inverse = np.zeros_like(lower)
    inverse[:, :half, :half] = top_inverse
    inverse[:, half:, half:] = bottom_inverse
    inverse[:, half:, :half] = -bottom_inverse @ lower[:, half:, :half] @ top_inverse
    return inverse


def compute_leading_eigh(
    matrix: NDArray[Any], eigenpair_count: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Compute the largest eigenpairs of a symmetric matrix, to machine precision.

    It uses Lanczos iteration if few eigenpairs are requested and it converges quickly, and LAPACK
    otherwise.

    Args:
        matrix: Symmetric matrix, shape (n, n).
        eigenpair_count: Minimum number of eigenpairs to return.

    Returns:
        Eigenvalues in increasing order, shape (k,), and eigenvectors, shape (n, k), where k is
        `eigenpair_count` or n.
    """
    from scipy.linalg import eigh
    from scipy.sparse.linalg import ArpackError, eigsh

    order = len(matrix)
    if _MIN_LANCZOS_ORDER_RATIO * eigenpair_count <= order:
        with suppress(ArpackError):
            initial_vector = np.random.default_rng(0).uniform(-1, 1, order)
            eigenvalues, eigenvectors = eigsh(
                matrix,
                eigenpair_count,
                which="LA",
                v0=initial_vector,
                maxiter=_MAX_LANCZOS_RESTARTS,
            )
            return eigenvalues, eigenvectors
    eigenvalues, eigenvectors = eigh(matrix, subset_by_index=(order - eigenpair_count, order - 1))
    # LAPACK's subset driver can return too few eigenpairs if eigenvalues are repeated.
    if len(eigenvalues) != eigenpair_count:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvalues, eigenvectors
