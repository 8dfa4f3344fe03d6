"""DINOv2 on each runtime, and its weights."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuad
from gpuad.backend import get_backend
from gpuad.errors import BackendError, UsageError
from gpuad.features.dinov2 import weights as dinov2
from gpuad.features.network import Network
from gpuad.interfaces import ExecutionContext
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_timm_weights


@pytest.fixture(scope="module")
def published_weights():
    """Seeded weights would hide a wrong activation or scale."""
    try:
        return dinov2._download_weights()
    except BackendError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize(("shape", "channel_count"), [((56, 84), 3), ((50, 30), 1)])
def test_every_runtime_gives_timms_features(published_weights, shape, channel_count):
    from gpuad.nets.backbone import create_pretrained_backbone

    images = create_sample_arrays(size=84, train=2).train
    pixels = images[:, : shape[0], : shape[1], :channel_count]
    context = ExecutionContext(get_backend("cpu"))
    module = create_pretrained_backbone(dinov2.MODEL_NAME, [None], shape, published_weights)
    timm_network = Network.from_module(module, ["backbone"], {}, context)
    expected = timm_network.extract(pixels, context)["backbone"].values
    extractor = gpuad.create(blend=False).build_spec().extractor.fit(pixels, np.arange(2), context)

    def extract(backend_name, precision):
        backend = get_backend(backend_name)
        features = extractor.extract(pixels, ExecutionContext(backend, precision))
        return backend.to_numpy(features["backbone"].values)

    for backend_name in "cpu", "torch", "strict":
        assert_allclose(extract(backend_name, "float32"), expected, atol=2e-3)
    for precision, max_error in ("float16", 0.005), ("bfloat16", 0.15), ("int8", 0.15):
        error = np.linalg.norm(extract("cpu", precision) - expected) / np.linalg.norm(expected)
        assert max_error / 150 < error < max_error


def run_cli(*arguments, prelude="", **environment):
    code = f"import sys, os; os.environ.update({environment}); {prelude}"
    command = [sys.executable, "-c", f"{code}from gpuad.cli import run; run()", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


WITHOUT_TORCH = "sys.modules.update(torch=None, torchvision=None, timm=None); "


def test_the_default_needs_no_torch_on_the_cpu_or_on_a_device(parts_root, tmp_path, device):
    """The base install and `.[cuda13]`, on a new fit and on a saved model."""
    weights = create_timm_weights(dinov2.MODEL_NAME)
    options = "--set", "size=28", "--set", "layers=1", "--set", f"weights={weights}"
    backend_name = "strict" if device == "torch" else device
    # As on a GPU, where float16 is tried.
    prelude = f"{WITHOUT_TORCH}import gpuad.backend.strict as s; s.StrictBackend.is_gpu = True; "
    train = parts_root / "board/train"
    scores = []
    for name in "cpu", backend_name:
        arguments = "fit", train, "-o", tmp_path / name, "--backend", name, *options
        fitted = run_cli(*arguments, prelude=prelude)
        assert "dino" in fitted.stdout, fitted.stderr
        arguments = "predict", tmp_path / "cpu", parts_root / "board/test/chip", "--backend", name
        predicted = run_cli(*arguments, prelude=prelude)
        assert predicted.returncode == 0, predicted.stderr
        scores.append([float(line.split()[1]) for line in predicted.stdout.splitlines()[1:]])
    assert len(scores[0]) == 4
    assert_allclose(*scores, rtol=1e-3)


def test_a_method_that_needs_torch_names_the_extra(parts_root, tmp_path):
    arguments = "fit", parts_root / "board/train", "-o", tmp_path / "m", "--method", "cutpaste"
    assert run_cli(*arguments, prelude=WITHOUT_TORCH).stderr.endswith('pip install ".[deep]"\n')


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_a_failed_download_names_both_alternatives(parts_root, tmp_path, listens):
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        if listens:
            hub.listen()
        completed = run_cli(
            *("fit", parts_root / "board/train", "-o", tmp_path / "m"),
            prelude="from gpuad.features.dinov2 import weights; "
            "weights._CONNECT_TIMEOUT_SECONDS = 0.5; ",
            HF_ENDPOINT=f"http://127.0.0.1:{hub.getsockname()[1]}",
            HF_HUB_CACHE=str(tmp_path),
        )
    assert completed.returncode == 1
    assert all(text in completed.stderr for text in ("weights=FILE", "--method patch-pca"))


def test_other_bytes_than_the_pinned_ones_are_refused(tmp_path, monkeypatch, parts):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"other")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda **_: str(path))
    with pytest.raises(BackendError, match="is damaged"):
        gpuad.create().fit(parts.train[:1])
    with pytest.raises(UsageError, match="does not hold"):
        gpuad.create(weights=path).fit(parts.train[:1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_and_free_a_used_model():
    code = f"""
import gc, os, signal, sys, numpy, gpuad
images = numpy.random.default_rng(0).integers(0, 256, (3, 28, 28, 3), dtype="u1")
weights = {create_timm_weights(dinov2.MODEL_NAME)!r}
detector = gpuad.create(size=28, layers=0, weights=weights, blend=False).fit(images[:2])
expected = detector.anomaly_score(images[2])
if os.fork() == 0:
    signal.alarm(30)
    is_equal = numpy.allclose(detector.anomaly_score(images[2]), expected)
    del detector
    gc.collect()
    os._exit(0 if is_equal else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
