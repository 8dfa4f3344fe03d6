"""Frames that cannot be judged: a missing part, a frozen camera, unseen color; and drift."""

import io
import os
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import gpuad
from gpuad.backend import get_backend
from gpuad.datasets.layouts import find_categories
from gpuad.inference.predictor import Predictor
from gpuad.interfaces import ScoreBatch
from gpuad.postprocessing.result import concatenate_results
from gpuad.quality.drift import has_drifted
from gpuad.quality.model import ImageQualityModel
from gpuad.verdicts import Reason
from gpuad.workflows.loading import load_category
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector
from tests.synthetic_images import add_sensor_noise, create_gray_textures

PARTS = create_sample_arrays(size=48, train=40, test=48)
NORMAL_IMAGES = PARTS.test[~PARTS.defective]


@pytest.fixture
def detector():
    """A model that passes every valid frame."""
    return create_small_detector("pca", size=48, threshold=1e30).fit(PARTS.train)


def scale_channels(images, gains):
    return (images * np.array(gains)).clip(0, 255).astype(np.uint8)


def write_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index:02}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths


def inspect_with(predictor, source, **options):
    predictions = predictor.predict(predictor.read(source), with_maps=False, **options)
    return concatenate_results([prediction.result for prediction in predictions])


def list_frozen_indices(result):
    return [index for index, reason in enumerate(result.reasons) if reason == Reason.FROZEN_FRAME]


# Drift

INSPECTIONS = {
    "batch": lambda detector, images: detector.inspect(images),
    "predict": gpuad.predict,
    "stream": lambda detector, images: concatenate_results(list(detector.stream(iter(images)))),
    "single": lambda detector, images: concatenate_results(list(map(detector.inspect, images))),
}


@pytest.mark.parametrize("inspection", INSPECTIONS)
@pytest.mark.parametrize("gains", [0.7, (1.05, 1, 0.87), (1.03, 0.95, 1.03)])
def test_drift_is_flagged_in_the_rows_and_logged_once(detector, caplog, inspection, gains):
    result = INSPECTIONS[inspection](detector, scale_channels(NORMAL_IMAGES, gains))
    first_index = 0 if inspection in ("batch", "predict") else 7
    assert np.flatnonzero(result.drift).tolist() == list(range(first_index, len(NORMAL_IMAGES)))
    assert caplog.text.count("drifted") == 1


@pytest.mark.parametrize("inspection", INSPECTIONS)
def test_defects_and_an_earlier_drifted_set_are_no_drift(detector, inspection):
    assert detector.inspect(scale_channels(NORMAL_IMAGES, 0.7)).drift.all()
    assert not INSPECTIONS[inspection](detector, PARTS.test).drift.any()


def test_drift_within_a_batch_flags_only_its_rows(detector):
    images = np.concatenate([PARTS.train[:32], scale_channels(PARTS.train[:32], 0.7)])
    assert detector.inspect(images).drift.tolist() == [False] * 32 + [True] * 32


def test_model_without_a_color_reference_still_reports_exposure_drift(detector):
    model = detector.model_
    references = model.quality.reference_images
    references = {name: value for name, value in references.items() if "color" not in name}
    model = replace(model, quality=replace(model.quality, reference_images=references))
    predictor = Predictor.from_model(model, detector.predictor.context)
    for gain, expected in (1, False), (0.7, True):
        source = detector.resolve_images(scale_channels(NORMAL_IMAGES, gain))
        assert set(inspect_with(predictor, source).drift) == {expected}


@pytest.mark.parametrize(("side", "expected"), [(1, False), (6, True)])
def test_a_moved_edge_is_drift_unless_it_is_a_few_pixels(side, expected):
    median = np.full((24, 24), 100.0)
    median[8 : 8 + side, 8 : 8 + side] = 200
    references = {"median": median, "deviation_p90": np.full((24, 24), 5.0)}
    thumbnails = np.stack([np.roll(median, 2, axis=(0, 1))] * 16)
    assert has_drifted(ImageQualityModel(reference_images=references), thumbnails) == expected


# A frozen camera


def test_identical_files_fail_from_the_eighth_on_every_run(detector, tmp_path, caplog):
    paths = write_images(tmp_path, [*[NORMAL_IMAGES[0]] * 10, NORMAL_IMAGES[1]])
    for _ in range(2):
        result = detector.inspect(paths)
        assert result.verdicts.tolist() == ["pass"] * 7 + ["fail"] * 3 + ["pass"]
        assert list_frozen_indices(result) == [7, 8, 9]
    assert caplog.text.count("camera is frozen") == 2


def test_stream_that_stops_changing_fails_until_it_resumes(detector):
    frames = NORMAL_IMAGES[[0, *[1] * 9, 2]]
    assert list_frozen_indices(INSPECTIONS["stream"](detector, frames)) == [8, 9]


def test_frozen_camera_is_found_among_the_files_of_a_working_one(detector, tmp_path):
    frozen_paths = write_images(tmp_path / "left", [NORMAL_IMAGES[0]] * 9)
    working_paths = write_images(tmp_path / "right", NORMAL_IMAGES[1:10])
    paths = [path for pair in zip(frozen_paths, working_paths, strict=True) for path in pair]
    assert list_frozen_indices(detector.inspect(paths)) == [14, 16]


def test_continued_calls_count_each_version_of_an_overwritten_file(detector, tmp_path):
    [path] = write_images(tmp_path, NORMAL_IMAGES[:1])
    source = detector.resolve_images(path)
    verdicts = []
    for seconds in range(9):
        os.utime(path, (seconds, seconds))
        verdicts += inspect_with(detector.predictor, source, is_continuation=True).verdicts.tolist()
    assert verdicts == ["pass"] * 7 + ["fail"] * 2


@pytest.mark.parametrize("inspection", INSPECTIONS)
def test_one_image_that_is_repeated_keeps_its_verdict(detector, tmp_path, caplog, inspection):
    [path] = write_images(tmp_path, NORMAL_IMAGES[:1])
    for image in path, NORMAL_IMAGES[0]:
        caplog.clear()
        assert set(INSPECTIONS[inspection](detector, [image] * 12).verdicts) == {"pass"}
        assert caplog.text.count("frames in a row are identical") == 1


def test_stationary_part_with_sensor_noise_is_not_frozen(detector, tmp_path, caplog):
    write_images(tmp_path, add_sensor_noise(NORMAL_IMAGES[:1].repeat(12, axis=0)))
    assert set(detector.inspect(tmp_path).verdicts) == {"pass"}
    assert "frozen" not in caplog.text


# Color on a gray model


def create_gray_and_color_images():
    """Return three gray RGB images, then two with color."""
    [gray] = create_gray_textures(1, seed=1)
    noise = np.random.default_rng(0).normal(0, 4, gray.shape)
    buffer = io.BytesIO()
    Image.fromarray((gray + noise).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    spotted = gray.copy()
    spotted[40:56, 40:56] = scale_channels(gray[40:56, 40:56], (1.3, 0.92, 0.6))
    tinted = scale_channels(gray, (0.9, 1.07, 0.9))
    return np.stack([gray, np.asarray(Image.open(buffer)), gray[::-1], spotted, tinted])


@pytest.mark.parametrize("backend", ["cpu", "strict"])
@pytest.mark.parametrize("roi", [None, (10, 10, 150, 100)])
def test_color_fails_on_a_gray_model_and_keeps_its_score(tmp_path, caplog, backend, roi):
    detector = gpuad.create("pca", size=64, threshold=1e30, roi=roi, backend=backend)
    detector.fit(create_gray_textures(12)[..., :1])
    images = create_gray_and_color_images()
    checking = replace(detector.predictor, check_color=True)
    converting = replace(detector.predictor, check_color=False)
    forms = images, write_images(tmp_path, images), get_backend(backend).asarray(images)
    for form in forms:
        source = detector.resolve_images(form)
        result = inspect_with(checking, source)
        assert result.verdicts.tolist() == ["pass"] * 3 + ["fail"] * 2
        assert result.reasons[3:] == [Reason.COLOR_FRAME] * 2
        converted = inspect_with(converting, source)
        assert set(converted.verdicts) == {"pass"}
        assert_array_equal(result.scores, converted.scores)
    assert caplog.text.count("grayscale=true") == len(forms)


@pytest.mark.parametrize(("grayscale", "failure_count"), [(False, 2), (True, 0)])
def test_color_fails_unless_grayscale_was_requested(tmp_path, grayscale, failure_count):
    images = create_gray_and_color_images()
    write_images(tmp_path / "train/good", create_gray_textures(12)[..., 0])
    write_images(tmp_path / "test/good", images[:3])
    write_images(tmp_path / "test/bad", images[3:])
    detector = gpuad.create("pca", size=64, threshold=1e30, grayscale=grayscale)
    detector.fit(tmp_path / "train/good").save(tmp_path / "model")
    assert (
        np.sum(gpuad.load(tmp_path / "model").inspect(images).verdicts == "fail") == failure_count
    )
    [category] = find_categories(tmp_path)
    test_batch = load_category(category, detector.preprocessing_config).test
    assert sum(image.has_color for image in test_batch.images) == failure_count


def test_color_is_measured_on_the_scale_of_16_bit_images():
    detector = gpuad.create("pca", size=64, threshold=1e30)
    detector.fit(create_gray_textures(12)[..., :1].astype(np.uint16) * 257)
    source = detector.resolve_images(create_gray_and_color_images().astype(np.uint16) * 257)
    result = inspect_with(replace(detector.predictor, check_color=True), source)
    assert result.verdicts.tolist() == ["pass"] * 3 + ["fail"] * 2


# min_area


def test_min_area_does_not_excuse_a_wide_anomaly_under_a_bright_spot():
    detector = gpuad.create("pca", size=80, n_components=3).fit(create_gray_textures(40))
    spotted = create_gray_textures(1, seed=1).repeat(2, axis=0)
    spotted[1, :, :100] = scale_channels(spotted[1, :, :100], (1.15, 0.9, 1))
    spotted[:, 50:58, 50:58] = 255, 0, 0
    assert detector.inspect(spotted).verdicts.tolist() == ["fail", "fail"]
    result = detector.set_params(min_area=300).inspect(spotted)
    assert result.verdicts.tolist() == ["pass", "fail"]


def test_min_area_does_not_excuse_a_global_score_above_the_threshold(detector):
    predictor = replace(detector.predictor, threshold=1e4, min_area=100)
    [batch] = predictor.read(detector.resolve_images(NORMAL_IMAGES[:2]))
    maps = np.zeros((2, 48, 48), np.float32)
    maps[:, 10:12, 10:12] = 1e7
    result = predictor.postprocessor.postprocess_batch(
        batch, ScoreBatch(np.full(2, 2e4), maps), [Reason.NONE] * 2, np.array([0.9e4, 1.1e4])
    )
    assert result.verdicts.tolist() == ["pass", "fail"]
    assert result.reasons == [Reason.NONE, Reason.GLOBAL_ANOMALY]


def test_min_area_changes_no_score_of_a_fused_model():
    detector = create_small_detector("dino", backend="strict").fit(PARTS.train[:16])
    expected = detector.inspect(PARTS.test[:12])
    result = detector.set_params(min_area=1).inspect(PARTS.test[:12])
    assert_allclose(result.scores, expected.scores, rtol=1e-5)
    assert_allclose(result.maps, expected.maps, rtol=1e-5)
    assert_array_equal(result.verdicts, expected.verdicts)
