"""The One-Class SVM solver and its anomaly scores, compared with libsvm and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from sklearn.svm import OneClassSVM

from gpuad.backend import get_backend
from gpuad.errors import SolverError
from gpuad.numerics import one_class
from gpuad.numerics.kernels import Kernel
from gpuad.numerics.one_class import compute_anomaly_scores, fit_one_class

KERNEL_NAMES = ["rbf", "poly", "linear"]


def assert_matches_libsvm(points, kernel, nu, backend):
    """Assert that density and offset match libsvm's to 0.1% of the density's range."""
    expected_svm = OneClassSVM(
        kernel=kernel.name, gamma=kernel.gamma, coef0=kernel.coef0, nu=nu, tol=1e-10
    ).fit(points)
    model, _ = fit_one_class(points, kernel, nu, 1e-6, backend)
    queries = points + 0.3
    expected_density = expected_svm.score_samples(queries)
    tolerance = 1e-3 * np.ptp(expected_density)
    density = backend.to_numpy(model.compute_density(queries, backend))
    assert_allclose(density, expected_density, atol=tolerance)
    assert model.offset == pytest.approx(expected_svm.offset_[0], abs=tolerance)


@pytest.mark.parametrize("seed", range(30))
def test_random_problems_match_libsvm(backend, seed):
    rng = np.random.default_rng(seed)
    point_count = rng.integers(5, 70)
    feature_count = rng.integers(2, 12)
    points = rng.normal(2, 1, (point_count, feature_count))
    duplicate_count = rng.integers(0, 4)
    points = np.concatenate([points, points[:duplicate_count]])
    gamma = 10 ** rng.uniform(-3, -0.5)
    nu = 10 ** rng.uniform(-2.5, -0.05)
    kernel = Kernel(KERNEL_NAMES[seed % len(KERNEL_NAMES)], gamma, coef0=1.0)
    assert_matches_libsvm(points, kernel, nu, backend)


@pytest.mark.parametrize("kernel_name", KERNEL_NAMES)
def test_large_cpu_fit_does_not_form_kernel_matrix(kernel_name, monkeypatch):
    monkeypatch.setattr(one_class, "solve_one_class", None)
    points = np.random.default_rng(0).normal(2, 1, (1200, 4))
    assert_matches_libsvm(points, Kernel(kernel_name, 0.2), 0.1, get_backend("cpu"))


def test_support_vectors_are_stable_for_nearly_constant_kernel(backend):
    points = np.random.default_rng(0).normal(size=(50, 5))
    _, expected_indices = fit_one_class(points, Kernel("rbf", 1e-5), 0.1, 1e-6, backend)
    _, support_indices = fit_one_class(points, Kernel("rbf", 1e-9), 0.1, 1e-6, backend)
    assert list(backend.to_numpy(support_indices)) == list(backend.to_numpy(expected_indices))


@pytest.mark.parametrize("dual", [0.2, 0.0, np.nan], ids=["not optimal", "infeasible", "nan"])
def test_invalid_solution_raises_solver_error(backend, monkeypatch, dual):
    monkeypatch.setattr(
        backend, "solve_svms", lambda *_: backend.asarray(np.full((1, 1, 30), dual))
    )
    points = np.random.default_rng(0).normal(size=(30, 3))
    with pytest.raises(SolverError, match="optimality"):
        fit_one_class(points, Kernel("rbf", 0.1), 0.2, 1e-6, backend)


def test_batched_scores_match_logsumexp_when_density_underflows(backend):
    squared_distances = np.array([[1.0, 5000, 9000], [7000, 8000, 6000], [9000, 3, 4]])
    duals = np.array([[0.0, 0.5, 0.5], [1.0, 0, 0]])
    scores = compute_anomaly_scores(
        Kernel("rbf", 1), backend.asarray(squared_distances), backend.asarray(duals), backend
    )
    expected = [-logsumexp(-squared_distances, b=model_duals, axis=1) for model_duals in duals]
    assert_allclose(backend.to_numpy(scores), expected)
