"""The HTML report of `evaluate`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuad.datasets.layouts import GOOD, Category
from gpuad.detectors.base import Detector
from gpuad.postprocessing.result import Result
from gpuad.reporting.gallery import GalleryImages, render_gallery_images
from gpuad.reporting.page import write_page
from gpuad.reporting.section import ESCAPE, FALSE_ALARM, Section
from gpuad.storage.outputs import PathLike
from gpuad.verdicts import Verdict
from gpuad.workflows.evaluation import METRIC_HEADINGS, Metrics, Report

_MAX_TOP_SCORING_IMAGES = 16
# This applies separately to the false negatives and to the false positives.
_MAX_MISCLASSIFIED_IMAGES = 24
_METRIC_DEFINITIONS = {
    "image_auroc": "The chance that a defective image scores higher than a good one. 1 is "
    "perfect, and 0.5 is guessing.",
    "image_ap": "Average precision: the fraction of rejected images that are defective, averaged "
    "over all levels of recall. 1 is perfect.",
    "image_f1": "The harmonic mean of precision and recall, at the best threshold for these very "
    "images, so it is optimistic.",
    "pixel_auroc": "The chance that a defective pixel scores higher than a good one.",
    "aupro": "The mean fraction of each marked defect that the map covers, over thresholds that "
    "flag up to 30% of the good pixels. Small defects count as much as large ones.",
    "pixel_ap": "Average precision over all pixels.",
    "false_alarm_rate": "The fraction of good parts that fail at the model's threshold. Lower is "
    "better.",
    "recall": "The fraction of defective parts that fail at the model's threshold. The rest are "
    "escapes.",
    "defects_hit": "The fraction of the marked defects that a detected region touches.",
    "false_regions": "Detected regions per image that touch no marked defect. Lower is better.",
}
_POOLED_DEFINITION = "One image AUROC over the calibrated scores of all categories."


def write_evaluate_report(
    path: PathLike, reports: Sequence[Report], metadata: dict[str, str], table: list[list[str]]
) -> None:
    """Write a page with a section for each category and method.

    Args:
        path: The HTML file to write.
        reports: One report per method, all for the same categories.
        metadata: Labels and values to show in the page header.
        table: The summary table, with its header as the first row.
    """
    sections = []
    for category_name in reports[0].categories:
        for report in reports:
            section = report.categories[category_name].section
            if section is None:
                continue
            if len(reports) > 1:
                section = replace(section, title=f"{category_name}, {report.method}")
            sections.append(section)
    method_names = ", ".join(report.method for report in reports)
    glossary = {
        heading: _METRIC_DEFINITIONS[name]
        for name, heading in METRIC_HEADINGS.items()
        if heading in table[0]
    }
    glossary["pooled"] = _POOLED_DEFINITION
    write_page(path, f"gpuad evaluation: {method_names}", metadata, sections, table, glossary)


def build_category_section(
    detector: Detector,
    category: Category,
    result: Result,
    metrics: Metrics,
    thumbnails: Sequence[GalleryImages],
) -> Section:
    """Return the section for `category`. `result` and `thumbnails` follow `category.test`."""
    mistakes = _find_mistakes(category, result)
    gallery_indices = _select_gallery_indices(result, mistakes)
    # `result` holds no anomaly maps, so they are recomputed for these few images.
    anomaly_maps = detector.inspect([category.test[index] for index in gallery_indices]).maps
    gallery_samples = {
        index: (category.test[index], None if anomaly_maps is None else anomaly_maps[map_index])
        for map_index, index in enumerate(gallery_indices)
    }
    gallery_images = dict(enumerate(thumbnails))
    gallery_images |= render_gallery_images(detector.model_, result, gallery_samples)
    image_names = [
        Path(os.path.relpath(path, category.directory)).as_posix() for path in category.test
    ]
    formatted_metrics = {
        heading: f"{metrics[name]:.3f}"
        for name, heading in METRIC_HEADINGS.items()
        if metrics[name] is not None
    }
    return Section(
        title=category.name,
        image_names=image_names,
        result=result,
        preprocessor=detector.model_.preprocessor,
        threshold=detector.threshold_,
        threshold_description=detector.describe_threshold(),
        gallery_images=gallery_images,
        labels=category.defect_types,
        metrics=formatted_metrics,
        highlights=mistakes,
    )


def _find_mistakes(category: Category, result: Result) -> dict[int, str]:
    """Return `ESCAPE` or `FALSE_ALARM` for the index of each misclassified image."""
    mistakes = {}
    for index, label in enumerate(category.defect_types):
        if label == GOOD and result.verdicts[index] == Verdict.FAIL:
            mistakes[index] = FALSE_ALARM
        elif label not in (GOOD, None) and result.verdicts[index] == Verdict.PASS:
            mistakes[index] = ESCAPE
    return mistakes


def _select_gallery_indices(result: Result, mistakes: dict[int, str]) -> list[int]:
    """Return the sorted indices of the top-scoring images and of the worst misclassifications."""
    descending_indices = np.argsort(-result.scores).tolist()
    escapes = [index for index in reversed(descending_indices) if mistakes.get(index) == ESCAPE]
    false_alarms = [index for index in descending_indices if mistakes.get(index) == FALSE_ALARM]
    selected_indices = {
        *descending_indices[:_MAX_TOP_SCORING_IMAGES],
        *escapes[:_MAX_MISCLASSIFIED_IMAGES],
        *false_alarms[:_MAX_MISCLASSIFIED_IMAGES],
    }
    return sorted(selected_indices)
