"""Detecting a lasting change of lighting, color, camera or pose in the latest images."""

import math
from collections import deque

import numpy as np

from gpuad.progress import log
from gpuad.quality.model import ImageQualityModel
from gpuad.quality.statistics import ImageStatistics

#: The fewest images that can show a drift.
MIN_IMAGE_COUNT = 8
_WINDOW_SIZE = 32
# A check after every single frame would add to the latency.
_CHECK_INTERVAL = 4
# Drift is this fraction of the pixels outside their normal range, or this mean shift at the edges.
_MAX_SHIFTED_FRACTION = 0.4
_MAX_EDGE_SHIFT = 0.35
# Parts in random poses leave a few such pixels by chance, which show no pose.
_MIN_EDGE_PIXEL_COUNT = 8
# Or this change of a channel's gain, beyond the training images' own variation.
_MAX_COLOR_SHIFT = 0.02
DRIFT_MESSAGE = (
    "The lighting, camera or pose has drifted: much of the typical image is unlike the training "
    "images, so these verdicts are in doubt. Put it back, or fit again with new good photos."
)


def has_drifted(quality: ImageQualityModel, thumbnails: np.ndarray) -> bool:
    """Return whether the median thumbnail differs from the training median in area or at edges.

    Defects are small and vary in position, so they do not move the median.
    """
    if not quality.reference_images or len(thumbnails) < MIN_IMAGE_COUNT:
        return False
    reference = quality.reference_images["median"]
    deviations = quality.reference_images["deviation_p90"]
    shifts = np.abs(np.median(thumbnails, axis=0) - reference) / deviations
    edges = sum(
        np.diff(reference, axis=axis, prepend=reference.take([0], axis)) ** 2 for axis in (0, 1)
    )
    edges = np.where(edges > deviations**2, edges, 0)  # Only the edges that every image has.
    edge_shift = 0.0
    if np.count_nonzero(edges) >= _MIN_EDGE_PIXEL_COUNT:
        edge_shift = np.average(np.minimum(shifts, 2), weights=edges)
    sampling_error = len(thumbnails) ** -0.5
    return bool(
        np.mean(shifts > 1) > _MAX_SHIFTED_FRACTION or edge_shift > _MAX_EDGE_SHIFT + sampling_error
    )


def has_color_drifted(quality: ImageQualityModel, color_balances: np.ndarray) -> bool:
    """Return whether the median color balance is outside the training images' range."""
    if "color_balance" not in quality.reference_images:
        return False
    shifts = np.abs(np.median(color_balances, axis=0) - quality.reference_images["color_balance"])
    deviations = quality.reference_images["color_deviation_p90"]
    return bool(np.any(shifts > _MAX_COLOR_SHIFT + deviations))


class DriftMonitor:
    """Checks the latest images, and warns whenever a drift begins. It is not thread-safe."""

    def __init__(self) -> None:
        self._thumbnails = deque[np.ndarray](maxlen=_WINDOW_SIZE)
        self._color_balances = deque[np.ndarray](maxlen=_WINDOW_SIZE)
        self._unchecked_count = 0
        self._frames_since_drift = _WINDOW_SIZE
        self._has_drifted = False

    def add(self, quality: ImageQualityModel, statistics: ImageStatistics) -> np.ndarray:
        """Add the host statistics of n images, and return whether each was taken during a drift."""
        flags = np.zeros(len(statistics.thumbnails), bool)
        if len(flags) == 0:
            return flags
        for indices in np.array_split(np.arange(len(flags)), math.ceil(len(flags) / _WINDOW_SIZE)):
            self._thumbnails.extend(statistics.thumbnails[indices])
            self._color_balances.extend(statistics.color_balances[indices])
            self._unchecked_count += len(indices)
            if (
                len(self._thumbnails) >= MIN_IMAGE_COUNT
                and self._unchecked_count >= _CHECK_INTERVAL
            ):
                self._check_window(quality)
            flags[indices] = self._has_drifted
        return flags

    def _check_window(self, quality: ImageQualityModel) -> None:
        is_color_drift = has_color_drifted(quality, np.array(self._color_balances))
        self._has_drifted = is_color_drift or has_drifted(quality, np.array(self._thumbnails))
        if self._has_drifted:
            # A drift ends only after a whole window without one, or the warning would repeat.
            if self._frames_since_drift >= _WINDOW_SIZE:
                log.warning("%s", DRIFT_MESSAGE)
            self._frames_since_drift = 0
        else:
            self._frames_since_drift += self._unchecked_count
        self._unchecked_count = 0
