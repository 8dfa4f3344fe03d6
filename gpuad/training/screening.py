"""Screening the training images for invalid frames and copies, before any fit."""

import math
from typing import NamedTuple

import numpy as np

from gpuad.backend import Array, take_rows, to_numpy
from gpuad.quality.augmented_copies import group_augmented_copies
from gpuad.quality.duplicates import find_original_indices
from gpuad.quality.model import ImageQualityModel
from gpuad.quality.statistics import compute_image_statistics
from gpuad.training.invalid_frames import find_invalid_frames
from gpuad.verdicts import Reason

_UNSCREENED_SAMPLE_SIZE = 16


class Screening(NamedTuple):
    """What is known about n training images before a fit.

    Attributes:
        quality: The limits of a valid frame.
        reasons: Why each image is an invalid frame, or `Reason.NONE`.
        original_indices: The image that each is a near-duplicate or an augmented copy of, or its
            own index, shape (n,).
        is_duplicate: Whether each is a near-duplicate, which shows nothing new, shape (n,).
    """

    quality: ImageQualityModel
    reasons: list[Reason]
    original_indices: np.ndarray
    is_duplicate: np.ndarray

    @property
    def is_valid(self) -> np.ndarray:
        """Whether each image is a valid frame, shape (n,)."""
        return np.array([not reason for reason in self.reasons], bool)

    @property
    def is_copy(self) -> np.ndarray:
        """Whether each image is a near-duplicate or an augmented copy, shape (n,)."""
        return np.asarray(self.original_indices != np.arange(len(self.reasons)))


def screen_images(pixels: Array, keep_invalid: bool) -> Screening:
    """Find the invalid frames unless `keep_invalid`, and the copies among the other images."""
    image_count = pixels.shape[0]
    if image_count == 0:
        return accept_all_images(pixels)
    statistics = compute_image_statistics(pixels, with_fingerprints=True)
    if keep_invalid:
        quality = ImageQualityModel.fit(statistics, assume_sharp=True)
        reasons = [Reason.NONE] * image_count
    else:
        quality, reasons = find_invalid_frames(statistics)

    indices = np.arange(image_count)
    valid_indices = np.flatnonzero([not reason for reason in reasons])
    original_indices = indices.copy()
    original_rows = find_original_indices(statistics.select_rows(valid_indices))
    original_indices[valid_indices] = valid_indices[original_rows.astype(int)]
    is_duplicate = original_indices != indices

    distinct_indices = valid_indices[~is_duplicate[valid_indices]]
    source_indices = indices.copy()
    source_rows = group_augmented_copies(
        statistics.select_rows(distinct_indices),
        lambda rows: to_numpy(take_rows(pixels, distinct_indices[rows])),
    )
    source_indices[distinct_indices] = distinct_indices[source_rows]
    return Screening(quality, reasons, source_indices[original_indices], is_duplicate)


def accept_all_images(pixels: Array) -> Screening:
    """Exclude nothing, and learn the limits of a valid frame from a sample."""
    indices = np.arange(pixels.shape[0])
    quality = ImageQualityModel()
    if len(indices):
        sample = take_rows(pixels, indices[:: math.ceil(len(indices) / _UNSCREENED_SAMPLE_SIZE)])
        quality = ImageQualityModel.fit(compute_image_statistics(sample))
    return Screening(quality, [Reason.NONE] * len(indices), indices, np.zeros(len(indices), bool))
