"""From a failed image's anomaly map to its defect regions, in the source image's pixels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gpuad.interfaces import Box, Shape
from gpuad.postprocessing.calibration import Calibration
from gpuad.preprocessing.roi import get_bounding_box
from gpuad.preprocessing.sample_transform import SampleTransform

# Map values count from the normal maps' median. A blob is a defect if it exceeds their 90% peak,
# or both their median peak and this fraction of the highest blob.
_MIN_FRACTION_OF_HIGHEST_PEAK = 0.5
# Blobs are separated at this fraction of that cutoff.
_SEPARATION_FRACTION = 0.85
# A blob is wider than its defect, so the contour lies at a multiple of the normal maps' 90% peak,
# within these fractions of the blob's own peak.
_CONTOUR_PEAK_MULTIPLE = 3.0
_MIN_CONTOUR_FRACTION = 0.4
_MAX_CONTOUR_FRACTION = 0.65
# Outside its contour, a blob fades within this multiple of the square root of its area.
_RIM_FRACTION = 1.0
_EIGHT_CONNECTIVITY = np.ones((3, 3), bool)


@dataclass(frozen=True)
class Defect:
    """One anomalous region of a failed image.

    Attributes:
        box: `(x, y, width, height)` in pixels of the upright source image.
        area: The number of the source image's pixels in the region.
        score: The image's score for its worst defect; for another, an estimate of what the image
            would have scored with that defect alone.
        bits: `mask`, packed to one bit a pixel.
    """

    box: Box
    area: int
    score: float
    bits: bytes = field(default=b"", repr=False, compare=False)

    @property
    def mask(self) -> np.ndarray:
        """Which pixels of the box belong to the region: booleans of shape (height, width)."""
        _, _, width, height = self.box
        bits = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=width * height)
        return bits.view(bool).reshape(height, width)


def render_defect_mask(defects: list[Defect], source_shape: Shape) -> np.ndarray:
    """Return the union of the defects' masks, as booleans of shape `source_shape`."""
    mask = np.zeros(source_shape, bool)
    for defect in defects:
        x, y, width, height = defect.box
        mask[y : y + height, x : x + width] |= defect.mask
    return mask


def find_defects(
    anomaly_map: np.ndarray, score: float, transform: SampleTransform, calibration: Calibration
) -> Iterator[Defect]:
    """Yield the defects, worst first; none if the map's peak is typical of a normal image."""
    median, median_peak, high_peak = calibration.get_map_quantiles(anomaly_map)
    map_peak = float(anomaly_map.max())
    if map_peak <= median_peak:
        return
    from scipy import ndimage

    excess = anomaly_map - np.float32(median)
    cutoff = min(_MIN_FRACTION_OF_HIGHEST_PEAK * (map_peak - median), high_peak - median)
    cutoff = max(cutoff, median_peak - median, 0)
    blob_labels, _ = ndimage.label(excess > _SEPARATION_FRACTION * cutoff, _EIGHT_CONNECTIVITY)
    blob_peaks = _compute_label_maxima(excess, blob_labels)
    contours = np.clip(
        _CONTOUR_PEAK_MULTIPLE * (high_peak - median),
        _MIN_CONTOUR_FRACTION * blob_peaks,
        _MAX_CONTOUR_FRACTION * blob_peaks,
    )
    contours[blob_peaks <= cutoff] = np.inf
    labels, _ = ndimage.label(excess > contours[blob_labels], _EIGHT_CONNECTIVITY)
    peaks = _compute_label_maxima(excess, labels)[1:]
    windows = ndimage.find_objects(labels)

    box_x, box_y, box_width, box_height = transform.box
    row_edges = _compute_pixel_edges(anomaly_map.shape[0], box_height)
    column_edges = _compute_pixel_edges(anomaly_map.shape[1], box_width)
    roi_mask = transform.roi.get_mask((box_height, box_width)) if transform.roi else None
    score_per_unit = max(score - calibration.center, calibration.scale) / (map_peak - median_peak)
    for index in np.argsort(-peaks, kind="stable").tolist():
        rows, columns = windows[index]
        ys = row_edges[rows.start : rows.stop + 1]
        xs = column_edges[columns.start : columns.stop + 1]
        mask = labels[rows, columns] == index + 1
        mask = mask.repeat(np.diff(ys), axis=0).repeat(np.diff(xs), axis=1)
        if roi_mask is not None:
            mask &= roi_mask[ys[0] : ys[-1], xs[0] : xs[-1]]
        if not mask.any():
            continue
        left, top, width, height = get_bounding_box(mask)
        yield Defect(
            box=(box_x + int(xs[0]) + left, box_y + int(ys[0]) + top, width, height),
            area=int(mask.sum()),
            score=score - score_per_unit * float(peaks.max() - peaks[index]),
            bits=np.packbits(mask[top : top + height, left : left + width]).tobytes(),
        )


def erase_defects(
    anomaly_map: np.ndarray, defects: list[Defect], transform: SampleTransform, fill_value: float
) -> np.ndarray:
    """Return a copy of the map with `fill_value` in place of the defects and their blurred rims."""
    erased = anomaly_map.copy()
    box_x, box_y, box_width, box_height = transform.box
    y_scale = anomaly_map.shape[0] / box_height
    x_scale = anomaly_map.shape[1] / box_width
    for defect in defects:
        x, y, width, height = defect.box
        margin = _RIM_FRACTION * math.sqrt(defect.area)
        top = max(math.floor((y - box_y - margin) * y_scale), 0)
        left = max(math.floor((x - box_x - margin) * x_scale), 0)
        bottom = math.ceil((y - box_y + height + margin) * y_scale)
        right = math.ceil((x - box_x + width + margin) * x_scale)
        erased[top:bottom, left:right] = fill_value
    return erased


def _compute_label_maxima(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each label's maximum value. The background, label 0, gets minus infinity."""
    maxima = np.full(labels.max() + 1, -np.inf, np.float32)
    is_labeled = labels > 0
    np.maximum.at(maxima, labels[is_labeled], values[is_labeled])
    return maxima


def _compute_pixel_edges(map_length: int, source_length: int) -> np.ndarray:
    """Return the source coordinate at which each map pixel starts, and where the last one ends."""
    return np.round(np.arange(map_length + 1) * (source_length / map_length)).astype(int)
