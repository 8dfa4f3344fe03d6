"""Sampling of (n, rows, columns, d) patch features, and checks of sample size and alignment."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain

from gpuad.backend import Array, Backend
from gpuad.numerics.coreset import subsample
from gpuad.numerics.gaussians import compute_positional_variance_ratio
from gpuad.numerics.projection import as_vectors

MAX_SAMPLE_VECTOR_COUNT = 40_000
_MIN_ALIGNMENT_IMAGE_COUNT = 4
_MAX_ALIGNMENT_IMAGE_COUNT = 32
_ALIGNED_VARIANCE_RATIO = 0.5
# Up to these counts each image influences the projection, so only a refit gives unbiased
# out-of-fold scores. A refit is also cheap at that size.
_SMALL_SAMPLE_IMAGE_COUNT = 32
_SMALL_SAMPLE_VECTOR_COUNT = 20_000
# A chunk contains few high-resolution images, so these counts also qualify as a large sample.
_HIGH_RESOLUTION_IMAGE_COUNT = 4
_HIGH_RESOLUTION_VECTOR_COUNT = 60_000
# From these counts on, a refit changes the out-of-fold scores of a memory bank or of positional
# Gaussians by only about 2%.
_REPRESENTATIVE_IMAGE_COUNT = 20
_REPRESENTATIVE_VECTOR_COUNT = 10_000


def peek_first_chunk(chunks: Iterable[Array]) -> tuple[Array, Iterator[Array]]:
    """Return the first chunk, and an iterator over all chunks including the first."""
    iterator = iter(chunks)
    first_chunk = next(iterator)
    return first_chunk, chain([first_chunk], iterator)


def sample_vectors(features: Array, seed: int | None, backend: Backend) -> Array:
    """Return at most `MAX_SAMPLE_VECTOR_COUNT` random patch vectors, shape (m, d)."""
    return subsample(as_vectors(features, backend), MAX_SAMPLE_VECTOR_COUNT, seed, backend)


def _count_vectors(features: Array) -> int:
    return math.prod(features.shape[:3])


def has_many_vectors(features: Array) -> bool:
    """Return whether a single patch vector has negligible influence on a fitted projection."""
    return _count_vectors(features) > _SMALL_SAMPLE_VECTOR_COUNT


def has_many_images(features: Array) -> bool:
    """Return whether a single image has negligible influence on a fitted projection."""
    image_count: int = features.shape[0]
    if _count_vectors(features) > _HIGH_RESOLUTION_VECTOR_COUNT:
        return image_count >= _HIGH_RESOLUTION_IMAGE_COUNT
    return has_many_vectors(features) and image_count > _SMALL_SAMPLE_IMAGE_COUNT


def is_representative(features: Array) -> bool:
    """Return whether memory bank and positional scorers can score out of fold with no refit."""
    return (
        features.shape[0] >= _REPRESENTATIVE_IMAGE_COUNT
        and _count_vectors(features) > _REPRESENTATIVE_VECTOR_COUNT
    )


def flatten_positions(embeddings: Array, backend: Backend) -> Array:
    """Reshape (n, rows, columns, d) to (n, rows * columns, d)."""
    return backend.xp.reshape(embeddings, (embeddings.shape[0], -1, embeddings.shape[-1]))


def select_alignment_sample(features: Array) -> Array:
    """Return the features of the leading images that `is_aligned` evaluates."""
    return features[: min(features.shape[0], _MAX_ALIGNMENT_IMAGE_COUNT), ...]


def is_aligned(embeddings: Array, backend: Backend) -> bool:
    """Return whether the images share one pose, so that a patch's position predicts its content."""
    if embeddings.shape[0] < _MIN_ALIGNMENT_IMAGE_COUNT:
        return False
    sample = flatten_positions(select_alignment_sample(embeddings), backend)
    return compute_positional_variance_ratio(sample, backend) > _ALIGNED_VARIANCE_RATIO
