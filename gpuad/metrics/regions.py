"""Region-level metrics: the overlap of predicted regions with ground-truth defects."""

from collections.abc import Sequence

import numpy as np

from gpuad.interfaces import Box, Shape
from gpuad.metrics.pixel import MaskRegions


class RegionMetricAccumulator:
    """Accumulates defect recall, false positive regions and area ratios over images."""

    def __init__(self) -> None:
        self._defect_hits: list[bool] = []
        self._defect_hits_in_failed_images: list[bool] = []
        self._false_region_counts: list[int] = []
        self._area_ratios: list[float] = []

    def add(
        self,
        predicted_regions: Sequence[tuple[Box, np.ndarray]],
        image_shape: Shape,
        ground_truth: MaskRegions,
        failed: bool,
    ) -> None:
        """Add one image.

        Args:
            predicted_regions: Each region's (x, y, width, height) box in image pixels, and its
                boolean mask of shape (height, width).
            image_shape: The image's (height, width).
            ground_truth: The annotated defects. Its shape may differ from `image_shape`.
            failed: Whether the image was classified as anomalous.
        """
        scales = np.divide(image_shape, ground_truth.shape)
        mask_rows, mask_columns = np.divmod(ground_truth.pixels, ground_truth.shape[1])
        # The image coordinates of each anomalous mask pixel's center.
        rows = ((mask_rows + 0.5) * scales[0]).astype(int)
        columns = ((mask_columns + 0.5) * scales[1]).astype(int)

        is_hit = np.zeros(ground_truth.labels.max(initial=0), bool)
        false_region_count = 0
        for (x, y, width, height), region_mask in predicted_regions:
            is_in_box = (rows >= y) & (rows < y + height) & (columns >= x) & (columns < x + width)
            is_in_region = region_mask[rows[is_in_box] - y, columns[is_in_box] - x]
            hit_labels = ground_truth.labels[is_in_box][is_in_region]
            is_hit[hit_labels - 1] = True
            if len(hit_labels) == 0:
                false_region_count += 1

        self._defect_hits += is_hit.tolist()
        if failed:
            self._defect_hits_in_failed_images += is_hit.tolist()
        self._false_region_counts.append(false_region_count)
        if predicted_regions and len(rows):
            predicted_area = sum(int(region_mask.sum()) for _, region_mask in predicted_regions)
            ground_truth_area = len(rows) * scales.prod()
            self._area_ratios.append(predicted_area / ground_truth_area)

    def compute_metrics(self) -> dict[str, float]:
        """Return the following metrics, omitting any that has no samples.

        Returns:
            "defects_hit": Fraction of ground-truth defects that a predicted region overlaps.
            "defects_hit_in_failed": The same, in the images classified as anomalous.
            "false_regions": Mean number of predicted regions per image that overlap no defect.
            "area_ratio": Median ratio of an image's predicted area to its ground-truth area.
        """
        metrics = {}
        if self._defect_hits:
            metrics["defects_hit"] = float(np.mean(self._defect_hits))
        if self._defect_hits_in_failed_images:
            metrics["defects_hit_in_failed"] = float(np.mean(self._defect_hits_in_failed_images))
        if self._false_region_counts:
            metrics["false_regions"] = float(np.mean(self._false_region_counts))
        if self._area_ratios:
            metrics["area_ratio"] = float(np.median(self._area_ratios))
        return metrics
