"""Numerical edge cases of the estimators: rounding error, approximations and extreme parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.svm import OneClassSVM

import gpuad
from gpuad.errors import SolverError

POINTS = np.random.default_rng(0).normal(size=(1001, 5))


def test_small_float32_components_are_preserved(backend):
    rotation = np.linalg.qr(POINTS[:5])[0]
    points = (POINTS * [1, 1e-1, 1e-2, 1e-4, 1e-5] @ rotation).astype(np.float32)
    expected = np.linalg.svd(points - points.mean(axis=0, dtype=float), compute_uv=False)
    assert_allclose(gpuad.PCA(backend=backend.name).fit(points).singular_values_, expected, 1e-3)


@pytest.mark.parametrize("whiten", [False, True])
def test_randomized_variances_match_the_embedding_covariance(backend, whiten):
    pca = gpuad.PCA(5, svd_solver="randomized", whiten=whiten, backend=backend.name)
    embeddings = pca.fit_transform(np.random.default_rng(1).normal(size=(300, 200)))
    expected_variances = np.ones(5) if whiten else pca.explained_variance_
    assert_allclose(np.cov(embeddings.T), np.diag(expected_variances), atol=1e-9)


@pytest.mark.parametrize("gamma", [1e-4, 1e-7, 1e-10])
def test_nearly_constant_kernel_matches_sklearn_on_many_samples(gamma):
    shifted_kernel = np.expm1(-gamma * cdist(POINTS, POINTS, "sqeuclidean")) / gamma
    reference = OneClassSVM(kernel="precomputed", nu=0.1, tol=1e-7).fit(shifted_kernel)
    decision_values = gpuad.OneClassSVM(nu=0.1, gamma=gamma).fit(POINTS).decision_function(POINTS)
    expected = reference.decision_function(shifted_kernel)
    assert_allclose(decision_values / gamma, expected, atol=1e-3 * np.ptp(expected))


@pytest.mark.parametrize("gamma", [1e-15, 1e-30])
def test_kernel_constant_up_to_rounding_error_raises(gamma):
    with pytest.raises(SolverError, match="flat"):
        gpuad.OneClassSVM(gamma=gamma).fit(POINTS[:50])


@pytest.mark.parametrize("sample_count", [100, 1001])
@pytest.mark.parametrize("nu", [1e-9, 1e-20])
def test_tiny_nu_only_scales_the_decision_function(sample_count, nu):
    reference = OneClassSVM(nu=0.5 / sample_count, tol=1e-9).fit(POINTS[:sample_count])
    expected = reference.decision_function(2 * POINTS)
    decision_values = (
        gpuad.OneClassSVM(nu=nu).fit(POINTS[:sample_count]).decision_function(2 * POINTS)
    )
    assert_allclose(
        decision_values * 0.5 / sample_count / nu, expected, atol=1e-3 * np.ptp(expected)
    )


@pytest.mark.parametrize("estimator_class", [gpuad.KernelPCA, gpuad.OneClassSVM])
def test_indefinite_kernel_logs_a_warning(estimator_class, caplog):
    estimator_class(kernel="poly", degree=2, gamma=1, coef0=-5).fit(POINTS[:12])
    assert "indefinite" in caplog.text


def test_float32_variance_fraction_emits_no_warning():
    assert gpuad.PCA(np.float32(0.9)).fit(POINTS).n_components_ == 5
