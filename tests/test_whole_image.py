"""`pca` and `ocsvm` compared with scikit-learn, on the CPU backend and the device backend."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.decomposition import PCA, KernelPCA
from sklearn.metrics import roc_auc_score
from sklearn.svm import OneClassSVM

import gpuad
from gpuad.errors import DataError, UsageError
from tests import reference
from tests.sample_images import create_sample_arrays

REFERENCE_SCORERS = {"pca": reference.compute_pca_scores, "ocsvm": reference.compute_ocsvm_scores}


def fit_and_score(method, backend, train, test, **params):
    detector = gpuad.create(
        method, size=train.shape[1:3], backend=backend.name, false_alarm_rate=None, **params
    )
    return detector.fit(train).anomaly_score(test)


def assert_scores_match(actual, expected, is_anomalous):
    assert_allclose(actual, expected, rtol=1e-3)
    assert abs(roc_auc_score(is_anomalous, actual) - roc_auc_score(is_anomalous, expected)) <= 1e-3


@pytest.fixture(scope="module")
def degenerate_parts(parts):
    """Duplicate training images, and zero-variance pixels of which some differ at test time."""
    train = np.concatenate([parts.train, parts.train[:7]])
    train[:, :4] = 255
    train[:, -1] = 17
    test = parts.test.copy()
    test[:, :4] = 254
    test[:, -1] = 17
    return parts._replace(train=train, test=test)


@pytest.mark.parametrize("n_components", [1, 12, 39, 0.6])
def test_pca_scores_match_reference(backend, degenerate_parts, n_components):
    train, test, is_anomalous, _ = degenerate_parts
    expected = reference.compute_pca_scores(train, test, n_components)
    actual = fit_and_score("pca", backend, train, test, n_components=n_components)
    assert_scores_match(actual, expected, is_anomalous)
    single_score = fit_and_score("pca", backend, train, test[:1], n_components=n_components)
    assert_allclose(single_score, expected[:1], rtol=1e-3)


def test_pca_reconstructions_maps_and_error_modes_match_reference(backend, parts):
    expected_reconstructions = reference.reconstruct_images(parts.train, parts.test, 10)
    expected_maps = ((parts.test - expected_reconstructions) ** 2).mean(axis=3)
    sorted_errors = np.sort(expected_maps.reshape(len(expected_maps), -1))
    for error_mode, top_count in ("mse", 32 * 32), ("max", 1), ("top", 10):
        detector = gpuad.create(
            "pca", size=32, n_components=10, error=error_mode, backend=backend.name
        )
        result = detector.fit(parts.train).inspect(parts.test)
        assert_allclose(result.scores, sorted_errors[:, -top_count:].mean(axis=1), rtol=1e-3)
        assert_allclose(result.maps, expected_maps, rtol=1e-3, atol=0.01)
    assert_allclose(detector.reconstruct(parts.test), expected_reconstructions, atol=0.01)


@pytest.mark.parametrize("gamma", [1e-4, 1e-3, 1e-2, 1e-1])
@pytest.mark.parametrize("nu", [0.005, 0.05, 0.5])
@pytest.mark.parametrize("whiten", [True, False])
def test_ocsvm_scores_match_reference(backend, degenerate_parts, gamma, nu, whiten):
    train, test, is_anomalous, _ = degenerate_parts
    params = {"n_components": 15, "gamma": gamma, "nu": nu, "whiten": whiten}
    expected = reference.compute_ocsvm_scores(train, test, **params)
    detector = gpuad.create("ocsvm", size=32, backend=backend.name, false_alarm_rate=None, **params)
    detector.fit(train)
    assert_scores_match(detector.anomaly_score(test), expected, is_anomalous)
    assert_allclose(detector.anomaly_score(test[0]), expected[:1], rtol=1e-3)


def test_ocsvm_with_kernel_pca_matches_reference(backend, parts):
    pca = KernelPCA(8, kernel="rbf", gamma=1e-4, eigen_solver="dense")
    train_embeddings, test_embeddings = reference.compute_embeddings(parts.train, parts.test, pca)
    scale = train_embeddings.std(axis=0, ddof=1)
    expected = reference.compute_svm_scores(
        train_embeddings / scale, test_embeddings / scale, gamma=0.001, nu=0.01
    )
    params = {"n_components": 8, "pca_kernel": "rbf", "pca_gamma": 1e-4}
    actual = fit_and_score("ocsvm", backend, parts.train, parts.test, **params)
    assert_scores_match(actual, expected, parts.defective)


def test_ocsvm_with_polynomial_kernel_matches_reference(backend, parts):
    pca = PCA(8, whiten=True, svd_solver="full")
    train_embeddings, test_embeddings = reference.compute_embeddings(parts.train, parts.test, pca)
    svm = OneClassSVM(kernel="poly", degree=2, gamma=0.1, nu=0.2, tol=1e-9).fit(train_embeddings)
    expected = -svm.score_samples(test_embeddings) / (0.2 * len(train_embeddings))
    params = {"n_components": 8, "kernel": "poly", "degree": 2, "gamma": 0.1, "nu": 0.2}
    actual = fit_and_score("ocsvm", backend, parts.train, parts.test, **params)
    assert_scores_match(actual, expected, parts.defective)


def test_both_solvers_match_reference_with_more_images_than_pixels(backend):
    train, test, is_anomalous, _ = create_sample_arrays(size=4, train=80)
    expected = reference.compute_pca_scores(train, test, 3)
    for solver in "exact", "randomized":
        actual = fit_and_score("pca", backend, train, test, n_components=3, svd_solver=solver)
        assert_scores_match(actual, expected, is_anomalous)


@pytest.mark.parametrize("method", ["pca", "ocsvm"])
def test_n_components_is_limited_by_the_rank_of_the_training_set(method, parts):
    assert gpuad.create(method, size=32).fit(parts.train[:9]).describe()["n_components"] == 8
    with pytest.raises(UsageError, match="at most 9"):
        gpuad.create(method, size=32, n_components=20).fit(parts.train[:9])
    with pytest.raises(DataError, match="identical"):
        gpuad.create(method, size=32).fit(parts.train[[0] * 12])


def test_ocsvm_rejects_a_linear_kernel():
    with pytest.raises(UsageError, match="solver noise"):
        gpuad.create("ocsvm", kernel="linear")


def read_gray_images(paths):
    return np.stack([np.asarray(Image.open(path).convert("L").resize((86, 86))) for path in paths])


@cache
def read_category_arrays(directory):
    """Return an MVTec category's 86 x 86 gray training and test images, and the test labels."""
    train_paths = sorted(directory.glob("train/good/*"))
    test_paths = sorted(directory.glob("test/*/*"))
    is_anomalous = np.array([path.parent.name != "good" for path in test_paths])
    return read_gray_images(train_paths), read_gray_images(test_paths), is_anomalous


@pytest.mark.parametrize(
    ("method", "params", "published_aurocs"),
    [
        ("pca", {"n_components": 50}, (0.976, 0.772, 0.851)),
        ("ocsvm", {"n_components": 50, "whiten": False}, (0.810, 0.051, 0.768)),
        ("ocsvm", {"n_components": 50}, (0.854, 0.369, 0.763)),
        ("ocsvm", {"n_components": 180}, (0.962, 0.590, 0.833)),
    ],
)
def test_mvtec_scores_match_reference(shared_data, device, method, params, published_aurocs):
    root = shared_data / "mvtec"
    options = {"size": 86, "grayscale": True, "false_alarm_rate": None}
    reports = [
        gpuad.evaluate(root, method, backend=backend_name, **options, **params)
        for backend_name in ("cpu", device)
    ]
    category_names = "bottle", "screw", "transistor"
    for category_name, published_auroc in zip(category_names, published_aurocs, strict=True):
        train, test, is_anomalous = read_category_arrays(root / category_name)
        expected = REFERENCE_SCORERS[method](train, test, **params)
        for report in reports:
            result = report.categories[category_name]
            assert_scores_match(result.scores, expected, is_anomalous)
            # The published AUROCs were computed with libsvm's loose default tolerance.
            assert result.metrics["image_auroc"] == pytest.approx(published_auroc, abs=0.005)
