"""Checking that other backends reproduce the CPU backend's results."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from gpuad import detectors
from gpuad.backend import GPU_BACKENDS, get_backend, has_gpu
from gpuad.datasets.layouts import Category, find_categories
from gpuad.datasets.samples import write_samples
from gpuad.detectors.base import Detector
from gpuad.detectors.loading import load
from gpuad.errors import UsageError
from gpuad.metrics.image import compute_auroc, compute_max_relative_difference
from gpuad.progress import track_progress
from gpuad.reporting.tables import format_fraction, format_table
from gpuad.storage.outputs import PathLike
from gpuad.workflows.loading import load_category

AUROC_TOLERANCE = 1e-3
SCORE_TOLERANCE = 1e-3
#: For separate fits in which rounding determines the clusters or the coreset, and for float16.
LOOSE_AUROC_TOLERANCE = 0.01

_TABLE_HEADER = [
    "method",
    "category",
    "backend",
    "CPU AUROC",
    "AUROC",
    "AUROC diff",
    "score diff",
    "result",
]


@dataclass(frozen=True)
class Comparison:
    """The results of one method on one category, on the CPU and on one other backend.

    Attributes:
        method: Name of the method.
        category: Name of the category.
        backend: Name of the other backend.
        cpu_auroc: Image AUROC on the CPU.
        auroc: Image AUROC on `backend`.
        score_difference: Largest relative difference between the two anomaly scores of an image.
        passed: Whether the AUROC difference and `score_difference` are within tolerance.
    """

    method: str
    category: str
    backend: str
    cpu_auroc: float
    auroc: float
    score_difference: float
    passed: bool


@dataclass(frozen=True)
class ParityReport:
    """The result of `parity`. `str(report)` is a table.

    Attributes:
        comparisons: One entry for each method, category and backend, in that order.
        used_gpu: Whether a GPU ran. False for `strict`, and for `torch` on its CPU device.
    """

    comparisons: list[Comparison]
    used_gpu: bool

    @property
    def passed(self) -> bool:
        """Whether every comparison passed."""
        return all(comparison.passed for comparison in self.comparisons)

    def to_dict(self) -> dict[str, Any]:
        """Return `passed`, `used_gpu` and `comparisons` as JSON types."""
        return {
            "passed": self.passed,
            "used_gpu": self.used_gpu,
            "comparisons": [asdict(comparison) for comparison in self.comparisons],
        }

    def __str__(self) -> str:
        rows = [_format_table_row(comparison) for comparison in self.comparisons]
        lines = [format_table(_TABLE_HEADER, rows, left_aligned_count=3)]
        if not self.used_gpu:
            is_strict = any(comparison.backend == "strict" for comparison in self.comparisons)
            device = "the strict stand-in" if is_strict else "torch's CPU device"
            lines.append(
                f"No GPU was used: the device path ran on {device}, which checks its logic but "
                "not a driver."
            )
        lines.append("Parity holds." if self.passed else "Parity FAILED.")
        return "\n".join(lines)


def parity(
    root: PathLike | None = None,
    methods: str | Sequence[str] | None = None,
    *,
    categories: str | Sequence[str] | None = None,
    backend: str | None = None,
    **params: Any,
) -> ParityReport:
    """Compare each method's AUROC and anomaly scores on the CPU with those on other backends.

    Scores must agree within 0.1%. AUROC must agree within 0.001, or within 0.01 for a method with a
    feature extractor.

    Args:
        root: A labeled dataset: one category's directory, a directory of categories, or a CSV file.
            Default: generated sample images, for which `keep_suspects` defaults to True.
        methods: Name or names of the methods. Default: those that accept all of `params`, omitting
            the methods with a neural network unless no other does.
        categories: Name or names of the categories. Default: all.
        backend: "torch", "cupy", "cuml" or "strict". Without a GPU, "torch" runs on its CPU device.
            Default, as for "auto": every backend that has a GPU, or "strict" if there is none.
        **params: Parameters for every method.

    Returns:
        A report, whose `passed` is False if any difference exceeds its tolerance.

    Raises:
        UsageError: `backend` is "cpu", or a name or a parameter is invalid.
        DataError: The dataset or an image is unusable.
        BackendError: `backend` or an optional package is unavailable.
    """
    backend_names = _resolve_backend_names(backend)
    if root is None:
        # Every generated training image is normal, so an outlier warning would be false.
        params = {"keep_suspects": True} | params
    method_detectors = [
        detectors.create(method, **params) for method in _resolve_methods(methods, params)
    ]
    for detector in method_detectors:
        detector.check_installed()
    comparisons: list[Comparison] = []
    with TemporaryDirectory() as temporary_directory:
        if root is None:
            root = Path(temporary_directory)
            write_samples(root, size=128, train=60)
        dataset = find_categories(root, categories)
        jobs = [(detector, category) for detector in method_detectors for category in dataset]
        for detector, category in track_progress(jobs, "parity", len(jobs)):
            comparisons += _compare_backends(detector, category, backend_names)
    used_gpu = any(get_backend(name).is_gpu for name in backend_names)
    return ParityReport(comparisons, used_gpu)


def _resolve_backend_names(backend: str | None) -> list[str]:
    if backend == "cpu":
        raise UsageError(
            "Parity compares cpu with another backend. Set backend to torch, cupy, cuml or strict."
        )
    if backend in (None, "auto"):
        return [name for name in GPU_BACKENDS if has_gpu(name)] or ["strict"]
    return [get_backend(backend).name]


def _resolve_methods(methods: str | Sequence[str] | None, params: dict[str, Any]) -> Sequence[str]:
    if methods:
        return [methods] if isinstance(methods, str) else methods
    param_names = {
        method: detectors.get_detector_class(method).get_param_constraints().keys()
        for method in detectors.methods()
    }
    compatible = [method for method, names in param_names.items() if params.keys() <= names]
    # Only the methods with a network have a `precision`.
    without_network = [method for method in compatible if "precision" not in param_names[method]]
    return without_network or compatible or list(param_names)


def _compare_backends(
    detector: Detector, category: Category, backend_names: list[str]
) -> Iterator[Comparison]:
    images = load_category(category, detector.preprocessing_config)
    extractor = detector.build_spec().extractor
    auroc_tolerance = LOOSE_AUROC_TOLERANCE if extractor else AUROC_TOLERANCE
    float32_params: dict[str, Any] = {}
    if "precision" in detector.list_adjustable_params():
        float32_params["precision"] = "float32"

    def fit_on(backend: str) -> Detector:
        return detector.clone_with_params(backend=backend).fit_batch(images.train)

    def score_test_images(fitted_detector: Detector) -> np.ndarray:
        predictor = fitted_detector.predictor
        return predictor.score_batches(predictor.split(images.test))

    def compute_image_auroc(scores: np.ndarray) -> float:
        return float(compute_auroc(category.defective, scores[category.labelled]))

    cpu_detector = fit_on("cpu")
    cpu_scores = score_test_images(cpu_detector)
    cpu_auroc = compute_image_auroc(cpu_scores)
    with TemporaryDirectory() as temporary_directory:
        # A fit on extracted features is sensitive to rounding, so separate fits agree in AUROC but
        # not in each score. Scores are therefore compared for one saved model, in float32.
        model_path = Path(temporary_directory, "model")
        if extractor:
            cpu_detector.save(model_path)
            if float32_params:
                cpu_scores = score_test_images(load(model_path, "cpu", **float32_params))
        for backend in backend_names:
            if extractor and extractor.trains_network:
                scores = score_test_images(load(model_path, backend))
            else:
                scores = score_test_images(fit_on(backend))
            auroc = compute_image_auroc(scores)
            if extractor:
                scores = score_test_images(load(model_path, backend, **float32_params))
            difference = compute_max_relative_difference(cpu_scores, scores)
            passed = abs(auroc - cpu_auroc) <= auroc_tolerance and difference <= SCORE_TOLERANCE
            yield Comparison(
                detector.method, category.name, backend, cpu_auroc, auroc, difference, passed
            )


def _format_table_row(comparison: Comparison) -> list[str]:
    return [
        comparison.method,
        comparison.category,
        comparison.backend,
        format_fraction(comparison.cpu_auroc),
        format_fraction(comparison.auroc),
        format_fraction(abs(comparison.auroc - comparison.cpu_auroc)),
        f"{comparison.score_difference:.1e}",
        "ok" if comparison.passed else "FAILED",
    ]
