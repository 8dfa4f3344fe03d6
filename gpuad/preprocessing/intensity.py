"""Scaling of every pixel dtype to one intensity range: 0 is black and 255 is white."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuad.errors import DataError
from gpuad.interfaces import register_serializable

#: The ITU-R 601 weights of red, green and blue in gray.
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_NOMINAL_WHITE_LEVELS = {"uint8": 255.0, "uint16": 65535.0, "float32": 1.0}
_DTYPE_LABELS = {"uint8": "8-bit", "uint16": "16-bit", "float32": "floating-point"}
SENSOR_WHITE_LEVELS = (255.0, 1023.0, 4095.0, 16383.0, 65535.0)  # 8, 10, 12, 14 and 16 bits
# Filtering can make an image in [0, 1] overshoot 1.
MAX_UNIT_RANGE_VALUE = 2.0
# A magnitude above this multiple of the white level is a missing-data sentinel, and would
# overflow the scores.
_MAX_WHITE_LEVEL_RATIO = 1e4
# An image whose maximum is at most this fraction of the white level is black.
_MAX_BLACK_FRACTION = 0.05


def infer_white_level(max_value: float, dtype_name: str) -> float:
    """Return the smallest standard white level that fits `max_value`, or else `max_value`.

    The dtype alone is insufficient, since a 16-bit file often holds 12-bit data.
    """
    if dtype_name == "float32" and max_value <= MAX_UNIT_RANGE_VALUE:
        return 1.0
    for white_level in SENSOR_WHITE_LEVELS:
        if max_value <= white_level:
            return white_level
    return max_value


@register_serializable("intensity")
@dataclass(frozen=True)
class IntensityScaler:
    """Scales pixels by the white level of the training images.

    Attributes:
        white_levels: The white level of each dtype among the training images, by dtype name.
        brightness: The median of their mean intensities, as a fraction of the white level.
        is_signed: Whether they have clearly negative values. None in a model of format 1.
    """

    white_levels: dict[str, float]
    brightness: float
    is_signed: bool | None = None

    @classmethod
    def fit(cls, images: Sequence[np.ndarray]) -> "IntensityScaler":
        """Fit on decoded training images, each of shape (h, w, c)."""
        white_levels = {
            dtype_name: _fit_white_level(images, dtype_name)
            for dtype_name in sorted({image.dtype.name for image in images})
        }
        subsample = images[:: max(len(images) // 16, 1)]
        relative_means = [
            _estimate_mean(image) / white_levels[image.dtype.name] for image in subsample
        ]
        is_signed = any(_is_signed(image, white_levels[image.dtype.name]) for image in images)
        return cls(white_levels, float(np.median(relative_means)), is_signed)

    def get_white_level(self, image: np.ndarray) -> float:
        """Return the pixel value of `image` that maps to 255."""
        dtype_name = image.dtype.name
        if dtype_name in self.white_levels:
            return self.white_levels[dtype_name]
        inferred_level = infer_white_level(float(image.max()), dtype_name)
        # A wider integer dtype often holds the same value range as the training images.
        if dtype_name == "float32" or inferred_level in self.white_levels.values():
            return inferred_level
        return _NOMINAL_WHITE_LEVELS[dtype_name]

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Scale `image` so that white is 255, without clipping. uint8 is returned unchanged.

        Raises:
            DataError: If its value range is inconsistent with the training images'.
        """
        dtype_name = image.dtype.name
        is_fitted_dtype = dtype_name in self.white_levels
        if dtype_name == "uint8" and is_fitted_dtype:
            return image
        min_value = float(image.min())
        max_value = float(image.max())
        white_level = self.get_white_level(image)
        allows_negative = is_fitted_dtype if self.is_signed is None else self.is_signed
        if _is_signed(image, white_level) and not allows_negative:
            raise DataError(
                f"its values range from {min_value:g} to {max_value:g}, but the training images "
                "have none below 0. Undo any normalization, so that 0 is black"
            )
        has_sentinel = max(max_value, -min_value) > _MAX_WHITE_LEVEL_RATIO * white_level
        if has_sentinel or self._has_bit_depth_mismatch(image, max_value, white_level):
            training_ranges = " and ".join(
                f"{_DTYPE_LABELS[name]} data up to {level:g}"
                for name, level in self.white_levels.items()
            )
            raise DataError(
                f"it holds {_DTYPE_LABELS[dtype_name]} data with a maximum of {max_value:g}, but "
                f"the training images hold {training_ranges}, so its bit depth is unclear. "
                "Save it in the same format as the training images"
            )
        return image if dtype_name == "uint8" else image * np.float32(255 / white_level)

    def _has_bit_depth_mismatch(
        self, image: np.ndarray, max_value: float, white_level: float
    ) -> bool:
        """Return whether the bit depth is ambiguous, and the mean contradicts `white_level`."""
        dtype_name = image.dtype.name
        inferred_level = infer_white_level(max_value, dtype_name)
        if dtype_name in self.white_levels:
            # In a fitted dtype, a low maximum is only a dark image, unless it suggests [0, 1].
            is_ambiguous = inferred_level > white_level or inferred_level == 1 < white_level
        else:
            has_partial_range = any(
                level != _NOMINAL_WHITE_LEVELS[name] for name, level in self.white_levels.items()
            )
            is_ambiguous = (
                inferred_level != white_level
                or has_partial_range
                or white_level != _NOMINAL_WHITE_LEVELS[dtype_name]
            )
        # A black image is black at any bit depth.
        is_black = max_value == 0 or (
            inferred_level == white_level and max_value <= _MAX_BLACK_FRACTION * white_level
        )
        if is_black or not is_ambiguous:
            return False
        expected_mean = self.brightness * white_level
        has_expected_mean = expected_mean / 2 <= _estimate_mean(image) <= expected_mean * 2
        return expected_mean > 0 and not has_expected_mean


def _fit_white_level(images: Sequence[np.ndarray], dtype_name: str) -> float:
    if dtype_name == "uint8":
        return _NOMINAL_WHITE_LEVELS[dtype_name]
    maxima = [float(image.max()) for image in images if image.dtype == dtype_name]
    # A quantile, since the overall maximum may be one hot pixel or one saturated frame.
    max_value = np.quantile(maxima, 0.95, method="lower" if len(maxima) > 8 else "higher")
    return infer_white_level(float(max_value), dtype_name)


def _estimate_mean(image: np.ndarray) -> float:
    return float(image[::4, ::4].mean())


def _is_signed(image: np.ndarray, white_level: float) -> bool:
    """Tolerate the few slightly negative values that filtering leaves in an unsigned image."""
    if image.dtype.kind != "f":
        return False
    return float(np.mean(image[::2, ::2] < -0.1 * white_level)) > 0.01
