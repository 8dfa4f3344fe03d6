"""From a model's spec and its decoded training images to a calibrated model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuad.backend import to_backend
from gpuad.feedback.patch_samples import PatchSampleStore
from gpuad.inference.model import Model
from gpuad.interfaces import MIN_CALIBRATION_COUNT, ExecutionContext, FeatureExtractor, ModelSpec
from gpuad.io.batches import ImageBatch
from gpuad.postprocessing.calibration import Calibration, calibrate
from gpuad.progress import log
from gpuad.training.cross_validation import OutOfFoldScores, score_by_retraining, score_out_of_fold
from gpuad.training.group_folds import hold_out_groups
from gpuad.training.outliers import compute_outlier_cutoff
from gpuad.training.screening import Screening, accept_all_images, screen_images
from gpuad.training.steps import (
    BranchFit,
    TrainingSet,
    assemble_model,
    extract_training_set,
    fit_scorers,
    scale_top_fraction,
    shuffle_indices,
)
from gpuad.training.variants import find_variants
from gpuad.verdicts import Reason

# Excluding outliers can reveal others that they hid.
_MAX_REFIT_COUNT = 2
# Later rounds stop at one outlier in this many images, or they would trim normal variation.
_MIN_IMAGES_PER_OUTLIER = 10
# So few copies lower too few scores to move the threshold, which spares the refits.
_MAX_NEGLIGIBLE_COPY_FRACTION = 0.1
# Shorter feature vectors, such as an error map's, are alike by chance.
_MIN_DESCRIPTOR_LENGTH = 16


class FitResult(NamedTuple):
    """The model, each training image's out-of-fold score or NaN, and why each was excluded."""

    model: Model
    scores: np.ndarray
    reasons: list[Reason]


class _Validation(NamedTuple):
    """A model, its images' out-of-fold results, and the positions that may set the threshold."""

    model: Model
    out_of_fold: OutOfFoldScores
    calibration_rows: range


def fit_model(
    spec: ModelSpec,
    batch: ImageBatch,
    context: ExecutionContext,
    seed: int | None,
    *,
    calibrated: bool,
    keep_outliers: bool,
) -> FitResult:
    """Screen, extract, fit the scorers, cross-validate and calibrate.

    Args:
        spec: The method's components.
        batch: The decoded training images.
        context: The backend and the precision.
        seed: Seeds the learning order.
        calibrated: Whether a threshold is set. If not, every image is learned as given.
        keep_outliers: Whether invalid frames and outliers are learned too.
    """
    spec = scale_top_fraction(spec, batch.preprocessor)
    pixels = to_backend(batch.pixels, context.backend)
    cross_validates = calibrated or spec.aggregator.fuses_branches

    screening = screen_images(pixels, keep_outliers) if calibrated else accept_all_images(pixels)
    reasons = list(screening.reasons)
    order = shuffle_indices(spec, _select_learned_indices(spec, screening), seed)
    training_set = extract_training_set(
        spec, batch.preprocessor, pixels, order, context, cross_validates
    )

    scores = np.full(len(reasons), np.nan)
    for refit_count in range(_MAX_REFIT_COUNT + 1):
        fits = fit_scorers(spec, training_set)
        validated, fits = _hold_out_copies(training_set, fits, screening)
        indices = validated.features.indices
        validation = _cross_validate(spec, validated, fits, cross_validates)
        if not calibrated or len(validation.out_of_fold.scores) == 0:
            break
        is_original = ~screening.is_copy[indices]
        scores[indices[is_original]] = validation.out_of_fold.scores[is_original]
        if keep_outliers or refit_count == _MAX_REFIT_COUNT:
            break
        is_outlier = _find_outliers(validation, reasons, is_first_round=refit_count == 0)
        is_outlier &= is_original
        if spec.extractor and is_outlier.any():
            is_outlier &= ~_find_rare_variants(validated, is_outlier)
        for index in indices[is_outlier]:
            reasons[index] = Reason.TRAINING_OUTLIER
        # As published, a method on raw pixels learns from every image, outliers included.
        if spec.extractor is None or not is_outlier.any():
            break
        is_excluded = np.isin(screening.original_indices, indices[is_outlier])
        training_set = _exclude_images(spec, training_set, np.flatnonzero(is_excluded))

    model = replace(
        validation.model,
        quality=screening.quality,
        outlier_indices=tuple(index for index, reason in enumerate(reasons) if reason),
    )
    if calibrated:
        is_inlier = np.array([not reason for reason in reasons], bool) & ~screening.is_copy
        outlier_count = reasons.count(Reason.TRAINING_OUTLIER)
        model = replace(
            model,
            calibration=_calibrate(validation, is_inlier[indices], outlier_count),
            normal_samples=_sample_patches(validated, validation.out_of_fold),
        )
    return FitResult(model, scores, reasons)


def _select_learned_indices(spec: ModelSpec, screening: Screening) -> np.ndarray:
    """Return the valid images, without the copies that add nothing or cannot be held out."""
    original_count = int(np.sum(screening.is_valid & ~screening.is_copy))
    if original_count < MIN_CALIBRATION_COUNT:
        is_omitted = screening.is_copy
    elif spec.extractor is None:
        is_omitted = np.zeros_like(screening.is_copy)
    elif spec.supports_lazy_pixels and _calibrates_on_all(spec.extractor, len(screening.reasons)):
        is_omitted = screening.is_duplicate
    else:
        is_omitted = screening.is_copy
    if is_omitted.any():
        log.info("Near-duplicates count once, which leaves out %d.", is_omitted.sum())
    return np.flatnonzero(screening.is_valid & ~is_omitted)


def _calibrates_on_all(extractor: FeatureExtractor, image_count: int) -> bool:
    return extractor.get_calibration_indices(image_count) == range(image_count)


def _hold_out_copies(
    training_set: TrainingSet, fits: list[BranchFit], screening: Screening
) -> tuple[TrainingSet, list[BranchFit]]:
    """Return the images to cross-validate, and fits that score them without their copies."""
    features = training_set.features
    copy_indices = features.indices[screening.is_copy[features.indices]]
    if len(copy_indices) <= _MAX_NEGLIGIBLE_COPY_FRACTION * len(features.indices):
        return training_set, fits
    log.info("%d images are copies, and are held out with their originals.", len(copy_indices))
    backend = training_set.context.backend
    fits = [hold_out_groups(fit, features, screening.original_indices, backend) for fit in fits]
    return replace(training_set, features=features.exclude(copy_indices)), fits


def _cross_validate(
    spec: ModelSpec, training_set: TrainingSet, fits: list[BranchFit], is_enabled: bool
) -> _Validation:
    model = assemble_model(spec, training_set, fits)
    image_count = len(training_set.features.indices)
    if not is_enabled or image_count < 2:
        return _Validation(model, OutOfFoldScores(), range(0))
    rows = range(image_count)
    if spec.extractor:
        rows = spec.extractor.get_calibration_indices(image_count)
    if rows:
        return _Validation(*score_out_of_fold(model, training_set, fits), rows)

    def retrain(order: np.ndarray) -> Model:
        subset = _extract_again(spec, training_set, order, cross_validates=False)
        return assemble_model(spec, subset, fit_scorers(spec, subset))

    out_of_fold = score_by_retraining(training_set, retrain)
    return _Validation(model, out_of_fold, range(len(out_of_fold.scores)))


def _find_outliers(
    validation: _Validation, reasons: list[Reason], is_first_round: bool
) -> np.ndarray:
    """Return a boolean mask over the images that are in use."""
    scores = validation.out_of_fold.scores
    cutoff = max(
        compute_outlier_cutoff(scores), compute_outlier_cutoff(scores[validation.calibration_rows])
    )
    is_outlier = scores > cutoff
    if not is_first_round:
        max_total = max(len(reasons) // _MIN_IMAGES_PER_OUTLIER, 2)
        max_count = max(max_total - reasons.count(Reason.TRAINING_OUTLIER), 0)
        is_outlier[np.argsort(-scores)[max_count:]] = False
    return is_outlier


def _find_rare_variants(training_set: TrainingSet, is_outlier: np.ndarray) -> np.ndarray:
    """Return which of the outliers show another variant of the product, by their mean features."""
    backend = training_set.context.backend
    chunks = training_set.features.iter_chunks(training_set.primary_feature)
    means = backend.xp.concat([backend.xp.mean(chunk, axis=(1, 2)) for chunk in chunks])
    if means.shape[1] < _MIN_DESCRIPTOR_LENGTH:
        return np.zeros_like(is_outlier)
    return find_variants(backend.to_numpy(means), is_outlier)


def _exclude_images(spec: ModelSpec, training_set: TrainingSet, indices: np.ndarray) -> TrainingSet:
    features = training_set.features.exclude(indices)
    if spec.supports_lazy_pixels:  # The extractor barely depends on single images.
        return replace(training_set, features=features)
    return _extract_again(spec, training_set, features.indices, cross_validates=True)


def _extract_again(
    spec: ModelSpec, training_set: TrainingSet, order: np.ndarray, cross_validates: bool
) -> TrainingSet:
    return extract_training_set(
        spec,
        training_set.preprocessor,
        training_set.pixels,
        order,
        training_set.context,
        cross_validates,
    )


def _calibrate(validation: _Validation, is_inlier: np.ndarray, outlier_count: int) -> Calibration:
    """Calibrate on the validated images that the mask `is_inlier` selects."""
    scores, maps, _ = validation.out_of_fold
    rows = validation.calibration_rows
    # If only some images set the threshold, only that fraction of the outliers bears on it.
    outlier_count = round(outlier_count * len(rows) / max(len(scores), 1))
    if maps is not None:
        maps = maps[rows.start :][is_inlier[rows.start : len(maps)]]
    return calibrate(scores[rows][is_inlier[rows]], maps, outlier_count)


def _sample_patches(
    training_set: TrainingSet, out_of_fold: OutOfFoldScores
) -> PatchSampleStore | None:
    """Return the patches that feedback needs, if the model supports it."""
    if out_of_fold.primary_patch_scores is None or len(out_of_fold.scores) < MIN_CALIBRATION_COUNT:
        return None
    return PatchSampleStore.from_features(
        out_of_fold.scores,
        out_of_fold.primary_patch_scores,
        training_set.features.iter_chunks(training_set.primary_feature),
        training_set.context.backend,
    )
