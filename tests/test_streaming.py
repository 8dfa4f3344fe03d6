"""The device's streaming path: preprocessing, transfers and overlap."""

import sys
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import gpuad
from gpuad.backend import get_backend, to_numpy
from gpuad.backend.strict import StrictBackend
from gpuad.inference import batch_runner
from gpuad.io import device_reading
from gpuad.io.decoding import decode_file
from gpuad.preprocessing.transforms import convert_frames
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector, get_small_params
from tests.traffic import count_traffic

PARTS = create_sample_arrays(size=75, train=12, test=12)


def write_images(directory, images, suffix=".png"):
    paths = [directory / f"{index:02}{suffix}" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths


def fit_and_load(directory, backend, method="patch-pca", **params):
    """Return one model on the CPU and on `backend`."""
    detector = create_small_detector(method, **params).fit(PARTS.train)
    detector.save(directory / "model")
    weights = {"weights": get_small_params(method)["weights"]} if method == "winclip" else {}
    return detector, gpuad.load(directory / "model", backend, **weights)


def read_pixels(detector, images):
    batches = detector.predictor.read(detector.resolve_images(images))
    return np.concatenate([to_numpy(batch.pixels) for batch in batches])


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"size": (40, 110)},
        {"grayscale": True},
        {"roi": (5, 9, 60, 41)},
        {"roi": np.tri(75, k=20)},
        {"roi": np.tri(75, k=20), "grayscale": True},
    ],
    ids=["shrink", "stretch", "gray", "box", "mask", "gray-mask"],
)
def test_the_device_preprocesses_as_the_host_does(tmp_path, device, params):
    on_cpu, on_device = fit_and_load(tmp_path, device, "pca", **params)
    for images in PARTS.test, write_images(tmp_path, PARTS.test):
        assert_array_equal(read_pixels(on_device, images), read_pixels(on_cpu, images), strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_resizing_equals_pillows_at_any_shape(device, seed):
    rng = np.random.default_rng(seed)
    source_height, source_width, height, width = rng.integers(1, 200, 4).tolist()
    frame = rng.integers(0, 256, (source_height, source_width, 3), np.uint8)
    backend = get_backend(device)
    resized = convert_frames(backend.asarray(frame[None]), (height, width, 3), backend)
    expected = Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC)
    assert_array_equal(backend.to_numpy(resized)[0], expected)


def test_a_mixed_batch_keeps_its_order_and_its_errors(tmp_path, device):
    on_cpu, on_device = fit_and_load(tmp_path, device)
    paths = write_images(tmp_path, PARTS.test)
    paths[1].write_bytes(paths[1].read_bytes()[:300])
    images = [
        *paths[:3],
        PARTS.test[3, :60, :60],
        get_backend(device).asarray(PARTS.test[4]),
        np.zeros((75, 75, 3), np.uint8),
        PARTS.test[6].astype(np.uint16) * 257,
        PARTS.test[7, :20],
        Image.fromarray(PARTS.test[8]).convert("L"),
        paths[9].read_bytes(),
    ]
    expected = on_cpu.inspect(images)
    assert sorted(set(expected.verdicts)) == ["error", "fail", "pass"]
    for result in on_device.inspect(images), on_device.inspect(iter(images)):
        assert_allclose(result.scores, expected.scores, rtol=2e-3)
        assert_array_equal(result.verdicts, expected.verdicts)
        for name in "paths", "errors", "sizes", "reasons":
            assert getattr(result, name) == getattr(expected, name)


@pytest.mark.parametrize("method", gpuad.methods())
def test_a_saved_model_gives_the_cpus_scores_on_torch(tmp_path, method):
    on_cpu, on_torch = fit_and_load(tmp_path, "torch", method)
    paths = write_images(tmp_path, PARTS.test)
    assert_allclose(on_torch.anomaly_score(paths), on_cpu.anomaly_score(paths), rtol=2e-3)


@pytest.mark.parametrize(
    ("form", "upload_count"),
    [("files", 1), ("array", 1), ("device array", 0), ("device frames", 0)],
)
def test_a_batch_goes_up_once_and_comes_down_once(tmp_path, monkeypatch, form, upload_count):
    _, detector = fit_and_load(tmp_path, "strict", roi=np.tri(75, k=20))
    backend = get_backend("strict")
    images = {
        "files": write_images(tmp_path, PARTS.test),
        "array": PARTS.test,
        "device array": backend.asarray(PARTS.test),
        "device frames": [backend.asarray(frame) for frame in PARTS.test],
    }[form]
    detector.inspect(images)  # Uploads the constants.
    traffic = count_traffic(monkeypatch)
    assert len(detector.inspect(images)) == 12
    assert (traffic["uploads"], traffic["waits"]) == (upload_count, 1)


def test_torch_uploads_and_downloads_a_batch_once(tmp_path, monkeypatch):
    _, detector = fit_and_load(tmp_path, "torch")
    paths = write_images(tmp_path, PARTS.test)
    detector.inspect(paths)
    backend_class = type(get_backend("torch"))
    calls = Counter()

    def instrument(name):
        method = getattr(backend_class, name)

        def count_call(*arguments):
            calls[name] += 1
            return method(*arguments)

        monkeypatch.setattr(backend_class, name, count_call)

    for name in "_upload", "start_download", "to_numpy":
        instrument(name)
    detector.inspect(paths)
    assert calls == {"_upload": 1, "start_download": 1}


def test_decoding_and_writing_overlap_scoring(tmp_path, monkeypatch):
    _, detector = fit_and_load(tmp_path, "strict")
    paths = write_images(tmp_path, PARTS.test)
    monkeypatch.setattr(StrictBackend, "max_batch_size", 4)
    first_batch_is_scoring = threading.Event()
    second_batch_is_decoded = threading.Event()
    events = []
    decode_item = device_reading.decode_item
    forward = batch_runner.forward

    def decode_during_scoring(item, *arguments):
        if item == paths[4]:
            assert first_batch_is_scoring.wait(30)
            second_batch_is_decoded.set()
        return decode_item(item, *arguments)

    def score_during_decoding(*arguments):
        first_batch_is_scoring.set()
        assert second_batch_is_decoded.wait(30)
        events.append("score")
        return forward(*arguments)

    monkeypatch.setattr(device_reading, "decode_item", decode_during_scoring)
    monkeypatch.setattr(batch_runner, "forward", score_during_decoding)
    gpuad.predict(detector, paths, on_batch=lambda _: events.append("write"))
    assert events == ["score", "score", "write", "score", "write", "write"]


def test_repeated_batches_keep_their_own_scores(tmp_path, device):
    """On a GPU, later frames replay a CUDA graph."""
    on_cpu, on_device = fit_and_load(tmp_path, device)
    results = list(on_device.stream(iter(PARTS.test)))
    expected = on_cpu.inspect(PARTS.test)
    assert_allclose([result.scores[0] for result in results], expected.scores, rtol=2e-3)
    assert_allclose([result.maps[0] for result in results], expected.maps, rtol=0.01, atol=0.05)


@pytest.mark.parametrize("fault", ["none", "raises", "wrong pixels", "skips an image"])
def test_device_jpeg_decoding_falls_back_to_the_host(tmp_path, monkeypatch, caplog, fault):
    on_cpu, on_device = fit_and_load(tmp_path, "strict")
    paths = write_images(tmp_path, PARTS.test, ".jpg")
    paths[2].write_bytes(paths[2].read_bytes()[:-200])
    decoded_counts = []

    def decode_jpegs(contents, backend):
        decoded_counts.append(len(contents))
        if fault == "raises":
            raise RuntimeError("nvjpeg is not loaded")
        frames = [decode_file(content, None, False).pixels for content in contents]
        frames = [
            backend.asarray(255 - frame if fault == "wrong pixels" else frame) for frame in frames
        ]
        return [None, *frames[1:]] if fault == "skips an image" else frames

    monkeypatch.setitem(
        sys.modules, "gpuad.backend.jpeg", SimpleNamespace(decode_jpegs=decode_jpegs)
    )
    monkeypatch.setattr(StrictBackend, "is_gpu", True)
    on_device.inspect(paths)
    assert decoded_counts == []
    monkeypatch.setenv("GPUAD_JPEG", "gpu")
    result = on_device.inspect(paths)
    assert decoded_counts == [11]
    assert_allclose(result.scores, on_cpu.inspect(paths).scores, rtol=2e-3)
    assert result.verdicts[2] == "error"
    assert ("so the CPU decodes" in caplog.text) == (fault in ("raises", "wrong pixels"))
