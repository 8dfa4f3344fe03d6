"""Features for blobs of a few pixels, which patch embeddings and pooled filters average away."""

import math
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.features.filters import PATCH_SIZE, build_pyramid
from gpuad.interfaces import (
    ExecutionContext,
    FeatureExtractor,
    FeatureMap,
    FeatureMaps,
    register_serializable,
)

#: Weights of the dark and the bright contrast at each scale, finest first. The coarse scale has
#: lower weights because normal images contain more coarse blobs.
CHANNEL_WEIGHTS = 1.0, 1.0, 0.67, 0.67
_SCALE_COUNT = 2
# The ring's radius, and the (y, x) offsets of its samples, in pixels.
_RING_RADIUS = 3
_RING_OFFSETS = (0, 3), (0, -3), (3, 0), (-3, 0), (2, 2), (2, -2), (-2, 2), (-2, -2)


@register_serializable("blob-contrast")
@dataclass(frozen=True)
class BlobContrastExtractor(FeatureExtractor):
    """Center-surround contrast, max-pooled per patch, at each scale.

    A pixel's dark (or bright) contrast is how much darker (or brighter) it is than every sample on
    a ring around it. An edge or a line intersects the ring, so its contrast is 0.
    """

    def fit(
        self, pixels: Array, order: np.ndarray, context: ExecutionContext
    ) -> "BlobContrastExtractor":
        """Return this extractor, which has no learned state."""
        return self

    def extract(self, pixels: Array, context: ExecutionContext) -> FeatureMaps:
        """Return the (n, h/8, w/8, 4) map "blob_contrast" of the pixels, in gray levels."""
        backend = context.backend
        xp = backend.xp
        image_count, height, width, channel_count = pixels.shape
        pixels = backend.upload_if_small(pixels)
        grid_shape = math.ceil(height / PATCH_SIZE), math.ceil(width / PATCH_SIZE)

        def extract_chunk(chunk_slice: slice) -> Array:
            images = xp.astype(backend.asarray(pixels[chunk_slice, ...]), xp.float32)
            channels = (images[..., index : index + 1] for index in range(channel_count))
            grayscale = sum(channels) / channel_count
            pooled_contrasts = [
                _pool_patch_maxima(contrast, grid_shape, backend)
                for scaled_images in build_pyramid(grayscale, _SCALE_COUNT, backend)
                for contrast in _compute_contrasts(scaled_images[:, 0, ...], backend)
            ]
            return xp.stack(pooled_contrasts, axis=3)

        bytes_per_image = 24 * channel_count * height * width
        chunk_slices = backend.get_chunk_slices(image_count, bytes_per_image)
        contrasts = xp.concat(backend.map(extract_chunk, chunk_slices))
        return {"blob_contrast": FeatureMap(contrasts, PATCH_SIZE)}


def _compute_contrasts(images: Array, backend: Backend) -> tuple[Array, Array]:
    """Return the dark and the bright contrast of grayscale (n, h, w) images, each (n, h, w)."""
    xp = backend.xp
    height, width = images.shape[1:]
    padded = xp.concat(
        [images[..., :1]] * _RING_RADIUS + [images] + [images[..., -1:]] * (_RING_RADIUS + 1),
        axis=2,
    )
    padded = xp.concat(
        [padded[:, :1, :]] * _RING_RADIUS + [padded] + [padded[:, -1:, :]] * (_RING_RADIUS + 1),
        axis=1,
    )
    # A 2 x 2 box filter suppresses noise.
    box_sums = padded[..., 1:, :] + padded[..., :-1, :]
    box_sums = box_sums[..., 1:] + box_sums[..., :-1]

    def get_shifted_sums(y_offset: int, x_offset: int) -> Array:
        top = _RING_RADIUS + y_offset
        left = _RING_RADIUS + x_offset
        return box_sums[..., top : top + height, left : left + width]

    ring = [get_shifted_sums(*offset) for offset in _RING_OFFSETS]
    center = get_shifted_sums(0, 0)
    dark_contrast = (reduce(xp.minimum, ring) - center) / 4
    bright_contrast = (center - reduce(xp.maximum, ring)) / 4
    return dark_contrast, bright_contrast


def _pool_patch_maxima(contrast: Array, grid_shape: tuple[int, int], backend: Backend) -> Array:
    """Max-pool (n, h, w) `contrast` to (n, *grid_shape), and clamp negative values to 0."""
    xp = backend.xp
    for axis, patch_count in enumerate(grid_shape, 1):
        pooling_indices = _compute_pooling_indices(contrast.shape[axis], patch_count)
        window_values = (
            xp.take(contrast, backend.upload_constant(indices), axis=axis)
            for indices in pooling_indices
        )
        contrast = reduce(xp.maximum, window_values)
    return xp.maximum(contrast, 0.0)


@lru_cache(maxsize=64)
def _compute_pooling_indices(pixel_count: int, patch_count: int) -> list[np.ndarray]:
    """Return (patch_count,) pixel indices along one axis, for each offset in the pooling window.

    Windows overlap by half a patch, so that a blob near a patch border is reported by both patches
    and lies inside its bounding box.
    """
    stride = pixel_count / patch_count
    starts = np.round((np.arange(patch_count) - 0.25) * stride).astype(int)
    window_size = math.ceil(1.5 * stride)
    return [(starts + offset).clip(0, pixel_count - 1) for offset in range(window_size)]
