"""Conversion of pixels of any bit depth to 8 bits for display."""

import math

import numpy as np

from gpuad.preprocessing.preprocessor import PreProcessor

_PERCENTILES = 1, 99
# The percentiles map to these gray levels. The margins keep a small hot or cold spot distinct.
_DISPLAY_RANGE = 40, 215
# Percentiles that are at least this many gray levels apart need no stretch.
_MIN_CONTRAST = 96
# A frame below this fraction of the training images' brightness is shown black, not as noise.
_MIN_BRIGHTNESS_FRACTION = 0.1
_MAX_SAMPLE_COUNT = 2**16
# float32's maximum, as a marker, would overflow the arithmetic.
_MAX_WHITE_LEVEL_RATIO = 1e4


def convert_for_display(pixels: np.ndarray, preprocessor: PreProcessor) -> np.ndarray:
    """Return decoded `pixels`, shape (h, w, c), as uint8. 8-bit pixels are returned unchanged."""
    if pixels.dtype == np.uint8:
        return pixels
    intensity = preprocessor.intensity
    pixels = np.nan_to_num(pixels, nan=0, posinf=0, neginf=0)
    relative_pixels = pixels / np.float32(intensity.get_white_level(pixels))
    gray_levels = 255 * relative_pixels.clip(-_MAX_WHITE_LEVEL_RATIO, _MAX_WHITE_LEVEL_RATIO)
    is_dark = np.abs(gray_levels).mean() < 255 * _MIN_BRIGHTNESS_FRACTION * intensity.brightness
    return _round_to_uint8(gray_levels) if is_dark else stretch_contrast(gray_levels)


def stretch_contrast(gray_levels: np.ndarray) -> np.ndarray:
    """Return (h, w, c) pixels whose white level is 255 as uint8, with a narrow range stretched.

    A thermal or depth image may span less than one gray level. 8-bit pixels are unchanged.
    """
    if gray_levels.dtype == np.uint8:
        return gray_levels
    step = math.ceil(math.sqrt(gray_levels.size / _MAX_SAMPLE_COUNT))
    samples = gray_levels[::step, ::step]
    # Cameras mark an unmeasured pixel with 0, or with an extreme that is negative or saturated.
    min_level = min(samples.min(), 0)
    max_level = max(samples.max(), 254.999)
    measurements = samples[(samples != 0) & (samples > min_level) & (samples < max_level)]
    if measurements.size == 0:
        return _round_to_uint8(gray_levels)
    low, high = np.percentile(measurements, _PERCENTILES).tolist()
    if low == high:
        low = float(measurements.min())
        high = float(measurements.max())
    has_contrast = low >= 0 and high <= 255 and high - low >= _MIN_CONTRAST
    if has_contrast or low == high:
        return _round_to_uint8(gray_levels)
    display_low, display_high = _DISPLAY_RANGE
    gain = (display_high - display_low) / (high - low)
    return _round_to_uint8(display_low + (gray_levels - low) * gain)


def _round_to_uint8(gray_levels: np.ndarray) -> np.ndarray:
    return gray_levels.clip(0, 255).round().astype(np.uint8)
