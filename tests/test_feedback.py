"""Feedback: known defects in `fit`, and `update` of a saved model."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import gpuad
from bench import benign_marks
from gpuad.errors import UsageError
from gpuad.features.dinov2.weights import MODEL_NAME
from gpuad.metrics.image import compute_auroc
from gpuad.verdicts import Verdict
from tests.rejection_rate import compute_rejection_rate
from tests.small_detectors import create_small_detector, create_timm_weights
from tests.synthetic_images import create_gray_textures

RED_OFFSET = 90, -90, -90
BLUE_OFFSET = -90, -90, 90
FAINT_OFFSET = -12, -12, -12


def create_textures(image_count, seed):
    return create_gray_textures(image_count, (96, 96), seed)


def add_squares(images, color_offset, seed=0):
    """Return a copy of `images`, with the RGB `color_offset` added to a random square of each."""
    images = images.copy()
    rng = np.random.default_rng(seed)
    for image in images:
        y, x = rng.integers(8, 76, 2)
        square = image[y : y + 12, x : x + 12]
        square[...] = (square + np.array(color_offset)).clip(0, 255)
    return images


def draw_marks(images, mark_type, seed=0):
    """Return `images` resized to 168 x 168 pixels, each with a mark of `mark_type`."""
    rng = np.random.default_rng(seed)
    resized_images = [Image.fromarray(image).resize((168, 168)) for image in images]
    return np.stack(
        [benign_marks.add_benign_mark(image, mark_type, rng) for image in resized_images]
    )


def add_sticker(images, seed=0):
    """Return a copy of `images` with a green square of random brightness at a fixed position."""
    images = images.copy()
    green_levels = np.random.default_rng(seed).integers(200, 220, len(images))
    for image, green_level in zip(images, green_levels, strict=True):
        image[36:48, 48:60] = 40, green_level, 40
    return images


def write_images(directory, images):
    """Create `directory`, write `images` to files that start with its name, and return it."""
    directory.mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{directory.name}{index}.png")
    return directory


@pytest.fixture(scope="module")
def patch_pca_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("feedback") / "patch-pca.gpuad"
    detector = gpuad.create("patch-pca", size=96, clusters=4, false_alarm_rate=0.1)
    detector.fit(create_textures(60, 0)).save(path)
    return path


class DinoCase(NamedTuple):
    """A saved `dino` model, and functions that add a benign mark or a defect to images."""

    model_path: Path
    add_benign_mark: Callable
    add_defect: Callable


@pytest.fixture(scope="module", params=["seeded-weights", "published-weights"])
def dino_case(request, tmp_path_factory):
    """Seeded weights need no download, but recognize a mark only at a fixed position."""
    model_path = tmp_path_factory.mktemp("feedback") / "dino.gpuad"
    if request.param == "seeded-weights":
        params = {"size": 112, "layers": 0, "weights": create_timm_weights(MODEL_NAME)}
        case = DinoCase(model_path, add_sticker, partial(add_squares, color_offset=BLUE_OFFSET))
    else:
        request.getfixturevalue("shared_data")  # Skips the test if GPUAD_DATA is not set.
        params = {"size": 168}
        case = DinoCase(
            model_path,
            partial(draw_marks, mark_type="tick"),
            partial(draw_marks, mark_type="label"),
        )
    detector = gpuad.create("dino", false_alarm_rate=0.1, keep_suspects=True, **params)
    detector.fit(create_textures(20, 0)).save(model_path)
    return case


def test_benign_mark_passes_after_update_and_defects_still_fail(dino_case, tmp_path, backend):
    detector = gpuad.load(dino_case.model_path, backend.name)
    benign_images = dino_case.add_benign_mark(create_textures(10, 2), seed=2)
    assert compute_rejection_rate(detector, benign_images) == 1
    threshold = detector.threshold_
    detector.update(good=dino_case.add_benign_mark(create_textures(5, 1)))
    detector.save(tmp_path / "updated")
    updated = gpuad.load(tmp_path / "updated", backend.name)
    assert updated.threshold_ == threshold
    assert compute_rejection_rate(updated, benign_images) <= 0.2
    assert compute_rejection_rate(updated, add_squares(create_textures(5, 3), RED_OFFSET)) == 1
    assert compute_rejection_rate(updated, dino_case.add_defect(benign_images[:5])) == 1


def test_known_defects_improve_auroc_and_preserve_the_false_alarm_rate(patch_pca_model_path):
    detector = gpuad.load(patch_pca_model_path)
    normal_images = create_textures(200, 4)
    faint_defects = add_squares(create_textures(60, 5), FAINT_OFFSET, 5)
    images = np.concatenate([normal_images, faint_defects])
    is_anomalous = np.arange(260) >= 200
    initial_auroc = compute_auroc(is_anomalous, detector.anomaly_score(images))

    detector.update(defects=add_squares(create_textures(8, 6), FAINT_OFFSET, 6))
    updated_auroc = compute_auroc(is_anomalous, detector.anomaly_score(images))
    assert 1 - updated_auroc < 0.8 * (1 - initial_auroc)
    measured_fpr = compute_rejection_rate(detector, normal_images)
    assert measured_fpr == pytest.approx(detector.false_alarm_rate_, abs=0.07)
    assert compute_rejection_rate(detector, add_squares(create_textures(10, 3), RED_OFFSET)) == 1
    recall_at_fpr = detector.catch_rates_
    assert list(recall_at_fpr.values()) == sorted(recall_at_fpr.values())
    measured_recall = compute_rejection_rate(detector, faint_defects)
    assert recall_at_fpr[detector.false_alarm_rate_] == pytest.approx(measured_recall, abs=0.35)


def test_recall_of_known_defects_is_out_of_fold(patch_pca_model_path):
    """Normal images that are mislabeled as defects must have a low recall."""
    detector = gpuad.load(patch_pca_model_path).update(defects=create_textures(20, 7))
    assert detector.catch_rates_[detector.false_alarm_rate_] <= 0.3


def test_incremental_updates_match_a_fit_with_defects(patch_pca_model_path):
    defects = add_squares(create_textures(6, 6), FAINT_OFFSET)
    test_images = create_textures(4, 8)
    updated = gpuad.load(patch_pca_model_path, "strict")
    updated.update(defects=defects[:1]).update(defects=defects[1:])
    refitted = gpuad.load(patch_pca_model_path).fit(create_textures(60, 0), defects=defects)
    expected_scores = refitted.anomaly_score(test_images)
    assert_allclose(updated.anomaly_score(test_images), expected_scores, rtol=1e-3)
    assert updated.threshold_ == pytest.approx(refitted.threshold_, rel=1e-3)


def test_update_command_warns_about_a_normal_image_that_resembles_a_known_defect(
    dino_case, tmp_path, cli
):
    defects = add_squares(create_textures(5, 1), RED_OFFSET)
    defect_directory = write_images(tmp_path / "bad", defects)
    updated_path = tmp_path / "updated.gpuad"
    status, stdout, _ = cli(
        "update", dino_case.model_path, "--defects", defect_directory, "-o", updated_path
    )
    assert status == 0
    assert "5 of 5" in stdout

    normal_directories = (
        write_images(tmp_path / "benign", dino_case.add_benign_mark(create_textures(2, 2))),
        write_images(tmp_path / "mislabeled", add_squares(create_textures(1, 3), RED_OFFSET, 3)),
    )
    command = "update", updated_path, "-o", updated_path
    status, _, stderr = cli(*command, "--good", *normal_directories)
    assert status == 0
    [warning] = [line for line in stderr.splitlines() if "resembles" in line]
    assert "mislabeled0.png" in warning
    assert compute_rejection_rate(gpuad.load(updated_path), defect_directory) == 1

    assert cli(*command)[0] == 2
    status, _, stderr = cli(*command, "--good", defect_directory, "--defects", defect_directory)
    assert status == 2
    assert "both as good and as a defect" in stderr


def test_updates_with_defects_lower_no_score_and_keep_every_threshold(patch_pca_model_path):
    detector = gpuad.load(patch_pca_model_path)
    calibration = detector.model_.calibration
    images = np.concatenate(
        [
            create_textures(10, 4),
            add_squares(create_textures(10, 5), FAINT_OFFSET),
            add_squares(create_textures(5, 3), BLUE_OFFSET),
        ]
    )
    scores = [detector.anomaly_score(images)]
    # The second update is of another type, and the third is mislabeled.
    for seed, color_offset in enumerate([FAINT_OFFSET, RED_OFFSET, (0, 0, 0)], 10):
        detector.update(defects=add_squares(create_textures(5, seed), color_offset, seed))
        scores.append(detector.anomaly_score(images))
    assert (np.diff(scores, axis=0) >= 0).all()
    assert (scores[1][10:20] > scores[0][10:20]).any()
    assert_allclose(scores[-1][:10], scores[0][:10])
    assert detector.model_.calibration == calibration


def test_update_logs_the_threshold_and_the_recall(patch_pca_model_path, caplog):
    detector = gpuad.load(patch_pca_model_path)
    defects = add_squares(create_textures(8, 6), FAINT_OFFSET, 6)
    initial_count = round(8 * compute_rejection_rate(detector, defects))
    with caplog.at_level(logging.INFO, "gpuad"):
        detector.update(defects=defects)
    updated_count = round(8 * detector.catch_rates_[detector.false_alarm_rate_])
    assert updated_count >= initial_count
    assert f"Threshold: {detector.threshold_:.6g} before and after" in caplog.text
    assert f"{initial_count}/8 before, {updated_count}/8 after" in caplog.text


def test_repeated_defect_counts_once(patch_pca_model_path, tmp_path, caplog):
    defects = add_squares(create_textures(3, 6), FAINT_OFFSET)
    expected = gpuad.load(patch_pca_model_path).update(defects=defects)
    detector = gpuad.load(patch_pca_model_path).update(defects=defects[[0, 1, 0, 2]])
    detector.save(tmp_path / "updated")
    detector = gpuad.load(tmp_path / "updated")
    detector.update(defects=write_images(tmp_path / "copies", defects))
    assert "copies2.png is a copy of a known defect" in caplog.text
    assert detector.model_.defect_scores == pytest.approx(expected.model_.defect_scores)
    assert len(detector.model_.feedback.defect_stages) == 1


def test_different_defects_on_one_image_are_not_duplicates(patch_pca_model_path):
    defects = add_squares(create_textures(1, 6).repeat(4, axis=0), RED_OFFSET)
    detector = gpuad.load(patch_pca_model_path).update(defects=defects)
    assert len(detector.model_.defect_scores) == 4


@pytest.mark.parametrize(
    ("names", "expected_count"),
    [(["."], 2), (["bad", "good", "masks"], 2), (["good"], 3), (["bad", "good/good0.png"], 3)],
)
def test_defects_exclude_normal_and_mask_directories(
    patch_pca_model_path, tmp_path, names, expected_count
):
    write_images(tmp_path / "bad", add_squares(create_textures(2, 1), RED_OFFSET))
    write_images(tmp_path / "good", create_textures(3, 2))
    write_images(tmp_path / "masks", np.zeros((1, 96, 96), np.uint8))
    detector = gpuad.load(patch_pca_model_path)
    detector.update(defects=[tmp_path / name for name in names])
    assert len(detector.model_.defect_scores) == expected_count


@pytest.mark.parametrize("name", ["checked", "rejected"])
def test_good_excludes_defect_directories_and_known_defects(dino_case, tmp_path, name):
    """A directory such as "rejected" is named after the wrong verdict, which is no label."""
    directory = tmp_path / name
    directory.mkdir()
    defects = add_squares(create_textures(2, 1), RED_OFFSET)
    write_images(directory / "bad", defects)
    write_images(directory / "good", dino_case.add_benign_mark(create_textures(2, 2)))
    detector = gpuad.load(dino_case.model_path).update(good=directory)
    assert compute_rejection_rate(detector, defects) == 1
    assert compute_rejection_rate(detector, directory / "good") == 0

    expected_scores = detector.update(defects=defects).anomaly_score(defects)
    assert_allclose(detector.update(good=defects).anomaly_score(defects), expected_scores)


def test_default_method_learns_from_feedback(parts):
    defects = parts.test[parts.defective][:3]
    detector = create_small_detector("dino", size=64).fit(parts.train, defects=defects)
    rejected_images = parts.test[detector.inspect(parts.test).verdicts == Verdict.FAIL][-2:]
    assert len(detector.model_.defect_scores) == 3
    initial_scores = detector.anomaly_score(rejected_images)
    detector.update(good=rejected_images)
    assert (detector.anomaly_score(rejected_images) < initial_scores).all()


def test_method_without_feedback_support_only_measures_recall(parts, caplog):
    defects = parts.test[parts.defective]
    detector = create_small_detector("pca").fit(parts.train, defects=[*defects, defects[0]])
    assert len(detector.model_.defect_scores) == len(defects)
    assert "only measure" in caplog.text
    measured_recall = compute_rejection_rate(detector, defects)
    assert detector.catch_rates_[detector.false_alarm_rate_] == measured_recall
    with pytest.raises(UsageError, match="pca model cannot learn"):
        detector.update(good=defects)
    with pytest.raises(UsageError, match="patch-pca cannot add good"):
        create_small_detector("patch-pca").fit(parts.train).update(good=defects)
