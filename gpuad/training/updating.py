"""Adding false rejects and known defects to a fitted model, from its stored patches alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuad.backend import Array, Backend, take_rows, to_numpy
from gpuad.batching import get_batch_slices
from gpuad.feedback.defects import DefectLearner
from gpuad.feedback.duplicates import find_duplicates
from gpuad.feedback.model import FeedbackModel
from gpuad.feedback.patch_samples import PatchSampleStore
from gpuad.feedback.similarity import compute_match_confidence, embed_patches, fit_whitening
from gpuad.inference.forward import apply_baselines, compute_patch_scores
from gpuad.inference.model import Model
from gpuad.inference.predictor import Predictor
from gpuad.interfaces import BranchScores
from gpuad.numerics.coreset import select_coreset_indices
from gpuad.preprocessing.synthetic_anomalies import add_synthetic_anomalies

_SYNTHETIC_IMAGE_COUNT = 6
_MAX_NORMAL_EXEMPLAR_COUNT = 4096
# This many of an image's top patches are taken to show its defect.
_DEFECT_PATCH_COUNT = 3


class _ScoredImage(NamedTuple):
    """One image's primary features, and its branches' patch scores before any feedback."""

    features: Array
    branches: Sequence[BranchScores]


class DefectUpdate(NamedTuple):
    """The result of `add_defect_images`. Each array has an entry for each given image.

    Attributes:
        model: The updated model.
        is_duplicate: Whether the image was skipped, as a copy of a known defect.
        scores: Its score with `model`, or NaN if it was skipped.
        previous_scores: The out-of-fold scores that all of `model`'s known defects had before.
    """

    model: Model
    is_duplicate: np.ndarray
    scores: np.ndarray
    previous_scores: np.ndarray


def add_normal_images(
    predictor: Predictor, pixels: Array, threshold: float
) -> tuple[Model, list[bool]]:
    """Learn the benign marks of false rejects. The threshold stays, since no score can rise.

    Returns:
        The model, and whether each image was skipped because it resembles a known defect.
    """
    model = predictor.model
    backend = predictor.context.backend
    xp = backend.xp
    samples = model.normal_samples
    assert samples is not None
    feedback = _get_or_create_feedback(model, backend)
    if feedback.synthetic_anomaly_exemplars is None:
        synthetic = _embed_synthetic_anomalies(predictor, feedback, pixels)
        feedback = replace(feedback, synthetic_anomaly_exemplars=synthetic)
    high_patch_score = float(np.quantile(samples.arrays["patch_scores"][:, 0], 0.9))

    new_exemplars = []
    resembles_defect = []
    for features, branches in _score_each_image(predictor, pixels):
        grid_shape = branches[0].values.shape[1:]
        scores, maps = model.aggregator.aggregate(branches, grid_shape, True, backend)
        patch_scores = backend.to_numpy(branches[0].values).ravel()
        fused_scores = backend.to_numpy(maps).ravel()
        _, _, high_peak = model.calibration.get_map_quantiles(fused_scores)
        is_mark = (patch_scores > high_patch_score) | (fused_scores > high_peak)
        is_mark[fused_scores.argmax()] |= float(scores[0]) > threshold
        indices = np.flatnonzero(is_mark)
        indices = indices[np.argsort(-fused_scores[indices])]
        embeddings = embed_patches(features, feedback.whitening, backend)
        marks = xp.take(embeddings, backend.asarray(indices), axis=0)
        is_defect = _matches_known_defect(marks, model, feedback, backend)
        resembles_defect.append(is_defect)
        if indices.size and not is_defect:
            new_exemplars.append(marks)

    if not new_exemplars:
        return model, resembles_defect
    exemplars = [] if feedback.normal_exemplars is None else [feedback.normal_exemplars]
    candidates = xp.concat([*exemplars, *new_exemplars])
    selected = select_coreset_indices(candidates, _MAX_NORMAL_EXEMPLAR_COUNT, backend)
    feedback = replace(feedback, normal_exemplars=xp.take(candidates, selected, axis=0))
    return replace(model, feedback=feedback), resembles_defect


def add_defect_images(predictor: Predictor, pixels: Array, threshold: float) -> DefectUpdate:
    """Learn known defects. No score falls and the calibration stays, so what failed still fails."""
    model = predictor.model
    backend = predictor.context.backend
    feedback = _get_or_create_feedback(model, backend)
    stores = [model.defect_samples] if model.defect_samples else []
    for image in _score_each_image(predictor, pixels):
        stores.append(_sample_defect(image, model, threshold, backend))
    candidates = PatchSampleStore.concatenate(stores)
    known_count = len(model.defect_scores)
    is_skipped = find_duplicates(candidates, feedback.whitening, backend)
    is_skipped[:known_count] = False
    is_duplicate = is_skipped[known_count:]
    scores = np.full(len(is_duplicate), np.nan)
    if is_duplicate.all():
        return DefectUpdate(model, is_duplicate, scores, np.array(model.defect_scores))

    assert model.normal_samples is not None and model.branches[0].statistics is not None
    _, score_scale = model.branches[0].statistics
    learner = DefectLearner(
        model.normal_samples, model.aggregator.get_top_fraction(), score_scale, backend
    )
    defects = candidates.select_rows(~is_skipped)
    base_scores = np.array(defects.scores)
    is_new = np.arange(len(base_scores)) >= known_count
    stages = feedback.defect_stages
    increases = learner.compute_increases(defects.select_rows(is_new), feedback.whitening, stages)
    previous_scores = np.append(model.defect_scores, base_scores[is_new] + increases)

    fit = learner.fit(defects, is_new, feedback.whitening, stages)
    scores[~is_duplicate] = base_scores[is_new] + np.maximum(increases, fit.new_increases)
    defect_scores = np.maximum(previous_scores, base_scores + fit.out_of_fold_increases)
    model = replace(
        model,
        feedback=replace(feedback, defect_stages=(*stages, fit.similarity)),
        defect_samples=defects,
        defect_scores=tuple(defect_scores.tolist()),
    )
    return DefectUpdate(model, is_duplicate, scores, previous_scores)


def _get_or_create_feedback(model: Model, backend: Backend) -> FeedbackModel:
    if model.feedback:
        return model.feedback
    assert model.normal_samples is not None
    return FeedbackModel(fit_whitening(model.normal_samples.upload_embeddings(backend), backend))


def _score_each_image(predictor: Predictor, pixels: Array) -> Iterator[_ScoredImage]:
    model = predictor.model
    backend = predictor.context.backend
    for batch_rows in get_batch_slices(pixels.shape[0], predictor.batch_size):
        [features] = predictor.extract_batches(pixels[batch_rows, ...])
        branches = apply_baselines(model, compute_patch_scores(model, features, backend), backend)
        primary_features = features[model.branches[0].feature].values
        for rows in get_batch_slices(primary_features.shape[0], 1):
            image_branches = [
                branch._replace(values=branch.values[rows, ...]) for branch in branches
            ]
            yield _ScoredImage(primary_features[rows, ...], image_branches)


def _matches_known_defect(
    marks: Array, model: Model, feedback: FeedbackModel, backend: Backend
) -> bool:
    if model.defect_samples is None or marks.shape[0] == 0:
        return False
    defects = model.defect_samples.upload_embeddings(backend)
    defects = defects[:, : min(_DEFECT_PATCH_COUNT, defects.shape[1]), :]
    confidence = compute_match_confidence(
        marks[: min(_DEFECT_PATCH_COUNT, marks.shape[0]), :],
        embed_patches(defects, feedback.whitening, backend),
        feedback.synthetic_anomaly_exemplars,
        backend,
    )
    return float(backend.xp.max(confidence)) > 0.5


def _embed_synthetic_anomalies(
    predictor: Predictor, feedback: FeedbackModel, pixels: Array
) -> Array:
    """On a plain surface any two foreign objects are similar. Synthetic ones show by how much."""
    backend = predictor.context.backend
    rng = np.random.default_rng(0)
    images = to_numpy(take_rows(pixels, np.arange(_SYNTHETIC_IMAGE_COUNT) % pixels.shape[0]))
    altered, masks = zip(*(add_synthetic_anomalies(image, rng) for image in images), strict=True)
    exemplars = []
    for (features, _), mask in zip(
        _score_each_image(predictor, np.stack(altered)), masks, strict=True
    ):
        row_count, column_count = features.shape[1:3]
        ys, xs = mask.nonzero()
        rows = ys * row_count // mask.shape[0]
        columns = xs * column_count // mask.shape[1]
        indices = backend.asarray(np.unique(rows * column_count + columns))
        embeddings = embed_patches(features, feedback.whitening, backend)
        exemplars.append(backend.xp.take(embeddings, indices, axis=0))
    return backend.xp.concat(exemplars)


def _sample_defect(
    image: _ScoredImage, model: Model, threshold: float, backend: Backend
) -> PatchSampleStore:
    """Sample an image without its benign marks, unless suppressing those is why it passes."""

    def score(branches: Sequence[BranchScores]) -> np.ndarray:
        scores, _ = model.aggregator.aggregate(branches, model.preprocessor.shape, False, backend)
        return backend.to_numpy(scores)

    branches = image.branches
    if model.feedback:
        embeddings = embed_patches(image.features, model.feedback.whitening, backend)
        suppressed = model.feedback.suppress_known_normal(branches, embeddings, backend)
        if not score(suppressed)[0] <= threshold < score(branches)[0]:
            branches = suppressed
    return PatchSampleStore.from_features(
        score(branches), branches[0].values, [image.features], backend
    )
