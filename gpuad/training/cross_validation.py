"""Scoring the training images as if the model had not seen them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from gpuad.backend import Array, Backend, take_rows
from gpuad.batching import get_batch_slices
from gpuad.inference.forward import get_batch_size
from gpuad.inference.model import Model
from gpuad.inference.predictor import Predictor
from gpuad.interfaces import (
    HELD_OUT_MAP_COUNT,
    MIN_CALIBRATION_COUNT,
    BranchScores,
    FittedScorer,
    Scorer,
)
from gpuad.numerics.maps import compute_top_k_mean
from gpuad.postprocessing.calibration import compute_center_and_scale
from gpuad.training.steps import BranchFit, TrainingSet

# Only this many feature values are split into folds.
_MAX_FOLDED_VALUE_COUNT = 1 << 25

#: From a batch of features, its first row and `mean_only` to its out-of-fold patch scores.
type _ScoreFunction = Callable[[Array, int, bool], Array]


class OutOfFoldScores(NamedTuple):
    """The training images' results.

    Attributes:
        scores: Each image's score, on the host.
        maps: The first few images' anomaly maps, on the host.
        primary_patch_scores: For a fusion, every image's primary patch scores, on the device.
    """

    scores: np.ndarray = np.empty(0)
    maps: np.ndarray | None = None
    primary_patch_scores: Array | None = None


def score_out_of_fold(
    model: Model, training_set: TrainingSet, fits: Sequence[BranchFit]
) -> tuple[Model, OutOfFoldScores]:
    """Return the model with its fusion fitted, and the training images' out-of-fold results.

    The features stay fixed. Each scorer uses its own formula, or is refitted in folds.
    """
    backend = training_set.context.backend
    aggregator = model.aggregator
    shape = model.preprocessor.shape

    def iter_branch_scores(
        mean_only: bool, limit: int | None = None
    ) -> Iterator[list[BranchScores]]:
        for batch in _iter_patch_scores(training_set, fits, mean_only, limit):
            pairs = zip(model.branches, batch, strict=True)
            yield [branch.apply_baseline(values, backend) for branch, values in pairs]

    if aggregator.fuses_branches:
        model, first_batch = fit_fusion(model, collect_patch_scores(training_set, fits), backend)
        batches = iter([first_batch])
    else:
        later_batches = iter_branch_scores(aggregator.uses_mean_only)
        first_batch = next(later_batches)
        batches = chain([first_batch], later_batches)
    scores = [aggregator.aggregate(batch, shape, False, backend).scores for batch in batches]

    maps = None
    if aggregator.has_maps:
        if aggregator.uses_mean_only:
            first_batch = next(iter_branch_scores(False, HELD_OUT_MAP_COUNT))
        map_count = min(HELD_OUT_MAP_COUNT, first_batch[0].values.shape[0])
        sample = [branch._replace(values=branch.values[:map_count, ...]) for branch in first_batch]
        maps = backend.to_numpy(aggregator.aggregate(sample, shape, True, backend).maps)
    host_scores = backend.to_numpy(backend.xp.concat(scores)).astype(float)
    primary = first_batch[0].values if aggregator.fuses_branches else None
    return model, OutOfFoldScores(host_scores, maps, primary)


def fit_fusion(
    model: Model, patch_scores: Sequence[Array], backend: Backend
) -> tuple[Model, list[BranchScores]]:
    """Fit the branches' baselines and statistics on their out-of-fold patch scores.

    Returns:
        The model, and the patch scores after their leave-one-out baselines.
    """
    branches = list(model.branches)
    corrected = list(patch_scores)
    if patch_scores[0].shape[0] < MIN_CALIBRATION_COUNT:
        branches = [replace(branch, baseline=None) for branch in branches]
    else:
        for index, branch in enumerate(branches):
            if branch.baseline is not None:
                baseline, corrected[index] = branch.baseline.fit(patch_scores[index], backend)
                branches[index] = replace(branch, baseline=baseline)
        fraction = model.aggregator.get_top_fraction()
        image_scores = [compute_top_k_mean(values, fraction, backend) for values in corrected]
        host_scores = backend.to_numpy(backend.xp.stack(image_scores))
        branches = [
            replace(branch, statistics=compute_center_and_scale(scores))
            for branch, scores in zip(branches, host_scores, strict=True)
        ]
    branch_scores = [
        BranchScores(branch.name, values, branch.weight, branch.statistics)
        for branch, values in zip(branches, corrected, strict=True)
    ]
    return replace(model, branches=tuple(branches)), branch_scores


def collect_patch_scores(training_set: TrainingSet, fits: Sequence[BranchFit]) -> list[Array]:
    """Return each branch's out-of-fold patch scores of all training images."""
    batches = _iter_patch_scores(training_set, fits, False, None)
    return [training_set.context.backend.xp.concat(arrays) for arrays in zip(*batches, strict=True)]


def score_by_retraining(
    training_set: TrainingSet, fit: Callable[[np.ndarray], Model]
) -> OutOfFoldScores:
    """Score each half with a model of the other, for a network that could spare no images."""
    order = training_set.features.order
    if len(order) < MIN_CALIBRATION_COUNT:  # There would still be no threshold.
        return OutOfFoldScores()
    scores = np.empty(len(order))
    maps = None
    for fold in _split_folds(len(order), 2):
        predictor = Predictor.from_model(fit(np.delete(order, fold)), training_set.context)
        scores[fold], maps = predictor.score_pixels(
            take_rows(training_set.pixels, order[fold]), True
        )
    return OutOfFoldScores(scores, maps)


def _iter_patch_scores(
    training_set: TrainingSet, fits: Sequence[BranchFit], mean_only: bool, limit: int | None
) -> Iterator[list[Array]]:
    """Yield each branch's out-of-fold patch scores by batch, for up to `limit` images a chunk."""
    backend = training_set.context.backend
    batch_size = get_batch_size(training_set.preprocessor.image_shape, backend)
    streams = []
    for branch, result in fits:
        chunks = training_set.features.iter_chunks(branch.feature)
        if result.score_out_of_fold:
            streams.append(_pair_with_formula(chunks, result.score_out_of_fold))
        else:
            streams.append(_pair_with_refits(chunks, result.scorer, backend, mean_only, limit))
    for pairs in zip(*streams, strict=True):
        chunk_size = pairs[0][0].shape[0]
        for rows in get_batch_slices(min(chunk_size, limit or chunk_size), batch_size):
            yield [score(features[rows, ...], rows.start, mean_only) for features, score in pairs]


def _pair_with_formula(
    chunks: Iterator[Array], formula: _ScoreFunction
) -> Iterator[tuple[Array, _ScoreFunction]]:
    """Yield each chunk, with `formula` offset to rows within that chunk."""

    def score(chunk_start: int, features: Array, row: int, mean_only: bool) -> Array:
        return formula(features, chunk_start + row, mean_only)

    start = 0
    for chunk in chunks:
        yield chunk, partial(score, start)
        start += chunk.shape[0]


def _pair_with_refits(
    chunks: Iterator[Array], scorer: Scorer, backend: Backend, mean_only: bool, limit: int | None
) -> Iterator[tuple[Array, _ScoreFunction]]:
    """Split the first chunks into folds. Any later chunks are scored by one fit on those."""
    folded_chunks = [next(chunks)]
    extra_count = _MAX_FOLDED_VALUE_COUNT // math.prod(folded_chunks[0].shape) - 1
    folded_chunks += islice(chunks, max(extra_count, 0))
    features = backend.xp.concat(folded_chunks) if len(folded_chunks) > 1 else folded_chunks[0]
    patch_scores = _score_folds(features, scorer, backend, mean_only, limit or features.shape[0])

    def get_fold_scores(batch: Array, start: int, mean_only: bool) -> Array:
        return patch_scores[start : start + batch.shape[0], ...]

    def score_unseen(fitted: FittedScorer, batch: Array, row: int, mean_only: bool) -> Array:
        return fitted.compute_patch_scores(batch, backend, mean_only)

    yield from _pair_with_formula(iter(folded_chunks), get_fold_scores)
    fitted = None
    for chunk in chunks:
        fitted = fitted or _refit(scorer, features, backend)
        yield chunk, partial(score_unseen, fitted)


def _score_folds(
    features: Array, scorer: Scorer, backend: Backend, mean_only: bool, limit: int
) -> Array:
    """Return the out-of-fold patch scores of the first `limit` images."""
    image_count = features.shape[0]
    fold_count = 10 if image_count <= 32 else 5 if image_count < 1000 else 2
    patch_scores = []
    for fold in _split_folds(image_count, fold_count):
        if fold[0] >= limit:
            break
        fitted = _refit(
            scorer, take_rows(features, np.delete(np.arange(image_count), fold)), backend
        )
        held_out = take_rows(features, fold[fold < limit])
        patch_scores.append(fitted.compute_patch_scores(held_out, backend, mean_only))
    return backend.xp.concat(patch_scores)


def _refit(scorer: Scorer, features: Array, backend: Backend) -> FittedScorer:
    result = scorer.fit([features], backend)
    assert result is not None, "ScorerFitResult.scorer must always apply"
    return result.fitted_scorer


def _split_folds(image_count: int, fold_count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(image_count), min(fold_count, image_count))
