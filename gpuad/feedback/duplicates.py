"""Recognizing an image that was given before, from its stored patches."""

import numpy as np

from gpuad.backend import Backend
from gpuad.feedback.patch_samples import PatchSampleStore
from gpuad.numerics.projection import Projection

# These show the defect, and stay among the stored patches if compression changes the ranks.
_COMPARED_PATCH_COUNT = 4
# The mean squared difference of whitened features. Between two normal patches it is up to 2.
_MAX_DISTANCE = 0.2


def find_duplicates(store: PatchSampleStore, whitening: Projection, backend: Backend) -> np.ndarray:
    """Return a mask of the images whose top patches all recur in one earlier image.

    Unlike a digest of the file, this also recognizes a copy in another format.
    """
    return _compute_duplicate_distances(store, whitening, backend) < _MAX_DISTANCE


def _compute_duplicate_distances(
    store: PatchSampleStore, whitening: Projection, backend: Backend
) -> np.ndarray:
    features = backend.to_numpy(whitening(store.upload_embeddings(backend), backend))
    features = features.astype(np.float64)
    squared_norms = np.sum(features**2, axis=2)
    compared = slice(min(_COMPARED_PATCH_COUNT, store.top_k))
    distances = np.full(len(features), np.inf)
    for index in range(1, len(features)):
        products = features[:index] @ features[index, compared].T
        squared_distances = (
            squared_norms[:index, :, None] + squared_norms[index, compared] - 2 * products
        )
        distances[index] = squared_distances.min(axis=1).max(axis=1).min()
    return np.asarray(distances / features.shape[2])
