"""The result types of `evaluate`, and their conversion to a table and to JSON."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from gpuad import __version__
from gpuad.backend import Backend
from gpuad.datasets.layouts import Category
from gpuad.metrics.image import compute_auroc
from gpuad.postprocessing.result import Result
from gpuad.reporting.section import Section
from gpuad.reporting.tables import format_fraction, format_table, to_json_value

#: Each metric's value by name, or None if it is undefined.
Metrics = dict[str, float | None]

#: The column heading of each metric that the tables display.
METRIC_HEADINGS = {
    "image_auroc": "image AUROC",
    "image_ap": "AP",
    "image_f1": "best F1",
    "pixel_auroc": "pixel AUROC",
    "aupro": "AUPRO",
    "pixel_ap": "pixel AP",
    "false_alarm_rate": "false alarms",
    "recall": "recall",
    "defects_hit": "defects hit",
    "false_regions": "false regions",
}
#: All metrics, including those that appear only in JSON.
METRIC_NAMES = (*METRIC_HEADINGS, "defects_hit_in_failed", "area_ratio")
_REPORTED_PACKAGES = "numpy", "pillow", "scikit-learn"


@dataclass(frozen=True)
class CategoryResult:
    """The evaluation of one method on one category with n test images.

    Attributes:
        category: The category's name, image paths and labels.
        result: The scores and verdicts, in the order of `category.test`. It holds no anomaly maps.
        metrics: The metrics that docs/datasets.md defines, by name. All are fractions in [0, 1],
            except "false_regions" (regions per image) and "area_ratio". A metric is None if it
            requires labels, masks, anomaly maps or a threshold that are missing.
        model: The fitted detector's `describe()`.
        seconds: Wall time in seconds of the stages "read", "fit", "score" and "metrics".
        section: The category's section of the HTML report, or None if no report was requested.
    """

    category: Category
    result: Result
    metrics: Metrics
    model: dict[str, Any]
    seconds: dict[str, float]
    section: Section | None

    @property
    def scores(self) -> np.ndarray:
        """Raw anomaly scores, shape (n,). Higher is more anomalous."""
        return self.result.scores

    @property
    def calibrated(self) -> np.ndarray:
        """The scores in standard deviations above the median normal image, shape (n,)."""
        return self.result.calibrated

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics, the image counts, `model` and `seconds` as JSON values."""
        return {
            **self.metrics,
            "train_images": len(self.category.train),
            "test_images": len(self.category.test),
            "labelled_images": len(self.category.defective),
            "model": self.model,
            "seconds": self.seconds,
        }


@dataclass(frozen=True)
class Report:
    """The evaluation of one method on a dataset. `str(report)` formats it as a table.

    Attributes:
        method: The method's name.
        parameters: The detector's `get_params()`, including defaults.
        backend: The backend that the detector ran on.
        categories: Each category's result, by category name.
    """

    method: str
    parameters: dict[str, Any]
    backend: Backend
    categories: dict[str, CategoryResult]

    @property
    def mean(self) -> Metrics:
        """Each metric's unweighted mean over the categories that define it; None if none does."""
        means: Metrics = {}
        for name in METRIC_NAMES:
            values = [result.metrics[name] for result in self.categories.values()]
            defined_values = [value for value in values if value is not None]
            means[name] = float(np.mean(defined_values)) if defined_values else None
        return means

    @property
    def pooled_auroc(self) -> float | None:
        """The AUROC of all categories' calibrated scores together, which is the course's metric.

        It is None unless the labeled images include both classes.
        """
        results = self.categories.values()
        is_anomalous = np.concatenate([result.category.defective for result in results])
        if is_anomalous.all() or not is_anomalous.any():
            return None
        scores = np.concatenate([result.calibrated[result.category.labelled] for result in results])
        return float(compute_auroc(is_anomalous, scores))

    @property
    def seconds(self) -> dict[str, float]:
        """Each stage's wall time in seconds, summed over the categories."""
        timings = [result.seconds for result in self.categories.values()]
        return {stage: sum(timing[stage] for timing in timings) for stage in timings[0]}

    def to_dict(self) -> dict[str, Any]:
        """Return the results and the environment, as `gpuad evaluate --json` writes them."""
        return {
            "categories": {name: result.to_dict() for name, result in self.categories.items()},
            "mean": self.mean,
            "pooled": {"image_auroc": self.pooled_auroc},
            "seconds": self.seconds,
            "method": self.method,
            "parameters": to_json_value(self.parameters),
            "backend": self.backend.name,
            "device": self.backend.describe(),
            "versions": {
                "gpuad": __version__,
                "python": platform.python_version(),
                **{package: version(package) for package in _REPORTED_PACKAGES},
            },
        }

    def __str__(self) -> str:
        header, *rows = self.table()
        return f"{self.method} on {self.backend.name}\n{format_table(header, rows)}"

    def table(self, metric_names: list[str] | None = None) -> list[list[str]]:
        """Return rows of text: the header, each category, the mean and the pooled AUROC.

        Args:
            metric_names: The metrics to include as columns. The default, None, selects
                "image_auroc" and every other displayed metric that a category defines.
        """
        columns = metric_names or _select_displayed_metrics([self])

        def format_row(label: str, metrics: Metrics, seconds: dict[str, float]) -> list[str]:
            metric_cells = [format_fraction(metrics[name]) for name in columns]
            time_cells = [f"{duration:.2f}" for duration in seconds.values()]
            return [label, *metric_cells, *time_cells]

        metric_headings = [METRIC_HEADINGS[name] for name in columns]
        time_headings = [f"{stage} s" for stage in self.seconds]
        rows = [["category", *metric_headings, *time_headings]]
        for category_name, result in self.categories.items():
            rows.append(format_row(category_name, result.metrics, result.seconds))
        category_count = len(self.categories)
        mean_seconds = {stage: total / category_count for stage, total in self.seconds.items()}
        rows.append(format_row("mean", self.mean, mean_seconds))
        rows.append(["pooled", format_fraction(self.pooled_auroc)])
        return rows


@dataclass(frozen=True)
class Comparison:
    """The evaluation of several methods on a dataset. `str(comparison)` formats it as a table.

    Attributes:
        reports: Each method's report, by method name.
    """

    reports: dict[str, Report]

    def to_dict(self) -> dict[str, Any]:
        """Return `{"methods": {name: report.to_dict()}}`."""
        return {"methods": {name: report.to_dict() for name, report in self.reports.items()}}

    def __str__(self) -> str:
        header, *rows = self.table()
        return format_table(header, rows, left_aligned_count=2)

    def table(self) -> list[list[str]]:
        """Return the methods' `Report.table` rows, interleaved, with an added method column."""
        reports = list(self.reports.values())
        metric_names = _select_displayed_metrics(reports)
        tables = [report.table(metric_names) for report in reports]
        header = tables[0][0]
        rows = [[header[0], "method", *header[1:]]]
        for row_index in range(1, len(tables[0])):
            for method, table in zip(self.reports, tables, strict=True):
                label, *cells = table[row_index]
                rows.append([label, method, *cells])
        return rows


def _select_displayed_metrics(reports: Sequence[Report]) -> list[str]:
    """Return "image_auroc", and each other metric with a heading that any report defines."""
    means = [report.mean for report in reports]
    return [
        name
        for name in METRIC_HEADINGS
        if name == "image_auroc" or any(mean[name] is not None for mean in means)
    ]
