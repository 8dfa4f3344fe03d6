"""The conformal threshold, and the false alarm rate that it achieves."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image

import gpuad
from bench import false_alarms
from gpuad.datasets.layouts import find_categories
from gpuad.errors import UsageError
from gpuad.io.sources import resolve_training_images
from gpuad.io.training_images import read_training_images
from gpuad.postprocessing.calibration import calibrate
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.verdicts import Verdict
from tests import reference
from tests.rejection_rate import compute_rejection_rate
from tests.sample_images import create_sample_arrays


def read_training_pixels(images, size):
    source = resolve_training_images(images, normal_only=True)
    return read_training_images(source, PreprocessingConfig(size)).pixels


@settings(derandomize=True, deadline=None)
@given(st.integers(9, 400), st.floats(0.001, 0.5))
def test_threshold_is_the_conformal_quantile(score_count, target_fpr):
    scores = np.random.default_rng(score_count).permutation(score_count) + 1.0
    threshold, reported_fpr = calibrate(scores).get_threshold(target_fpr)
    # A new score is equally likely to fall into each of the score_count + 1 intervals.
    true_fpr = np.mean(np.arange(score_count + 1) + 0.5 > threshold)
    assert reported_fpr == pytest.approx(true_fpr)
    assert true_fpr <= target_fpr + 1e-9 or threshold == score_count
    assert true_fpr + 1 / (score_count + 1) > target_fpr


def test_false_alarm_rate_changes_without_refitting(parts, tmp_path, cli):
    expected = gpuad.create("pca", size=32, false_alarm_rate=0.2).fit(parts.train)
    detector = gpuad.create("pca", size=32).fit(parts.train)
    model = detector.model_
    model_path = tmp_path / "model"
    detector.save(model_path)
    assert detector.threshold_ > expected.threshold_
    assert detector.set_params(false_alarm_rate=0.2).threshold_ == expected.threshold_
    assert detector.model_ is model
    assert gpuad.load(model_path, false_alarm_rate=0.2).describe() == expected.describe()

    image_path = tmp_path / "image.png"
    Image.fromarray(parts.test[0]).save(image_path)
    _, _, stderr = cli("predict", model_path, image_path, "--set", "false_alarm_rate=0.2")
    assert expected.describe_threshold() in stderr


def test_uncalibrated_model_raises_for_a_false_alarm_rate(parts):
    detector = gpuad.create("pca", size=32, false_alarm_rate=None).fit(parts.train)
    with pytest.raises(UsageError, match="fitted with false_alarm_rate=none"):
        detector.set_params(false_alarm_rate=0.1).inspect(parts.test)
    assert detector.fit(parts.train).threshold_


def test_small_training_set_reports_the_achievable_false_alarm_rate(parts):
    detector = gpuad.create("pca", size=32, false_alarm_rate=0.01).fit(parts.train[:30])
    assert detector.false_alarm_rate_ == pytest.approx(1 / 31)
    assert "3.2%" in detector.describe_threshold()
    assert "takes 99 held-out images" in detector.describe_threshold()


@pytest.mark.parametrize(("image_count", "expects_verdicts"), [(2, False), (8, False), (9, True)])
def test_verdicts_require_nine_images_or_a_threshold(parts, image_count, expects_verdicts):
    detector = gpuad.create("pca", size=32).fit(parts.train[:image_count])
    result = detector.inspect(parts.test)
    assert np.isfinite(result.calibrated).all()
    has_verdict = result.verdicts != Verdict.NONE
    assert set(has_verdict) == {expects_verdicts}
    detector.set_params(threshold=float(np.median(result.scores)))
    assert compute_rejection_rate(detector, parts.test) == 0.5


@pytest.mark.parametrize("n_components", [5, 29])
def test_closed_form_leave_one_out_scores_match_refits(backend, n_components):
    train = create_sample_arrays(train=30).train
    [branch] = gpuad.create("pca", n_components=n_components).build_spec().branches
    fit_result = branch.scorer.fit([train], backend)
    actual = backend.to_numpy(fit_result.score_out_of_fold(train, 0, True)).ravel()
    expected = []
    for index in range(len(train)):
        other_images = np.delete(train, index, axis=0)
        [score] = reference.compute_pca_scores(other_images, train[[index]], min(n_components, 28))
        expected.append(score)
    assert np.median(np.abs(actual / expected - 1)) < 0.03
    assert np.corrcoef(actual, expected)[0, 1] > 0.95


@pytest.mark.parametrize(
    ("method", "params"),
    [("pca", {}), ("pca", {"svd_solver": "randomized", "n_components": 5}), ("ocsvm", {})],
)
def test_duplicate_images_do_not_lower_the_threshold(parts, method, params):
    images = parts.train[:20]
    expected_threshold = gpuad.create(method, size=32, **params).fit(images).threshold_
    detector = gpuad.create(method, size=32, **params).fit(np.concatenate([images, images]))
    assert detector.model_.calibration.sample_count == 20
    assert detector.threshold_ == pytest.approx(expected_threshold, rel=0.15)


@pytest.mark.parametrize("scorer_name", ["mixture", "neighbours"])
def test_false_alarm_rate_holds_for_rotated_parts(shared_data, scorer_name):
    images = read_training_pixels(shared_data / "mvtec/screw/train", 64)
    rates = [
        false_alarms.measure_rates(scorer_name, images, 100, False, seed) for seed in range(16)
    ]
    measured_fpr, reported_fpr = np.mean(rates, axis=0)
    assert reported_fpr / 1.5 < measured_fpr < reported_fpr * 1.5


@pytest.mark.parametrize("method", ["pca", "ocsvm"])
def test_false_alarm_rate_holds_on_real_images(shared_data, method):
    rates = []
    for category in find_categories(shared_data / "mvtec"):
        images = read_training_pixels(category.train, 64)
        for seed in range(12):
            shuffled = np.random.default_rng(seed).permutation(images)
            detector = gpuad.create(method, size=64, false_alarm_rate=0.05).fit(shuffled[:60])
            rejection_rate = compute_rejection_rate(detector, shuffled[60:])
            rates.append((rejection_rate, detector.false_alarm_rate_))
    measured_fpr, reported_fpr = np.mean(rates, axis=0)
    assert reported_fpr / 1.5 < measured_fpr < reported_fpr * 1.5


def test_pooled_auroc_and_verdict_metrics_use_the_calibration(parts_root):
    report = gpuad.evaluate(parts_root, "pca", size=32, false_alarm_rate=0.2)
    for result in report.categories.values():
        detector = gpuad.create("pca", size=32, false_alarm_rate=0.2).fit(result.category.train)
        expected = detector.inspect(result.category.test)
        is_anomalous = result.category.defective
        is_rejected = expected.verdicts == Verdict.FAIL
        assert_allclose(result.calibrated, expected.calibrated, atol=1e-4)
        assert abs(np.median(expected.calibrated[~is_anomalous])) < 2
        assert result.metrics["recall"] == np.mean(is_rejected[is_anomalous])
        assert result.metrics["false_alarm_rate"] == np.mean(is_rejected[~is_anomalous])
