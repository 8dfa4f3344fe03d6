"""Behavior of `patch-pca` and `dino` that the shared contract tests do not cover."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy import ndimage

import gpuad
from gpuad.backend import get_backend
from gpuad.detectors.patches import SCORER
from gpuad.errors import BackendError, ImageError, UsageError
from gpuad.features import filters
from gpuad.interfaces import ExecutionContext
from gpuad.io import reading
from gpuad.metrics.image import compute_auroc
from gpuad.training import cross_validation, feature_cache
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector, create_timm_weights, get_small_params


def test_filter_features_are_rectified_pooled_convolutions(backend):
    pixels = create_sample_arrays(size=32, train=4).train[:, :, :24]
    filter_bank = filters.fit_filters(pixels, 3, 3, 0, backend)
    feature_maps = filter_bank.extract(pixels[:1], ExecutionContext(backend))
    [features] = backend.to_numpy(feature_maps["filters.patches"].values)
    assert features.shape == (4, 3, 18)

    downsampled = pixels[0].reshape(8, 4, 6, 4, 3).mean(axis=(1, 3))
    kernel = backend.to_numpy(filter_bank.weights[2])[1].reshape(5, 5, 3)
    response = ndimage.correlate(downsampled, kernel, mode="nearest")[:, :, 1]
    response -= backend.to_numpy(filter_bank.biases[2])[1]
    rows, columns = np.indices(response.shape) + 0.5
    window = np.exp(-((rows - 3) ** 2 + (columns - 5) ** 2) / (2 * 0.8**2))
    for channel, sign in (13, 1), (16, -1):
        pooled = np.average(np.maximum(sign * response, 0), weights=window)
        assert features[1, 2, channel] == pytest.approx(np.sqrt(2 * pooled + 0.01), rel=2e-3)


def create_anisotropic_textures(image_count, seed):
    noise = np.random.default_rng(seed).normal(size=(image_count, 64, 96))
    return (128 + 150 * ndimage.gaussian_filter(noise, (0, 1, 3))).clip(0, 255).astype(np.uint8)


def rotate_randomly(images, rng):
    rotated_images = [
        Image.fromarray(image).rotate(
            rng.uniform(0, 360), Image.Resampling.BICUBIC, fillcolor=(34, 112, 66)
        )
        for image in images
    ]
    return np.stack(rotated_images)


def test_defaults_handle_aligned_parts_rotated_parts_and_textures():
    parts = create_sample_arrays(size=64, train=60)
    rng = np.random.default_rng(0)
    test_textures = create_anisotropic_textures(24, 1)
    test_textures[12:, 20:36, 70:73] = 30
    for train, test, size, expected_scorer in (
        (parts.train, parts.test, 64, "position"),
        (rotate_randomly(parts.train, rng), rotate_randomly(parts.test, rng), 128, "mixture"),
        (create_anisotropic_textures(30, 0), test_textures, 78, "mixture"),
    ):
        detector = gpuad.create("patch-pca", size=size).fit(train)
        result = detector.inspect(test)
        assert detector.describe()["scorer"] == expected_scorer
        assert compute_auroc(parts.defective, result.scores) > 0.85
    assert result.maps.shape == (24, 64, 96)
    assert_allclose(np.unravel_index(result.maps[-1].argmax(), (64, 96)), (28, 71), atol=8)


@pytest.mark.parametrize("method", ["patch-pca", "dino"])
@pytest.mark.parametrize("shape", [(32, 32, 3), (3, 50, 1), (1, 1, 3)])
def test_fit_accepts_a_single_image_of_any_shape(method, shape):
    images = np.random.default_rng(0).integers(0, 256, (2, *shape), dtype=np.uint8)
    detector = create_small_detector(method, size=shape[:2]).fit(images[:1])
    train_score, test_score = detector.anomaly_score(images)
    assert train_score < test_score < np.inf


def test_large_training_set_streams_from_disk(parts_root, tmp_path, monkeypatch):
    board = parts_root / "board"
    detector = create_small_detector("patch-pca", scorer="gaussian", n_components=None, blend=False)
    expected_scores = detector.fit(board / "train").anomaly_score(board / "test")
    monkeypatch.setattr(reading, "_MAX_RESIDENT_BYTES", 1)
    monkeypatch.setattr(feature_cache, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(cross_validation, "_MAX_FOLDED_VALUE_COUNT", 8000)

    detector.fit(board / "train")
    assert_allclose(detector.anomaly_score(board / "test"), expected_scores, rtol=1e-3)
    assert detector.model_.calibration.sample_count == 30
    mixture_detector = create_small_detector("patch-pca", scorer="mixture", keep_suspects=True)
    mixture_detector.fit(board / "train")
    assert mixture_detector.describe()["held_out_images"] == 30
    report = gpuad.evaluate(board, "patch-pca", **detector.get_params())
    assert_allclose(report.categories["board"].scores, expected_scores, rtol=1e-3)

    for name in "a.png", "b.png":
        (tmp_path / name).touch()
    with pytest.raises(ImageError, match=r"(?s)a\.png.*b\.png"):
        detector.fit([board / "train", tmp_path, board / "train"])


@pytest.mark.parametrize("method", ["patch-pca", "dino"])
def test_sweep_extracts_features_once_and_matches_separate_fits(parts_root, method, monkeypatch):
    board = parts_root / "board"
    extractor_class = type(create_small_detector(method).fit(board / "train").model_.extractor)
    original_extract = extractor_class.extract
    batch_sizes = []

    def record_extract(self, pixels, context):
        batch_sizes.append(pixels.shape[0])
        return original_extract(self, pixels, context)

    monkeypatch.setattr(extractor_class, "extract", record_extract)
    grid = {"scorer": SCORER.choices, "top_share": [0.01, 0.5]}
    rows = gpuad.sweep(board, method, grid, **get_small_params(method))
    # patch-pca also extracts one image in 19 poses.
    assert sum(batch_sizes) == 30 + 24 + (19 if method == "patch-pca" else 0)
    for row in rows[::3]:
        params = get_small_params(method) | {name: row[name] for name in grid}
        expected = gpuad.evaluate(board, method, false_alarm_rate=None, **params).mean
        assert row["image_auroc"] == pytest.approx(expected["image_auroc"], abs=1e-3)


@pytest.mark.parametrize("method", ["patch-pca", "dino"])
def test_patch_method_passes_parity_check(parts_root, device, method):
    assert gpuad.parity(parts_root, method, backend=device, **get_small_params(method)).passed


def test_transformer_features_match_timm_and_unused_blocks_are_pruned(parts):
    import timm
    import torch

    detector = create_small_detector("dino", size=160, layers="1+2", blend=False)
    model = detector.fit(parts.train[:2]).model_
    pixels = reading.read_all(detector.resolve_images(parts.test[0]), model.preprocessor).pixels
    assert not any(name.startswith("model.blocks.3") for name in model.extractor.weights)

    def extract_features(precision):
        context = ExecutionContext(get_backend("cpu"), precision)
        [feature_map] = model.extractor.extract(pixels, context).values()
        return feature_map.values

    timm_model = timm.create_model("test_vit", checkpoint_path=create_timm_weights("test_vit"))
    timm_model.eval()
    with torch.no_grad():
        image = torch.tensor(pixels / 127.5 - 1, dtype=torch.float32).permute(0, 3, 1, 2)
        expected_tokens = sum(timm_model.get_intermediate_layers(image, [1, 2], norm=True)) / 2
    features = extract_features("float32")
    assert_allclose(features.reshape(expected_tokens.shape), expected_tokens, atol=1e-4)
    assert 0 < np.abs(extract_features("bfloat16") - features).max() < 0.1


def test_convolutional_backbone_with_positional_scorer_detects_anomalies(parts):
    detector = gpuad.create(
        "dino",
        size=32,
        backbone="test_resnet",
        weights=create_timm_weights("test_resnet"),
        scorer="position",
    ).fit(parts.train)
    assert compute_auroc(parts.defective, detector.anomaly_score(parts.test)) > 0.8


def test_invalid_backbone_or_failed_download_raises_with_the_remedy(parts, monkeypatch):
    with pytest.raises(UsageError, match="Did you mean 'resnet18'"):
        gpuad.create("dino", backbone="resnet_18").fit(parts.train[:1])
    with pytest.raises(UsageError, match="layers must be from 0 to 5"):
        create_small_detector("dino", layers=6).fit(parts.train[:1])

    def fail_download(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail_download)
    with pytest.raises(BackendError, match=r"no route.*hf download timm/test_vit"):
        create_small_detector("dino", weights=None).fit(parts.train[:1])


def test_patch_pca_defaults_detect_real_defects(shared_data):
    metrics = gpuad.evaluate(shared_data / "mvtec" / "transistor", "patch-pca").mean
    assert metrics["image_auroc"] > 0.93
    assert metrics["pixel_auroc"] > 0.95
    assert metrics["recall"] > 0.6
    assert metrics["false_alarm_rate"] < 0.1


def test_dino_with_published_weights_detects_defects_from_one_image(shared_data):
    bottle = shared_data / "mvtec" / "bottle"
    normal_paths = sorted(bottle.glob("test/good/00[0-5].*"))
    anomalous_paths = sorted(bottle.glob("test/[bc]*/00[01].*"))
    detector = gpuad.create("dino").fit(min(bottle.glob("train/good/*")))
    scores = detector.anomaly_score(normal_paths + anomalous_paths)
    assert compute_auroc(np.arange(12) >= 6, scores) > 0.95
