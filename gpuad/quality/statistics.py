"""Exposure, sharpness and thumbnails of a batch of images."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuad.backend import Array, Backend, get_array_backend_name, get_backend
from gpuad.batching import get_batch_slices

# The side in pixels at which sharpness is first measured.
_FINEST_SIDE = 128
_COLOR_SAMPLE_SIDE = 16
_CHUNK_VALUE_COUNT = 1 << 22
_DECODED_BATCH_SIZE = 256


class ImageStatistics(NamedTuple):
    """Statistics of n images, on the host or on a device.

    Attributes:
        exposure_and_sharpness: Shape (n, 4): the brightest gray level, the distance of the darkest
            from white, and the relative sharpness at two scales.
        thumbnails: Gray images of about 32 x 32 pixels.
        red_blue_differences: Red minus blue at about 16 x 16 sampled pixels.
        fingerprints: Normalized Laplacians at about 64 x 64 pixels, flattened; or shape (n, 0).
        color_balances: Shape (n, 2): mean red and mean blue minus mean green, over the brightness.
    """

    exposure_and_sharpness: Array
    thumbnails: Array
    red_blue_differences: Array
    fingerprints: Array
    color_balances: Array

    def select_rows(self, indices: np.ndarray) -> "ImageStatistics":
        """Return the host statistics of the images at `indices`."""
        return ImageStatistics(*(array[indices] for array in self))


def compute_batch_statistics(
    pixels: Array, backend: Backend, with_fingerprints: bool = False
) -> ImageStatistics:
    """Return the statistics of one or more (n, h, w, c) images, as arrays of `backend`."""
    xp = backend.xp
    chunk_value_count = max(_CHUNK_VALUE_COUNT, backend.block_bytes // 8)
    chunk_size = max(chunk_value_count // math.prod(pixels.shape[1:]), 1)

    def compute_chunk(rows: slice) -> ImageStatistics:
        chunk = backend.asarray(pixels[rows, ...])
        measurements, medium, thumbnails = compute_exposure_and_sharpness(chunk, backend)
        if with_fingerprints:
            fingerprints = _compute_fingerprints(medium, xp)
        else:
            fingerprints = measurements[:, :0]
        differences = sample_red_blue_differences(chunk, backend)
        balances = _compute_color_balances(_sample_colors(chunk, backend), xp)
        return ImageStatistics(measurements, thumbnails, differences, fingerprints, balances)

    chunks = backend.map(compute_chunk, get_batch_slices(pixels.shape[0], chunk_size))
    if len(chunks) == 1:
        return chunks[0]
    return ImageStatistics(*(xp.concat(arrays) for arrays in zip(*chunks, strict=True)))


def compute_image_statistics(pixels: Array, with_fingerprints: bool = False) -> ImageStatistics:
    """Return the statistics of one or more images on the host, computed where the pixels are.

    Lazy pixels are decoded a batch at a time.
    """
    backend = get_backend(get_array_backend_name(pixels))
    batches = []
    for rows in get_batch_slices(pixels.shape[0], _DECODED_BATCH_SIZE):
        on_device = compute_batch_statistics(pixels[rows, ...], backend, with_fingerprints)
        statistics = ImageStatistics(*backend.start_download(on_device)())
        batches.append(statistics._replace(fingerprints=statistics.fingerprints.astype(np.float16)))
    return ImageStatistics(*map(np.concatenate, zip(*batches, strict=True)))


def compute_exposure_and_sharpness(pixels: Array, backend: Backend) -> tuple[Array, Array, Array]:
    """Return those measurements (n, 4), and the gray images at about 64 and 32 pixels a side."""
    xp = backend.xp
    _, height, width, channel_count = pixels.shape
    # A blurred frame still has sensor noise, so large images are averaged first.
    halving_count = round(math.log2(max(math.sqrt(height * width) / _FINEST_SIDE, 1)))
    shortened = _halve_axes(pixels, [1] * halving_count, xp)
    channels = [shortened[..., index] for index in range(channel_count)]
    gray = sum(channels[1:], channels[0]) / channel_count
    fine = _halve_axes(gray, [2] * halving_count, xp)
    medium = _halve_axes(fine, [1, 2], xp)
    coarse = _halve_axes(medium, [1, 2], xp)
    brightness = xp.abs(xp.mean(coarse, axis=(1, 2))) + 1
    measurements = [
        xp.max(coarse, axis=(1, 2)),
        255 - xp.min(coarse, axis=(1, 2)),
        _compute_sharpness(fine, xp) / brightness,
        _compute_sharpness(medium, xp) / brightness,
    ]
    return xp.stack(measurements, axis=1), medium, coarse


def sample_red_blue_differences(pixels: Array, backend: Backend) -> Array:
    """Return red minus blue on a regular grid of pixels; zeros for gray images."""
    sample = _sample_colors(pixels, backend)
    return sample[..., 0] - sample[..., -1]


def _sample_colors(pixels: Array, backend: Backend) -> Array:
    step = math.ceil(math.sqrt(pixels.shape[1] * pixels.shape[2]) / _COLOR_SAMPLE_SIDE)
    return backend.asarray(pixels[:, ::step, ::step, :], backend.xp.float32)


def _compute_color_balances(sample: Array, xp: Any) -> Array:
    """Return the `color_balances` of (n, h, w, c) pixels; zeros for gray images."""
    means = xp.mean(sample, axis=(1, 2))
    green = means[:, means.shape[1] // 2]
    brightness = xp.abs(xp.mean(means, axis=1, keepdims=True)) + 1
    return xp.stack([means[:, 0] - green, means[:, -1] - green], axis=1) / brightness


def _halve_axes(planes: Array, axes: list[int], xp: Any) -> Array:
    """Average pairs of neighbors along each of `axes` in turn, in float32."""
    for axis in axes:
        end = planes.shape[axis] // 2 * 2
        if end == 0:
            continue
        leading = (slice(None),) * axis
        odd = planes[*leading, 1:end:2, ...]
        planes = xp.astype(planes[*leading, 0:end:2, ...], xp.float32)
        planes += xp.astype(odd, xp.float32, copy=False)
        planes *= 0.5
    return xp.astype(planes, xp.float32, copy=False)


def _compute_sharpness(planes: Array, xp: Any) -> Array:
    """Return the root mean square of the second differences."""
    mean_squares = 0 * planes[:, 0, 0]
    for axis in (1, 2):
        if planes.shape[axis] > 2:
            mean_squares += xp.mean(xp.diff(planes, n=2, axis=axis) ** 2, axis=(1, 2))
    return xp.sqrt(mean_squares)


def _compute_fingerprints(planes: Array, xp: Any) -> Array:
    """Return Laplacians at unit exposure, which only the same part in the same pose repeats."""
    tall = xp.concat([planes[:, :1, :], planes, planes[:, -1:, :]], axis=1)
    wide = xp.concat([planes[..., :1], planes, planes[..., -1:]], axis=2)
    neighbors = tall[:, 2:, :] + tall[:, :-2, :] + wide[..., 2:] + wide[..., :-2]
    brightness = xp.abs(xp.mean(planes, axis=(1, 2), keepdims=True)) + 1
    return xp.reshape((4 * planes - neighbors) / brightness, (planes.shape[0], -1))
