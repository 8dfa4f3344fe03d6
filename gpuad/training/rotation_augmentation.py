"""Rotated copies, with which a few images represent a part that may lie at any angle."""

from functools import cache

import numpy as np

from gpuad.backend import Array, Backend, get_backend, take_rows
from gpuad.interfaces import ExecutionContext, FittedFeatureExtractor, Scorer, ScorerFitResult
from gpuad.numerics.gaussians import compute_positional_variance_ratio
from gpuad.quality.statistics import compute_image_statistics

_ANGLES = range(45, 360, 45)
_MIN_ALIGNED_VARIANCE_RATIO = 0.3
_FOLD_COUNT = 4


def is_aligned(pixels: np.ndarray) -> bool:
    """Return whether the parts share a pose, so that a rotation is a defect. One image cannot."""
    from scipy import ndimage

    thumbnails = compute_image_statistics(pixels).thumbnails
    # Without the shading, which any two images from one camera share.
    details = thumbnails - ndimage.gaussian_filter(thumbnails, (0, 1.5, 1.5))
    ratio = compute_positional_variance_ratio(
        details.reshape(len(pixels), -1, 1), get_backend("cpu")
    )
    return ratio > _MIN_ALIGNED_VARIANCE_RATIO


def augment_with_rotations(image: np.ndarray) -> np.ndarray:
    """Return an (h, w, c) image at each angle. The corners are filled by reflection."""
    from scipy import ndimage

    return np.stack(
        [ndimage.rotate(image, angle, reshape=False, order=1, mode="mirror") for angle in _ANGLES]
    )


def extract_rotated_features(
    extractor: FittedFeatureExtractor, feature: str, pixels: np.ndarray, context: ExecutionContext
) -> Array | None:
    """Return the named feature map of each image's rotated copies; None if they are aligned."""
    if is_aligned(pixels):
        return None
    maps = [extractor.extract(augment_with_rotations(image), context)[feature] for image in pixels]
    return context.backend.xp.concat([feature_map.values for feature_map in maps])


def fit_with_copies(
    scorer: Scorer, originals: Array, copies: Array, backend: Backend
) -> ScorerFitResult:
    """Fit on the features of images and of their copies. A fold holds out both together."""
    xp = backend.xp
    image_count = originals.shape[0]
    features = xp.concat([originals, copies])
    image_indices = np.arange(image_count)
    group_ids = np.append(image_indices, image_indices.repeat(copies.shape[0] // image_count))
    grouped_rows = np.argsort(group_ids, kind="stable")

    def fit_without(excluded: np.ndarray) -> ScorerFitResult:
        rows = grouped_rows[~np.isin(group_ids[grouped_rows], excluded)]
        result = scorer.fit([take_rows(features, rows)], backend)
        assert result is not None
        return result

    @cache
    def score_folds() -> Array:
        patch_scores = []
        for fold in np.array_split(image_indices, min(_FOLD_COUNT, image_count)):
            fitted = fit_without(fold).fitted_scorer
            patch_scores.append(fitted.compute_patch_scores(take_rows(originals, fold), backend))
        return xp.concat(patch_scores)

    def score_out_of_fold(batch: Array, start: int, mean_only: bool) -> Array:
        return score_folds()[start : start + batch.shape[0], ...]

    return ScorerFitResult(scorer, fit_without(np.empty(0)).fitted_scorer, score_out_of_fold)
