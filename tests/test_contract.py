"""The contract that every method fulfills. A newly registered method is tested automatically."""

import copy
import math
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.stats import betabinom
from sklearn.base import clone

import gpuad
from gpuad.backend import get_backend
from gpuad.errors import DataError, UsageError
from gpuad.verdicts import Verdict
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector

TARGET_FPR = 0.2
TRIAL_COUNT = 4
TRIAL_TRAIN_COUNT = 180
TRIAL_TEST_COUNT = 120
# The probability that a correctly calibrated method fails, for a random choice of images.
SIGNIFICANCE_LEVEL = 0.01


@pytest.fixture(scope="module", params=gpuad.methods())
def method(request):
    return request.param


@pytest.fixture(scope="module")
def fitted_detector(method, parts):
    return create_small_detector(method).fit(parts.train)


@pytest.fixture(scope="module")
def normal_splits():
    """Independent pairs of normal training images and normal test images."""
    image_count = TRIAL_COUNT * (TRIAL_TRAIN_COUNT + TRIAL_TEST_COUNT)
    images = create_sample_arrays(train=image_count, seed=1).train
    return [np.split(trial, [TRIAL_TRAIN_COUNT]) for trial in np.split(images, TRIAL_COUNT)]


def test_refit_reproduces_scores(fitted_detector, parts):
    scores = fitted_detector.anomaly_score(parts.test)
    assert scores.shape == (len(parts.test),)
    assert len(set(scores)) == len(scores)
    refitted_detector = clone(fitted_detector).fit(parts.train)
    assert_array_equal(refitted_detector.anomaly_score(parts.test), scores)


def test_score_is_independent_of_batch(fitted_detector, parts):
    single_image_scores = [fitted_detector.anomaly_score(image)[0] for image in parts.test[:3]]
    batch_with_outlier = np.concatenate([parts.test[:3], 255 - parts.test[:1]])
    batch_scores = fitted_detector.anomaly_score(batch_with_outlier)
    assert_allclose(batch_scores[:3], single_image_scores, rtol=1e-4)


def test_all_input_types_give_equal_scores(fitted_detector, parts, tmp_path, device):
    images = parts.test[:3]
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    batch_inputs = [
        tmp_path,
        str(tmp_path),
        paths,
        np.array(paths),
        iter(paths),
        iter(images),
        [path.read_bytes() for path in paths],
        [Image.fromarray(image) for image in images],
        list(images),
        images / 255,
        images.astype(np.float32),
        images.astype(int),
        images * np.uint16(257),
        get_backend(device).asarray(images),
    ]
    expected = fitted_detector.anomaly_score(images)
    for batch_input in batch_inputs:
        assert_allclose(
            fitted_detector.anomaly_score(batch_input), expected, rtol=1e-3, strict=True
        )
    for single_input in paths[0], paths[0].read_bytes(), images[0], tmp_path.glob("0.png"):
        scores = fitted_detector.anomaly_score(single_input)
        assert_allclose(scores, expected[:1], rtol=1e-3, strict=True)
    assert fitted_detector.anomaly_score([]).shape == (0,)


def test_inspect_returns_consistent_result(fitted_detector, parts):
    result = fitted_detector.inspect(parts.test)
    assert_allclose(result.scores, fitted_detector.anomaly_score(parts.test), rtol=1e-4)
    assert_array_equal(np.argsort(result.calibrated), np.argsort(result.scores))
    assert_array_equal(result.verdicts == "fail", result.scores > fitted_detector.threshold_)
    assert result.sizes == [(32, 32)] * len(parts.test)
    assert result.paths == [None] * len(parts.test)
    if fitted_detector.has_maps:
        assert result.maps.shape == (len(parts.test), *fitted_detector.model_.preprocessor.shape)
        assert np.isfinite(result.maps).all()
    else:
        assert result.maps is None


def compute_false_positive_pmf(calibration):
    """Return the distribution of the false positive count among `TRIAL_TEST_COUNT` images.

    If the threshold is the k-th highest of n scores that are exchangeable with new ones, its false
    positive rate follows Beta(k, n + 1 - k), so the count is beta-binomial. The excluded outliers
    are normal images too, and rank above all calibration scores.
    """
    score_count = calibration.sample_count + calibration.outlier_count
    rank = math.floor(TARGET_FPR * (calibration.sample_count + 1)) + calibration.outlier_count
    counts = np.arange(TRIAL_TEST_COUNT + 1)
    return betabinom.pmf(counts, TRIAL_TEST_COUNT, rank, score_count + 1 - rank)


# Each small configuration, except where another is needed beside a known bias.
FPR_CASES = [
    *(
        pytest.param(name, {}, id=name)
        for name in gpuad.methods()
        if name not in ("pca", "patch-svdd")
    ),
    pytest.param("pca", {"n_components": 20}, id="pca"),
    pytest.param("patch-svdd", {"whiten": False}, id="patch-svdd"),
    pytest.param("pca", {"n_components": 5}, id="pca-few-components"),
]


@pytest.mark.parametrize(("method_name", "params"), FPR_CASES)
def test_false_positive_rate_matches_target(method_name, params, normal_splits):
    false_positive_count = 0
    total_pmf = np.ones(1)
    for train_images, test_images in normal_splits:
        detector = create_small_detector(method_name, false_alarm_rate=TARGET_FPR, **params)
        detector.fit(train_images)
        verdicts = detector.inspect(test_images, maps=False).verdicts
        false_positive_count += np.count_nonzero(verdicts == Verdict.FAIL)
        total_pmf = np.convolve(total_pmf, compute_false_positive_pmf(detector.model_.calibration))
    tail_probability = SIGNIFICANCE_LEVEL / 2
    min_count, max_count = np.searchsorted(
        np.cumsum(total_pmf), [tail_probability, 1 - tail_probability]
    )
    # Too few calibration scores or too many outliers must not widen the bounds unnoticed.
    image_count = TRIAL_COUNT * TRIAL_TEST_COUNT
    assert min_count >= 0.09 * image_count
    assert max_count <= 0.33 * image_count
    assert min_count <= false_positive_count <= max_count


def test_calibration_does_not_change_scores(method, parts):
    uncalibrated_detector = create_small_detector(method, false_alarm_rate=None).fit(parts.train)
    calibrated_detector = create_small_detector(method, keep_suspects=True).fit(parts.train)
    result = uncalibrated_detector.inspect(parts.test)
    assert_allclose(result.scores, calibrated_detector.anomaly_score(parts.test), rtol=1e-4)
    assert set(result.verdicts) == {""}


def test_saved_model_gives_same_results_on_any_backend(fitted_detector, parts, tmp_path, backend):
    fitted_detector.save(tmp_path / "model")
    loaded_detector = gpuad.load(tmp_path / "model", backend=backend.name)
    actual = loaded_detector.inspect(parts.test)
    expected = fitted_detector.inspect(parts.test)
    assert_allclose(actual.scores, expected.scores, rtol=1e-3)
    assert_array_equal(actual.verdicts, expected.verdicts)
    assert loaded_detector.describe() == fitted_detector.describe()
    if fitted_detector.has_maps:
        assert_allclose(actual.maps, expected.maps, atol=1e-3 * expected.maps.max())
    loaded_detector.save(tmp_path / "resaved")
    reloaded_detector = gpuad.load(tmp_path / "resaved")
    assert_allclose(reloaded_detector.anomaly_score(parts.test), expected.scores, rtol=1e-4)


def test_changing_fixed_parameter_invalidates_model(fitted_detector, parts, tmp_path):
    detector = copy.deepcopy(fitted_detector)
    detector.set_params(**fitted_detector.get_params())
    assert detector.threshold_ == fitted_detector.threshold_
    detector.random_state = 1
    with pytest.raises(UsageError, match="random_state is fixed"):
        detector.inspect(parts.test)
    with pytest.raises(UsageError, match="random_state is fixed"):
        detector.save(tmp_path / "model")
    detector.random_state = 0
    assert_allclose(detector.anomaly_score(parts.test), fitted_detector.anomaly_score(parts.test))
    with pytest.raises(FrozenInstanceError):
        detector.model_.calibration = None


def test_class_hierarchy_is_shallow_with_single_inheritance(method):
    classes = type(gpuad.create(method)).__mro__[:-1]
    assert len(classes) <= 3
    assert all(len(cls.__bases__) == 1 for cls in classes)


@pytest.mark.parametrize(
    ("method_name", "params", "expected_names"),
    [
        ("patch-pca", {"bank_size": 50, "clusters": 3}, ["bank_size"]),
        ("dino", {"clusters": 3, "shrinkage": 0.2, "layers": "7+8+9"}, ["clusters", "shrinkage"]),
        ("ocsvm", {"degree": 2, "n_components": 180}, ["degree"]),
        ("cutpaste", {"image_scorer": "density", "steps": 300}, ["image_scorer"]),
        ("patch-svdd", {"top_share": 0.5, "bank_size": None}, ["top_share"]),
        ("deep-svdd", {"pretrained": False, "backbone": "resnet34"}, ["backbone"]),
    ],
)
def test_unused_parameters_are_listed(method_name, params, expected_names):
    assert gpuad.create(method_name, **params).list_unused_params() == expected_names


def test_unused_parameter_logs_warning(parts, caplog):
    create_small_detector("patch-pca", bandwidth=2.0).fit(parts.train[:2])
    assert "patch-pca does not use bandwidth" in caplog.text


def test_input_is_not_modified(method, parts):
    train_images = parts.train.astype(np.float32)
    create_small_detector(method).fit(train_images).anomaly_score(train_images)
    assert_array_equal(train_images, parts.train)


def test_invalid_usage_raises_descriptive_error(method, parts):
    with pytest.raises(UsageError, match="Did you mean 'size'"):
        gpuad.create(method, sise=3)
    with pytest.raises(UsageError, match="size must be"):
        gpuad.create(method, size=0)
    with pytest.raises(UsageError, match="not fitted"):
        create_small_detector(method).anomaly_score(parts.test)
    with pytest.raises(DataError, match="channels last"):
        create_small_detector(method).fit(parts.train.transpose(0, 3, 1, 2))


def test_unknown_method_suggests_closest_name():
    with pytest.raises(UsageError, match="Did you mean 'ocsvm'"):
        gpuad.create("oc-svm")
