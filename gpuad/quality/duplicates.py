"""Near-duplicate detection in the training images: bursts, repeated shots and re-encoded copies."""

import math
from typing import NamedTuple

import numpy as np

from gpuad.quality.statistics import ImageStatistics

_SKETCH_LENGTH = 1024
# Sample sizes for the median fingerprint and pose directions, and for the clipping quantile.
_MAX_SAMPLED_IMAGES = 64
_MAX_SAMPLED_COLUMNS = 512
_CLIP_QUANTILE = 0.9
# Different parts in a similar pose correlate along a few principal directions. The residual is a
# sketch with those directions projected out.
_MAX_POSE_DIRECTIONS = 8
# Cosine similarity thresholds on the sketches of the clipped fingerprints.
_CANDIDATE_SIMILARITY = 0.7
_CLUSTER_SIMILARITY = 0.85
_IDENTICAL_SIMILARITY = 0.98
# Thresholds on the residuals of those sketches.
_STRONG_RESIDUAL_SIMILARITY = 0.65
_WEAK_RESIDUAL_SIMILARITY = 0.3
# The threshold on the residuals of the edges, which are what clipping removes.
_EDGE_SIMILARITY = 0.9
# With fewer images or shorter fingerprints, residuals correlate by chance.
_MIN_IMAGE_COUNT = 8
_MIN_FINGERPRINT_LENGTH = _SKETCH_LENGTH // 4
_CHUNK_SIZE = 256


class _SimilarityTest(NamedTuple):
    """Two images pass if the dot product of their unit `vectors` (n, d) exceeds `threshold`."""

    vectors: np.ndarray
    threshold: float


def find_near_duplicates(statistics: ImageStatistics) -> np.ndarray:
    """Return a boolean mask, shape (n,), of the images that duplicate an earlier original.

    A near-duplicate shows the same physical part in the same position.
    """
    image_count = len(statistics.exposure_and_sharpness)
    return np.asarray(find_original_indices(statistics) != np.arange(image_count))


def find_original_indices(statistics: ImageStatistics) -> np.ndarray:
    """Return the index of the first image that each image duplicates, or its own, shape (n,)."""
    image_count, fingerprint_length = statistics.fingerprints.shape
    exact_original_indices = _find_exact_original_indices(statistics)
    if image_count < _MIN_IMAGE_COUNT or fingerprint_length < _MIN_FINGERPRINT_LENGTH:
        return exact_original_indices

    sample_indices = np.arange(0, image_count, math.ceil(image_count / _MAX_SAMPLED_IMAGES))
    clipped, edges = _split_fingerprints(statistics.fingerprints, sample_indices)
    sketches = _compute_count_sketch(clipped)
    unit_sketches = _normalize_rows(sketches)

    # Pose is estimated from one image per cluster. Otherwise a few parts in long bursts would
    # dominate the principal directions.
    cluster_test = _SimilarityTest(unit_sketches[sample_indices], _CLUSTER_SIMILARITY)
    is_representative = _find_first_matches([[cluster_test]]) == np.arange(len(sample_indices))
    representative_indices = sample_indices[is_representative]
    residuals = _remove_pose_directions(sketches, representative_indices)

    criteria = [
        [_SimilarityTest(unit_sketches, _IDENTICAL_SIMILARITY)],
        [
            _SimilarityTest(unit_sketches, _CANDIDATE_SIMILARITY),
            _SimilarityTest(residuals, _STRONG_RESIDUAL_SIMILARITY),
        ],
    ]
    # On a uniform background the residual is mostly sensor noise, so the edges must discriminate.
    if fingerprint_length >= _SKETCH_LENGTH:
        edge_sketches = _compute_count_sketch(edges)
        edge_residuals = _remove_pose_directions(edge_sketches, representative_indices)
        criteria.append(
            [
                _SimilarityTest(edge_residuals, _EDGE_SIMILARITY),
                _SimilarityTest(residuals, _WEAK_RESIDUAL_SIMILARITY),
            ]
        )
    return np.asarray(_find_first_matches(criteria)[exact_original_indices])


def _find_exact_original_indices(statistics: ImageStatistics) -> np.ndarray:
    """Return the index of the first image with the same thumbnail and fingerprint, shape (n,)."""
    first_index_by_hash: dict[int, int] = {}
    original_indices = []
    pairs = zip(statistics.thumbnails, statistics.fingerprints, strict=True)
    for index, (thumbnail, fingerprint) in enumerate(pairs):
        content_hash = hash(thumbnail.tobytes() + fingerprint.tobytes())
        original_indices.append(first_index_by_hash.setdefault(content_hash, index))
    return np.array(original_indices)


def _split_fingerprints(
    fingerprints: np.ndarray, sample_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Center (n, d) `fingerprints` on the sample's median, and split them into `(clipped, edges)`.

    Without clipping, a few strong edges would match any two parts in a similar pose.
    """
    centered = fingerprints - np.median(fingerprints[sample_indices].astype(np.float32), axis=0)
    column_step = math.ceil(fingerprints.shape[1] / _MAX_SAMPLED_COLUMNS)
    magnitudes = np.abs(centered[:, ::column_step])
    clip_limits = np.quantile(magnitudes, _CLIP_QUANTILE, axis=1, keepdims=True)
    clipped = centered.clip(-clip_limits, clip_limits)
    return clipped, centered - clipped


def _compute_count_sketch(vectors: np.ndarray) -> np.ndarray:
    """Reduce (n, d) `vectors` to at most _SKETCH_LENGTH columns, with similar dot products."""
    row_count, column_count = vectors.shape
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (column_count,))
    sketches = np.zeros((row_count, min(column_count, _SKETCH_LENGTH)), np.float32)
    for start in range(0, column_count, _SKETCH_LENGTH):
        columns = slice(start, start + _SKETCH_LENGTH)
        sketches[:, : column_count - start] += vectors[:, columns] * signs[columns]
    return sketches


def _remove_pose_directions(sketches: np.ndarray, representative_indices: np.ndarray) -> np.ndarray:
    """Project the representatives' leading singular vectors out of `sketches`, and normalize."""
    direction_count = min(_MAX_POSE_DIRECTIONS, len(representative_indices) // 3)
    right_vectors = np.linalg.svd(sketches[representative_indices], full_matrices=False).Vh
    pose_directions = right_vectors[:direction_count]
    return _normalize_rows(sketches - sketches @ pose_directions.T @ pose_directions)


def _find_first_matches(criteria: list[list[_SimilarityTest]]) -> np.ndarray:
    """Return the index of the first original that each image matches, or its own, shape (n,).

    Two images match if they pass every test of at least one criterion. An original is an image
    that matches no earlier original.
    """
    image_count = len(criteria[0][0].vectors)
    original_indices = np.arange(image_count)
    for start in range(0, image_count, _CHUNK_SIZE):
        stop = start + _CHUNK_SIZE
        criterion_matches = [_compute_match_mask(tests, start, stop) for tests in criteria]
        for index, is_match in enumerate(np.any(criterion_matches, axis=0), start):
            is_original = original_indices[:index] == np.arange(index)
            match_indices = np.flatnonzero(is_match[:index] & is_original)
            if len(match_indices):
                original_indices[index] = match_indices[0]
    return original_indices


def _compute_match_mask(tests: list[_SimilarityTest], start: int, stop: int) -> np.ndarray:
    """Return which pairs of images in `[start:stop]` x `[:stop]` pass all `tests`."""
    masks = [vectors[start:stop] @ vectors[:stop].T > threshold for vectors, threshold in tests]
    return np.asarray(np.all(masks, axis=0))


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30))
