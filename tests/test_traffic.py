"""How often the device path launches, uploads and waits."""

import numpy as np
import pytest

import gpuad
from gpuad.backend import get_backend
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector
from tests.traffic import count_traffic


@pytest.fixture
def traffic(monkeypatch):
    return count_traffic(monkeypatch)


@pytest.fixture(scope="module")
def images():
    return create_sample_arrays(size=96, train=150, test=0).train


def test_hidden_waits_are_counted(traffic):
    backend = get_backend("strict")
    values = backend.asarray(np.arange(4.0))
    backend.xp.clip(values, 1, 2)[values > 1]
    float(backend.xp.sum(values))
    assert traffic == {"operations": 6, "waits": 3, "uploads": 1, "uploaded bytes": 32}


@pytest.mark.parametrize(
    ("method", "params", "max_wait_count"),
    [
        ("pca", {}, 8),
        ("ocsvm", {}, 10),
        ("patch-pca", {"scorer": "position"}, 16),
        ("patch-pca", {"scorer": "neighbours", "bank_size": 100}, 16),
    ],
)
def test_a_fit_and_a_batch(traffic, images, method, params, max_wait_count):
    detector = create_small_detector(
        method, size=96, backend="strict", keep_suspects=True, **params
    ).fit(images)
    assert traffic["waits"] <= max_wait_count
    assert traffic["uploaded bytes"] < 1.3 * images.nbytes
    detector.inspect(images[:1])
    traffic.clear()
    detector.inspect(images)
    assert (traffic["uploads"], traffic["waits"]) == (1, 1)


@pytest.mark.parametrize("count", [30, 150])
def test_a_calibrated_mixture_fit(traffic, images, count):
    gpuad.create("patch-pca", size=64, scorer="mixture", backend="strict").fit(images[:count])
    assert traffic["waits"] <= 40


@pytest.mark.parametrize("whiten", [True, False])
def test_a_sweep_of_1000_settings(traffic, parts_root, whiten):
    grid = {"n_components": "10:28:10", "gamma": "1e-4:1e-1:10:log", "nu": "0.005:0.5:10:log"}
    fixed = {"size": 32, "whiten": whiten}
    rows = gpuad.sweep(parts_root / "board", "ocsvm", grid, backend="strict", **fixed)
    assert (len(rows), traffic["launches"]) == (1000, 1)
    assert traffic["operations"] <= 500
    assert traffic["waits"] <= 30
    expected = gpuad.sweep(parts_root / "board", "ocsvm", grid, **fixed)
    areas = [[row["image_auroc"] for row in table] for table in (rows, expected)]
    np.testing.assert_allclose(*areas, atol=1e-3)
