import logging
import re
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

import gpuad
from gpuad.backend import get_backend, to_numpy
from gpuad.backend.rapids import CumlAdapter
from gpuad.backend.strict import StrictBackend
from gpuad.errors import BackendError, OutOfMemoryError, UsageError
from gpuad.numerics.neighbors import compute_nn_residuals
from gpuad.numerics.pca import fit_pca

POINTS = np.random.default_rng(0).normal(1, 1, (60, 5)) * [5, 4, 3, 2, 1]


class DeviceNeighbors(NearestNeighbors):
    def kneighbors(self, queries, **options):
        return super().kneighbors(to_numpy(queries), **options)


class StandInCuml(StrictBackend):
    """The cuML adapter on the strict device, with scikit-learn's estimators for cuML's."""

    name = "cuml"

    def __init__(self, corrupt=lambda estimator: None, allow_fallback=False):
        super().__init__()
        self.corrupt = corrupt
        self.allow_fallback = allow_fallback
        self.calls = []
        self.cuml = CumlAdapter(self.fit)

    def fit(self, name, data, **params):
        self.calls.append(name)
        estimator_class = {"PCA": PCA, "NearestNeighbors": DeviceNeighbors}[name]
        estimator = estimator_class(**params).fit(self.to_numpy(data))
        self.corrupt(estimator)
        return estimator


def reconstruct_points(backend, n_components=3):
    subspace = fit_pca(POINTS, n_components, backend, dtype=backend.xp.float64).subspace
    return backend.to_numpy(subspace.reconstruct(subspace.project(POINTS, backend)))


@pytest.mark.parametrize("n_components", [3, 0.8])
def test_cuml_takes_tall_pca_only(n_components):
    cuml = StandInCuml()
    fit_pca(POINTS.T, n_components, cuml, dtype=cuml.xp.float64)
    fit_pca(POINTS[:, :1], 1, cuml, dtype=cuml.xp.float64)
    assert cuml.calls == []
    expected = reconstruct_points(get_backend("cpu"), n_components)
    assert_allclose(reconstruct_points(cuml, n_components), expected)
    assert cuml.calls == ["PCA"]


def compute_residuals(backend):
    points = backend.asarray(POINTS.astype(np.float32))
    return backend.to_numpy(compute_nn_residuals(points[:20, :], points[20:, :], backend))


def test_cuml_finds_the_nearest_neighbors():
    cuml = StandInCuml()
    assert_allclose(compute_residuals(cuml), compute_residuals(get_backend("cpu")))
    assert cuml.calls == ["NearestNeighbors"]


def reverse_results(estimator):
    name = {PCA: "components_", DeviceNeighbors: "_fit_X"}[type(estimator)]
    setattr(estimator, name, getattr(estimator, name)[:, ::-1].copy())


def crash(estimator):
    raise RuntimeError("exception occurred! file=smosolver.cuh")


@pytest.mark.parametrize("operation", [reconstruct_points, compute_residuals])
@pytest.mark.parametrize("corrupt", [reverse_results, crash])
def test_a_failed_cuml_step_raises_by_name_and_is_redone_under_auto(operation, corrupt, caplog):
    with pytest.raises(BackendError, match=r"cuML's .* failed"):
        operation(StandInCuml(corrupt))
    with caplog.at_level(logging.WARNING):
        result = operation(StandInCuml(corrupt, allow_fallback=True))
    assert_allclose(result, operation(get_backend("cpu")), atol=1e-4)
    assert "Redoing that step in a slower way" in caplog.text


@pytest.mark.parametrize(
    ("available", "for_pca", "for_network"),
    [
        ((), "cpu", "cpu"),
        (("cupy",), "cupy", "cupy"),
        (("cupy", "cuml"), "cupy", "cupy"),
        (("torch",), "cpu", "torch"),
        (("torch", "cupy", "cuml"), "cupy", "torch"),
    ],
)
def test_auto_takes_torch_for_networks_and_else_cupy(
    simulate_gpus, available, for_pca, for_network
):
    simulate_gpus(*available)
    assert gpuad.create("pca", backend="auto").create_context().backend.name == for_pca
    assert gpuad.create("dino", backend="auto").create_context().backend.name == for_network
    assert get_backend("auto").allow_fallback
    assert not any(get_backend(name).allow_fallback for name in available)


def test_a_named_backend_never_falls_back(simulate_gpus, cli, parts_root, monkeypatch):
    simulate_gpus()
    status, stdout, stderr = cli("evaluate", parts_root, "--backend", "cupy")
    assert (status, stdout) == (1, "")
    assert "cudaErrorNoDevice" in stderr
    monkeypatch.setenv("GPUAD_BACKEND", "cuml")
    with pytest.raises(BackendError):
        get_backend()
    monkeypatch.setenv("GPUAD_BACKEND", "cpy")
    with pytest.raises(UsageError, match="GPUAD_BACKEND"):
        get_backend()


def test_info_says_what_was_found_and_why(simulate_gpus, cli):
    simulate_gpus()
    status, stdout, _ = cli("info", "--backend", "auto")
    assert status == 0
    assert "cudaErrorNoDevice" in stdout
    assert re.search("Chosen.*cpu.*auto", stdout, re.DOTALL)


def test_one_download_returns_arrays_of_any_dtype_and_layout(device):
    backend = get_backend(device)
    points = backend.asarray(POINTS)
    arrays = [backend.xp.astype(points, backend.xp.float32)[:1, 2], points.T, points[:, :0]]
    expected = [POINTS[:1, 2].astype(np.float32), POINTS.T, POINTS[:, :0]]
    for array, expected_array in zip(backend.start_download(arrays)(), expected, strict=True):
        assert_array_equal(array, expected_array, strict=True)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_the_half_precision_search_finds_an_entry_that_is_as_near(device, scale):
    backend = get_backend("torch")
    rng = np.random.default_rng(0)
    bank = (scale * rng.normal(size=(500, 37))).astype(np.float32)
    queries = (scale * rng.normal(size=(300, 37))).astype(np.float32)
    queries[:10] *= 1000
    indices = backend.find_nearest_in_half_precision(
        backend.asarray(queries), backend.asarray(bank)
    )
    distances = cdist(queries, bank)
    assert_allclose(
        distances[np.arange(300), backend.to_numpy(indices)], distances.min(axis=1), rtol=2e-3
    )


def test_the_device_refuses_silent_host_conversion(device):
    if device == "torch" and not get_backend(device).is_gpu:
        pytest.skip("torch's CPU device is the host")
    array = get_backend(device).asarray(POINTS)
    with pytest.raises((TypeError, RuntimeError, ValueError, BufferError)):
        np.asarray(array)
    assert (to_numpy(array) == POINTS).all()


@pytest.fixture
def limit_device_memory(monkeypatch):
    """A stand-in that runs out of memory on any upload of more than `limit` bytes."""

    def set_limit(limit):
        upload = StrictBackend.asarray
        refused = []

        def upload_within_limit(self, array, dtype=None):
            if isinstance(array, np.ndarray) and array.nbytes > limit:
                refused.append(array.nbytes)
                raise MemoryError("out of memory")
            return upload(self, array, dtype)

        monkeypatch.setattr(StrictBackend, "asarray", upload_within_limit)
        return refused

    return set_limit


@pytest.mark.parametrize("method", ["pca", "ocsvm"])
def test_running_out_of_memory_gives_smaller_blocks(limit_device_memory, parts, method):
    expected = gpuad.create(method, size=32).fit(parts.train).anomaly_score(parts.test)
    refused = limit_device_memory(30_000)
    detector = gpuad.create(method, size=32, backend="strict").fit(parts.train)
    assert_allclose(detector.anomaly_score(parts.test), expected, rtol=1e-3)
    assert refused
    assert detector.predictor.context.backend.block_bytes == StrictBackend.block_bytes


def test_a_job_that_cannot_fit_gets_a_clear_error(limit_device_memory, parts):
    limit_device_memory(10)
    with pytest.raises(OutOfMemoryError, match=r"40 images of 32 x 32.*smaller size"):
        gpuad.create("pca", size=32, backend="strict").fit(parts.train)


def test_a_cpu_fit_holds_no_float_copy_of_the_images():
    images = np.random.default_rng(0).integers(0, 256, (200, 256, 256, 3), dtype=np.uint8)
    tracemalloc.start()
    gpuad.create("pca", size=256, n_components=5).fit(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * images.nbytes


def test_under_auto_a_torch_without_cuda_runs_on_the_cpu(monkeypatch, caplog):
    from gpuad.nets import running

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    backend = get_backend("strict")
    backend.torch_device = "cuda"
    with pytest.raises(BackendError, match="this build of torch"):
        running.get_torch_device(backend)
    backend.allow_fallback = True
    assert running.get_torch_device(backend).type == "cpu"
    assert "runs on the CPU" in caplog.text
