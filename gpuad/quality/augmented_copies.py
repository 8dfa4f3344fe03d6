"""Finding the training images that are flipped, shifted or slightly rotated copies of others.

Amplitude spectra, which those transforms barely change, propose groups. Images of one product among
several would form such groups too, so a few pairs are then registered and compared in detail.
"""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from gpuad.quality.statistics import ImageStatistics

# The spectra are compared up to this fraction of the sampling frequency. A rotation of a few
# degrees changes the higher frequencies.
_MAX_FREQUENCY = 0.25
# The leading principal directions of the spectra describe the pose and the lighting.
_POSE_DIRECTION_COUNT = 3
_MAX_POSE_SAMPLE_COUNT = 64
# The cosine similarity of two spectra above which the images are worth registering.
_CANDIDATE_SIMILARITY = 0.7
# The mean cosine distance up to which groups merge rises with that from a copy to its nearest
# neighbor, which is 0 for a flip. These are the points of that curve.
_NEAREST_DISTANCES = 0.0, 0.08, 0.3
_GROUP_DISTANCES = 0.35, 0.58, 0.8
# Jitter gives nearly every image a candidate, while many of a line's own images have one by chance.
_MIN_CANDIDATE_FRACTION = 0.75
# A flip matches almost exactly, so fewer of those suffice. Still fewer barely change the threshold.
_FLIP_SIMILARITY = 0.97
_MIN_FLIP_FRACTION = 0.2
_MIN_IMAGE_COUNT = 12
_MIN_THUMBNAIL_SIDE = 12
_MAX_IMAGE_COUNT = 5000

_PROBE_COUNT = 5
_DETAIL_SIDE = 128
_ANGLES_DEGREES = range(-5, 6)
# The correlation of two registered images' fine detail, above which they are the same photo.
_MIN_DETAIL_CORRELATION = 0.5


def group_augmented_copies(
    statistics: ImageStatistics, get_images: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the index of the first image that each image is a copy of, or its own, shape (n,).

    Args:
        statistics: The images' statistics with fingerprints, on the host.
        get_images: Returns the host pixels (m, h, w, c) of the images at the given indices.
    """
    image_count = len(statistics.thumbnails)
    indices = np.arange(image_count)
    is_supported = _MIN_IMAGE_COUNT <= image_count <= _MAX_IMAGE_COUNT
    if not is_supported or min(statistics.thumbnails.shape[1:]) < _MIN_THUMBNAIL_SIDE:
        return indices

    spectra = _compute_unit_spectra(_unflatten_fingerprints(statistics))
    similarities = spectra @ spectra.T
    np.fill_diagonal(similarities, -1)
    nearest_similarities = similarities.max(axis=1)
    candidates = np.flatnonzero(nearest_similarities > _CANDIDATE_SIMILARITY)
    if len(candidates) < _MIN_CANDIDATE_FRACTION * image_count:
        candidates = np.flatnonzero(nearest_similarities > _FLIP_SIMILARITY)
    if len(candidates) < _MIN_FLIP_FRACTION * image_count:
        return indices

    probes = candidates[np.linspace(0, len(candidates) - 1, _PROBE_COUNT).astype(int)]
    images = get_images(np.append(probes, similarities[probes].argmax(axis=1)))
    pairs = zip(images[:_PROBE_COUNT], images[_PROBE_COUNT:], strict=True)
    if np.median([_correlate_details(*pair) for pair in pairs]) < _MIN_DETAIL_CORRELATION:
        return indices
    nearest_distance = 1 - float(np.median(nearest_similarities[candidates]))
    max_distance = float(np.interp(nearest_distance, _NEAREST_DISTANCES, _GROUP_DISTANCES))
    return _link_groups(1 - similarities, max_distance)


def _unflatten_fingerprints(statistics: ImageStatistics) -> np.ndarray:
    """Return the fingerprints as images, which have twice a thumbnail's rows or one more."""
    image_count, length = statistics.fingerprints.shape
    _, row_count, column_count = statistics.thumbnails.shape
    has_even_rows = length in (
        2 * row_count * 2 * column_count,
        2 * row_count * (2 * column_count + 1),
    )
    fingerprint_row_count = 2 * row_count if has_even_rows else 2 * row_count + 1
    return np.asarray(statistics.fingerprints.reshape(image_count, fingerprint_row_count, -1))


def _compute_unit_spectra(fingerprints: np.ndarray) -> np.ndarray:
    """Return unit vectors (n, d) that do not change when an image is flipped or shifted."""
    image_count, row_count, column_count = fingerprints.shape
    window = np.outer(_create_tukey_window(row_count), _create_tukey_window(column_count))
    kept_rows = np.arange(int(_MAX_FREQUENCY * row_count))
    kept_column_count = int(_MAX_FREQUENCY * column_count)
    transformed = np.fft.rfft(fingerprints * window, axis=2)[..., :kept_column_count]
    amplitudes = np.sqrt(np.abs(np.fft.fft(transformed, axis=1)))
    amplitudes = amplitudes[:, kept_rows] + amplitudes[:, -kept_rows]
    if row_count == column_count:  # Then a copy may be rotated by 90 degrees.
        amplitudes = amplitudes + amplitudes.mT

    spectra = amplitudes.reshape(image_count, -1)
    spectra /= spectra.mean(axis=1, keepdims=True) + 1e-30
    spectra -= np.median(spectra, axis=0)
    spectra /= spectra.std(axis=0) + 1e-6
    sample = spectra[:: math.ceil(image_count / _MAX_POSE_SAMPLE_COUNT)]
    pose_directions = np.linalg.svd(sample, full_matrices=False).Vh[:_POSE_DIRECTION_COUNT]
    spectra -= spectra @ pose_directions.T @ pose_directions
    return np.asarray(spectra / (np.linalg.norm(spectra, axis=1, keepdims=True) + 1e-30))


def _create_tukey_window(length: int) -> np.ndarray:
    """Return a window that tapers over a quarter of `length` at each end."""
    edge_distances = 0.5 - np.abs(np.linspace(-0.5, 0.5, length, dtype=np.float32))
    return np.asarray(np.sin(2 * np.pi * np.minimum(edge_distances, 0.25)) ** 2)


def _correlate_details(image: np.ndarray, other_image: np.ndarray) -> float:
    """Return the correlation of two (h, w, c) images' detail, at the best flip, angle and shift."""
    reference = np.conj(np.fft.rfft2(_extract_detail(image)))
    detail = Image.fromarray(_extract_detail(other_image))
    peaks = []
    for angle in _ANGLES_DEGREES:
        rotated = np.asarray(detail.rotate(angle, Image.Resampling.BICUBIC))
        flips = [rotated, rotated[::-1], rotated[:, ::-1], rotated[::-1, ::-1]]
        if detail.width == detail.height:
            flips += [flip.T for flip in flips]
        correlations = np.fft.irfft2(reference * np.fft.rfft2(np.stack(flips)), rotated.shape)
        peaks.append(correlations.max())
    return float(max(peaks))


def _extract_detail(image: np.ndarray) -> np.ndarray:
    """Return the unit-norm sign of a band-pass filter, in which noise counts as much as edges."""
    from scipy import ndimage

    gray = Image.fromarray(image.mean(axis=2, dtype=np.float32))
    reduced = np.asarray(gray.reduce(max(min(gray.size) // _DETAIL_SIDE, 1)))
    band = ndimage.gaussian_filter(reduced, 0.8) - ndimage.gaussian_filter(reduced, 1.3)
    signs = np.sign(band.round(3))
    return np.asarray(signs / (np.linalg.norm(signs) + 1e-30))


def _link_groups(distances: np.ndarray, max_distance: float) -> np.ndarray:
    """Return the first index of each image's cluster, by average linkage."""
    from scipy.cluster import hierarchy
    from scipy.spatial.distance import squareform

    tree = hierarchy.linkage(squareform(distances.clip(0), checks=False), "average")
    labels = hierarchy.fcluster(tree, max_distance, "distance")
    _, first_indices, group_ids = np.unique(labels, return_index=True, return_inverse=True)
    return np.asarray(first_indices[group_ids])
