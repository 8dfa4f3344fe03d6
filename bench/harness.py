"""Timing, memory measurement, input data and the result type that all benchmarks share."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuad.datasets.layouts import Category, find_categories
from gpuad.datasets.samples import write_samples
from gpuad.preprocessing.config import PreprocessingConfig, Size
from gpuad.reporting.tables import format_table
from gpuad.values import parse_value
from gpuad.workflows.loading import load_category

# Lets the previous function's BLAS threads stop spinning.
_COOLDOWN_SECONDS = 0.3


@dataclass
class Comparison:
    """One measurement of gpuad and of its baseline.

    Attributes:
        case: What was measured.
        unit: The unit of both values.
        gpuad_value: gpuad's time or memory.
        baseline_value: The baseline's time or memory.
        baseline_name: What gpuad is compared with.
        note: Free text, such as the AUROC of both.
        ratio: `baseline_value / gpuad_value`, so higher is better; 0 if `gpuad_value` is 0.
    """

    case: str
    unit: str
    gpuad_value: float
    baseline_value: float
    baseline_name: str
    note: str = ""
    ratio: float = field(init=False)

    def __post_init__(self) -> None:
        self.ratio = self.baseline_value / self.gpuad_value if self.gpuad_value else 0.0


class Timing(NamedTuple):
    """A function's wall-clock duration and its return value."""

    seconds: float
    result: Any


@dataclass(frozen=True)
class BenchmarkConfig:
    """The inputs and options of one benchmark run.

    Attributes:
        category: The data set category to run on.
        backend: The backend's name.
        size: The detectors' `size` parameter, in pixels.
        quick: Whether every workload is minimal, to test the logic. The timings are meaningless.
        anomalib_python: The interpreter of an environment that has anomalib, or "".
    """

    category: Category
    backend: str
    size: int
    quick: bool
    anomalib_python: str = ""

    def load_pixels(self, size: Size | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and test pixels, shape (n, h, w, c), at `size` or `self.size`."""
        train, test = load_category(self.category, PreprocessingConfig(size or self.size))
        return train.pixels, test.pixels

    def time_interleaved(self, *functions: Callable[[], Any], repeats: int = 5) -> list[Timing]:
        """Call `functions` in round-robin order, after one untimed warm-up call of each.

        Returns:
            For each function, its median duration over `repeats` calls and its warm-up result.
        """
        results = [function() for function in functions]
        durations: list[list[float]] = [[] for _ in functions]
        for _ in range(1 if self.quick else repeats):
            for function, samples in zip(functions, durations, strict=True):
                samples.append(self.time_once(function).seconds)
        return [
            Timing(statistics.median(samples), result)
            for samples, result in zip(durations, results, strict=True)
        ]

    def time_once(self, function: Callable[[], Any]) -> Timing:
        """Time one call of `function`, after a cooldown and without a warm-up."""
        time.sleep(0 if self.quick else _COOLDOWN_SECONDS)
        return time_call(function)


def time_call(function: Callable[[], Any]) -> Timing:
    """Time one call of `function`."""
    start = time.perf_counter()
    result = function()
    return Timing(time.perf_counter() - start, result)


def find_or_generate_category(
    data_directory: Path | None, output_directory: Path, quick: bool
) -> Category:
    """Return the first category in `data_directory`, or else generate one in `output_directory`.

    Unless `quick` is set, a generated category has as many images as MVTec AD's bottle.
    """
    if data_directory is not None:
        return find_categories(data_directory)[0]
    if quick:
        write_samples(output_directory, size=32, train=24, test=2)
    else:
        write_samples(output_directory, size=256, train=210, test=13)
    return find_categories(output_directory)[0]


def measure_peak_megabytes(function: Callable[[], Any]) -> float:
    """Return the peak host memory that `function` allocates, which excludes its inputs."""
    tracemalloc.start()
    try:
        function()
        _, peak_bytes = tracemalloc.get_traced_memory()
        return peak_bytes / 1e6
    finally:
        tracemalloc.stop()


def format_comparisons(comparisons: list[Comparison]) -> str:
    """Return a text table with one row for each comparison."""
    rows = [
        [
            comparison.case,
            comparison.baseline_name,
            f"{comparison.gpuad_value:.4g} {comparison.unit}",
            f"{comparison.baseline_value:.4g} {comparison.unit}",
            f"{comparison.ratio:.3g}x",
            comparison.note,
        ]
        for comparison in comparisons
    ]
    return format_table(
        ["case", "against", "gpuad", "baseline", "ratio", "note"], rows, left_aligned_count=6
    )


def format_two_digits(value: float) -> str:
    """Return `value` rounded to two significant digits, such as "410" rather than "4.1e+02"."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:g}"


def parse_params(assignments: list[str]) -> dict[str, Any]:
    """Return the detector parameters of `--set NAME=VALUE` options."""
    params = {}
    for assignment in assignments:
        name, text = assignment.split("=")
        params[name] = parse_value(text)
    return params


def iter_categories(roots: list[str]) -> Iterator[Category]:
    """Yield every category of each data set directory in `roots`."""
    for root in roots:
        yield from find_categories(root)
