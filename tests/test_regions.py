"""Defect regions, the region of interest, and large images."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import ExifTags, Image

import gpuad
from gpuad.backend import get_backend
from gpuad.errors import DataError, UsageError
from gpuad.features.tiling import TiledExtractor
from gpuad.interfaces import ExecutionContext, FeatureExtractor, FeatureMap
from gpuad.io.roi_param import load_roi
from gpuad.metrics.pixel import MaskRegions
from gpuad.metrics.regions import RegionMetricAccumulator
from gpuad.postprocessing.regions import render_defect_mask
from gpuad.verdicts import Verdict
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector
from tests.synthetic_images import create_disk_mask, create_gray_textures


def draw_red_boxes(image, *boxes):
    """Return a copy of `image` with each (x, y, width, height) box filled in red."""
    image = image.copy()
    for x, y, width, height in boxes:
        image[y : y + height, x : x + width] = (200, 20, 20)
    return image


def contains_point(box, x, y):
    left, top, width, height = box
    return left <= x < left + width and top <= y < top + height


@pytest.fixture(scope="module")
def texture_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("regions") / "texture.gpuad"
    detector = gpuad.create("pca", size=80, error="top", n_components=3)
    detector.fit(create_gray_textures(40)).save(path)
    return path


def test_regions_use_exif_oriented_coordinates_and_are_sorted_by_score(
    texture_model_path, tmp_path
):
    image = draw_red_boxes(create_gray_textures(1, seed=1)[0], (150, 20, 30, 16))
    image[80:100, 20:30] = (185, 40, 40)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_path = tmp_path / "rotated.png"
    Image.fromarray(np.rot90(image)).save(rotated_path, exif=exif)
    result = gpuad.load(texture_model_path).inspect([image, rotated_path], maps=False)
    strong_defect, weak_defect = result.defects[0]
    assert result.defects[1] == result.defects[0]
    assert_allclose(strong_defect.box, (150, 20, 30, 16), atol=3)
    assert_allclose(weak_defect.box, (20, 80, 10, 20), atol=3)
    assert strong_defect.area == strong_defect.mask.sum() == pytest.approx(30 * 16, rel=0.25)
    assert result.scores[0] == strong_defect.score > weak_defect.score


@pytest.mark.parametrize("method", gpuad.methods())
def test_verdicts_are_consistent_with_regions(parts, method):
    detector = create_small_detector(method, false_alarm_rate=0.4).fit(parts.train)
    result = detector.inspect(parts.test)
    assert set(result.verdicts) == {Verdict.PASS, Verdict.FAIL}
    for verdict, defects, reason in zip(
        result.verdicts, result.defects, result.reasons, strict=True
    ):
        assert (verdict == Verdict.FAIL) == bool(defects or reason)
        assert not (defects and reason)
        assert render_defect_mask(defects, (32, 32)).sum() == sum(defect.area for defect in defects)


def test_regions_below_min_area_are_dropped_and_do_not_fail_an_image(texture_model_path):
    [normal_image] = create_gray_textures(1, seed=1)
    small_box = 30, 30, 8, 8
    large_box = 120, 60, 30, 30
    images = [
        draw_red_boxes(normal_image, small_box),
        draw_red_boxes(normal_image, small_box, large_box),
        np.zeros_like(normal_image),
    ]
    unfiltered = gpuad.load(texture_model_path).inspect(images)
    assert list(unfiltered.verdicts) == [Verdict.FAIL] * 3
    assert [len(defects) for defects in unfiltered.defects] == [1, 2, 0]
    filtered = gpuad.load(texture_model_path, min_area=200).inspect(images, maps=False)
    assert list(filtered.verdicts) == [Verdict.PASS, Verdict.FAIL, Verdict.FAIL]
    assert [len(defects) for defects in filtered.defects] == [0, 1, 0]
    assert contains_point(filtered.defects[1][0].box, 135, 75)


def test_predict_writes_json_lines_masks_and_heat_maps(texture_model_path, tmp_path, cli):
    textures = create_gray_textures(2, seed=1)
    directory = tmp_path / "images"
    directory.mkdir()
    anomalous_path = directory / 'a "é".png'
    Image.fromarray(draw_red_boxes(textures[0], (150, 20, 30, 16))).save(anomalous_path)
    Image.fromarray(textures[1]).save(directory / "b.png")
    (directory / "c.png").write_bytes(b"no image")
    json_path = tmp_path / "results.jsonl"
    output_options = "--json", json_path, "--masks", directory, "--heatmaps", directory
    for _ in range(2):  # The second run must not read the first run's masks as inputs.
        status, _, _ = cli("predict", texture_model_path, directory, *output_options)
        assert status == 1

    failed_record, passed_record, error_record = map(json.loads, json_path.read_text().splitlines())
    assert failed_record["path"] == str(anomalous_path)
    assert failed_record["verdict"] == "fail"
    assert passed_record["defects"] == []
    assert passed_record["error"] is None
    assert error_record["score"] is None
    assert "damaged" in error_record["error"]

    mask = np.asarray(Image.open(failed_record["mask"]))
    [defect] = failed_record["defects"]
    x, y, width, height = defect["box"]
    assert mask.shape == (120, 200)
    assert (mask == 255).sum() == mask[y : y + height, x : x + width].sum() / 255 == defect["area"]
    assert not np.asarray(Image.open(passed_record["mask"])).any()
    heat_map = np.asarray(Image.open(failed_record["heat_map"]))
    assert heat_map[y - 2, x + 5].tolist() == [255] * 3


def test_region_metrics_match_manual_computation():
    true_mask = np.zeros((10, 10), bool)
    true_mask[1:3, 1:3] = True
    true_mask[7, 7] = True
    predicted_regions = [
        ((2, 2, 2, 5), np.ones((5, 2), bool)),
        ((10, 0, 5, 6), np.ones((6, 5), bool)),
    ]
    accumulator = RegionMetricAccumulator()
    accumulator.add(predicted_regions, (20, 20), MaskRegions.from_mask(true_mask), failed=True)
    accumulator.add([], (20, 20), MaskRegions.from_mask(true_mask), failed=False)
    assert accumulator.compute_metrics() == {
        "defects_hit": 0.25,
        "defects_hit_in_failed": 0.5,
        "false_regions": 0.5,
        "area_ratio": 2.0,
    }


def test_evaluate_reports_region_metrics(parts_root):
    metrics = gpuad.evaluate(parts_root, "patch-pca", size=64).mean
    assert metrics["defects_hit_in_failed"] > 0.9
    assert metrics["defects_hit"] <= metrics["defects_hit_in_failed"]
    assert metrics["false_regions"] < 1


@pytest.mark.parametrize("method", gpuad.methods())
@pytest.mark.parametrize("roi_type", ["box", "mask"])
def test_pixels_outside_the_roi_affect_neither_fit_nor_scores(method, roi_type, tmp_path):
    parts = create_sample_arrays(size=64, train=20, test=6)
    mask_path = tmp_path / "roi.png"
    if roi_type == "box":
        roi = 20, 9, 30, 40
        roi_mask = np.pad(np.ones((40, 30), bool), [(9, 15), (20, 14)])
    else:
        roi = mask_path
        roi_mask = create_disk_mask()
    Image.fromarray(roi_mask).save(mask_path)

    def randomize_outside_roi(images):
        noise = np.random.default_rng(0).integers(0, 256, images.shape, np.uint8)
        return np.where(roi_mask[..., None], images, noise)

    detector = create_small_detector(method, roi=roi)
    expected_scores = detector.fit(parts.train).anomaly_score(parts.test)
    model_path = tmp_path / "model"
    detector.fit(randomize_outside_roi(parts.train)).save(model_path)
    mask_path.unlink()
    loaded = gpuad.load(model_path, threshold=-1e9)
    result = loaded.inspect(randomize_outside_roi(parts.test))
    assert_allclose(result.scores, expected_scores, rtol=1e-6)
    for defects in result.defects:
        assert not render_defect_mask(defects, (64, 64))[~roi_mask].any()
    assert str(tmp_path).encode() not in model_path.read_bytes()
    assert load_roi(loaded.roi, [(64, 64)]).box == detector.model_.preprocessor.roi.box


def test_input_size_applies_to_the_roi_and_boxes_use_source_coordinates():
    detector = gpuad.create("pca", size=40, error="top", n_components=3, roi="100,40,80,20")
    assert detector.fit(create_gray_textures(30)).describe()["shape"] == [20, 80, 3]
    image = draw_red_boxes(create_gray_textures(1, seed=1)[0], (150, 45, 10, 8), (10, 10, 40, 40))
    upscaled_image = image.repeat(2, axis=0).repeat(2, axis=1)
    result = detector.inspect([image, upscaled_image, image[:, :150], np.full_like(image, 255)])
    assert result.defects[0][0].box == (150, 45, 10, 8)
    assert result.defects[1][0].box == (300, 90, 20, 16)
    assert "the roi is for photos that are 200 wide" in result.errors[2]
    assert result.reasons[3] == "the frame is white"


@pytest.mark.parametrize(
    ("roi", "error_class", "expected_message"),
    [
        (np.ones((200, 120)), DataError, "120 wide and 200 high, but the photos are 200 wide"),
        (np.zeros((120, 200)), DataError, "is empty"),
        ("missing.png", DataError, "missing.png"),
        ((150, 0, 51, 10), UsageError, "reaches outside"),
        ((0, 0, 0, 10), UsageError, "not empty"),
        ("-1,0,10,10", UsageError, "roi must be"),
    ],
)
def test_invalid_roi_raises(roi, error_class, expected_message):
    with pytest.raises(error_class, match=expected_message):
        gpuad.create("pca", roi=roi).fit(create_gray_textures(3))


def test_sweep_does_not_resume_after_the_roi_mask_changes(parts_root, tmp_path):
    board = parts_root / "board"
    image_path = next((board / "train/good").iterdir())
    mask = np.ones(Image.open(image_path).size, bool)
    mask_path = tmp_path / "roi.png"
    options = {"size": 16, "roi": mask_path, "csv": tmp_path / "sweep.csv"}
    Image.fromarray(mask).save(mask_path)
    gpuad.sweep(board, "pca", {"n_components": [2]}, **options)
    Image.fromarray(np.tril(mask)).save(mask_path)
    with pytest.raises(DataError, match="it has roi="):
        gpuad.sweep(board, "pca", {"n_components": [2]}, **options)


class PatchMeanExtractor(FeatureExtractor):
    """The means of 4 x 4 pixel patches, their diagonal sums in 2 x 2 windows, and their maximum."""

    def get_patch_size(self):
        return 4

    def fit(self, pixels, order, context):
        return self

    def extract(self, pixels, context):
        image_count, height, width, _ = pixels.shape
        means = pixels.reshape(image_count, height // 4, 4, width // 4, 4, -1).mean(axis=(2, 4))
        return {
            "patches": FeatureMap(means, 4),
            "windows": FeatureMap(means[:, 1:, 1:] + means[:, :-1, :-1], 4),
            "global_max": FeatureMap(means.max(axis=(1, 2), keepdims=True), None),
        }


@pytest.mark.parametrize("seed", range(8))
def test_merged_tile_features_match_untiled_features(seed):
    rng = np.random.default_rng(seed)
    context = ExecutionContext(get_backend("cpu"))
    height, width = 4 * rng.integers([3, 50], [40, 90])
    pixels = rng.random((2, height, width, 3))
    extractor = PatchMeanExtractor()
    tiled = TiledExtractor(extractor, max_tile_length=8).fit(pixels, np.arange(2), context)
    assert tiled.describe()["tiles"] >= 8
    actual_maps = tiled.extract(pixels, context)
    expected_maps = extractor.extract(pixels, context)
    assert actual_maps.keys() == expected_maps.keys()
    for name, expected in expected_maps.items():
        assert_allclose(actual_maps[name].values, expected.values)
        assert actual_maps[name].stride == expected.stride


@pytest.mark.parametrize("method", ["dino", "winclip"])
def test_transformer_processes_a_large_image_in_tiles(method, tmp_path):
    images = create_gray_textures(3, (500, 900))
    detector = create_small_detector(method, size=680).fit(images[:2])
    detector.save(tmp_path / "model")
    result = gpuad.load(tmp_path / "model", "strict").inspect(images[2:])
    assert detector.describe()["tiles"] >= 4
    assert result.maps.shape == (1, 507, 912)
    assert_allclose(result.scores, detector.anomaly_score(images[2:]), rtol=1e-3)


@pytest.mark.parametrize("method", ["patch-pca", "pca"])
def test_smallest_defect_sets_the_input_size_and_small_defects_are_localized(method):
    def create_upscaled_textures(image_count, seed):
        textures = create_gray_textures(image_count, (150, 200), seed)
        return textures.repeat(2, axis=1).repeat(2, axis=2)

    detector = create_small_detector(method, smallest_defect=8).fit(create_upscaled_textures(20, 0))
    description = detector.describe()
    assert description["shape"] == pytest.approx([150, 200, 3], abs=2)
    assert description["smallest_defect_seen"] == pytest.approx(8, rel=0.02)

    images = create_upscaled_textures(12, 1)
    positions = np.random.default_rng(0).integers(8, 280, (12, 2))
    for image, (x, y) in zip(images, positions, strict=True):
        image[y : y + 8, x : x + 8] = 10
    for defects, (x, y) in zip(detector.inspect(images).defects, positions, strict=True):
        assert contains_point(defects[0].box, x + 4, y + 4)
    with pytest.raises(UsageError, match="limit is 8192"):
        create_small_detector(method, smallest_defect=0.1).fit(images)


def test_defect_score_is_independent_of_image_size():
    def compute_mean_defect_score(size):
        detector = create_small_detector("patch-pca", size=size, scorer="gaussian")
        detector.fit(create_gray_textures(10, (size, size)))
        textures = create_gray_textures(3, (size, size), seed=1)
        anomalous_images = [draw_red_boxes(image, (96, 96, 16, 16)) for image in textures]
        return detector.anomaly_score(anomalous_images).mean()

    assert compute_mean_defect_score(768) == pytest.approx(compute_mean_defect_score(340), rel=0.2)
