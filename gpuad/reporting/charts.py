"""Chart geometry in normalized coordinates, [0, 1] on each axis. page.html renders it as SVG."""

import math
from typing import NamedTuple

import numpy as np

from gpuad.metrics.image import compute_cumulative_rate, count_labels_by_score

_BIN_COUNT = 40
_TICK_POSITIONS = (0.05, 0.35, 0.65, 0.95)
# A larger ratio of the maximum score to the minimum selects a logarithmic axis.
_MAX_LINEAR_RATIO = 20


class Bar(NamedTuple):
    """One group's bar in one histogram bin."""

    group: str
    left: float
    height: float
    image_count: int


class Histogram(NamedTuple):
    """A score histogram.

    Attributes:
        bars: The non-empty bars.
        ticks: `(x position, score)` for each axis tick.
        threshold_position: The x position of the threshold, if there is one.
        is_log_scale: Whether the score axis is logarithmic.
        axis_start: The score at position 0, or its logarithm if `is_log_scale`.
        axis_length: The length of the axis, in the unit of `axis_start`.
        bar_width: The width of each bar.
    """

    bars: list[Bar]
    ticks: list[tuple[float, float]]
    threshold_position: float | None
    is_log_scale: bool
    axis_start: float
    axis_length: float
    bar_width: float = 1 / _BIN_COUNT

    def get_position(self, score: float) -> float:
        """Return the x position of `score`, or the nearest end of the axis."""
        if self.is_log_scale:
            score = math.log(score) if score > 0 else -math.inf
        return min(max((score - self.axis_start) / self.axis_length, 0.0), 1.0)


def compute_histogram(
    scores_by_group: dict[str, np.ndarray], threshold: float | None
) -> Histogram | None:
    """Bin each group's scores on a shared axis. Return None if there are no scores.

    Bar height is proportional to the square root of the count, so that one anomalous image is
    visible beside thousands of normal ones.
    """
    if not any(map(len, scores_by_group.values())):
        return None
    values = np.concatenate([*scores_by_group.values(), [] if threshold is None else [threshold]])
    is_log_scale = bool(values.min() > 0 and values.max() > _MAX_LINEAR_RATIO * values.min())
    to_axis = np.log if is_log_scale else np.positive
    from_axis = np.exp if is_log_scale else np.positive
    min_value = to_axis(values.min())
    max_value = to_axis(values.max())
    if max_value > min_value:
        edges = np.linspace(min_value, max_value, _BIN_COUNT - 1)
    else:
        edges = np.linspace(-1, 1, _BIN_COUNT - 1) + min_value
    bin_width = edges[1] - edges[0]
    margin = bin_width
    if threshold is not None:
        # Align a bin edge with the threshold, so that no bar mixes both verdicts.
        margin = bin_width - (to_axis(threshold) - edges[0]) % bin_width
    axis_start = edges[0] - margin
    axis_length = bin_width * _BIN_COUNT

    def count_per_bin(scores: np.ndarray) -> np.ndarray:
        bin_indices = np.ceil((to_axis(scores) - axis_start) / bin_width - 1e-9).astype(int) - 1
        return np.bincount(bin_indices.clip(0, _BIN_COUNT - 1), minlength=_BIN_COUNT)

    counts_by_group = {group: count_per_bin(scores) for group, scores in scores_by_group.items()}
    max_count = max(counts.max() for counts in counts_by_group.values())
    bars = [
        Bar(group, bin_index / _BIN_COUNT, float(np.sqrt(count / max_count)), int(count))
        for group, counts in counts_by_group.items()
        for bin_index, count in enumerate(counts)
        if count
    ]
    ticks = [
        (position, float(from_axis(axis_start + position * axis_length)))
        for position in _TICK_POSITIONS
    ]
    threshold_position = None
    if threshold is not None:
        threshold_position = float((to_axis(threshold) - axis_start) / axis_length)
    return Histogram(
        bars, ticks, threshold_position, is_log_scale, float(axis_start), float(axis_length)
    )


def compute_roc_points(is_anomalous: np.ndarray, scores: np.ndarray) -> list[list[float]]:
    """Return the distinct `[false positive rate, recall]` points, rounded to 3 decimals."""
    label_counts = count_labels_by_score(is_anomalous, scores)
    points = np.stack([compute_cumulative_rate(counts) for counts in label_counts], axis=1)
    unique_points: list[list[float]] = np.unique(points.round(3), axis=0).tolist()
    return unique_points
