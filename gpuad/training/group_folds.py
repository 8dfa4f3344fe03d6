"""Holding out each training image with its copies, which would otherwise lower its score."""

from functools import lru_cache

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.interfaces import PIXELS, FittedScorer, ScorerFitResult
from gpuad.training.feature_cache import FeatureCache
from gpuad.training.steps import BranchFit

_FOLD_COUNT = 5
# The rank of a few images' pixels limits the component count, and with it the unit of the scores.
# So up to this many originals, each is a fold of its own.
_MAX_LEAVE_ONE_OUT_COUNT = 40


def hold_out_groups(
    fit: BranchFit, features: FeatureCache, original_indices: np.ndarray, backend: Backend
) -> BranchFit:
    """Return `fit` with out-of-fold scores of the originals, for which no copy was learned.

    Args:
        fit: A branch that was fitted on `features`.
        features: The features of the originals and their copies.
        original_indices: For each training image, the image that it is a copy of, or itself.
        backend: The backend that holds the features.
    """
    branch, result = fit
    indices = features.indices
    is_original = original_indices[indices] == indices
    originals = indices[is_original]
    fold_count = _FOLD_COUNT
    if branch.feature == PIXELS and len(originals) <= _MAX_LEAVE_ONE_OUT_COUNT:
        fold_count = len(originals)
    fold_ids = np.arange(len(originals)) * fold_count // len(originals)

    @lru_cache(_FOLD_COUNT)
    def fit_fold(fold_id: int) -> FittedScorer:
        is_in_fold = np.isin(original_indices[indices], originals[fold_ids == fold_id])
        chunks = features.exclude(indices[is_in_fold]).iter_chunks(branch.feature)
        refit = result.scorer.fit(chunks, backend)
        assert refit is not None, "ScorerFitResult.scorer must always apply"
        return refit.fitted_scorer

    def score_out_of_fold(batch: Array, start: int, mean_only: bool) -> Array:
        batch_fold_ids = fold_ids[start : start + batch.shape[0]]
        patch_scores = []
        for fold_id in np.unique(batch_fold_ids).tolist():
            rows = np.flatnonzero(batch_fold_ids == fold_id).tolist()
            held_out = batch[rows[0] : rows[-1] + 1, ...]
            fitted = fit_fold(fold_id)
            patch_scores.append(fitted.compute_patch_scores(held_out, backend, mean_only))
        return backend.xp.concat(patch_scores)

    return BranchFit(
        branch, ScorerFitResult(result.scorer, result.fitted_scorer, score_out_of_fold)
    )
