"""The steps that a fit and a sweep share: extracting features, and fitting the scorers."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gpuad.backend import Array, take_rows, to_numpy
from gpuad.inference.model import FittedBranch, Model
from gpuad.interfaces import (
    MIN_CALIBRATION_COUNT,
    Branch,
    ExecutionContext,
    FittedFeatureExtractor,
    ModelSpec,
    ScorerFitResult,
)
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.training import pose_augmentation
from gpuad.training.feature_cache import FeatureCache, extract_training_features
from gpuad.training.half_precision import select_extraction_context
from gpuad.training.rotation_augmentation import extract_rotated_features, fit_with_copies

# Up to this input area, the top fraction is used as given.
_REFERENCE_AREA = 340**2


@dataclass(frozen=True)
class TrainingSet:
    """The training images, the extractor that was fitted on them, and their features."""

    preprocessor: PreProcessor
    pixels: Array
    extractor: FittedFeatureExtractor | None
    features: FeatureCache
    primary_feature: str
    #: What the features were extracted with.
    context: ExecutionContext
    #: The precision that the model's threshold holds for.
    precision: str

    @cached_property
    def rotated_features(self) -> Array | None:
        """The primary feature map of rotated copies; None if the parts are aligned."""
        assert self.extractor is not None
        pixels = to_numpy(take_rows(self.pixels, self.features.order))
        return extract_rotated_features(self.extractor, self.primary_feature, pixels, self.context)

    @cached_property
    def _pose_deviations(self) -> dict[str, Array]:
        assert self.extractor is not None
        indices = self.features.indices[: pose_augmentation.REFERENCE_CANDIDATE_COUNT]
        pixels = take_rows(self.pixels, indices)
        return pose_augmentation.extract_pose_deviations(self.extractor, pixels, self.context)

    def get_pose_deviations(self, feature: str) -> Array:
        """Return how the named feature map changes with the pose. The first call computes it."""
        return self._pose_deviations[feature]


class BranchFit(NamedTuple):
    """A branch, and the fit of its scorer."""

    branch: Branch
    result: ScorerFitResult


def scale_top_fraction(spec: ModelSpec, preprocessor: PreProcessor) -> ModelSpec:
    """Return `spec` with a top fraction whose area does not outgrow a defect on a large input."""
    area = math.prod(preprocessor.shape)
    fraction = spec.aggregator.get_top_fraction()
    if fraction < 1:  # A plain mean was requested by name.
        fraction *= min(_REFERENCE_AREA / area, 1)
    if preprocessor.min_defect_size:
        fraction = min(fraction, preprocessor.min_defect_size**2 / area)
    if fraction == spec.aggregator.get_top_fraction():
        return spec
    return replace(spec, aggregator=spec.aggregator.with_top_fraction(fraction))


def shuffle_indices(spec: ModelSpec, indices: np.ndarray, seed: int | None) -> np.ndarray:
    """Return the learning order, in which the first images are a random sample.

    Without an extractor, the order is kept, which avoids a copy of the pixels.
    """
    return np.random.default_rng(seed).permutation(indices) if spec.extractor else indices


def extract_training_set(
    spec: ModelSpec,
    preprocessor: PreProcessor,
    pixels: Array,
    order: np.ndarray,
    context: ExecutionContext,
    cross_validates: bool,
) -> TrainingSet:
    """Fit the extractor on the images in `order`, and extract the features that will be read."""
    extractor = None
    precision = context.precision
    if spec.extractor:
        extractor = spec.extractor.fit(pixels, order, context)
        calibration_indices = spec.extractor.get_calibration_indices(len(order))
        cross_validates = cross_validates and bool(calibration_indices)
        if not spec.extractor.trains_network:  # Only a trained network's scorers need more images.
            order = order[: calibration_indices.stop]
    names = dict.fromkeys(
        branch.feature
        for branch in spec.branches
        if cross_validates or branch.scorer.needs_features
    )
    if names and spec.supports_lazy_pixels and extractor is not None and len(order):
        context = select_extraction_context(extractor, take_rows(pixels, order[:2]), context)
    features = extract_training_features(extractor, names, pixels, order, context)
    return TrainingSet(
        preprocessor, pixels, extractor, features, spec.branches[0].feature, context, precision
    )


def fit_scorers(spec: ModelSpec, training_set: TrainingSet) -> list[BranchFit]:
    """Fit each branch's scorer, and omit the branches whose scorers do not apply."""
    backend = training_set.context.backend
    features = training_set.features
    is_few_shot = len(features.order) < MIN_CALIBRATION_COUNT
    area = math.prod(training_set.preprocessor.shape)
    augments_poses = spec.pose_augmentation and area <= pose_augmentation.MAX_INPUT_AREA
    fits = []
    for index, branch in enumerate(spec.branches):
        chunks = features.iter_chunks(branch.feature)
        scorer = branch.scorer
        if augments_poses:
            get_deviations = partial(training_set.get_pose_deviations, branch.feature)
            scorer = scorer.with_pose_deviations(get_deviations)
        if index > 0 or not is_few_shot or spec.few_shot_scorer is None:
            result = scorer.fit(chunks, backend)
        elif spec.rotation_augmentation and training_set.rotated_features is not None:
            originals = backend.xp.concat(list(chunks))
            copies = training_set.rotated_features
            result = fit_with_copies(spec.few_shot_scorer, originals, copies, backend)
        else:
            result = spec.few_shot_scorer.fit(chunks, backend)
        if result is not None:
            fits.append(BranchFit(branch, result))
    return fits


def assemble_model(spec: ModelSpec, training_set: TrainingSet, fits: list[BranchFit]) -> Model:
    """Return the model of those fits, before cross-validation and calibration."""
    branches = tuple(
        FittedBranch(
            branch.name, branch.feature, result.fitted_scorer, branch.weight, branch.baseline
        )
        for branch, result in fits
    )
    return Model(
        training_set.preprocessor,
        training_set.extractor,
        branches,
        spec.aggregator,
        precision=training_set.precision,
    )
