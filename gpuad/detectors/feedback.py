"""Applying feedback to a detector's model, and logging the outcome."""

import math
from dataclasses import replace

import numpy as np

from gpuad.backend import to_numpy
from gpuad.inference.model import Model
from gpuad.inference.predictor import Predictor
from gpuad.interfaces import ExecutionContext
from gpuad.io.batches import ImageBatch
from gpuad.io.items import get_source_name
from gpuad.progress import log
from gpuad.training.updating import add_defect_images, add_normal_images

_REPORTED_FPRS = 0.01, 0.03, 0.05, 0.1, 0.2


def get_feedback_error(method: str, model: Model) -> str:
    """Return why the model cannot learn from more images, or ""."""
    if model.normal_samples and model.calibration.scores:
        return ""
    return (
        f"This {method} model cannot learn from more images. That needs dino or patch-pca, fitted "
        "by gpuad 0.2 or later on 9 or more normal images, with blend and a false_alarm_rate."
    )


def apply_feedback(
    model: Model,
    normal: ImageBatch | None,
    defects: ImageBatch | None,
    threshold: float | None,
    context: ExecutionContext,
) -> Model:
    """Return `model` updated with the `defects`, and then with the `normal` false positives."""
    if threshold is None:
        threshold = math.inf
    if defects:
        model = _add_defects(Predictor.from_model(model, context), defects, threshold)
    if normal:
        model = _add_normal(Predictor.from_model(model, context), normal, threshold)
    return model


def _add_defects(predictor: Predictor, batch: ImageBatch, threshold: float) -> Model:
    update = add_defect_images(predictor, batch.pixels, threshold)
    for index, image in enumerate(batch.images):
        name = get_source_name(image.item, index)
        if update.is_duplicate[index]:
            log.warning("%s is a copy of a known defect, and counts once.", name)
        elif update.scores[index] <= threshold < math.inf:
            log.warning(
                "%s still passes, since it is too similar to the normal images. Check its label, "
                "raise false_alarm_rate, or fit again with smallest_defect.",
                name,
            )
    if threshold < math.inf:
        defect_scores = np.array(update.model.defect_scores)
        log.info(
            "Threshold: %.6g before and after. Out-of-fold recall of the known defects: "
            "%d/%d before, %d/%d after.",
            threshold,
            np.sum(update.previous_scores > threshold),
            len(defect_scores),
            np.sum(defect_scores > threshold),
            len(defect_scores),
        )
    return update.model


def _add_normal(predictor: Predictor, batch: ImageBatch, threshold: float) -> Model:
    previous_scores = predictor.score_pixels(batch.pixels).scores
    model, resembles_defect = add_normal_images(predictor, batch.pixels, threshold)
    scores = Predictor.from_model(model, predictor.context).score_pixels(batch.pixels).scores
    for index, image in enumerate(batch.images):
        name = get_source_name(image.item, index)
        if resembles_defect[index]:
            log.warning(
                "%s resembles a known defect, and was not added as good, since such defects would "
                "then pass. If it is normal, fit again with it in the training set.",
                name,
            )
        elif scores[index] > threshold:
            log.warning(
                "%s still fails, since its anomaly is not local. Fit again with such images.",
                name,
            )
    if threshold < math.inf:
        log.info(
            "Threshold: %.6g before and after. Given good images that pass: "
            "%d/%d before, %d/%d after.",
            threshold,
            np.sum(previous_scores <= threshold),
            len(scores),
            np.sum(scores <= threshold),
            len(scores),
        )
    return model


def record_defect_scores(model: Model, defects: ImageBatch, context: ExecutionContext) -> Model:
    """Return the model with the defects' scores, for a method that cannot learn from them."""
    scores = Predictor.from_model(model, context).score_pixels(defects.pixels).scores
    # Copies of an image count once.
    scores_by_pixels = {
        image.tobytes(): score
        for image, score in zip(to_numpy(defects.pixels), scores.tolist(), strict=True)
    }
    return replace(model, defect_scores=tuple(scores_by_pixels.values()))


def compute_recall_at_fpr(model: Model, target_fpr: float | None) -> dict[float, float]:
    """Return the recall of the known defects at several expected false positive rates."""
    if not (model.defect_scores and model.calibration.scores):
        return {}
    scores = np.array(model.defect_scores)
    recalls = {}
    for fpr in sorted({*_REPORTED_FPRS, target_fpr or 0.03}):
        threshold, expected_fpr = model.calibration.get_threshold(fpr)
        if expected_fpr:
            recalls[expected_fpr] = float(np.mean(scores > threshold))
    return recalls
