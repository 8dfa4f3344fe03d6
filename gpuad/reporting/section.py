"""One section of the HTML report: what page.html and page.js display of a `Result`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuad.datasets.layouts import GOOD
from gpuad.interfaces import Box
from gpuad.io.items import get_source_name
from gpuad.metrics.image import compute_auroc
from gpuad.postprocessing.result import Result
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.reporting.charts import Histogram, compute_histogram, compute_roc_points
from gpuad.reporting.commands import ReportActions, quote_argument
from gpuad.reporting.gallery import GalleryImages
from gpuad.values import escape_undecodable
from gpuad.verdicts import Reason, Verdict

#: The highlight of a false negative.
ESCAPE = "escape"
#: The highlight of a false positive.
FALSE_ALARM = "false alarm"
_VERDICT_NAMES = {verdict: verdict.value for verdict in (Verdict.PASS, Verdict.FAIL, Verdict.ERROR)}


class Rejection(NamedTuple):
    """When and how an image fails, whichever threshold the slider selects.

    Attributes:
        decision_score: The image fails at any lower threshold. `min_area` may lower it from the
            image's score.
        defect_boxes: The boxes that it has if it fails.
        reason: The reason that it has if it fails.
    """

    decision_score: float
    defect_boxes: list[Box]
    reason: Reason


@dataclass(frozen=True, kw_only=True)
class Section:
    """One model's results in a report. page.html reads its fields and properties.

    Attributes:
        title: The heading.
        image_names: The display name of each image in `result`.
        result: The scores, verdicts and defects.
        preprocessor: The model's preprocessor, which gives each image's inspected box.
        threshold: The decision threshold, if there is one.
        threshold_description: A sentence on how `threshold` was determined.
        gallery_images: Data URLs by image index. An image may have none.
        notes: Paragraphs to display above the charts.
        labels: For each image, "good", its defect type, or None if it is unlabeled. Empty if
            there is no ground truth.
        metrics: Formatted metrics by title.
        verdict_names: The text to display for each verdict.
        highlights: By image index, a text that calls attention to the image.
        actions: The follow-up commands, if the section offers any.
        rejections: By image index, what other thresholds do. The default is what `result` shows.
    """

    title: str
    image_names: Sequence[str]
    result: Result
    preprocessor: PreProcessor
    threshold: float | None
    threshold_description: str
    gallery_images: dict[int, GalleryImages]
    notes: Sequence[str] = ()
    labels: Sequence[str | None] = ()
    metrics: dict[str, str] = field(default_factory=dict)
    verdict_names: Mapping[Verdict, str] = field(default_factory=_VERDICT_NAMES.copy)
    highlights: Mapping[int, str] = field(default_factory=dict)
    actions: ReportActions | None = None
    rejections: Mapping[int, Rejection] = field(default_factory=dict)

    @property
    def verdict_counts(self) -> dict[str, int]:
        """The image count for each of `verdict_names`, which may be 0."""
        counts = dict.fromkeys(self.verdict_names.values(), 0)
        for verdict, name in self.verdict_names.items():
            counts[name] += int(np.sum(self.result.verdicts == verdict))
        return counts

    @property
    def mistake_counts(self) -> dict[str, tuple[int, int]]:
        """`(mistake count, image count)` of each labeled class, by title."""
        if self.threshold is None:
            return {}
        mistake_counts = Counter(self.highlights.values())
        normal_count = self.labels.count(GOOD)
        anomalous_count = len(self.labels) - normal_count - self.labels.count(None)
        counts = {}
        if anomalous_count:
            counts["escapes: defects that passed"] = mistake_counts[ESCAPE], anomalous_count
        if normal_count:
            counts["false alarms: good parts that failed"] = (
                mistake_counts[FALSE_ALARM],
                normal_count,
            )
        return counts

    @property
    def script_data(self) -> dict[str, Any]:
        """The JSON data for page.js.

        Errors rank first, then quality errors, highlighted images and high scores.
        """
        quality_errors = self.result.quality_errors
        has_valid_quality = np.array(quality_errors, str) == ""
        is_scored = np.array(self.result.errors, str) == ""
        is_ordinary = np.array([index not in self.highlights for index in range(len(self.result))])
        order = np.lexsort((-self.result.scores, is_ordinary, has_valid_quality, is_scored))
        images = [
            self._describe_image(index, quality_errors[index]) | {"rank": rank}
            for index, rank in enumerate(np.argsort(order).tolist())
        ]
        actions = asdict(self.actions) if self.actions else None
        if actions and self.histogram:
            for point in actions["operating_points"]:
                point["position"] = self.histogram.get_position(point["threshold"])
        return {"images": images, "actions": actions, "threshold": self.threshold}

    def _describe_image(self, index: int, quality_error: str) -> dict[str, Any]:
        result = self.result
        path = result.paths[index]
        score = float(result.scores[index])
        verdict = Verdict(result.verdicts[index])
        shape = result.sizes[index] or self.preprocessor.source_shape or self.preprocessor.shape
        error = result.errors[index].removeprefix(f"{get_source_name(path, index)}: ")
        defect_boxes = [defect.box for defect in result.defects[index]]
        default_rejection = Rejection(score, defect_boxes, result.reasons[index])
        rejection = self.rejections.get(index, default_rejection)
        ignores_threshold = error or quality_error or math.isnan(score)
        return self.gallery_images.get(index, {}) | {
            "index": index,
            "name": escape_undecodable(self.image_names[index]),
            "quoted_path": quote_argument(path.absolute()) if self.actions and path else None,
            "score": None if math.isnan(score) else score,
            "decision_score": None if ignores_threshold else rejection.decision_score,
            "verdict": self.verdict_names.get(verdict, ""),
            "reason": escape_undecodable(error or rejection.reason),
            "label": escape_undecodable(self.labels[index] or "none") if self.labels else None,
            "highlight": self.highlights.get(index),
            "size": shape[::-1],
            "inspected_box": self.preprocessor.get_transform(shape).box,
            "defect_boxes": rejection.defect_boxes,
        }

    @cached_property
    def histogram(self) -> Histogram | None:
        """The score histogram, grouped by ground truth if there is any."""
        scores = self.result.scores
        if not self.labels:
            return compute_histogram({"scored": scores[~np.isnan(scores)]}, self.threshold)
        labels = np.array(self.labels, dtype=object)
        is_labeled = labels.astype(bool)
        masks = {
            GOOD: labels == GOOD,
            "defective": is_labeled & (labels != GOOD),
            "unlabelled": ~is_labeled,
        }
        scores_by_group = {group: scores[mask] for group, mask in masks.items() if mask.any()}
        return compute_histogram(scores_by_group, self.threshold)

    @property
    def metrics_by_label(self) -> list[dict[str, Any]]:
        """Table rows for the normal images, all defects, and each defect type.

        The AUROC and ROC curve of a defect row are computed against the normal images.
        """
        labels = np.array(self.labels, dtype=object)
        is_normal = labels == GOOD
        defect_types = sorted({label for label in self.labels if label} - {GOOD})
        groups = [(GOOD, is_normal)]
        if len(defect_types) > 1:
            groups.append(("all defects", labels.astype(bool) & ~is_normal))
        groups.extend((defect_type, labels == defect_type) for defect_type in defect_types)
        rows = []
        for name, mask in groups:
            if not mask.any():
                continue
            row = {
                "name": name,
                "image_count": int(mask.sum()),
                "rejected_count": int(np.sum(self.result.verdicts[mask] == Verdict.FAIL)),
            }
            if name != GOOD and is_normal.any():
                is_compared = mask | is_normal
                is_anomalous = mask[is_compared]
                scores = self.result.scores[is_compared]
                row["auroc"] = float(compute_auroc(is_anomalous, scores))
                row["roc_points"] = compute_roc_points(is_anomalous, scores)
            rows.append(row)
        return rows
