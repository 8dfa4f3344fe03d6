"""Exported ONNX files match their models, in ONNX Runtime and in OpenVINO."""

import os
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

import gpuad
from gpuad.backend import get_backend
from gpuad.errors import SolverError, UsageError
from gpuad.features.dinov2.weights import MODEL_NAME as DINOV2_MODEL_NAME
from gpuad.io.sources import ImageSource
from gpuad.io.training_images import read_training_images
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.preprocessing.preprocessor import PreProcessor
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector, create_timm_weights


@pytest.fixture(scope="module")
def samples():
    return create_sample_arrays(size=75, train=20, test=8)


@pytest.fixture
def onnx_path(tmp_path):
    return tmp_path / "part.onnx"


@pytest.fixture(scope="module")
def dinov2_weights(tmp_path_factory):
    """A value for dino's `weights`: the pretrained ones with GPUAD_DATA, and else seeded ones."""
    if os.environ.get("GPUAD_DATA"):
        return None
    tensors = safetensors.numpy.load_file(create_timm_weights(DINOV2_MODEL_NAME))
    for name, tensor in tensors.items():
        if name.endswith(".gamma"):  # A LayerScale of 0 would make each block the identity.
            tensors[name] = np.full_like(tensor, 0.1)
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    safetensors.numpy.save_file(tensors, path)
    return str(path)


def create_disk_mask(shape):
    rows, columns = np.indices(shape)
    return np.hypot(rows - 30, columns - 36) < 22


def create_runners(onnx_path):
    """Yield, for each runtime, a function from a frame to the file's outputs."""
    session = onnxruntime.InferenceSession(onnx_path)
    yield lambda frame: session.run(None, {"image": frame})
    sys.modules["openvino.tools.ovc"] = None  # Importing this module would send telemetry.
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled_model = openvino.Core().compile_model(onnx_path, "CPU", config)
    yield lambda frame: compiled_model(frame).to_tuple()


def assert_export_matches(detector, frames, onnx_path, tolerance=2e-3):
    """Compare the outputs on `frames`, and also the verdict on a black frame."""
    frames = np.concatenate([frames, np.zeros_like(frames[:1])])
    expected = detector.inspect(frames)
    assert set(expected.verdicts) == {"pass", "fail"}
    nodes = onnx.load(onnx_path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert not {"If", "IsNaN"} & {node.op_type for node in nodes}
    for run in create_runners(onnx_path):
        frame_outputs = [run(frame) for frame in frames]
        scores, is_rejected, *map_outputs = map(np.array, zip(*frame_outputs, strict=True))
        np.testing.assert_allclose(scores[:-1], expected.scores[:-1], rtol=tolerance)
        assert is_rejected.tolist() == (expected.verdicts == "fail").tolist()
        assert len(map_outputs) == (1 if detector.has_maps else 0)
        for anomaly_maps in map_outputs:
            mean_error = np.abs(anomaly_maps - expected.maps)[:-1].mean()
            assert mean_error < tolerance * expected.maps[:-1].max()


def set_threshold_in_largest_gap(detector, frames):
    """Set a threshold that yields both verdicts, far enough from each score to survive rounding."""
    scores = np.sort(detector.anomaly_score(frames))
    gap_index = np.diff(scores).argmax()
    detector.set_params(threshold=float(scores[gap_index : gap_index + 2].mean()))


@pytest.mark.parametrize(
    ("method", "params"),
    [
        *((name, {}) for name in gpuad.methods() if name != "winclip"),
        ("patch-svdd", {"pretrained": True, "backbone": "test_resnet"}),
        ("pca", {"grayscale": True, "error": "top", "roi": (5, 9, 60, 50)}),
        ("ocsvm", {"pca_kernel": "rbf", "kernel": "poly"}),
        (
            "patch-pca",
            {"scorer": "mixture", "roi": create_disk_mask((75, 75)), "smallest_defect": 8},
        ),
        ("patch-pca", {"scorer": "density", "bank_size": 50, "locality": 1}),
    ],
)
def test_export_matches_the_model(samples, method, params, onnx_path):
    if "backbone" in params:
        params = params | {"weights": create_timm_weights(params["backbone"])}
    detector = create_small_detector(method, **params).fit(samples.train)
    set_threshold_in_largest_gap(detector, samples.test)
    assert gpuad.export(detector, onnx_path).shape == (75, 75)
    assert_export_matches(detector, samples.test, onnx_path)
    assert sys.prefix.encode() not in onnx_path.read_bytes()


def test_repeated_openvino_compilations_give_the_same_score(samples, onnx_path):
    detector = create_small_detector("ocsvm").fit(samples.train)
    gpuad.export(detector, onnx_path)
    frame = samples.test[0]
    scores = [run(frame)[0] for _ in range(10) for run in create_runners(onnx_path)]
    np.testing.assert_allclose(scores, detector.anomaly_score(frame)[0], rtol=2e-3)


def test_default_method_is_exported_with_its_feedback(dinov2_weights, samples, onnx_path):
    detector = gpuad.create(size=70, keep_suspects=True, layers=2, weights=dinov2_weights)
    detector.fit(samples.train, defects=samples.test[-2:])
    detector.update(good=samples.test[-3])
    set_threshold_in_largest_gap(detector, samples.test)
    gpuad.export(detector, onnx_path, samples.test)
    assert_export_matches(detector, samples.test, onnx_path, tolerance=0.02)


def test_int8_model_is_rejected(dinov2_weights, samples, onnx_path):
    detector = gpuad.create(
        size=70, keep_suspects=True, layers=2, weights=dinov2_weights, precision="int8"
    )
    detector.fit(samples.train[:2])
    with pytest.raises(UsageError, match="int8 model cannot"):
        gpuad.export(detector, onnx_path)


def test_tiled_model_is_exported(dinov2_weights, onnx_path):
    frames = create_sample_arrays(size=560, train=3).train
    detector = gpuad.create(size=560, layers=0, bank_size=200, blend=False, weights=dinov2_weights)
    detector.fit(frames[:1])
    set_threshold_in_largest_gap(detector, frames)
    gpuad.export(detector, onnx_path, frames[1])
    assert detector.describe()["tiles"] == 4
    assert_export_matches(detector, frames, onnx_path)


@pytest.mark.parametrize("seed", range(12))
def test_traceable_resize_matches_pillow(seed):
    rng = np.random.default_rng(seed)
    frame_shape = rng.integers(20, 300, 2)
    frame = rng.integers(0, 256, (*frame_shape, 3), np.uint8)
    rois = [None, (3, 2, 15, 17), rng.random(frame_shape) > 0.3]
    size = int(rng.integers(8, 90))
    config = PreprocessingConfig(size, grayscale=seed % 2 == 1, roi=rois[seed % 3])
    expected = read_training_images(ImageSource.from_items([frame]), config)
    actual_pixels = expected.preprocessor.transform_frames(frame[None], get_backend("cpu"))
    differences = np.abs(actual_pixels.astype(np.float32) - expected.pixels)
    assert differences.max() <= 1
    assert differences.mean() < 0.25  # Pillow may resize the two axes in the opposite order.


def test_failed_verification_leaves_the_existing_file_unchanged(
    samples, onnx_path, tmp_path, monkeypatch
):
    detector = create_small_detector("pca").fit(samples.train)
    gpuad.export(detector, onnx_path)
    original_bytes = onnx_path.read_bytes()
    transform_frames = PreProcessor.transform_frames

    def transform_and_darken(preprocessor, frames, backend):
        pixels = transform_frames(preprocessor, frames, backend)
        return 0.9 * backend.xp.astype(pixels, backend.xp.float32)

    # This affects only the export, because the CPU backend preprocesses with Pillow.
    monkeypatch.setattr(PreProcessor, "transform_frames", transform_and_darken)
    with pytest.raises(SolverError, match="was not written"):
        gpuad.export(detector, onnx_path)
    assert list(tmp_path.iterdir()) == [onnx_path]
    assert onnx_path.read_bytes() == original_bytes


def test_export_command_infers_the_frame_shape_from_the_images(cli, samples, onnx_path, tmp_path):
    model_path = tmp_path / "part.gpuad"
    image_path = tmp_path / "frame.png"
    create_small_detector("pca").fit(samples.train).save(model_path)
    Image.fromarray(samples.test[0]).resize((100, 90)).save(image_path)
    status, stdout, _ = cli("export", model_path, image_path, "-o", onnx_path)
    assert status == 0
    assert "90 x 100 x 3" in stdout
    [onnx_input] = onnxruntime.InferenceSession(onnx_path).get_inputs()
    assert onnx_input.shape == [90, 100, 3]
    assert cli("export", model_path, "-o", model_path)[0] == 2
    assert cli("export", model_path, "-o", tmp_path / "other.onnx", "--shape", "10x900")[0] == 2


@pytest.mark.parametrize(
    ("method", "params", "expected_message"),
    [
        ("winclip", {"shots": 0}, "winclip cannot"),
        ("pca", {"min_area": 5}, "min_area cannot"),
        ("pca", {"false_alarm_rate": None}, "No threshold"),
    ],
)
def test_unsupported_model_is_rejected_with_the_reason(
    samples, method, params, expected_message, onnx_path
):
    detector = create_small_detector(method, **params).fit(samples.train[:10])
    with pytest.raises(UsageError, match=expected_message):
        gpuad.export(detector, onnx_path)
