"""Robustness of verdicts to training outliers, near-duplicates, invalid frames and drift."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

import gpuad
from gpuad.io import reading
from gpuad.io.sources import resolve_training_images
from gpuad.io.training_images import read_training_images
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.quality.duplicates import find_near_duplicates
from gpuad.quality.statistics import compute_image_statistics
from gpuad.training import fitting
from gpuad.verdicts import Verdict
from tests.rejection_rate import compute_rejection_rate
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector
from tests.synthetic_images import add_sensor_noise, create_textured_parts


def apply_jpeg_compression(images):
    decoded_images = []
    for image in images:
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "JPEG", quality=90)
        decoded_images.append(Image.open(buffer))
    return np.stack(decoded_images)


def compute_duplicate_mask(images):
    return find_near_duplicates(compute_image_statistics(images, True))


@pytest.mark.parametrize("method", gpuad.methods())
def test_invalid_frames_fail_and_are_excluded_from_training(method, parts, tmp_path):
    black_frame = np.full_like(parts.train[0], 2)
    detector = create_small_detector(method, threshold=1e30)
    detector.fit(np.stack([*parts.train, black_frame]))
    assert 40 in detector.suspects_
    detector.save(tmp_path / "model")

    blurred_frame = Image.fromarray(parts.test[0]).filter(ImageFilter.GaussianBlur(3))
    frames = [add_sensor_noise(black_frame), 255 - black_frame, blurred_frame, parts.test[0]]
    result = gpuad.load(tmp_path / "model").inspect(np.stack(frames))
    assert result.verdicts.tolist() == [Verdict.FAIL, Verdict.FAIL, Verdict.FAIL, Verdict.PASS]
    assert list(result.reasons) == [
        "the frame is black",
        "the frame is white",
        "the frame is blurred or empty",
        "",
    ]


@pytest.mark.parametrize("method", ["pca", "ocsvm", "patch-pca", "dino"])
def test_outliers_are_excluded_from_the_model_and_the_threshold(method, parts, caplog):
    outliers = np.stack([parts.train[0] // 2, parts.train[1] // 3 * 2])
    outliers[0, 4:16, 4:16] = 255, 0, 255
    outliers[1, 18:30, 12:28] = 0, 0, 255
    contaminated_images = np.concatenate([outliers, parts.train[2:]])
    params = {"n_components": None} if method == "ocsvm" else {}
    detector = create_small_detector(method, **params).fit(contaminated_images)
    assert detector.suspects_[:2] == [0, 1]
    assert "image 0 is set aside" in caplog.text
    if method in ("patch-pca", "dino"):  # The others learn from their outliers.
        assert compute_rejection_rate(detector, outliers) == 1

    outlier_count = len(detector.suspects_)
    inlier_count = detector.describe()["held_out_images"]
    expected_fpr = (1 + outlier_count) / (inlier_count + outlier_count + 1)
    assert detector.false_alarm_rate_ == pytest.approx(expected_fpr)
    assert f"if the {outlier_count} set aside were good after all" in detector.describe_threshold()

    detector = create_small_detector(method, keep_suspects=True, **params).fit(contaminated_images)
    assert detector.suspects_ == []
    assert compute_rejection_rate(detector, outliers) == 0


def test_later_outlier_rounds_stop_at_a_tenth_of_the_images(monkeypatch):
    def compute_cutoff(scores):
        """Flag one image in the first round, and all images in later rounds."""
        return np.sort(scores)[-2] if len(scores) == 40 else -np.inf

    monkeypatch.setattr(fitting, "compute_outlier_cutoff", compute_cutoff)
    assert len(create_small_detector("patch-pca").fit(create_textured_parts(40)).suspects_) == 4


def test_network_is_retrained_without_the_outlier(parts):
    contaminated_images = parts.train.copy()
    contaminated_images[7] = 255 - contaminated_images[7]
    detector = create_small_detector("autoencoder", loss="l2").fit(contaminated_images)
    assert 7 in detector.suspects_
    channel_means = detector.model_.extractor.weights["mean"].mean(axis=(1, 2)) * 255
    assert channel_means == pytest.approx(parts.train.mean(axis=(0, 1, 2)), abs=0.6)


def test_hot_pixel_does_not_set_the_white_level(parts):
    uint16_images = parts.train.astype(np.uint16) * 16
    uint16_images[3, 5, 5] = 65535
    detector = create_small_detector("patch-pca").fit(uint16_images)
    assert detector.model_.preprocessor.intensity.white_levels == {"uint16": 4095}
    anomalous_images = parts.test[parts.defective].astype(np.uint16) * 16
    assert compute_rejection_rate(detector, anomalous_images) > 0.7


@pytest.mark.parametrize(
    "perturb_images",
    [add_sensor_noise, apply_jpeg_compression, lambda images: add_sensor_noise(images * 0.95)],
    ids=["noise", "jpeg", "darker"],
)
def test_near_duplicates_are_detected_and_distinct_parts_are_not(perturb_images):
    images = create_textured_parts(30)
    is_duplicate = compute_duplicate_mask(np.concatenate([images, perturb_images(images)]))
    assert is_duplicate.tolist() == [False] * 30 + [True] * 30


def test_long_bursts_count_as_one_image_per_part():
    frames = add_sensor_noise(create_textured_parts(4).repeat(12, axis=0))
    assert np.sum(~compute_duplicate_mask(frames)) == 4


@pytest.mark.parametrize("method", ["pca", "ocsvm", "patch-pca"])
def test_two_frames_per_part_preserve_the_false_alarm_rate(method):
    train_frames = add_sensor_noise(create_textured_parts(30).repeat(2, axis=0))
    detector = create_small_detector(method, size=64).fit(train_frames)
    assert detector.describe()["held_out_images"] + len(detector.suspects_) == 30
    test_frames = add_sensor_noise(create_textured_parts(100, seed=2))
    assert compute_rejection_rate(detector, test_frames) < 0.15


def test_drift_warning_responds_to_shift_and_exposure_but_not_to_defects(caplog):
    parts = create_sample_arrays(size=96, train=40, test=40)
    detector = create_small_detector("patch-pca", size=96).fit(parts.train)
    normal_images = parts.test[~parts.defective]
    anomalous_images = parts.test[parts.defective]
    assert np.mean(gpuad.predict(detector, anomalous_images).verdicts == Verdict.FAIL) > 0.8
    gpuad.predict(detector, normal_images)
    assert "drifted" not in caplog.text

    detector.set_params(threshold=1e30)
    shifted_images = np.roll(normal_images, 4, axis=1)
    darkened_images = (normal_images * 0.8).astype(np.uint8)
    for drifted_images in shifted_images, darkened_images:
        caplog.clear()
        gpuad.predict(detector, iter(drifted_images))
        assert caplog.text.count("drifted") == 1


def test_heat_map_of_a_passing_image_has_no_red(parts, tmp_path):
    detector = create_small_detector("pca", grayscale=True).fit(parts.train)
    gray_image = parts.test[0].copy()
    gray_image[...] = gray_image.mean(axis=2, keepdims=True)
    gray_image[8:20, 8:20] = 0

    def compute_max_red_excess(threshold):
        gpuad.predict(detector.set_params(threshold=threshold), gray_image, heatmaps=tmp_path)
        heat_map = np.asarray(Image.open(next(tmp_path.iterdir())), int)
        return (heat_map[..., 0] - heat_map[..., 1]).max()

    assert compute_max_red_excess(threshold=0) > 120
    assert compute_max_red_excess(threshold=1e30) < 30


@pytest.mark.parametrize("max_resident_bytes", [1e9, 1], ids=["eager", "lazy"])
def test_only_an_aspect_ratio_unlike_all_training_images_is_an_error(
    parts, monkeypatch, max_resident_bytes
):
    monkeypatch.setattr(reading, "_MAX_RESIDENT_BYTES", max_resident_bytes)
    train_images = [*parts.train[:, :, :20], *parts.train[:3, :12]][::-1]
    detector = create_small_detector("patch-pca").fit(train_images)
    result = detector.inspect([parts.test[0, :height] for height in (32, 12, 2)])
    assert ["Turn or crop" in error for error in result.errors] == [False, False, True]


def test_fit_logs_and_reports_excluded_images(cli, parts, tmp_path):
    for index, image in enumerate([*parts.train, parts.train[0], np.zeros_like(parts.train[0])]):
        Image.fromarray(image).save(tmp_path / f"{index:02}.png")
    black_frame_path = tmp_path / "41.png"
    model_path = tmp_path / "model"
    report_path = tmp_path / "report.html"
    options = "--method", "pca", "--set", "size=32", "--report", report_path
    status, _, stderr = cli("fit", tmp_path, "-o", model_path, *options)
    assert status == 0
    assert f"{black_frame_path} is set aside: the frame is black" in stderr

    report_json = report_path.read_text().partition('json">')[2].partition("</script>")[0]
    top_record = min(json.loads(report_json)["images"], key=lambda record: record["rank"])
    assert top_record["name"] == str(black_frame_path)
    assert "photo" in top_record

    _, stdout, _ = cli("predict", model_path, black_frame_path)
    assert "(the frame is black)" in stdout
    assert black_frame_path in create_small_detector("pca").fit(tmp_path).suspects_


def test_duplicates_of_rotated_parts_on_a_uniform_background_are_detected(shared_data):
    source = resolve_training_images(shared_data / "mvtec/screw/train", normal_only=True)
    images = read_training_images(source, PreprocessingConfig(128)).pixels[:30]
    is_duplicate = compute_duplicate_mask(add_sensor_noise(images.repeat(2, axis=0)))
    assert not is_duplicate[::2].any()
    assert is_duplicate[1::2].sum() >= 26
