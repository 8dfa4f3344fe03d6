"""`gpuad.PCA`, `KernelPCA` and `OneClassSVM` against scikit-learn's: fit, then transform or score.

Both use exact solvers in float64, and both SVMs use the same `tol`.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn import decomposition, svm
from sklearn.base import BaseEstimator

import gpuad
from bench.harness import BenchmarkConfig, Comparison

_SHAPES = {"tall": (4000, 60), "square": (1000, 1000), "wide": (200, 20_000)}


def compare_estimators(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time each estimator on a tall, a square and a wide random matrix."""
    for shape_name, (sample_count, feature_count) in _SHAPES.items():
        if config.quick:
            sample_count = max(sample_count // 50, 12)
            feature_count = max(feature_count // 50, 12)
        data = np.random.default_rng(0).normal(size=(sample_count, feature_count))
        data /= np.arange(1, feature_count + 1) ** 0.3
        exact_solver = "covariance_eigh" if sample_count >= feature_count else "full"
        pairs = [
            (gpuad.PCA(10, svd_solver="exact"), decomposition.PCA(10, svd_solver=exact_solver)),
            (gpuad.KernelPCA(10, kernel="rbf"), decomposition.KernelPCA(10, kernel="rbf")),
            (gpuad.OneClassSVM(nu=0.1, tol=1e-6), svm.OneClassSVM(nu=0.1, tol=1e-6)),
        ]
        for estimator, baseline_estimator in pairs:
            estimator.set_params(backend=config.backend)
            timing, baseline = config.time_interleaved(
                partial(_fit_and_apply, estimator, data),
                partial(_fit_and_apply, baseline_estimator, data),
                repeats=3,
            )
            case = f"{type(estimator).__name__}, {shape_name} {sample_count} x {feature_count}"
            yield Comparison(case, "s", timing.seconds, baseline.seconds, "scikit-learn")


def _fit_and_apply(estimator: BaseEstimator, data: np.ndarray) -> np.ndarray:
    estimator.fit(data)
    if hasattr(estimator, "transform"):
        return estimator.transform(data)
    return estimator.score_samples(data)
