"""Leave-one-out PCA for every training point, at the cost of a few small matrix products.

In the full fit's basis, removing a point y changes the scatter matrix diag(L) to
M = diag(L) - c y y'. By interlacing, M's k largest eigenvalues are those above L[k], whichever
point is removed. So the projection onto k components is a step function of M. A steep rational
approximation of that step is a sum of resolvents (M - z)^-1, which the Sherman-Morrison formula
gives for all points at once.
"""

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.numerics.spectrum import Spectrum, compute_rank
from gpuad.numerics.standardize import Scaling, get_column_chunks

# The order p of the step x^p / (1 + x^p), with x = eigenvalue / L[k]. Its transition spans about
# 3% of x.
_FILTER_ORDER = 128
# A prime, so that the sample covers every channel and column of an image.
_COLUMN_STRIDE = 7
_MAX_UNSAMPLED_COLUMNS = 4096
# Bounds the correction for a feature whose variance is nearly all due to one point.
_MAX_VARIANCE_FRACTION = 0.75


class LeaveOneOut:
    """The n PCA fits that each omit one training point.

    Args:
        gram_spectrum: Full spectrum of the centered Gram or kernel matrix (n, n).
        component_count: Number of components, k, that each fit keeps.
        backend: Backend that holds the arrays.
    """

    def __init__(self, gram_spectrum: Spectrum, component_count: int, backend: Backend) -> None:
        xp = backend.xp
        rank = compute_rank(gram_spectrum.values)
        eigenvalues = gram_spectrum.values[:rank]
        self._backend = backend
        self._eigenvalues = backend.asarray(np.maximum(eigenvalues, eigenvalues[-1]))
        self._points = gram_spectrum.vectors[:, :rank] * xp.sqrt(self._eigenvalues)
        sample_count = self._points.shape[0]
        # c: converts a deviation from the mean of all points to one from the mean of the others.
        self._mean_correction = sample_count / (sample_count - 1)
        deviations = self._mean_correction * self._points
        inner_products = xp.vecdot(self._points, deviations)[:, None]
        # Each point's M times its deviation.
        self._scatter_products = (
            self._eigenvalues * deviations - self._mean_correction * inner_products * self._points
        )

        if component_count < rank:
            # A step centered on L[k] would keep half of that component, which one point of many
            # barely changes. So move it up by the width of its transition, within the gap.
            first_dropped = eigenvalues[component_count]
            gap_ratio = eigenvalues[component_count - 1] / first_dropped
            cutoff = first_dropped * min(np.sqrt(gap_ratio), 1.04)
        else:
            cutoff = eigenvalues[-1] / 2
        # The poles are conjugate pairs, so only those in the upper half-plane are needed.
        angles = np.pi * (2 * np.arange(_FILTER_ORDER // 2) + 1) / _FILTER_ORDER
        self._poles = backend.asarray(cutoff * np.exp(1j * angles))
        self._resolvents = 1 / (self._eigenvalues[:, None] - self._poles)
        # Unlike torch's `@`, `xp.matmul` promotes a real operand to complex.
        self._update_gains = self._mean_correction / (
            1 - self._mean_correction * xp.matmul(self._points**2, self._resolvents)
        )

    def _project_deviations(self, power: int) -> Array:
        """Project each deviation onto its fit's components, divided by `eigenvalue**power`.

        The result has shape (n, rank).
        """
        pole_weights = self._poles**-power * (2 / _FILTER_ORDER)
        update_coefficients = (
            self._update_gains
            * self._backend.xp.matmul(self._points * self._scatter_products, self._resolvents)
            * pole_weights
        )
        diagonal_term = self._scatter_products * (self._resolvents @ pole_weights)
        return self._backend.xp.real(
            diagonal_term + self._points * (update_coefficients @ self._resolvents.T)
        )

    def compute_residual_weights(self) -> Array:
        """Return W (n, n) such that `W @ centered_data` holds the leave-one-out residuals."""
        residuals = self._mean_correction * self._points - self._project_deviations(0)
        return (residuals / self._eigenvalues) @ self._points.T

    def compute_embedding_products(self, whiten: bool) -> tuple[Array, Array]:
        """Compute inner products of each point's embedding under the fit that omits it.

        Args:
            whiten: Whether the embeddings are scaled to unit variance.

        Returns:
            The squared norms (n,), and the inner products (n, n) with the training embeddings.
        """
        xp = self._backend.xp
        power = 1 if whiten else 0
        scale = self._points.shape[0] - 1 if whiten else 1
        squared_norms = xp.vecdot(self._project_deviations(power + 1), self._scatter_products)
        squared_norms = scale * squared_norms
        inner_products = scale * (self._project_deviations(power) @ self._points.T)
        return squared_norms, inner_products

    def correct_scaling(self, data: Array, scaling: Scaling) -> None:
        """Correct in place, to first order, for each point's contribution to `scaling.scale`.

        A point increases the standard deviation of exactly those features in which it is an
        outlier, which masks them. Without the point they have more weight, and its residual in
        them leaks into its embedding. `data` (n, d) is the unscaled training data.
        """
        backend = self._backend
        xp = backend.xp
        sample_count, feature_count = data.shape
        stride = _COLUMN_STRIDE if feature_count > _MAX_UNSAMPLED_COLUMNS else 1
        sampled_data = data[:, ::stride]
        sampled_scale = None if scaling.scale is None else scaling.scale[::stride]
        sampled_scaling = Scaling(scaling.mean[::stride], sampled_scale)
        residual_weights = xp.astype(self.compute_residual_weights(), scaling.mean.dtype)

        def compute_chunk_correction(columns: slice) -> Array:
            chunk = sampled_scaling.apply(sampled_data, backend, columns)
            variance_fractions = chunk**2 / (sample_count - 1)
            # Without a point, the inverse variance grows by this fraction.
            gains = variance_fractions / (
                1 - xp.minimum(variance_fractions, _MAX_VARIANCE_FRACTION)
            )
            return (gains * (residual_weights @ chunk)) @ chunk.T

        column_chunks = get_column_chunks(sampled_data, backend)
        correction = backend.sum_chunks(compute_chunk_correction, column_chunks)
        off_diagonal = 1 - xp.eye(sample_count, dtype=xp.float64, device=backend.device)
        correction *= off_diagonal * (feature_count / sampled_data.shape[1])
        correction -= off_diagonal * xp.sum(correction, axis=1, keepdims=True) / (sample_count - 1)
        self._scatter_products = self._scatter_products + correction @ self._points
