"""The threshold and the score normalization, from out-of-fold scores of normal images."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpuad.errors import SolverError, UsageError
from gpuad.interfaces import MIN_CALIBRATION_COUNT, register_serializable

# The distance from the 10th to the 90th percentile of a standard normal distribution.
_NORMAL_INTERDECILE_RANGE = 2.563


@register_serializable("calibration")
@dataclass(frozen=True)
class Calibration:
    """The distribution of normal images' scores and anomaly maps.

    Attributes:
        sample_count: The number of calibration images.
        center: Their median score.
        scale: A robust standard deviation of their scores.
        map_range: The map values at which a heat map starts and saturates.
        scores: Their sorted scores, or None if they were not kept.
        operating_point: `(target_fpr, threshold, expected_fpr)`, if only that was kept.
        outlier_count: The number of further images that scored far above these. They would fail
            if they were normal after all.
        map_quantiles: The normal maps' median value, their median peak and their 90% peak.
    """

    sample_count: int
    center: float
    scale: float
    map_range: tuple[float, float] | None
    scores: tuple[float, ...] | None = None
    operating_point: tuple[float | None, float | None, float | None] | None = None
    outlier_count: int = 0
    map_quantiles: tuple[float, float, float] | None = None

    def get_threshold(self, target_fpr: float | None) -> tuple[float | None, float | None]:
        """Return the conformal threshold for a target false positive rate.

        Args:
            target_fpr: The fraction of normal images that may be rejected, in (0, 1).

        Returns:
            `(threshold, expected_fpr)`. Both are None if `target_fpr` is None or there are fewer
            than 9 calibration scores.
        """
        if target_fpr is None:
            return None, None
        if self.operating_point and target_fpr == self.operating_point[0]:
            return self.operating_point[1:]
        if self.scores is None:
            raise UsageError(
                "This model was fitted with false_alarm_rate=none or by gpuad 0.1, and lacks the "
                f"held-out scores that false_alarm_rate={target_fpr:g} needs. Fit again, or set "
                "threshold=SCORE."
            )
        score_count = len(self.scores)
        if score_count < MIN_CALIBRATION_COUNT:
            return None, None
        # Under exchangeability, a new normal score's rank is uniform on 1..score_count + 1.
        rank = min(max(math.floor(target_fpr * (score_count + 1) + 1e-9), 1), score_count)
        expected_fpr = (rank + self.outlier_count) / (score_count + self.outlier_count + 1)
        return self.scores[-rank], expected_fpr

    def get_map_quantiles(self, anomaly_map: np.ndarray) -> tuple[float, float, float]:
        """Return `map_quantiles`, or estimate them from `anomaly_map` if the model has none."""
        if self.map_quantiles:
            return self.map_quantiles
        median = float(np.median(anomaly_map))
        low, high = self.map_range or (median, median + 2 * (float(anomaly_map.max()) - median))
        return median, low, median + (high - low) / 2

    def normalize_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the scores in standard deviations above the median normal image."""
        return np.asarray((scores - self.center) / self.scale)

    def describe(self, target_fpr: float | None) -> str:
        """Return a sentence on the threshold for that target false positive rate."""
        threshold, expected_fpr = self.get_threshold(target_fpr)
        if expected_fpr is None or target_fpr is None:
            cause = "false_alarm_rate is none"
            if target_fpr:
                cause = f"it takes {MIN_CALIBRATION_COUNT} different good images"
            return f"No threshold, so no verdicts: {cause}. Fit again, or set threshold=SCORE."
        text = (
            f"Threshold {threshold:.6g}, from {self.sample_count} held-out good images: "
            f"expect it to reject {expected_fpr:.1%} of good parts"
        )
        inlier_fpr = replace(self, outlier_count=0).get_threshold(target_fpr)[1] or 0
        if self.outlier_count:
            text += (
                f" if the {self.outlier_count} set aside were good after all, and else "
                f"{inlier_fpr:.1%}"
            )
        text += "."
        if inlier_fpr > target_fpr * (1 + 1e-9):
            required_count = get_min_calibration_count(target_fpr)
            text += f" A rate of {100 * target_fpr:g}% takes {required_count} held-out images."
        return text


UNCALIBRATED = Calibration(0, 0.0, 1.0, None)


def get_min_calibration_count(target_fpr: float | None) -> int:
    """Return the fewest calibration scores that support that false positive rate."""
    return math.ceil(1 / (target_fpr or 1) - 1 - 1e-9)


def calibrate(
    scores: np.ndarray, maps: np.ndarray | None = None, outlier_count: int = 0
) -> Calibration:
    """Return the calibration for out-of-fold `scores` (n,), and `maps` of some of those images."""
    if len(scores) == 0:
        return replace(UNCALIBRATED, scores=())
    if not np.isfinite(scores).all():
        raise SolverError("A held-out score is not finite. Check the method's parameters.")
    center, scale = compute_center_and_scale(scores)
    calibration = Calibration(
        len(scores),
        center,
        scale,
        map_range=None,
        scores=tuple(sorted(scores.tolist())),
        outlier_count=outlier_count,
    )
    if maps is None:
        return calibration
    median = float(np.median(maps[:, ::4, ::4]))
    median_peak, high_peak = np.quantile(maps.max(axis=(1, 2)), [0.5, 0.9]).tolist()
    return replace(
        calibration,
        map_range=(median_peak, median_peak + (2 * (high_peak - median) or 1.0)),
        map_quantiles=(median, median_peak, high_peak),
    )


def compute_center_and_scale(scores: np.ndarray) -> tuple[float, float]:
    """Return the median, and a standard deviation from the interdecile range."""
    low, center, high = np.quantile(scores, [0.1, 0.5, 0.9]).tolist()
    scale = (high - low) / _NORMAL_INTERDECILE_RANGE
    if scale <= 1e-6 * abs(center):  # Too few images to have a spread.
        scale = 0.1 * abs(center) or 1.0
    return center, scale
