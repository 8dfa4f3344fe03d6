"""Pixels that a depth or thermal camera marks as unmeasured, with NaN or an out-of-range value.

They are replaced before the resize, which would mix the marker into its neighbors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpuad.backend import Array, Backend, get_backend
from gpuad.interfaces import register_serializable

#: A larger magnitude is infinity, or float32's maximum used as a marker.
MAX_VALID_MAGNITUDE = 1e38
_COMMON_MARKERS = (65535.0, 32767.0, 0.0, -1.0, -9999.0, -32768.0)
# A marker is further from every measurement than this fraction of their range. A saturated or
# black pixel is not.
_MIN_GAP_FRACTION = 0.5
# The sides of the windows that fill holes, as fractions of the image's shorter side.
_WINDOW_FRACTIONS = 1 / 32, 1 / 12, 1 / 5
_MIN_WINDOW_SIDE = 3
# Holes that overlap more than this between images belong to the part.
_MAX_DROPOUT_OVERLAP = 0.5


@register_serializable("invalid-pixels")
@dataclass(frozen=True)
class InvalidPixels:
    """The replacement of invalid pixels, for a model whose training images have them.

    Attributes:
        markers: The finite values that mark an invalid pixel. NaN and infinity always do.
        fills_holes: Whether small invalid regions are dropouts, which get the mean of the valid
            pixels around them. Every other invalid pixel becomes 0, so that outlines remain.
    """

    markers: tuple[float, ...]
    fills_holes: bool = True

    @classmethod
    def fit(cls, images: Sequence[np.ndarray]) -> "InvalidPixels | None":
        """Fit on full-size (h, w, 1) images. Return None if none needs a replacement."""
        # A value in only one of several images is a fault of that image.
        min_count = min(len(images), 2)
        found_markers = [marker for image in images for marker in _find_markers(image)]
        markers = tuple(each for each in _COMMON_MARKERS if found_markers.count(each) >= min_count)
        non_finite_count = sum(not _is_finite(image).all() for image in images)
        has_non_finite = non_finite_count >= min_count
        if not images or not (markers or has_non_finite):
            return None
        fills_holes = cls(markers)._has_dropouts(images)
        if markers == (0.0,) and not has_non_finite and not fills_holes:
            return None
        return cls(markers, fills_holes)

    def replace_in_image(self, image: np.ndarray) -> np.ndarray:
        """Return an (h, w, c) image without invalid pixels, in its dtype. uint8 has none."""
        if image.dtype == np.uint8:
            return image
        is_valid = self._find_valid(image, get_backend("cpu"))
        if is_valid.all():
            return image
        replaced = np.where(is_valid, image, 0)
        if self.fills_holes:
            for channel in range(image.shape[2]):
                _fill_holes(replaced[..., channel], is_valid[..., channel])
        return replaced

    def replace_in_frames(self, frames: Array, backend: Backend) -> Array:
        """Return float32 (n, h, w, c) frames without invalid pixels, on any backend.

        It computes every pixel's windows, and so is much slower than `replace_in_image`.
        """
        xp = backend.xp
        is_valid = self._find_valid(frames, backend)
        values = xp.where(is_valid, frames, 0.0)
        if not self.fills_holes:
            return values
        weights = xp.astype(is_valid, xp.float32)
        _, height, width, _ = frames.shape
        # The smallest window that is mostly valid wins. None is, beyond a straight outline.
        fill_values = values
        for side in reversed(_list_window_sides(height, width)):
            valid_counts = _sum_windows(weights, side, backend)
            row_counts = backend.asarray(_count_window_pixels(height, side)[:, None, None])
            column_counts = backend.asarray(_count_window_pixels(width, side)[:, None])
            is_mostly_valid = 2 * valid_counts > row_counts * column_counts
            means = _sum_windows(values, side, backend) / xp.maximum(valid_counts, 1.0)
            fill_values = xp.where(is_mostly_valid, means, fill_values)
        return xp.where(is_valid, values, fill_values)

    def _find_valid(self, frames: Array, backend: Backend) -> Array:
        is_valid = _is_finite(frames)
        for marker in self.markers:
            is_valid = backend.xp.logical_and(is_valid, frames != marker)
        return is_valid

    def _has_dropouts(self, images: Sequence[np.ndarray]) -> bool:
        """Return whether there are small holes, and they move from one image to the next."""
        backend = get_backend("cpu")
        hole_count = 0
        repeated_count = 0
        for image, next_image in pairwise([*images, images[0]]):
            is_valid = self._find_valid(image, backend)
            is_hole = ~is_valid & (self.replace_in_image(image) != 0)
            hole_count += is_hole.sum()
            if next_image is not image and next_image.shape == image.shape:
                repeated_count += (is_hole & ~self._find_valid(next_image, backend)).sum()
        return bool(repeated_count < _MAX_DROPOUT_OVERLAP * hole_count)


def _is_finite(values: Array) -> Array:
    return abs(values) < MAX_VALID_MAGNITUDE


def _find_markers(image: np.ndarray) -> list[float]:
    """Return the common markers in `image` that are far outside the range of its other values."""
    is_measurement = _is_finite(image)
    candidates = []
    for marker in _COMMON_MARKERS:
        is_marker = image == marker
        if is_marker.any():
            candidates.append(marker)
            is_measurement &= ~is_marker
    if not candidates or not is_measurement.any():
        return []
    measurements = image[is_measurement]
    min_value = float(measurements.min())
    max_value = float(measurements.max())
    min_gap = _MIN_GAP_FRACTION * (max_value - min_value)
    if min_gap == 0:  # A drawing of two levels.
        return []
    return [each for each in candidates if not min_value - min_gap <= each <= max_value + min_gap]


def _list_window_sides(height: int, width: int) -> list[int]:
    """Return the odd sides of the windows that fill holes, in ascending order."""
    sides = {int(fraction * min(height, width)) | 1 for fraction in _WINDOW_FRACTIONS}
    return [_MIN_WINDOW_SIDE, *sorted(side for side in sides if side > _MIN_WINDOW_SIDE)]


def _fill_holes(values: np.ndarray, is_valid: np.ndarray) -> None:
    """Fill (h, w) `values`, whose invalid pixels are 0, in place, as `replace_in_frames` does."""
    height, width = values.shape
    # Summed-area tables of the values and of the valid pixels, with a leading row and column of 0.
    tables = np.zeros((2, height + 1, width + 1))
    tables[0, 1:, 1:] = values
    tables[1, 1:, 1:] = is_valid
    np.cumsum(tables, axis=1, out=tables)
    np.cumsum(tables, axis=2, out=tables)
    rows, columns = np.nonzero(~is_valid)
    for side in _list_window_sides(height, width):
        radius = side // 2
        top = np.maximum(rows - radius, 0)
        bottom = np.minimum(rows + radius + 1, height)
        left = np.maximum(columns - radius, 0)
        right = np.minimum(columns + radius + 1, width)
        window_sums = tables[:, bottom, right] - tables[:, bottom, left]
        window_sums -= tables[:, top, right] - tables[:, top, left]
        totals, valid_counts = window_sums
        is_mostly_valid = 2 * valid_counts > (bottom - top) * (right - left)
        means = totals[is_mostly_valid] / valid_counts[is_mostly_valid]
        if values.dtype.kind == "u":
            means = means.round()
        values[rows[is_mostly_valid], columns[is_mostly_valid]] = means
        rows = rows[~is_mostly_valid]
        columns = columns[~is_mostly_valid]


def _count_window_pixels(length: int, side: int) -> np.ndarray:
    """Return, for each position along an axis, the length of its window within the image."""
    positions = np.arange(length, dtype=np.float32)
    radius = side // 2
    return np.asarray(np.minimum(positions, radius) + np.minimum(positions[::-1], radius) + 1)


def _sum_windows(frames: Array, side: int, backend: Backend) -> Array:
    """Return the sum of the centered square window at each pixel of (n, h, w, c) frames."""
    xp = backend.xp
    for _ in range(2):  # Each pass sums along the rows, and then swaps rows and columns.
        length = frames.shape[2]
        sums = xp.cumulative_sum(frames, axis=2)
        sums = xp.concat([0.0 * sums[:, :, :1, :], sums], axis=2)
        positions = np.arange(length)
        starts = backend.asarray(np.maximum(positions - side // 2, 0))
        stops = backend.asarray(np.minimum(positions + side // 2 + 1, length))
        frames = xp.take(sums, stops, axis=2) - xp.take(sums, starts, axis=2)
        frames = xp.permute_dims(frames, (0, 2, 1, 3))
    return frames
