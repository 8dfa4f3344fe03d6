"""Few-shot fits of `dino`, on too few images for a threshold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuad
from gpuad.backend import get_backend
from gpuad.scorers.memory_bank import NearestNeighborScorer
from gpuad.training import rotation_augmentation
from tests.small_detectors import create_small_detector, get_small_params


def create_bar_images(angles, seed=0):
    """Return noisy images of an off-center striped bar, rotated by multiples of 90 degrees."""
    image = np.full((32, 32, 3), 60.0)
    image[4:12, 2:26:2] = 220
    rng = np.random.default_rng(seed)
    images = np.stack([np.rot90(image, angle // 90) for angle in angles])
    return (images + rng.normal(0, 2, images.shape)).astype(np.uint8)


def score_upright_and_rotated(train_angles, **params):
    """Fit on bars at `train_angles`, and return the scores of new bars at 0 and 180 degrees."""
    detector = create_small_detector("dino", **params).fit(create_bar_images(train_angles))
    return detector.anomaly_score(create_bar_images([0, 180], seed=1))


def test_rotation_augmentation_accepts_unseen_angle(backend):
    upright_score, rotated_score = score_upright_and_rotated(
        [0, 90], turned_copies=True, backend=backend.name
    )
    assert rotated_score < 2 * upright_score


def test_unseen_angle_is_anomalous_without_rotation_augmentation(backend):
    upright_score, rotated_score = score_upright_and_rotated(
        [0, 90], turned_copies=False, backend=backend.name
    )
    assert rotated_score > 3 * upright_score


def test_rotation_is_anomalous_if_training_images_are_aligned():
    upright_score, rotated_score = score_upright_and_rotated([0, 0, 0])
    assert rotated_score > 3 * upright_score


def test_image_is_held_out_with_its_copies():
    backend = get_backend("cpu")
    features = np.random.default_rng(0).normal(size=(3, 4, 4, 5)).astype(np.float32)
    copies = features.repeat(7, axis=0)
    scorer = NearestNeighborScorer(whiten=False)
    fit_result = rotation_augmentation.fit_with_copies(scorer, features, copies, backend)
    reference_scorer = scorer.fit([features[1:]], backend).fitted_scorer
    expected = reference_scorer.compute_patch_scores(features[:1], backend)
    assert_allclose(fit_result.score_out_of_fold(features[:1], 0, False), expected, rtol=1e-4)


def test_one_shot_sweep_matches_evaluate(parts_root, tmp_path):
    category_directory = parts_root / "board"
    lines = ["path,label,split", f"{category_directory / 'train/good/000.png'},good,train"]
    for path in sorted(category_directory.glob("test/*/*")):
        lines.append(f"{path},{path.parent.name},test")
    csv_path = tmp_path / "one_shot.csv"
    csv_path.write_text("\n".join(lines))
    params = get_small_params("dino")
    rows = gpuad.sweep(csv_path, "dino", {"turned_copies": [True, False]}, **params)
    assert len(rows) == 2
    for row in rows:
        evaluation = gpuad.evaluate(csv_path, "dino", turned_copies=row["turned_copies"], **params)
        assert row["image_auroc"] == pytest.approx(evaluation.mean["image_auroc"])
