"""From a batch's scores and maps to its verdicts and defects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuad.backend import Array, Backend, get_backend
from gpuad.interfaces import ScoreBatch
from gpuad.io.batches import ImageBatch
from gpuad.numerics.maps import compute_top_k_mean
from gpuad.postprocessing.calibration import Calibration
from gpuad.postprocessing.regions import Defect, erase_defects, find_defects
from gpuad.postprocessing.result import Result
from gpuad.preprocessing.sample_transform import SampleTransform
from gpuad.quality.model import ImageQualityModel
from gpuad.verdicts import Reason, Verdict

_MAX_DEFECT_COUNT = 100
_VERDICT_DTYPE = np.array(list(Verdict)).dtype


@dataclass(frozen=True)
class PostProcessor:
    """The decision rule.

    Attributes:
        calibration: The distribution of normal scores and maps.
        quality: The limits of a valid frame.
        threshold: The raw score above which an image fails, or None for no verdicts.
        min_area: Regions of fewer source pixels are dropped.
        has_maps: Whether the method can locate defects.
        top_fraction: The fraction of a map whose mean is the score; 0 for its maximum.
    """

    calibration: Calibration
    quality: ImageQualityModel
    threshold: float | None
    min_area: float
    has_maps: bool
    top_fraction: float = 0

    def find_failures(
        self, scores: Array, exposure_and_sharpness: Array, backend: Backend
    ) -> Array:
        """Return which samples are invalid frames or exceed the threshold, on any backend."""
        violations = self.quality.find_violations(exposure_and_sharpness, backend)
        is_invalid = backend.xp.any(violations, axis=1)
        if self.threshold is None:
            return is_invalid
        return backend.xp.logical_or(scores > self.threshold, is_invalid)

    def postprocess_batch(
        self,
        batch: ImageBatch,
        scored: ScoreBatch,
        frame_errors: Sequence[Reason],
        global_scores: np.ndarray | None = None,
    ) -> Result:
        """Return the batch's result, from its samples' host arrays.

        Args:
            batch: The images.
            scored: Each sample's score. Regions need its maps.
            frame_errors: Why each sample fails whatever its score, or `Reason.NONE`.
            global_scores: What each sample scores on the branches that no map shows, if any.
        """
        result = create_result(batch, scored, self.calibration)
        for index, (row, transform) in enumerate(batch.samples):
            score = float(scored.scores[index])
            verdict = Verdict.FAIL
            reason = Reason.NONE
            if frame_errors[index]:
                reason = frame_errors[index]
            elif self.threshold is None:
                verdict = Verdict.NONE
            elif score <= self.threshold:
                verdict = Verdict.PASS
            elif not self.has_maps:
                reason = Reason.GLOBAL_ANOMALY
            elif scored.maps is not None:
                global_score = -np.inf if global_scores is None else float(global_scores[index])
                decision_score, defects = self.locate_defects(
                    scored.maps[index], score, global_score, transform
                )
                if decision_score <= self.threshold:
                    verdict = Verdict.PASS
                elif defects:
                    result.defects[row] = defects
                else:
                    reason = Reason.GLOBAL_ANOMALY
            result.verdicts[row] = verdict
            result.reasons[row] = reason
        return result

    def locate_defects(
        self, anomaly_map: np.ndarray, score: float, global_score: float, transform: SampleTransform
    ) -> tuple[float, list[Defect]]:
        """Return a sample's score without the regions that `min_area` drops, and the other regions.

        The sample fails if that score exceeds the threshold.
        """
        large: list[Defect] = []
        small: list[Defect] = []
        is_worst_large = False
        for defect in find_defects(anomaly_map, score, transform, self.calibration):
            if defect.area < self.min_area:
                small.append(defect)
                continue
            is_worst_large = is_worst_large or not small
            large.append(defect)
            if len(large) == _MAX_DEFECT_COUNT:
                break
        if small and not is_worst_large:
            remaining_scores = [
                global_score,
                self._score_without(small, anomaly_map, score, transform),
                *(defect.score for defect in large),
            ]
            return min(score, max(remaining_scores)), large
        return score, large

    def _score_without(
        self,
        defects: list[Defect],
        anomaly_map: np.ndarray,
        score: float,
        transform: SampleTransform,
    ) -> float:
        """Estimate the score without `defects`, whose peaks may hide a wide, weaker anomaly."""
        median, _, _ = self.calibration.get_map_quantiles(anomaly_map)
        maps = np.stack([anomaly_map, erase_defects(anomaly_map, defects, transform, median)])
        map_score, erased_score = compute_top_k_mean(maps, self.top_fraction, get_backend("cpu"))
        # A map that adds up several branches is higher than their fused score.
        return float(erased_score * score / map_score if map_score > score > 0 else erased_score)


def create_result(batch: ImageBatch, scored: ScoreBatch, calibration: Calibration) -> Result:
    """Return a result with a row for each source image, and the verdict "error" in each."""
    image_count = len(batch.images)
    rows = [sample.image_index for sample in batch.samples]

    def scatter(values: np.ndarray) -> np.ndarray:
        if len(rows) == image_count:
            return values
        scattered = np.full((image_count, *values.shape[1:]), np.nan, values.dtype)
        scattered[rows] = values
        return scattered

    scores = scatter(scored.scores)
    return Result(
        scores=scores,
        calibrated=calibration.normalize_scores(scores),
        verdicts=np.full(image_count, Verdict.ERROR.value, _VERDICT_DTYPE),
        maps=None if scored.maps is None else scatter(scored.maps),
        paths=[image.path for image in batch.images],
        errors=[image.error for image in batch.images],
        sizes=[image.shape for image in batch.images],
        reasons=[Reason.NONE] * image_count,
        defects=[[] for _ in batch.images],
        drift=np.zeros(image_count, bool),
    )


def build_training_result(
    batch: ImageBatch, scores: np.ndarray, reasons: Sequence[Reason], calibration: Calibration
) -> Result:
    """Return the training images' out-of-fold scores. Excluded images "fail".

    A near-duplicate has a NaN score, and no verdict.
    """
    result = create_result(batch, ScoreBatch(scores), calibration)
    for sample, score, reason in zip(batch.samples, scores, reasons, strict=True):
        verdict = Verdict.NONE if np.isnan(score) else Verdict.PASS
        result.verdicts[sample.image_index] = Verdict.FAIL if reason else verdict
        result.reasons[sample.image_index] = reason
    return result
