"""Telling the images of a rare variant of the product from outliers."""

import numpy as np

# An image's distance to the other images is this quantile of its distances to each of them.
_BULK_QUANTILE = 1 / 3
# As multiples of the median image's distance to the others: how far a variant is from the others
# at least, and from its nearest neighbor at most.
_MIN_BULK_DISTANCE = 2.5
_MAX_NEIGHBOR_DISTANCE = 2.0
# As a fraction of the variant's own distance to the others.
_MAX_NEIGHBOR_FRACTION = 0.5
_MAX_SAMPLE_SIZE = 200


def find_variants(descriptors: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Return a mask (n,) of the candidates that are unusual as a whole, but not unique.

    A defect changes only a part of an image, and no two defects are as alike as two normal parts.

    Args:
        descriptors: A vector for each whole image, shape (n, d). No two are of the same photo.
        is_candidate: The images to test, shape (n,).
    """
    from scipy.spatial.distance import cdist

    sample = descriptors[:: max(len(descriptors) // _MAX_SAMPLE_SIZE, 1)]
    typical_distance = np.median(np.quantile(cdist(sample, sample), _BULK_QUANTILE, axis=1))
    distances = cdist(descriptors[is_candidate], descriptors)
    bulk_distances = np.quantile(distances, _BULK_QUANTILE, axis=1)
    neighbor_distances = np.partition(distances, 1, axis=1)[:, 1]  # Column 0 is the image itself.
    max_neighbor_distances = np.minimum(
        _MAX_NEIGHBOR_DISTANCE * typical_distance, _MAX_NEIGHBOR_FRACTION * bulk_distances
    )
    is_unusual = bulk_distances > _MIN_BULK_DISTANCE * typical_distance
    is_variant = np.zeros(len(descriptors), bool)
    is_variant[is_candidate] = is_unusual & (neighbor_distances < max_neighbor_distances)
    return is_variant
