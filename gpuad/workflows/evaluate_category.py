"""Fitting, scoring and metrics for one detector on one dataset category."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter

import numpy as np

from gpuad.backend import to_numpy
from gpuad.datasets.layouts import Category
from gpuad.detectors.base import Detector
from gpuad.io.batches import raise_image_errors
from gpuad.io.prefetch import prefetch_map
from gpuad.io.sources import ImageSource
from gpuad.metrics.image import (
    compute_auroc,
    compute_average_precision,
    compute_best_f1,
    count_labels_by_score,
)
from gpuad.metrics.pixel import MaskRegions, PixelCounts, PixelMetricAccumulator, count_pixels
from gpuad.metrics.regions import RegionMetricAccumulator
from gpuad.postprocessing.calibration import get_min_calibration_count
from gpuad.postprocessing.result import Result, concatenate_results
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.progress import log
from gpuad.reporting.gallery import GalleryImages, render_thumbnail
from gpuad.verdicts import Verdict
from gpuad.workflows.evaluate_report import build_category_section
from gpuad.workflows.evaluation import METRIC_NAMES, CategoryResult, Metrics
from gpuad.workflows.loading import load_category

#: The anomalous regions of each test image, or None for an unlabeled image.
GroundTruthMasks = list[MaskRegions | None]


def evaluate_category(
    detector: Detector,
    category: Category,
    masks: GroundTruthMasks | None,
    *,
    remaining_categories: Sequence[Category],
    needs_fit: bool,
    with_section: bool,
) -> CategoryResult:
    """Score the test images of `category`, and compute the metrics.

    Args:
        detector: The detector to evaluate.
        category: The training and test images.
        masks: The ground truth, or None to skip the pixel and region metrics.
        remaining_categories: Categories whose unreadable files an image error also lists.
        needs_fit: Whether to fit `detector` on the training images first.
        with_section: Whether to build the category's section of the HTML report.
    """
    seconds = dict.fromkeys(["read", "fit", "score", "metrics"], 0.0)
    if needs_fit:
        detector = detector.configure_for_category(category.name)
        is_lazy = detector.build_spec().supports_lazy_pixels
        with _measure_stage(seconds, "read"):
            train_batch, test_batch = load_category(
                category, detector.preprocessing_config, remaining_categories, lazy=is_lazy
            )
        with _measure_stage(seconds, "fit"):
            detector.fit_batch(train_batch)
        batches = detector.predictor.split(test_batch)
    else:
        batches = detector.predictor.read(ImageSource.from_items(category.test))

    _warn_if_rate_is_unreachable(detector, category)

    preprocessor = detector.model_.preprocessor
    pixel_accumulator = PixelMetricAccumulator()
    batch_results: list[Result] = []
    thumbnails: list[GalleryImages] = []
    start_index = 0
    with _measure_stage(seconds, "score"):
        predictions = detector.predictor.predict(
            batches, with_maps=bool(masks), with_regions=with_section
        )
        for batch, batch_result, *_ in predictions:
            stop_index = start_index + len(batch_result)
            if with_section:
                thumbnails.extend(map(render_thumbnail, to_numpy(batch.pixels)))
            if masks and batch_result.maps is not None and not any(batch_result.errors):
                batch_masks = masks[start_index:stop_index]
                with _measure_stage(seconds, "metrics"):
                    for counts in _count_batch_pixels(batch_result.maps, batch_masks, preprocessor):
                        pixel_accumulator.add(counts)
            batch_results.append(replace(batch_result, maps=None))
            start_index = stop_index
    seconds["score"] -= seconds["metrics"]  # The pixel counts were timed in both stages.

    has_threshold = detector.threshold_ is not None
    with _measure_stage(seconds, "metrics"):
        result = concatenate_results(batch_results)
        raise_image_errors([error for error in result.errors if error])
        metrics: Metrics = dict.fromkeys(METRIC_NAMES)
        metrics |= _compute_ranking_metrics(category, result)
        metrics |= pixel_accumulator.compute_metrics()
        if has_threshold:
            metrics |= _compute_verdict_metrics(category, result)
        if has_threshold and masks:
            metrics |= _compute_region_metrics(result, masks)

    section = None
    if with_section:
        section = build_category_section(detector, category, result, metrics, thumbnails)
    return CategoryResult(category, result, metrics, detector.describe(), seconds, section)


def _warn_if_rate_is_unreachable(detector: Detector, category: Category) -> None:
    """Log the real operating point if too few images calibrate `false_alarm_rate`."""
    if detector.threshold is not None or detector.false_alarm_rate is None:
        return
    required_count = get_min_calibration_count(detector.false_alarm_rate)
    if detector.model_.calibration.sample_count < required_count:
        log.warning("%s, %s: %s", category.name, detector.method, detector.describe_threshold())


@contextmanager
def _measure_stage(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Add the duration of the `with` block to `seconds[stage]`."""
    start_time = perf_counter()
    yield
    seconds[stage] += perf_counter() - start_time


def _count_batch_pixels(
    anomaly_maps: np.ndarray, masks: GroundTruthMasks, preprocessor: PreProcessor
) -> Iterator[PixelCounts]:
    """Yield the pixel counts of each labeled image, at the resolution of its mask."""

    def count_image_pixels(sample: tuple[np.ndarray, MaskRegions]) -> PixelCounts:
        anomaly_map, mask = sample
        transform = preprocessor.get_transform(mask.shape)
        return count_pixels(transform.project_to_source(anomaly_map), mask)

    labeled_samples = [
        (anomaly_map, mask)
        for anomaly_map, mask in zip(anomaly_maps, masks, strict=True)
        if mask is not None
    ]
    return prefetch_map(count_image_pixels, labeled_samples, ahead=8)


def _compute_ranking_metrics(category: Category, result: Result) -> dict[str, float]:
    """Return the threshold-free image metrics, or {} unless the labels include both classes."""
    if category.get_auroc_error() is not None:
        return {}
    is_anomalous = category.defective
    scores = result.scores[category.labelled]
    label_counts = count_labels_by_score(is_anomalous, scores)
    return {
        "image_auroc": float(compute_auroc(is_anomalous, scores)),
        "image_ap": compute_average_precision(*label_counts),
        "image_f1": compute_best_f1(*label_counts),
    }


def _compute_verdict_metrics(category: Category, result: Result) -> dict[str, float]:
    """Return the false alarm rate and the recall, each only if its class has images."""
    is_anomalous = category.defective
    is_rejected = result.verdicts[category.labelled] == Verdict.FAIL
    metrics = {}
    if not is_anomalous.all():
        metrics["false_alarm_rate"] = float(is_rejected[~is_anomalous].mean())
    if is_anomalous.any():
        metrics["recall"] = float(is_rejected[is_anomalous].mean())
    return metrics


def _compute_region_metrics(result: Result, masks: GroundTruthMasks) -> dict[str, float]:
    accumulator = RegionMetricAccumulator()
    for index, (mask, image_shape) in enumerate(zip(masks, result.sizes, strict=True)):
        if mask is None or image_shape is None:
            continue
        predicted_regions = [(defect.box, defect.mask) for defect in result.defects[index]]
        is_rejected = result.verdicts[index] == Verdict.FAIL
        accumulator.add(predicted_regions, image_shape, mask, is_rejected)
    return accumulator.compute_metrics()
