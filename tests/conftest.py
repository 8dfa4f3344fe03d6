"""Shared fixtures, the --backend option, and skips for missing optional packages."""

import logging
import os
from pathlib import Path

import pytest

import gpuad
from gpuad import backend as backends
from gpuad.backend import get_backend
from gpuad.backend.strict import StrictBackend
from gpuad.cli import main
from gpuad.datasets.samples import write_samples
from gpuad.features.dinov2 import weights as dinov2
from tests.optional import skip_if_optional_package_missing
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_timm_weights


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        default="strict",
        choices=["strict", "torch", "cupy", "cuml"],
        help="backend for the device tests; if it is unavailable, they fail rather than skip",
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker(pytest.mark.device)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:
        skip_if_optional_package_missing(report, report.call.excinfo, collector.path)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        skip_if_optional_package_missing(report, call.excinfo, item.path)
    # xdist cannot send the surrogates of an undecodable file name in captured output.
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """Isolate the tests from the user's default backend and cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUAD_BACKEND", "cpu")
        patch.setenv("GPUAD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _warnings_are_logged(caplog):
    caplog.set_level(logging.WARNING, "gpuad")


@pytest.fixture(scope="session")
def device(request):
    """The name of the device backend under test."""
    return get_backend(request.config.getoption("--backend")).name


@pytest.fixture(params=["cpu", "device"])
def backend(request, device):
    """The CPU backend, then the device backend under test."""
    return get_backend("cpu" if request.param == "cpu" else device)


@pytest.fixture(scope="session")
def shared_data():
    """The test data directory that GPUAD_DATA specifies."""
    if not os.environ.get("GPUAD_DATA"):
        pytest.skip("GPUAD_DATA is not set to the test data directory")
    return Path(os.environ["GPUAD_DATA"])


@pytest.fixture
def small_default_detector(monkeypatch):
    """Patch the default method to use a small input size and seeded random weights."""
    monkeypatch.setattr(dinov2, "_download_weights", lambda: create_timm_weights(dinov2.MODEL_NAME))
    monkeypatch.setitem(gpuad.DinoDetector.__init__.__kwdefaults__, "size", 42)


@pytest.fixture(scope="session")
def parts_root(tmp_path_factory):
    """A dataset directory with two small categories in MVTec layout. Copy it before modifying."""
    root = tmp_path_factory.mktemp("parts")
    write_samples(root, size=48, train=30, test=4)
    return root


@pytest.fixture(scope="session")
def parts():
    """The default `SampleArrays`."""
    return create_sample_arrays()


@pytest.fixture
def cli(capsys):
    """A function that runs the CLI in this process and returns `(exit_status, stdout, stderr)`."""

    def run_cli(*arguments):
        try:
            exit_status = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            exit_status = system_exit.code
        captured = capsys.readouterr()
        return exit_status, captured.out, captured.err

    return run_cli


@pytest.fixture
def simulate_gpus(monkeypatch):
    """Make the named GPU backends work, as the stand-in under their names, and the others fail."""
    create_backend = backends._create_backend

    def simulate(*available):
        def create_simulated(name):
            if name in available:
                return StrictBackend().with_options(name=name, is_gpu=True)
            if name in backends.GPU_BACKENDS:
                raise RuntimeError("cudaErrorNoDevice")
            return create_backend(name)

        monkeypatch.setattr(backends, "_create_backend", create_simulated)
        monkeypatch.setattr(backends, "has_cuda_driver", lambda: True)
        backends.get_unavailable_reason.cache_clear()

    yield simulate
    backends.get_unavailable_reason.cache_clear()
