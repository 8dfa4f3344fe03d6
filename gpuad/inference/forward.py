"""The forward pass: from input pixels to scores and maps, on any backend.

An export traces this code, so it must neither read an array's values nor assign to its slices.
"""

import math
from collections.abc import Sequence

from gpuad.backend import Array, Backend
from gpuad.inference.model import Model
from gpuad.interfaces import (
    PIXELS,
    BranchScores,
    ExecutionContext,
    FeatureMap,
    FeatureMaps,
    FittedFeatureExtractor,
    ScoreBatch,
)
from gpuad.postprocessing.fusion import ScoreFusion

_MIN_BATCH_BYTES = 32 << 20


def get_batch_size(image_shape: Sequence[int], backend: Backend) -> int:
    """Return the number of (h, w, c) images that are scored together."""
    image_count = max(backend.block_bytes // 4, _MIN_BATCH_BYTES) // math.prod(image_shape)
    return max(min(image_count, backend.max_batch_size), 1)


def forward(model: Model, pixels: Array, with_maps: bool, context: ExecutionContext) -> ScoreBatch:
    """Return the scores and, if requested, the maps of (n, h, w, c) pixels, on the device."""
    backend = context.backend
    features = extract_features(model.extractor, pixels, context)
    mean_only = model.aggregator.uses_mean_only and not with_maps
    patch_scores = compute_patch_scores(model, features, backend, mean_only)
    return aggregate_scores(model, patch_scores, features, with_maps, backend)


def extract_features(
    extractor: FittedFeatureExtractor | None, pixels: Array, context: ExecutionContext
) -> FeatureMaps:
    """Return the named feature maps. Without an extractor, the only one is the pixels."""
    if extractor is None:
        return {PIXELS: FeatureMap(pixels, 1)}
    return extractor.extract(pixels, context)


def compute_patch_scores(
    model: Model, features: FeatureMaps, backend: Backend, mean_only: bool = False
) -> list[Array]:
    """Return each branch's raw patch scores."""
    return [
        branch.scorer.compute_patch_scores(features[branch.feature].values, backend, mean_only)
        for branch in model.branches
    ]


def apply_baselines(
    model: Model, patch_scores: Sequence[Array], backend: Backend
) -> list[BranchScores]:
    """Return each branch's patch scores without its baseline."""
    pairs = zip(model.branches, patch_scores, strict=True)
    return [branch.apply_baseline(values, backend) for branch, values in pairs]


def aggregate_scores(
    model: Model,
    patch_scores: Sequence[Array],
    features: FeatureMaps,
    with_maps: bool,
    backend: Backend,
) -> ScoreBatch:
    """Return scores and maps from raw patch scores, with baselines, feedback and the roi's mask."""
    shape = model.preprocessor.shape
    branches = apply_baselines(model, patch_scores, backend)
    if model.feedback and isinstance(model.aggregator, ScoreFusion):
        primary_features = features[model.branches[0].feature].values
        scores, maps = model.feedback.aggregate(
            model.aggregator, branches, primary_features, shape, with_maps, backend
        )
    else:
        scores, maps = model.aggregator.aggregate(branches, shape, with_maps, backend)
    if not with_maps or maps is None:
        return ScoreBatch(scores)
    if model.preprocessor.roi_weights is not None:
        maps = maps * backend.upload_constant(model.preprocessor.roi_weights)
    return ScoreBatch(scores, maps)
