"""Eigenpairs of a Gram or covariance matrix: ordering, numerical rank and component count."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gpuad.backend import Array, Backend


class Spectrum(NamedTuple):
    """The eigendecomposition of a symmetric (n, n) matrix.

    Attributes:
        values: Eigenvalues (k,) in descending order, on the host. An eigenvalue that is
            indistinguishable from rounding error is exactly 0.
        vectors: Eigenvectors in columns, shape (n, k), on the device.
        trace: Trace of the matrix.
    """

    values: np.ndarray
    vectors: Array
    trace: float


def compute_spectrum(
    matrix: Array, product_dtype: Any, backend: Backend, leading_count: int | None = None
) -> Spectrum:
    """Compute the eigendecomposition of a Gram or covariance matrix.

    Args:
        matrix: Symmetric float64 matrix, shape (n, n).
        product_dtype: Dtype in which its entries were computed, which sets the noise floor.
        backend: Backend that holds the arrays.
        leading_count: If provided, the eigenpairs after this many may be omitted.
    """
    xp = backend.xp
    if leading_count:
        eigenvalues, eigenvectors = backend.compute_leading_eigh(matrix, leading_count)
    else:
        eigenvalues, eigenvectors = backend.eigh(matrix)
    eigenvalues = xp.flip(eigenvalues)
    eigenvectors = xp.flip(eigenvectors, axis=1)
    # The error of entry (i, j) is about eps * sqrt(m_ii * m_jj). Bounding it per eigenvector
    # preserves a low-variance component when another feature has a far larger scale.
    error_scale = xp.sqrt(xp.abs(xp.linalg.diagonal(matrix))) @ xp.abs(eigenvectors)
    noise_floor = float(xp.finfo(product_dtype).eps) * error_scale**2
    noise_floor += float(np.finfo(np.float64).eps) * matrix.shape[0] * eigenvalues[0]
    trace = xp.reshape(xp.linalg.trace(matrix), (1,))
    eigenvalues = xp.where(eigenvalues > noise_floor, eigenvalues, 0 * noise_floor)
    eigenvalues_and_trace = backend.to_numpy(xp.concat([eigenvalues, trace]))
    return Spectrum(eigenvalues_and_trace[:-1], eigenvectors, float(eigenvalues_and_trace[-1]))


def count_components(
    eigenvalues: np.ndarray, n_components: float | None, total_variance: float
) -> int:
    """Resolve `n_components` to a number of leading components.

    Args:
        eigenvalues: In descending order, shape (k,).
        n_components: Component count (int), fraction of `total_variance` (float), or None for all.
        total_variance: Sum of all eigenvalues, including any that `eigenvalues` omits.
    """
    if n_components is None:
        return len(eigenvalues)
    if isinstance(n_components, Integral):
        return min(int(n_components), len(eigenvalues))
    target_variance = n_components * total_variance
    required_count = int(np.searchsorted(np.cumsum(eigenvalues), target_variance, side="right")) + 1
    return min(required_count, max(compute_rank(eigenvalues), 1))


def compute_rank(eigenvalues: np.ndarray) -> int:
    """Return the number of components up to and including the last nonzero eigenvalue."""
    return int(np.flatnonzero(eigenvalues).max(initial=-1)) + 1


def compute_inverse_sqrt(eigenvalues: np.ndarray) -> np.ndarray:
    """Return `1 / sqrt(eigenvalues)`, with 0 for a null component, whose direction is undefined."""
    reciprocals = np.divide(1, eigenvalues, out=np.zeros(len(eigenvalues)), where=eigenvalues > 0)
    inverse_roots: np.ndarray = np.sqrt(reciprocals)
    return inverse_roots


def whiten_embeddings(embeddings: Array, variances: Array, backend: Backend) -> Array:
    """Scale `embeddings` (n, k) to unit variance, and to 0 where `variances` (k,) is 0."""
    xp = backend.xp
    standard_deviations = xp.sqrt(xp.where(variances > 0, variances, xp.inf))
    return embeddings / xp.astype(standard_deviations, embeddings.dtype)


def center_gram_matrix(matrix: Array, backend: Backend) -> Array:
    """Double-center a Gram or kernel `matrix` (n, n), as if its points had zero mean."""
    column_means = backend.xp.mean(matrix, axis=0)
    return matrix - column_means[None, :] - (column_means - backend.xp.mean(column_means))[:, None]


def compute_sign_flips(vectors: Array, backend: Backend) -> Array:
    """Return the sign that makes each row's largest-magnitude entry positive, as scikit-learn."""
    xp = backend.xp
    is_negative = -xp.min(vectors, axis=1) > xp.max(vectors, axis=1)
    return 1 - 2 * xp.astype(is_negative, vectors.dtype)
