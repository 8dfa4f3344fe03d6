"""Finding the black, white, blurred and empty training images, even if there are several."""

import numpy as np

from gpuad.interfaces import MIN_CALIBRATION_COUNT
from gpuad.quality.model import ImageQualityModel
from gpuad.quality.statistics import ImageStatistics
from gpuad.verdicts import Reason

# Up to this fraction of the images may be invalid.
_MAX_INVALID_FRACTION = 1 / 3
# The least contrast of a frame that shows a part, as a fraction of the valid frames' low contrast.
_MIN_CONTRAST_FRACTION = 0.38
# In thumbnail pixels. At this scale, a blurred frame looks like a sharp one.
_COARSE_SIGMA = 2.0
# How far another variant is from every valid frame at that scale, as multiples of the valid frames'
# contrast and of the distance between two of them.
_MIN_VARIANT_CONTRASTS = 0.4
_MIN_VARIANT_DISTANCES = 1.5
_MAX_SAMPLE_SIZE = 128


def find_invalid_frames(statistics: ImageStatistics) -> tuple[ImageQualityModel, list[Reason]]:
    """Return the limits of a valid frame, and why each image is invalid or `Reason.NONE`."""
    quality, reasons = _grow_valid_set(statistics)
    if len(reasons) < MIN_CALIBRATION_COUNT:
        return quality, reasons

    thumbnails = statistics.thumbnails
    is_valid = np.array([not reason for reason in reasons])
    if not is_valid.any():
        return quality, reasons
    is_empty = _find_empty_frames(thumbnails, is_valid)
    for index in np.flatnonzero(is_valid & is_empty):
        reasons[index] = Reason.BLURRED_FRAME
    is_valid &= ~is_empty

    is_smooth = np.array([reason == Reason.BLURRED_FRAME for reason in reasons]) & ~is_empty
    variant_indices = _find_smooth_variants(thumbnails, is_smooth, is_valid)
    if len(variant_indices) == 0:
        return quality, reasons
    for index in variant_indices:
        reasons[index] = Reason.NONE
    is_valid[variant_indices] = True
    valid_statistics = statistics.select_rows(np.flatnonzero(is_valid))
    return ImageQualityModel.fit(valid_statistics, assume_sharp=True), reasons


def _grow_valid_set(statistics: ImageStatistics) -> tuple[ImageQualityModel, list[Reason]]:
    """Learn the limits from the most detailed images, then also from each image that meets them.

    Limits that were learned from all images would let several invalid frames pass.
    """
    measurements = statistics.exposure_and_sharpness
    # The sharpness is relative to the brightness, which makes a black frame's noise look sharp.
    detail = measurements[:, 3] * np.abs(statistics.thumbnails.mean(axis=(1, 2)))
    is_accepted = detail >= np.quantile(detail, _MAX_INVALID_FRACTION, method="lower")
    while True:
        quality = ImageQualityModel.fit(statistics.select_rows(np.flatnonzero(is_accepted)))
        reasons = quality.get_reasons(measurements)
        is_valid = np.array([not reason for reason in reasons])
        if not np.any(is_valid & ~is_accepted):
            return quality, reasons
        is_accepted |= is_valid


def _find_empty_frames(thumbnails: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return a mask of the frames with far less contrast than the others, such as a bare belt.

    A belt's texture can be as sharp as a part, but it averages out in a thumbnail.
    """
    contrasts = _compute_contrasts(thumbnails)
    low, high = np.quantile(contrasts[is_valid], [_MAX_INVALID_FRACTION, 0.9]).tolist()
    # The limit is lower where the contrast varies widely, as among textures.
    return np.asarray(contrasts * high < _MIN_CONTRAST_FRACTION * low**2)


def _compute_contrasts(thumbnails: np.ndarray) -> np.ndarray:
    return np.asarray(thumbnails.std(axis=(1, 2)))


def _find_smooth_variants(
    thumbnails: np.ndarray, is_smooth: np.ndarray, is_valid: np.ndarray
) -> np.ndarray:
    """Return the indices of the smooth frames that show another product, if there are 2 or more."""
    indices = np.flatnonzero(is_smooth)
    if len(indices) < 2 or is_valid.sum() < 2:
        return indices[:0]
    from scipy import ndimage
    from scipy.spatial.distance import cdist

    coarse = ndimage.gaussian_filter(thumbnails, (0, _COARSE_SIGMA, _COARSE_SIGMA))
    # Scaled so that a distance is a root mean square, in gray levels.
    vectors = coarse.reshape(len(coarse), -1) / np.sqrt(coarse[0].size)
    references = vectors[is_valid]
    distances = cdist(references[:_MAX_SAMPLE_SIZE], references)
    min_distance = max(
        _MIN_VARIANT_CONTRASTS * np.median(_compute_contrasts(thumbnails[is_valid])),
        _MIN_VARIANT_DISTANCES * np.median(np.partition(distances, 1, axis=1)[:, 1]),
    )
    indices = indices[cdist(vectors[indices], references).min(axis=1) > min_distance]
    return np.asarray(indices if len(indices) > 1 else indices[:0])
