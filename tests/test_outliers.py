"""Which training images are learned, which are set aside, and which set the threshold."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import gpuad
from gpuad.training.outliers import compute_outlier_cutoff
from gpuad.training.screening import screen_images
from gpuad.training.variants import find_variants
from gpuad.verdicts import Reason
from tests.rejection_rate import compute_rejection_rate
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector
from tests.synthetic_images import add_sensor_noise, create_gray_textures, create_textured_parts


def create_smooth_parts(image_count, seed):
    """Return images of another product: a disk without sharp edges."""
    rows, columns = np.indices((64, 64))
    disk = 40 + 190 * np.exp(-((rows - 32) ** 2 + (columns - 32) ** 2) / 300)
    return add_sensor_noise(np.tile(disk[..., None], (image_count, 1, 1, 3)), seed)


def jitter_images(images, rng):
    copies = []
    for image in images:
        shift = tuple(rng.integers(-2, 3, 2).tolist())
        padded = Image.fromarray(np.pad(image, [(8, 8), (8, 8), (0, 0)], "reflect"))
        rotated = padded.rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC, translate=shift)
        copies.append(np.asarray(rotated)[8:-8, 8:-8])
    return np.stack(copies)


@pytest.mark.parametrize("method", ["pca", "ocsvm"])
@pytest.mark.parametrize("duplicate_count", [0, 2, 30])
def test_published_methods_learn_from_every_valid_image(method, duplicate_count):
    originals = create_textured_parts(40)
    originals[39] = 255 - originals[39]
    train = np.concatenate([originals, add_sensor_noise(originals[:duplicate_count])])
    test = create_textured_parts(5, seed=2)

    detector = create_small_detector(method, size=64).fit([*train, np.zeros_like(train[0])])

    uncalibrated = create_small_detector(method, size=64, false_alarm_rate=None).fit(train)
    assert detector.anomaly_score(test) == pytest.approx(uncalibrated.anomaly_score(test), rel=1e-4)
    assert detector.suspects_ == [39, len(train)]
    assert detector.describe()["held_out_images"] == 39
    assert detector.threshold_ < detector.training_.scores[39]


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize(("point_count", "nu"), [(1200, 1e-6), (300, 0.02), (40, 0.25)])
def test_svm_predicts_at_most_nu_training_outliers(kernel, point_count, nu):
    points = np.random.default_rng(0).normal(size=(point_count, 8))
    labels = gpuad.OneClassSVM(kernel=kernel, nu=nu).fit(points).predict(points)
    assert np.mean(labels == -1) <= nu


@pytest.mark.parametrize("gamma", [10.0, 1e4])
def test_svm_with_a_narrow_kernel_predicts_at_most_nu_training_outliers(gamma):
    points = np.random.default_rng(0).normal(5, 3, size=(200, 30))
    labels = gpuad.OneClassSVM(gamma=gamma, nu=0.1).fit(points).predict(points)
    assert np.mean(labels == -1) <= 0.1


def test_small_shift_scores_far_below_a_defect_even_if_all_training_poses_are_equal():
    part = create_sample_arrays(size=128, train=1, test=0).train[0]
    frames = np.stack([part] * 40) + ndimage.gaussian_filter(
        np.random.default_rng(0).normal(0, 20, (40, 128, 128, 1)), (0, 1, 1, 0)
    )
    frames = frames.clip(0, 255).astype(np.uint8)
    detector = gpuad.create("patch-pca", size=128).fit(frames[:30])
    shifted = np.roll(frames[30:], 1, axis=2)
    # Without the pose deviations, a shift scores over twice the threshold.
    assert np.median(detector.anomaly_score(shifted)) < 1.15 * detector.threshold_
    shifted[:, 60:68, 60:68] = 0
    assert detector.anomaly_score(shifted).min() > 1.5 * detector.threshold_


def test_cutoff_keeps_a_long_tail_of_narrowly_spread_scores():
    tail = [1.15, 1.16, 1.17, 1.18, 1.2, 1.23, 1.26, 1.4]
    scores = np.concatenate([np.random.default_rng(0).normal(1, 0.02, 110), tail, [3, 5]])
    assert np.sum(scores > compute_outlier_cutoff(scores)) == 2


@pytest.mark.parametrize("invalid_count", [2, 5, 12])
@pytest.mark.parametrize("kind", ["black", "white", "blurred", "empty"])
def test_several_invalid_frames_are_all_set_aside(kind, invalid_count):
    images = create_textured_parts(30 + invalid_count)
    frames = images[30:]
    if kind == "blurred":
        frames[:] = ndimage.gaussian_filter(frames, (0, 2.5, 2.5, 0))
    elif kind == "empty":
        frames[:] = np.random.default_rng(0).normal(110, 14, (*frames.shape[:3], 1))
    else:
        frames[:] = add_sensor_noise(np.full(frames.shape, 4 if kind == "black" else 252))
    is_valid = screen_images(images, keep_invalid=False).is_valid
    assert is_valid.tolist() == [True] * 30 + [False] * invalid_count


def test_smooth_variant_is_a_valid_frame():
    images = np.concatenate([create_textured_parts(30), create_smooth_parts(3, seed=0)])
    screening = screen_images(images, keep_invalid=False)
    assert screening.reasons == [Reason.NONE] * 33


@pytest.mark.parametrize("variant_count", [2, 4])
def test_rare_variant_is_learned(variant_count):
    images = create_textured_parts(60)
    images[40:] = images[40:, :, :, [1, 0, 2]]
    detector = create_small_detector("patch-pca", size=64).fit(images[: 40 + variant_count])
    assert detector.suspects_ == []
    assert compute_rejection_rate(detector, images[44:]) <= 0.5


def test_only_unusual_images_with_a_near_neighbor_are_variants():
    descriptors = np.random.default_rng(0).normal(size=(40, 32))
    descriptors[:2] += 6
    descriptors[2] -= 6
    is_variant = find_variants(descriptors, np.arange(40) < 4)
    assert np.flatnonzero(is_variant).tolist() == [0, 1]


@pytest.mark.parametrize("augmentation", ["flip", "jitter"])
@pytest.mark.parametrize("method", ["pca", "patch-pca"])
def test_augmented_copies_are_held_out_with_their_originals(method, augmentation):
    images = create_gray_textures(54, (96, 96))
    originals = images[:14]
    if augmentation == "flip":
        copies = [originals[:, ::-1], originals[:, :, ::-1], np.rot90(originals, axes=(1, 2))]
    else:
        rng = np.random.default_rng(0)
        copies = [jitter_images(originals, rng) for _ in range(3)]

    detector = create_small_detector(method, size=96).fit(np.concatenate([originals, *copies]))

    assert detector.describe()["held_out_images"] == 14
    assert detector.false_alarm_rate_ == pytest.approx(1 / 15)
    assert compute_rejection_rate(detector, images[14:]) <= 0.2


def test_ocsvm_scores_and_threshold_keep_one_unit_with_a_single_duplicate():
    images = create_sample_arrays(size=32, train=240, test=0).train
    detector = create_small_detector("ocsvm", false_alarm_rate=0.2)
    detector.fit(np.concatenate([images[:120], images[:1]]))
    assert np.isnan(detector.training_.scores[120])
    assert compute_rejection_rate(detector, images[120:]) == pytest.approx(0.2, abs=0.12)
