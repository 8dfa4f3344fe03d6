"""The One-Class SVM (Schoelkopf et al., 2001), with libsvm's scaling of the dual coefficients."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpuad.backend import Array, Backend, get_backend, run_with_fallback
from gpuad.errors import SolverError
from gpuad.interfaces import register_serializable
from gpuad.memory import check_available_memory
from gpuad.numerics.kernels import Kernel

DEFAULT_TOL = 1e-6
# Above this many points, libsvm's kernel cache is faster than forming the full kernel matrix.
_MAX_KERNEL_MATRIX_POINTS = 1000
# libsvm's float32 cache cannot resolve a kernel whose range is below this fraction of its maximum.
_MIN_RELATIVE_RANGE_FLOAT32 = 0.05
_MIN_RELATIVE_RANGE_FLOAT64 = 1e-12
_FLOAT32_EPS = float(np.finfo(np.float32).eps)
# The rounding error of a recomputed density, relative to the densities' magnitude and range.
_DENSITY_ERROR = 1e-13
_DENSITY_RANGE_ERROR = 1e-7
# A smaller density is at risk of underflow.
_MIN_DENSITY = 1e-280
_FLAT_KERNEL_MESSAGE = (
    "The kernel matrix is flat: its values differ only by rounding error. "
    "Increase gamma, or scale the data."
)


@register_serializable("support-vectors")
@dataclass(frozen=True)
class OneClassSvmModel:
    """A fitted One-Class SVM.

    Attributes:
        kernel: The kernel function.
        vectors: Support vectors, shape (s, d).
        duals: Dual coefficients (s,). Without sample weights they lie in (0, 1] and sum to nu * n.
        offset: rho: the density on the decision boundary.
    """

    kernel: Kernel
    vectors: Array
    duals: Array
    offset: float

    def compute_density(self, points: Array, backend: Backend) -> Array:
        """Return scikit-learn's `score_samples` (m,) of `points` (m, d): higher is more normal."""
        return self.kernel.multiply(points, self.vectors, self.duals, backend)

    def compute_anomaly_scores(self, points: Array, backend: Backend) -> Array:
        """Return the scores (m,) of `points` (m, d): higher is more anomalous."""
        pairwise_terms = self.kernel.compute_pairwise_terms(points, self.vectors, backend)
        scores = compute_anomaly_scores(self.kernel, pairwise_terms, self.duals[None, :], backend)
        return scores[0, :]


def fit_one_class(
    points: Array,
    kernel: Kernel,
    nu: float,
    tol: float,
    backend: Backend,
    sample_weight: np.ndarray | None = None,
) -> tuple[OneClassSvmModel, Array]:
    """Fit a One-Class SVM.

    Args:
        points: Training points, shape (n, d).
        kernel: The kernel function.
        nu: Upper bound on the fraction of training outliers, in (0, 1].
        tol: Stopping tolerance, relative to the range of the kernel's values.
        backend: Backend that runs the computation.
        sample_weight: Upper bound on each dual coefficient, shape (n,). None means 1 for all.

    Returns:
        The model, and the indices (s,) of its support vectors in `points`.

    Raises:
        SolverError: If the kernel matrix overflows or is constant up to rounding error, or if the
            solution fails the optimality check.
    """
    xp = backend.xp
    points = backend.asarray(points, xp.float64)
    kernel.warn_if_indefinite()
    point_count = points.shape[0]
    sample = points[:: max(point_count // 256, 1), :]
    kernel_range = 0.0
    kernel_magnitude = 0.0
    if (
        backend.solve_svm_from_points
        and point_count > _MAX_KERNEL_MATRIX_POINTS
        and sample_weight is None
        and kernel.name != "precomputed"
    ):
        sample_matrix = kernel(sample, sample, backend)
        kernel_range = float(xp.max(sample_matrix) - xp.min(sample_matrix))
        kernel_magnitude = float(xp.max(xp.abs(sample_matrix)))
    if kernel_range > _MIN_RELATIVE_RANGE_FLOAT32 * kernel_magnitude:
        solver_nu = max(nu, 0.5 / point_count)  # a smaller nu only scales the duals down
        duals, gradient = _solve_from_points(
            points, kernel, solver_nu, tol, kernel_range, kernel_magnitude, backend
        )
        duals = duals * (nu / solver_nu)
        gradient = gradient * (nu / solver_nu)
    else:
        duals, gradient = _solve_from_kernel_matrix(points, kernel, nu, tol, sample_weight, backend)
    host_duals, host_gradient = backend.to_numpy(xp.stack([duals, gradient]))
    support_indices = backend.asarray(np.flatnonzero(host_duals))
    model = OneClassSvmModel(
        kernel,
        vectors=xp.take(points, support_indices, axis=0),
        duals=xp.take(duals, support_indices),
        offset=_compute_offset(host_duals, host_gradient, sample_weight),
    )
    return model, support_indices


def _solve_from_kernel_matrix(
    points: Array,
    kernel: Kernel,
    nu: float,
    tol: float,
    sample_weight: np.ndarray | None,
    backend: Backend,
) -> tuple[Array, Array]:
    """Return the duals (n,) and the objective's gradient (n,), using the full kernel matrix."""
    xp = backend.xp
    point_count = points.shape[0]
    if not backend.is_gpu:
        check_available_memory(
            f"The kernel matrix of {point_count} points",
            32 * point_count**2,
            "Use a larger gamma, or fewer points.",
        )
    matrix = kernel(points, points, backend)
    if kernel.name == "rbf" and bool(xp.all(matrix == 1) & xp.any(points != points[:1, :])):
        raise SolverError(_FLAT_KERNEL_MESSAGE)
    if sample_weight is None:
        duals = solve_one_class(matrix[None, ...], np.array([[nu]]), tol, backend)[0, 0, :]
    else:
        duals = backend.asarray(_solve_weighted(backend.to_numpy(matrix), nu, tol, sample_weight))
    return duals, matrix @ duals


def solve_one_class(matrices: Array, nu_values: np.ndarray, tol: float, backend: Backend) -> Array:
    """Solve a batch of dual problems, and verify each solution.

    Args:
        matrices: Kernel matrices, shape (g, n, n).
        nu_values: The v values of nu for each matrix, shape (g, v).
        tol: Stopping tolerance, relative to the range of each matrix. The solution does not depend
            on that range, which a small gamma makes so narrow that any feasible point would meet
            an absolute tolerance.
        backend: Backend that holds the arrays.

    Returns:
        Dual coefficients, shape (g, v, n).
    """
    matrices = _scale_to_unit_range(matrices, backend)
    # Below nu = 1/n, nu only scales the duals down, and they would fall below the tolerance.
    solver_nu_values = np.maximum(nu_values, 0.5 / matrices.shape[1])

    def solve_and_check(kernel_matrices: Array, solver_backend: Backend) -> Array:
        duals = solver_backend.solve_svms(kernel_matrices, solver_nu_values, tol)
        gradient = duals @ kernel_matrices
        _check_optimality(duals, gradient, solver_nu_values, tol, _FLOAT32_EPS, solver_backend)
        return duals

    def solve_on_device() -> Array:
        return solve_and_check(matrices, backend)

    def solve_on_host() -> Array:
        return backend.asarray(solve_and_check(backend.to_numpy(matrices), get_backend("cpu")))

    duals = run_with_fallback("The SVM's kernel", solve_on_device, solve_on_host, backend)
    return backend.asarray((nu_values / solver_nu_values)[:, :, None]) * duals


def _scale_to_unit_range(matrices: Array, backend: Backend) -> Array:
    """Return a copy of `matrices` (g, n, n) with each one min-max scaled to [0, 1]."""
    xp = backend.xp
    minima = xp.min(matrices, axis=(1, 2), keepdims=True)
    ranges = xp.max(matrices, axis=(1, 2), keepdims=True) - minima
    host_ranges, host_minima = backend.to_numpy(xp.stack([ranges, minima]))
    if not np.isfinite(host_ranges).all():
        raise SolverError(
            "The kernel's values overflow float64. Decrease gamma or degree, or scale the data."
        )
    min_ranges = _MIN_RELATIVE_RANGE_FLOAT64 * np.abs(host_minima)
    if np.any((host_ranges > 0) & (host_ranges < min_ranges)):
        raise SolverError(_FLAT_KERNEL_MESSAGE)
    matrices = matrices - minima
    matrices /= xp.where(ranges > 0, ranges, 1.0)
    return matrices


def _solve_weighted(
    matrix: np.ndarray, nu: float, tol: float, sample_weight: np.ndarray
) -> np.ndarray:
    """Return the duals (n,), each between 0 and its `sample_weight`."""
    cpu_backend = get_backend("cpu")
    assert cpu_backend.solve_svm_from_points
    active_indices = np.flatnonzero(sample_weight)
    active_weights = sample_weight[active_indices]
    matrix = matrix[np.ix_(active_indices, active_indices)]
    matrix = _scale_to_unit_range(matrix[None], cpu_backend)[0]
    upper_bounds = active_weights / active_weights.mean()
    tol = tol * min(nu * len(active_indices), 1.0)
    active_duals = cpu_backend.solve_svm_from_points(
        matrix, nu, tol, upper_bounds, kernel="precomputed"
    )
    gradient = active_duals @ matrix
    nu_values = np.array([nu])
    _check_optimality(
        active_duals[None], gradient[None], nu_values, tol, _FLOAT32_EPS, cpu_backend, upper_bounds
    )
    duals = np.zeros(len(sample_weight))
    # Dividing first keeps a dual that is at its upper bound exactly equal to its weight.
    duals[active_indices] = active_duals / upper_bounds * active_weights
    return duals


def _solve_from_points(
    points: Array,
    kernel: Kernel,
    nu: float,
    tol: float,
    kernel_range: float,
    kernel_magnitude: float,
    backend: Backend,
) -> tuple[Array, Array]:
    """Return the duals (n,) and the objective's gradient (n,), without an (n, n) matrix.

    `kernel_range` is max - min of the kernel's values, and `kernel_magnitude` is max |value|.
    """
    assert backend.solve_svm_from_points
    xp = backend.xp
    # libsvm expands the squared distance, which suffers cancellation far from the origin.
    solver_points = points - xp.mean(points, axis=0) if kernel.name == "rbf" else points
    duals = backend.solve_svm_from_points(
        solver_points,
        nu,
        tol * kernel_range * min(nu * points.shape[0], 1.0),
        kernel=kernel.name,
        gamma=kernel.gamma,
        degree=kernel.degree,
        coef0=kernel.coef0,
    )
    gradient = kernel.multiply(points, points[duals > 0], duals[duals > 0], backend)
    kernel_error = _FLOAT32_EPS * max(kernel_magnitude / kernel_range, 1.0)
    _check_optimality(
        duals[None, :], gradient[None, :] / kernel_range, np.array([nu]), tol, kernel_error, backend
    )
    return duals, gradient


def _check_optimality(
    duals: Array,
    gradient: Array,
    nu_values: np.ndarray,
    tol: float,
    kernel_error: float,
    backend: Backend,
    upper_bounds: Array = 1.0,
) -> None:
    """Raise `SolverError` unless each row of `duals` is feasible and meets the KKT conditions.

    They hold if no pair of duals can still decrease the objective. `kernel_error` is the solver's
    rounding error in one kernel value; libsvm caches them in float32.
    """
    xp = backend.xp
    expected_sums = nu_values * duals.shape[-1]
    max_decreasable_gradient = xp.max(xp.where(duals > 0, gradient, -xp.inf), axis=-1)
    min_increasable_gradient = xp.min(xp.where(duals < upper_bounds, gradient, xp.inf), axis=-1)
    statistics = [
        max_decreasable_gradient - min_increasable_gradient,
        xp.sum(duals, axis=-1),
        xp.max(xp.abs(duals / upper_bounds - 0.5), axis=-1),
    ]
    kkt_violation, dual_sums, max_midpoint_distance = backend.to_numpy(xp.stack(statistics))
    is_optimal = kkt_violation <= 2 * (tol + kernel_error * expected_sums)
    has_expected_sum = np.abs(dual_sums - expected_sums) <= 1e-6 * expected_sums
    is_within_bounds = max_midpoint_distance <= 0.5
    is_valid = is_optimal & has_expected_sum & is_within_bounds
    if not np.all(is_valid):
        failed_nu = nu_values.flat[np.argmin(is_valid)]
        raise SolverError(
            f"The One-Class SVM's solution for nu={failed_nu:g} failed its optimality check. "
            "Try a larger tol, another gamma, or another backend."
        )


def _compute_offset(
    duals: np.ndarray, gradient: np.ndarray, sample_weight: np.ndarray | None
) -> float:
    """Return rho, such that only points whose dual is at its upper bound lie below it.

    Those are at most `nu` of the points. The free support vectors lie on the boundary only up to
    the solver's tolerance, so libsvm's rho, their mean density, makes half of them outliers too.
    """
    if sample_weight is not None:
        is_active = sample_weight > 0
        duals = duals[is_active] / sample_weight[is_active]
        gradient = gradient[is_active]
    is_bounded = duals >= 1
    offset = gradient[~is_bounded].min(initial=gradient.max())
    if np.all(is_bounded | (duals == 0)):  # No support vector is free, so any rho between fits.
        offset = min((gradient[is_bounded].max() + offset) / 2, offset)
    margin = _DENSITY_ERROR * np.abs(gradient).max() + _DENSITY_RANGE_ERROR * np.ptp(gradient)
    return float(offset - margin)


def compute_anomaly_scores(
    kernel: Kernel, pairwise_terms: Array, duals: Array, backend: Backend
) -> Array:
    """Score m points under v models that share a kernel and n training points.

    Args:
        kernel: The kernel function.
        pairwise_terms: Result of `kernel.compute_pairwise_terms`, shape (..., m, n).
        duals: Dual coefficients, shape (..., v, n).
        backend: Backend that holds the arrays.

    Returns:
        Scores (..., v, m); higher is more anomalous. For the RBF kernel they are the negative log
        density, which still ranks points whose density underflows to 0.
    """
    xp = backend.xp
    model_count = duals.shape[-2]
    weights = duals / xp.sum(duals, axis=-1, keepdims=True)
    if kernel.name != "rbf":
        return -(weights @ kernel.evaluate(pairwise_terms, backend).mT)
    is_support_vector = xp.any(weights > 0, axis=-2, keepdims=True)
    exponents = xp.where(is_support_vector, kernel.gamma * pairwise_terms, xp.inf)
    min_exponents = xp.min(exponents, axis=-1, keepdims=True)
    density = weights @ xp.exp(min_exponents - exponents).mT
    if model_count == 1 or float(xp.min(density)) >= _MIN_DENSITY:
        return min_exponents.mT - xp.log(density)
    # The density underflowed, because a point's nearest support vector belongs to another model.
    # Moving the models to a batch axis gives each one its own `min_exponents`.
    unit_kernel = replace(kernel, gamma=1.0)
    batched_exponents = exponents[..., None, :, :]
    score_chunks = []
    for models in backend.get_chunk_slices(model_count, 8 * math.prod(batched_exponents.shape)):
        batched_duals = duals[..., models, None, :]
        scores = compute_anomaly_scores(unit_kernel, batched_exponents, batched_duals, backend)
        score_chunks.append(scores[..., 0, :])
    return xp.concat(score_chunks, axis=-2)


def compute_leave_one_out_scores(
    model: OneClassSvmModel, pairwise_terms: Array, is_excluded: Array, backend: Backend
) -> Array:
    """Score each of m points with some support vectors excluded.

    The remaining duals are renormalized rather than refitted, which biases the scores upwards.

    Args:
        model: The fitted SVM, with s support vectors.
        pairwise_terms: `Kernel.compute_pairwise_terms` of the points and the support vectors, shape
            (m, s).
        is_excluded: Boolean mask, shape (m, s). A row that would exclude all is ignored.
        backend: Backend that holds the arrays.

    Returns:
        Scores (m,), on the scale of `compute_anomaly_scores`.
    """
    xp = backend.xp
    kernel = model.kernel
    is_excluded = is_excluded & ~xp.all(is_excluded, axis=1, keepdims=True)
    duals = xp.where(is_excluded, 0.0, model.duals)
    weights = duals / xp.sum(duals, axis=1, keepdims=True)
    if kernel.name != "rbf":
        return -xp.vecdot(weights, kernel.evaluate(pairwise_terms, backend))
    squared_distances = xp.where(is_excluded, xp.inf, pairwise_terms)
    min_squared_distances = xp.min(squared_distances, axis=1)
    kernel_values = kernel.evaluate(squared_distances - min_squared_distances[:, None], backend)
    density = xp.vecdot(weights, kernel_values)
    return kernel.gamma * min_squared_distances - xp.log(density)
