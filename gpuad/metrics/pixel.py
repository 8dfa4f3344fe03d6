"""Pixel-level localization metrics, from histograms whose size is independent of the data set."""

from typing import NamedTuple

import numpy as np

from gpuad.metrics.image import compute_average_precision, compute_cumulative_rate

#: AUPRO integrates the per-region overlap (PRO) curve up to this false positive rate.
AUPRO_FPR_LIMIT = 0.3
# A score's bin index is the high bits of its float32 representation, so a bin's relative width is
# about 1e-4 at any scale.
_DROPPED_MANTISSA_BITS = 10
_BIN_COUNT = 1 << (31 - _DROPPED_MANTISSA_BITS)


class MaskRegions(NamedTuple):
    """The connected components of a ground-truth mask, in sparse form.

    Attributes:
        shape: The mask's (height, width).
        pixels: Flat indices of the anomalous pixels, shape (k,).
        labels: One-based component label of each anomalous pixel, shape (k,).
    """

    shape: tuple[int, int]
    pixels: np.ndarray = np.empty(0, np.int32)
    labels: np.ndarray = np.empty(0, np.int32)

    @property
    def weights(self) -> np.ndarray:
        """The reciprocal of the area of each anomalous pixel's component, shape (k,)."""
        return np.asarray(1 / np.bincount(self.labels)[self.labels], np.float32)

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "MaskRegions":
        """Label the 8-connected components of a boolean `mask` of shape (height, width)."""
        from scipy import ndimage

        anomalous_rows = np.flatnonzero(mask.any(axis=1))
        if len(anomalous_rows) == 0:
            return cls(mask.shape)
        cropped_mask = mask[anomalous_rows[0] : anomalous_rows[-1] + 1]
        label_image, _ = ndimage.label(cropped_mask, np.ones((3, 3)))
        pixel_indices = np.flatnonzero(cropped_mask) + anomalous_rows[0] * mask.shape[1]
        return cls(mask.shape, pixel_indices.astype(np.int32), label_image[cropped_mask])


class PixelCounts(NamedTuple):
    """One image's sparse score histogram.

    Attributes:
        bin_indices: Indices of the non-empty bins, shape (b,).
        bin_counts: Number of pixels in each of those bins, shape (b,).
        anomalous_bin_indices: Bin index of each anomalous pixel, shape (k,).
        anomalous_weights: `MaskRegions.weights` of each anomalous pixel, shape (k,).
    """

    bin_indices: np.ndarray
    bin_counts: np.ndarray
    anomalous_bin_indices: np.ndarray
    anomalous_weights: np.ndarray


def count_pixels(anomaly_map: np.ndarray, regions: MaskRegions) -> PixelCounts:
    """Build the histogram of an `anomaly_map` of shape `regions.shape`, clipped below at 0."""
    scores = np.maximum(anomaly_map, 0, dtype=np.float32) + np.float32(0)  # -0.0 becomes 0.0
    pixel_bins = scores.reshape(-1).view(np.int32) >> _DROPPED_MANTISSA_BITS
    anomalous_bin_indices = pixel_bins[regions.pixels]
    min_bin = int(pixel_bins.min())
    pixel_bins -= min_bin
    histogram = np.bincount(pixel_bins)
    nonempty_bins = np.flatnonzero(histogram > 0)
    return PixelCounts(
        nonempty_bins + min_bin, histogram[nonempty_bins], anomalous_bin_indices, regions.weights
    )


class PixelMetricAccumulator:
    """Accumulates score histograms over images, for pixel AUROC, AUPRO and pixel AP."""

    def __init__(self) -> None:
        # The rows count all pixels, anomalous pixels, and anomalous pixels by their weights.
        self._histograms = np.zeros((3, _BIN_COUNT))

    def add(self, counts: PixelCounts) -> None:
        """Add one image's result of `count_pixels`."""
        total_counts, anomalous_counts, region_overlaps = self._histograms
        total_counts[counts.bin_indices] += counts.bin_counts
        anomalous_bins = counts.anomalous_bin_indices
        np.add.at(anomalous_counts, anomalous_bins, 1.0)
        np.add.at(region_overlaps, anomalous_bins, counts.anomalous_weights.astype(float))

    def compute_metrics(self) -> dict[str, float]:
        """Return "pixel_auroc", "aupro" and "pixel_ap", or {} unless both classes have pixels."""
        descending_bins = np.flatnonzero(self._histograms[0] > 0)[::-1]
        total_counts, anomalous_counts, region_overlaps = self._histograms[:, descending_bins]
        if not 0 < anomalous_counts.sum() < total_counts.sum():
            return {}
        normal_counts = total_counts - anomalous_counts
        fpr = compute_cumulative_rate(normal_counts)
        tpr = compute_cumulative_rate(anomalous_counts)
        return {
            "pixel_auroc": float(np.trapezoid(tpr, fpr)),
            "aupro": _compute_aupro(fpr, compute_cumulative_rate(region_overlaps)),
            "pixel_ap": compute_average_precision(normal_counts, anomalous_counts),
        }


def _compute_aupro(fpr: np.ndarray, pro: np.ndarray) -> float:
    """Integrate the PRO curve over `fpr` in [0, AUPRO_FPR_LIMIT], normalized to [0, 1]."""
    is_below_limit = fpr < AUPRO_FPR_LIMIT
    pro_at_limit = np.interp(AUPRO_FPR_LIMIT, fpr, pro)
    area = np.trapezoid(
        np.append(pro[is_below_limit], pro_at_limit),
        np.append(fpr[is_below_limit], AUPRO_FPR_LIMIT),
    )
    return float(area / AUPRO_FPR_LIMIT)
