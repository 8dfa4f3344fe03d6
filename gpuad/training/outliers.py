"""Finding the training images whose out-of-fold scores lie far above the rest."""

import math

import numpy as np

from gpuad.interfaces import MIN_CALIBRATION_COUNT

# An outlier exceeds this robust z-score, and its logarithm the second.
_Z_SCORE_CUTOFF = 4.5
_LOG_Z_SCORE_CUTOFF = 3.5
# Where parts are nearly identical, the scores barely spread, and a slightly unusual pose has a high
# z-score. So an outlier also exceeds this multiple of the median score.
_MIN_MEDIAN_RATIO = 1.2
# With enough scores to measure the tail, that multiple rises with it: up to the median plus
# _TAIL_FACTOR times the 95th percentile's excess over the median.
_MIN_TAIL_COUNT = 60
_TAIL_FACTOR = 4.0
_MAX_MEDIAN_RATIO = 1.6
# From a standard normal distribution: 1 / its median absolute deviation, and its 80th percentile.
_MAD_TO_DEVIATION = 1.4826
_NORMAL_P80 = 0.8416


def compute_outlier_cutoff(scores: np.ndarray) -> float:
    """Return the score above which a training image is an outlier."""
    if len(scores) < MIN_CALIBRATION_COUNT:
        return math.inf
    margin = 1 + 4 / len(scores)  # Few scores give an uncertain scale.
    cutoff = _compute_robust_cutoff(scores, margin * _Z_SCORE_CUTOFF)
    if scores.min() <= 0:
        return cutoff
    # Scores such as squared errors have a long tail, so allow up to twice the z-score.
    log_cutoff = _compute_robust_cutoff(np.log(scores), margin * _LOG_Z_SCORE_CUTOFF)
    cutoff = max(cutoff, math.exp(min(log_cutoff, 700)))
    cutoff = min(cutoff, _compute_robust_cutoff(scores, 2 * margin * _Z_SCORE_CUTOFF))
    return max(cutoff, _compute_min_cutoff(scores))


def _compute_min_cutoff(scores: np.ndarray) -> float:
    """Return the cutoff that keeps the long tail of narrowly spread, positive `scores`."""
    median, p95 = np.quantile(scores, [0.5, 0.95], method="lower").tolist()
    ratio = _MIN_MEDIAN_RATIO
    if len(scores) >= _MIN_TAIL_COUNT:
        tail_ratio = 1 + _TAIL_FACTOR * (p95 / median - 1)
        ratio = min(max(tail_ratio, _MIN_MEDIAN_RATIO), _MAX_MEDIAN_RATIO)
    return float(ratio * median)


def _compute_robust_cutoff(values: np.ndarray, z_score: float) -> float:
    median, p80 = np.quantile(values, [0.5, 0.8]).tolist()
    mad = float(np.median(np.abs(values - median)))
    scale = max(_MAD_TO_DEVIATION * mad, (p80 - median) / _NORMAL_P80)
    return float(median + z_score * (scale or math.inf))
