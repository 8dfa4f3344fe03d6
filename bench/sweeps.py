"""Parameter sweeps against a scikit-learn loop.

gpuad starts from the image files, with a warm cache. The loop starts from arrays, standardizes
once, and fits one float32 PCA, whose leading components are reused for every `n_components`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.svm import OneClassSVM

import gpuad
from bench.fits import standardize_images
from bench.harness import BenchmarkConfig, Comparison


def build_ocsvm_grid(image_count: int, quick: bool) -> dict[str, np.ndarray]:
    """Return a grid of 1,000 candidates, or 8 if `quick`, for `image_count` training images."""
    value_count = 2 if quick else 10
    max_components = min(100, image_count - 2)
    return {
        "n_components": np.linspace(10, max_components, value_count).round().astype(int),
        "gamma": np.geomspace(1e-4, 1e-1, value_count),
        "nu": np.geomspace(0.005, 0.5, value_count),
    }


def compare_ocsvm_sweep(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time an `ocsvm` sweep over `n_components`, `gamma` and `nu`."""
    train, test = config.load_pixels()
    grid = build_ocsvm_grid(len(train), config.quick)

    def run_baseline() -> list[float]:
        _, train_rows, test_rows = standardize_images(train, test)
        pca = PCA(grid["n_components"].max(), whiten=True, copy=False, random_state=0)
        train_embeddings = pca.fit_transform(train_rows)
        test_embeddings = pca.transform(test_rows)
        aurocs = []
        for n_components in grid["n_components"]:
            truncated_train = train_embeddings[:, :n_components].astype(float)
            truncated_test = test_embeddings[:, :n_components].astype(float)
            for gamma, nu in product(grid["gamma"], grid["nu"]):
                svm = OneClassSVM(gamma=gamma, nu=nu, tol=1e-6).fit(truncated_train)
                scores = -svm.score_samples(truncated_test)
                aurocs.append(roc_auc_score(config.category.defective, scores))
        return aurocs

    return _compare_sweep(config, "ocsvm", grid, run_baseline)


def compare_pca_sweep(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time a `pca` sweep over up to 100 values of `n_components`."""
    train, test = config.load_pixels()
    component_counts = range(1, min(101, len(train) - 1))

    def run_baseline() -> list[float]:
        scaler, train_rows, test_rows = standardize_images(train, test)
        # One fit for each `n_components` would be a far slower baseline.
        pca = PCA(component_counts[-1], copy=False, random_state=0).fit(train_rows)
        embeddings = pca.transform(test_rows)
        scale = scaler.scale_.astype(np.float32)
        aurocs = []
        for n_components in component_counts:
            residuals = embeddings[:, :n_components] @ pca.components_[:n_components]
            residuals -= test_rows
            residuals *= scale
            scores = np.vecdot(residuals, residuals)
            aurocs.append(roc_auc_score(config.category.defective, scores))
        return aurocs

    return _compare_sweep(config, "pca", {"n_components": component_counts}, run_baseline)


def _compare_sweep(
    config: BenchmarkConfig,
    method: str,
    grid: Mapping[str, Iterable[float]],
    run_baseline: Callable[[], list[float]],
) -> Iterator[Comparison]:
    def run_gpuad() -> list[float]:
        rows = gpuad.sweep(
            config.category.directory, method, grid, size=config.size, backend=config.backend
        )
        return [row["image_auroc"] for row in rows]

    [(gpuad_seconds, gpuad_aurocs)] = config.time_interleaved(run_gpuad)
    baseline_seconds, baseline_aurocs = config.time_once(run_baseline)
    yield Comparison(
        f"{method} sweep of {len(gpuad_aurocs)}",
        "s",
        gpuad_seconds,
        baseline_seconds,
        "scikit-learn, one shared PCA",
        f"mean AUROC {np.mean(gpuad_aurocs):.4f} against {np.mean(baseline_aurocs):.4f}",
    )
