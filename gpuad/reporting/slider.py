"""What the report's slider needs to reproduce the verdicts of other thresholds."""

import math
from functools import cached_property

from gpuad.inference.predictor import Prediction
from gpuad.postprocessing.postprocessor import PostProcessor
from gpuad.reporting.commands import list_operating_points
from gpuad.reporting.section import Rejection
from gpuad.verdicts import Reason, Verdict


class RejectionCollector:
    """Decides on each image that the slider can reject, while its anomaly map is in memory.

    Attributes:
        rejections: By image index. An image is omitted if its result already tells the same.
    """

    def __init__(self, postprocessor: PostProcessor, current_fpr: float | None) -> None:
        self._postprocessor = postprocessor
        self._current_fpr = current_fpr
        self.rejections: dict[int, Rejection] = {}

    @cached_property
    def _min_threshold(self) -> float:
        points = list_operating_points(self._postprocessor.calibration, self._current_fpr)
        return float(min((point["threshold"] for point in points), default=math.inf))

    def add(self, prediction: Prediction, start_index: int) -> None:
        """Add a batch with maps. `start_index` is its first image's index in the run."""
        result = prediction.result
        global_scores = prediction.global_scores
        quality_errors = result.quality_errors
        for sample_index, (row, transform) in enumerate(prediction.batch.samples):
            score = float(result.scores[row])
            is_located = result.verdicts[row] == Verdict.FAIL and not self._postprocessor.min_area
            if is_located or quality_errors[row] or score <= self._min_threshold:
                continue
            rejection = Rejection(score, [], Reason.GLOBAL_ANOMALY)
            if result.maps is not None:
                global_score = -math.inf if global_scores is None else global_scores[sample_index]
                decision_score, defects = self._postprocessor.locate_defects(
                    result.maps[row], score, float(global_score), transform
                )
                reason = Reason.NONE if defects else Reason.GLOBAL_ANOMALY
                rejection = Rejection(decision_score, [defect.box for defect in defects], reason)
            self.rejections[start_index + row] = rejection
