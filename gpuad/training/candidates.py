"""Fitting and scoring a sweep's candidates that share an extractor, with each step run once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuad.backend import Array, Backend, iterate_oom_attempts
from gpuad.inference.predictor import Predictor
from gpuad.interfaces import BranchScores, ExecutionContext, ModelSpec, ScoreAggregator
from gpuad.io.batches import ImageBatch
from gpuad.training.cross_validation import collect_patch_scores, fit_fusion
from gpuad.training.steps import (
    TrainingSet,
    assemble_model,
    extract_training_set,
    fit_scorers,
    scale_top_fraction,
    shuffle_indices,
)

#: Indices into the candidates, and their scores of the test images, with a row for each.
type CandidateScores = tuple[list[int], np.ndarray]


def score_candidates(
    specs: Sequence[ModelSpec],
    train: ImageBatch,
    test: Array,
    seed: int | None,
    context: ExecutionContext,
) -> Iterator[CandidateScores]:
    """Yield the uncalibrated scores of the `test` pixels, as groups of candidates finish."""
    specs = [scale_top_fraction(spec, train.preprocessor) for spec in specs]
    if len(specs) > 1:  # A sweep splits a group that fails.
        with context.backend.enforce_float32():
            yield from _score_candidates(specs, train, test, seed, context)
        return
    for attempt in iterate_oom_attempts("This setting", context.backend):
        with attempt as backend:
            results = list(
                _score_candidates(specs, train, test, seed, context.with_backend(backend))
            )
    yield from results


def _score_candidates(
    specs: Sequence[ModelSpec],
    train: ImageBatch,
    test: Array,
    seed: int | None,
    context: ExecutionContext,
) -> Iterator[CandidateScores]:
    remaining = dict(enumerate(specs))
    if specs[0].extractor is None:
        for indices, scores in _score_in_closed_form(specs, train, test, context.backend):
            yield indices, scores
            for index in indices:
                del remaining[index]
    if not remaining:
        return

    # One spec with every candidate's branches, so that all feature maps in use are extracted.
    branches = dict.fromkeys(branch for spec in remaining.values() for branch in spec.branches)
    union = replace(specs[0], branches=tuple(branches))
    order = shuffle_indices(union, np.arange(train.pixels.shape[0]), seed)
    fuses = any(spec.aggregator.fuses_branches for spec in remaining.values())
    training_set = extract_training_set(
        union, train.preprocessor, train.pixels, order, context, fuses
    )

    groups: dict[object, list[int]] = {}
    for index, spec in remaining.items():
        key = spec.branches, spec.rotation_augmentation, spec.aggregator.fuses_branches
        groups.setdefault(key, []).append(index)
    test_features = None
    for indices in groups.values():
        predictors = _fit_group([specs[index] for index in indices], training_set)
        test_features = test_features or predictors[0].extract_batches(test)
        yield (
            indices,
            predictors[0].score_features(test_features, [each.model for each in predictors]),
        )


def _fit_group(specs: Sequence[ModelSpec], training_set: TrainingSet) -> list[Predictor]:
    """Fit candidates that differ only in their aggregators."""
    context = training_set.context
    fits = fit_scorers(specs[0], training_set)
    models = [assemble_model(spec, training_set, fits) for spec in specs]
    if specs[0].aggregator.fuses_branches and len(training_set.features.order) > 1:
        patch_scores = collect_patch_scores(training_set, fits)
        models = [fit_fusion(model, patch_scores, context.backend)[0] for model in models]
    return [Predictor.from_model(model, context) for model in models]


def _score_in_closed_form(
    specs: Sequence[ModelSpec], train: ImageBatch, test: Array, backend: Backend
) -> Iterator[CandidateScores]:
    """Use the scorer's `sweep`, which solves many candidates at once and builds no models."""
    groups: dict[ScoreAggregator, list[int]] = {}
    for index, spec in enumerate(specs):
        groups.setdefault(spec.aggregator, []).append(index)
    for aggregator, indices in groups.items():
        branch = specs[indices[0]].branches[0]
        scorers = [specs[index].branches[0].scorer for index in indices]
        results = branch.scorer.sweep(
            scorers, train.pixels, test, backend, aggregator.uses_mean_only
        )
        for positions, patch_scores in results or ():
            stacked = backend.xp.reshape(patch_scores, (-1, *patch_scores.shape[2:]))
            scores, _ = aggregator.aggregate(
                [BranchScores(branch.name, stacked)], train.preprocessor.shape, False, backend
            )
            host_scores = backend.to_numpy(scores).reshape(len(positions), -1)
            yield [indices[position] for position in positions], host_scores
