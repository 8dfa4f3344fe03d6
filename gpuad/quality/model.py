"""What a valid frame from the training camera looks like."""

import math
from dataclasses import dataclass, field

import numpy as np

from gpuad.backend import Array, Backend, get_backend
from gpuad.interfaces import register_serializable
from gpuad.quality.statistics import ImageStatistics
from gpuad.verdicts import Reason

# For each column of `exposure_and_sharpness`: the reason if it is too low, and its limit as a
# fraction of the training images' 10th percentile. The limit is lower where those vary widely.
_REASONS = Reason.BLACK_FRAME, Reason.WHITE_FRAME, Reason.BLURRED_FRAME, Reason.BLURRED_FRAME
_LIMIT_FRACTIONS = np.array([0.25, 0.25, 0.5, 0.5])
_MAX_REFERENCE_COUNT = 128


@register_serializable("image-quality")
@dataclass(frozen=True)
class ImageQualityModel:
    """The defaults serve a model that has no training images.

    Attributes:
        min_statistics: The lowest `exposure_and_sharpness` of a valid frame; 0 disables a check.
        reference_images: Host arrays: the "median" thumbnail, each of its pixels' "deviation_p90",
            the mean "red_blue_difference", and the median "color_balance" with its
            "color_deviation_p90". A model from an older file lacks the last two.
    """

    min_statistics: tuple[float, ...] = (3.0, 3.0, 0.0, 1e-6)
    reference_images: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def fit(cls, statistics: ImageStatistics, assume_sharp: bool = False) -> "ImageQualityModel":
        """Learn the limits. A tenth of the images, and at least one, may be invalid themselves.

        Args:
            statistics: The training images' statistics, on the host.
            assume_sharp: Whether every image must pass the sharpness checks.
        """
        measurements = statistics.exposure_and_sharpness
        low, median = np.quantile(measurements, [0.1, 0.5], axis=0, method="higher")
        limits = _LIMIT_FRACTIONS * low.clip(0) ** 2 / (median.clip(0) + 1e-30)
        if assume_sharp:
            limits[2:] = np.minimum(limits, 0.9 * measurements.min(axis=0))[2:]
        thumbnails = statistics.thumbnails[:: math.ceil(len(measurements) / _MAX_REFERENCE_COUNT)]
        median_thumbnail = np.median(thumbnails, axis=0)
        deviations = np.quantile(np.abs(thumbnails - median_thumbnail), 0.9, axis=0)
        color_balance = np.median(statistics.color_balances, axis=0)
        color_deviations = np.abs(statistics.color_balances - color_balance)
        reference_images = {
            "median": median_thumbnail,
            "deviation_p90": deviations.astype(np.float32) + 1,
            "red_blue_difference": statistics.red_blue_differences.mean(axis=0),
            "color_balance": color_balance,
            "color_deviation_p90": np.quantile(color_deviations, 0.9, axis=0).astype(np.float32),
        }
        return cls(tuple(limits.tolist()), reference_images)

    def find_violations(self, exposure_and_sharpness: Array, backend: Backend) -> Array:
        """Return which of the (n, 4) measurements are below their limit."""
        limits = [limit if limit > 0 else -np.inf for limit in self.min_statistics]
        return exposure_and_sharpness < backend.asarray(np.array(limits, np.float32))

    def get_reasons(self, exposure_and_sharpness: np.ndarray) -> list[Reason]:
        """Return why each image is an invalid frame, or `Reason.NONE`."""
        violations = self.find_violations(exposure_and_sharpness, get_backend("cpu"))
        return [
            _REASONS[row.index(True)] if any(row) else Reason.NONE for row in violations.tolist()
        ]

    def has_swapped_channels(self, red_blue_differences: np.ndarray) -> bool:
        """Return whether most images are red where the training images are blue, and vice versa."""
        if not self.reference_images or len(red_blue_differences) == 0:
            return False
        reference = self.reference_images["red_blue_difference"]
        energy = np.mean(reference**2)
        correlation = np.median(np.mean(red_blue_differences * reference, axis=(1, 2)))
        return bool(1 < energy < -2 * correlation < 4 * energy)
