"""Kernel PCA (Schoelkopf, Smola and Mueller, 1998)."""

from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.interfaces import register_serializable
from gpuad.numerics.kernels import Kernel
from gpuad.numerics.spectrum import (
    Spectrum,
    center_gram_matrix,
    compute_inverse_sqrt,
    compute_rank,
    compute_sign_flips,
    compute_spectrum,
    count_components,
)


@register_serializable("kernel-subspace")
@dataclass(frozen=True)
class KernelSubspace:
    """A fitted kernel PCA. The embedding of x is `kernel(x, points) @ weights - offset`.

    Attributes:
        kernel: The kernel function.
        points: Training points, shape (n, d).
        weights: Shape (n, k). With `offset`, it includes the centering in feature space.
        offset: Shape (k,).
        eigenvalues: Leading eigenvalues of the centered kernel matrix, shape (k,).
        trace: Sum of the eigenvalues that the fit computed.
    """

    kernel: Kernel
    points: Array
    weights: Array
    offset: Array
    eigenvalues: Array
    trace: float

    @property
    def count(self) -> int:
        """The number of components."""
        return int(self.weights.shape[1])

    def truncate(self, component_count: int) -> "KernelSubspace":
        """Return a copy with only the first `component_count` components."""
        return replace(
            self,
            weights=self.weights[:, :component_count],
            offset=self.offset[:component_count],
            eigenvalues=self.eigenvalues[:component_count],
        )

    @property
    def variances(self) -> Array:
        """The variance along each component, shape (k,)."""
        return self.eigenvalues / max(self.points.shape[0] - 1, 1)

    @property
    def total_variance(self) -> float:
        """The variance of the training points in feature space."""
        return float(self.trace / max(self.points.shape[0] - 1, 1))

    def project(self, data: Array, backend: Backend) -> Array:
        """Project `data` (m, d) to embeddings (m, k)."""
        return self.kernel.multiply(data, self.points, self.weights, backend) - self.offset


def fit_kernel_pca(
    points: Array, n_components: float | None, kernel: Kernel, backend: Backend, *, padded: bool
) -> tuple[KernelSubspace, Array, Spectrum]:
    """Fit kernel PCA.

    Args:
        points: Training points, shape (n, d).
        n_components: Component count (int), fraction of the variance (float), or None for all.
        kernel: The kernel function.
        backend: Backend that runs the computation.
        padded: Whether to keep null components, as the `KernelPCA` estimator does. That needs only
            the leading eigenpairs, so the spectrum and its trace may stop at `n_components`.

    Returns:
        The subspace, the embeddings (n, k) of `points`, and the centered kernel matrix's spectrum.
    """
    xp = backend.xp
    kernel.warn_if_indefinite()
    kernel_matrix = kernel(points, points, backend)
    leading_count = int(n_components) if padded and isinstance(n_components, Integral) else None
    eigenvalues, eigenvectors, _ = compute_spectrum(
        center_gram_matrix(kernel_matrix, backend), xp.float64, backend, leading_count
    )
    # The rounding error of centering scales with the kernel's magnitude, not with its range.
    max_magnitude = float(xp.max(xp.abs(kernel_matrix)))
    noise_floor = np.finfo(np.float64).eps * kernel_matrix.shape[0] * max_magnitude
    eigenvalues = np.where(eigenvalues > noise_floor, eigenvalues, 0)
    trace = float(eigenvalues.sum())
    spectrum = Spectrum(eigenvalues, eigenvectors, trace)

    component_count = count_components(eigenvalues, n_components, trace)
    if not padded or n_components is None:
        component_count = min(component_count, compute_rank(eigenvalues))
    eigenvalues = eigenvalues[:component_count]
    eigenvectors = eigenvectors[:, :component_count]
    if component_count:
        eigenvectors = eigenvectors * compute_sign_flips(eigenvectors.T, backend)
    inverse_roots = compute_inverse_sqrt(eigenvalues)
    weights = (eigenvectors - xp.mean(eigenvectors, axis=0)) * backend.asarray(inverse_roots)
    offset = xp.mean(kernel_matrix, axis=0) @ weights
    subspace = KernelSubspace(kernel, points, weights, offset, backend.asarray(eigenvalues), trace)
    embeddings = eigenvectors * backend.asarray(np.sqrt(eigenvalues))
    return subspace, embeddings, spectrum
