"""The GPU kernels. Without a GPU, the emulator runs their source on several Python threads."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.svm import OneClassSVM

from gpuad.backend import get_backend, kernel_launches
from gpuad.errors import BackendError, SolverError
from gpuad.numerics.coreset import select_coreset_indices
from gpuad.numerics.one_class import solve_one_class

RNG = np.random.default_rng(0)
POINT_SETS = {
    "fewer_than_thread_count": RNG.normal(size=(3, 2)),
    "not_multiple_of_block_size": RNG.normal(size=(37, 6)),
    "duplicates": np.tile(RNG.normal(size=(7, 3)), (3, 1)),
    "ties": np.indices((5, 5)).reshape(2, -1).T * 1.0,
    "identical": np.ones((10, 2)),
    "single_point": np.ones((1, 2)),
}


@pytest.fixture(params=[4, 8])
def threaded_backend(device, request):
    backend = get_backend(device)
    backend.block_threads = request.param
    return backend


def compute_rbf_matrices(points, gammas=(0.1, 2.0)):
    return np.stack([np.exp(-gamma * cdist(points, points, "sqeuclidean")) for gamma in gammas])


@pytest.mark.parametrize("point_set", POINT_SETS)
def test_smo_matches_libsvm(threaded_backend, point_set):
    matrices = compute_rbf_matrices(POINT_SETS[point_set])
    nus = np.array([[1e-4, 0.2, 0.9999], [0.5, 0.999, 0.01]])
    duals = solve_one_class(threaded_backend.asarray(matrices), nus, 1e-7, threaded_backend)
    duals = threaded_backend.to_numpy(duals)
    for (index, column), nu in np.ndenumerate(nus):
        matrix = matrices[index]
        dual_sum = nu * matrices.shape[1]
        svm = OneClassSVM(kernel="precomputed", nu=nu, tol=1e-10 * dual_sum).fit(matrix)
        # The duals of duplicate points are not unique, so compare the decision scores.
        scores = matrix @ duals[index, column]
        assert_allclose(scores, svm.score_samples(matrix), atol=1e-5 * dual_sum)


def test_k_center_greedy_matches_cpu_with_ties(threaded_backend):
    points = np.tile(POINT_SETS["ties"], (2, 1))[:-1]
    distances = cdist(points, points, "sqeuclidean").astype(np.float32)
    expected = get_backend("cpu").select_k_center_greedy(distances, distances[7], 30)
    actual = threaded_backend.select_k_center_greedy(
        threaded_backend.asarray(distances), threaded_backend.asarray(distances[7]), 30
    )
    assert_array_equal(threaded_backend.to_numpy(actual), expected)


@pytest.fixture
def kernel_device(device):
    """The device backend, or the stand-in where that is torch, which launches no kernel of ours."""
    return "strict" if device == "torch" else device


def solve_svms(backend):
    matrices = backend.asarray(compute_rbf_matrices(POINT_SETS["not_multiple_of_block_size"]))
    return backend.to_numpy(solve_one_class(matrices, np.full((2, 1), 0.3), 1e-7, backend))


def select_coreset(backend):
    points = backend.asarray(POINT_SETS["not_multiple_of_block_size"].astype(np.float32))
    return backend.to_numpy(select_coreset_indices(points, 9, backend))


def test_iteration_limit_raises_or_falls_back_to_cpu(kernel_device, monkeypatch, caplog):
    backend = get_backend(kernel_device)
    launch = backend.launch
    monkeypatch.setattr(backend, "launch", lambda *arguments: launch(*arguments[:-1], 2))
    with pytest.raises(SolverError, match="optimality"):
        solve_svms(backend)
    backend.allow_fallback = True
    assert_allclose(solve_svms(backend), solve_svms(get_backend("cpu")))
    assert "The SVM's kernel failed" in caplog.text


def test_smo_terminates_with_unreachable_tolerance(kernel_device, monkeypatch):
    monkeypatch.setattr(kernel_launches, "_MAX_SVM_STEPS", 0)
    backend = get_backend(kernel_device)
    matrices = compute_rbf_matrices(POINT_SETS["ties"])
    duals = backend.solve_svms(backend.asarray(matrices), np.full((2, 1), 0.3), -1.0)
    assert_allclose(backend.to_numpy(duals).sum(axis=2), 0.3 * 25)


@pytest.mark.parametrize("operation", [solve_svms, select_coreset])
def test_compilation_failure_raises_or_falls_back_to_cpu(
    kernel_device, operation, monkeypatch, caplog
):
    def fail_compilation(*_):
        raise RuntimeError("NVRTC_ERROR_COMPILATION")

    backend = get_backend(kernel_device)
    monkeypatch.setattr(backend, "launch", fail_compilation)
    with pytest.raises(BackendError, match="kernel failed: NVRTC"):
        operation(backend)
    backend.allow_fallback = True
    with caplog.at_level(logging.WARNING):
        assert_allclose(operation(backend), operation(get_backend("cpu")))
    assert "Redoing" in caplog.text
