"""One fit plus scoring, from host arrays, against scikit-learn in float32."""

from collections.abc import Callable, Iterator

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

import gpuad
from bench.harness import BenchmarkConfig, Comparison, measure_peak_megabytes


def standardize_images(
    train: np.ndarray, test: np.ndarray
) -> tuple[StandardScaler, np.ndarray, np.ndarray]:
    """Return a scaler fitted on `train`, and both sets as standardized (n, h * w * c) float32."""
    scaler = StandardScaler(copy=False)
    train_rows = train.reshape(len(train), -1).astype(np.float32)
    test_rows = test.reshape(len(test), -1).astype(np.float32)
    return scaler, scaler.fit_transform(train_rows), scaler.transform(test_rows)


def score_with_sklearn_pca(train: np.ndarray, test: np.ndarray, n_components: int) -> np.ndarray:
    """Return each test image's mean squared reconstruction error, in pixel units."""
    scaler, train_rows, test_rows = standardize_images(train, test)
    pca = PCA(n_components, copy=False, random_state=0).fit(train_rows)
    residuals = scaler.inverse_transform(pca.inverse_transform(pca.transform(test_rows)))
    residuals -= test.reshape(len(test), -1)
    return np.einsum("ij,ij->i", residuals, residuals) / residuals.shape[1]


def score_with_sklearn_ocsvm(train: np.ndarray, test: np.ndarray, n_components: int) -> np.ndarray:
    """Return each test image's negated one-class SVM score, on whitened PCA embeddings."""
    _, train_rows, test_rows = standardize_images(train, test)
    pca = PCA(n_components, whiten=True, copy=False, random_state=0)
    svm = OneClassSVM(gamma=0.001, nu=0.01, tol=1e-6).fit(pca.fit_transform(train_rows))
    return -svm.score_samples(pca.transform(test_rows))


def compare_pca(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Compare `pca`'s time and peak memory with scikit-learn's."""
    return _compare_method(config, "pca", score_with_sklearn_pca, max_components=50)


def compare_ocsvm(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Compare `ocsvm`'s time and peak memory with scikit-learn's."""
    return _compare_method(config, "ocsvm", score_with_sklearn_ocsvm, max_components=180)


def _compare_method(
    config: BenchmarkConfig,
    method: str,
    score_with_sklearn: Callable[[np.ndarray, np.ndarray, int], np.ndarray],
    max_components: int,
) -> Iterator[Comparison]:
    train, test = config.load_pixels()
    n_components = min(max_components, len(train) - 2)
    params = {"size": config.size, "n_components": n_components, "backend": config.backend}

    def fit_detector(false_alarm_rate: float | None = None) -> gpuad.Detector:
        return gpuad.create(method, **params, false_alarm_rate=false_alarm_rate).fit(train)

    def run_gpuad() -> np.ndarray:
        return fit_detector().anomaly_score(test)

    def run_baseline() -> np.ndarray:
        return score_with_sklearn(train, test, n_components)

    timing, baseline = config.time_interleaved(run_gpuad, run_baseline)
    gpuad_auroc = roc_auc_score(config.category.defective, timing.result)
    baseline_auroc = roc_auc_score(config.category.defective, baseline.result)
    note = f"AUROC {gpuad_auroc:.4f} against {baseline_auroc:.4f}"
    case = f"{method} fit and score"
    yield Comparison(case, "s", timing.seconds, baseline.seconds, "scikit-learn", note)

    calibrated, uncalibrated = config.time_interleaved(lambda: fit_detector(0.01), fit_detector)
    case = f"{method} fit, calibrated"
    yield Comparison(case, "s", calibrated.seconds, uncalibrated.seconds, "the same, uncalibrated")

    if config.backend == "cpu":
        gpuad_megabytes = measure_peak_megabytes(run_gpuad)
        baseline_megabytes = measure_peak_megabytes(run_baseline)
        case = f"{method} peak memory"
        yield Comparison(case, "MB", gpuad_megabytes, baseline_megabytes, "scikit-learn")
