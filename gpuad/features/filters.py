"""Patch features without a network: multi-scale PCA filters, rectified and pooled."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpuad.backend import Array, Backend, take_rows
from gpuad.interfaces import (
    ExecutionContext,
    FeatureExtractor,
    FeatureMap,
    FeatureMaps,
    register_serializable,
)
from gpuad.numerics.coreset import subsample
from gpuad.numerics.maps import resample
from gpuad.numerics.pca import compute_mean_and_scatter, fit_pca_from_scatter
from gpuad.numerics.spectrum import compute_sign_flips

#: Side length of one patch of the feature map, in pixels.
PATCH_SIZE = 8
_KERNEL_SIZE = 5
# The finest scales are convolved with stride 2, since each patch pools many of their responses.
_STRIDED_SCALE_COUNT = 2
_MAX_TRAINING_IMAGE_COUNT = 12
_MAX_WINDOWS_PER_SCALE = 20_000
# In squared gray levels. A filter with a smaller response variance measures only quantization.
_NOISE_VARIANCE = 1.0
# Keeps the square root's derivative finite at 0, where it would amplify rounding errors.
_SQRT_EPSILON = 1e-2
# Standard deviation of the Gaussian pooling window, in patches.
_POOLING_SIGMA = 0.4
# Geometric mean of the "layout" feature map's height and width, in patches.
_LAYOUT_MAP_SIZE = 10.5


@register_serializable("filters")
@dataclass(frozen=True)
class PCAFilterBank:
    """Fitted 5 x 5 PCA filters for each scale of an image pyramid, finest scale first.

    Attributes:
        weights: Filters of each scale, shape (filter_count, 25 * channels).
        biases: Each filter's response to the mean window, per scale, shape (filter_count, 1).
        views: The maps to return. "patches" is the patch features; "layout" is those blurred
            and downsampled; "global_max" is their global max pooling.
    """

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    views: tuple[str, ...] = ("patches",)

    def extract(self, pixels: Array, context: ExecutionContext) -> FeatureMaps:
        """Return the map "filters.VIEW" for each view of (n, h, w, c) pixels."""
        backend = context.backend
        xp = backend.xp
        image_count, height, width, channel_count = pixels.shape
        pixels = backend.upload_if_small(pixels)
        grid_shape = max(round(height / PATCH_SIZE), 1), max(round(width / PATCH_SIZE), 1)

        def extract_scale(indexed_images: tuple[int, Array]) -> Array:
            scale_index, images = indexed_images
            windows = _unfold_windows(images, scale_index, backend)
            responses = self.weights[scale_index] @ xp.reshape(windows, (*windows.shape[:2], -1))
            responses -= self.biases[scale_index]
            responses = xp.reshape(responses, (*responses.shape[:2], *windows.shape[2:]))
            sigma = _POOLING_SIGMA * responses.shape[2] / grid_shape[0]
            mean = resample(responses, grid_shape, sigma, backend)
            magnitude = resample(xp.abs(responses), grid_shape, sigma, backend)
            # Twice the pooled ReLU of the responses, and of their negation.
            rectified = xp.concat([magnitude + mean, magnitude - mean], axis=1)
            return xp.sqrt(xp.abs(rectified) + _SQRT_EPSILON)

        def extract_chunk(chunk_slice: slice) -> Array:
            pyramid = build_pyramid(pixels[chunk_slice, ...], len(self.weights), backend)
            # Mapping over the scales lets a single image use several cores.
            channels_first = xp.concat(backend.map(extract_scale, list(enumerate(pyramid))), axis=1)
            return _make_contiguous(xp.permute_dims(channels_first, (0, 2, 3, 1)), backend)

        bytes_per_image = 4 * _KERNEL_SIZE**2 * channel_count * height * width // 2
        chunk_slices = backend.get_chunk_slices(image_count, bytes_per_image)
        features = xp.concat(backend.map(extract_chunk, chunk_slices))
        return {f"filters.{view}": _compute_view(view, features, backend) for view in self.views}


@dataclass(frozen=True)
class PCAFilterExtractor(FeatureExtractor):
    """Learns a `PCAFilterBank` with `filter_count` filters at each of `scale_count` scales."""

    filter_count: int
    scale_count: int
    random_state: int | None
    views: tuple[str, ...] = ("patches",)

    def fit(self, pixels: Array, order: np.ndarray, context: ExecutionContext) -> PCAFilterBank:
        """Fit the filters on the first images in `order`."""
        images = take_rows(pixels, order[:_MAX_TRAINING_IMAGE_COUNT])
        filter_bank = fit_filters(
            images, self.filter_count, self.scale_count, self.random_state, context.backend
        )
        return replace(filter_bank, views=self.views)

    def estimate_working_bytes(self, shape: tuple[int, ...]) -> float:
        """Return the bytes of one image's unfolded windows and of the smallest chunk's features."""
        patch_count = shape[1] * shape[2] / PATCH_SIZE**2
        values_per_image = patch_count * 2 * self.filter_count * self.scale_count
        return 50 * math.prod(shape[1:]) + 4 * values_per_image * min(shape[0], 4)


def fit_filters(
    pixels: Array, filter_count: int, scale_count: int, seed: int | None, backend: Backend
) -> PCAFilterBank:
    """Fit each scale's leading principal components of 5 x 5 windows, scaled to unit variance.

    Args:
        pixels: Training images in [0, 255], shape (n, h, w, c).
        filter_count: Number of principal components per scale.
        scale_count: Number of pyramid scales.
        seed: Seed for subsampling the windows; None is nondeterministic.
        backend: Backend that computes and holds the filters.
    """
    xp = backend.xp
    image_count = pixels.shape[0]
    pixels = backend.upload_if_small(pixels)
    windows_per_image = _MAX_WINDOWS_PER_SCALE // image_count

    def sample_windows(image_index: int) -> list[Array]:
        image_seed = None if seed is None else seed + image_index
        pyramid = build_pyramid(pixels[image_index : image_index + 1, ...], scale_count, backend)
        samples = []
        for scale_index, image in enumerate(pyramid):
            windows = _unfold_windows(image, scale_index, backend)
            windows = xp.reshape(windows, (windows.shape[1], -1)).T
            samples.append(subsample(windows, windows_per_image, image_seed, backend))
        return samples

    weights = []
    biases = []
    samples_by_image = backend.map(sample_windows, range(image_count))
    for scale_samples in zip(*samples_by_image, strict=True):
        windows = xp.concat(scale_samples)
        mean, scatter = compute_mean_and_scatter(windows, xp.float64, backend)
        subspace = fit_pca_from_scatter(
            mean, scatter, windows.shape[0], filter_count, False, xp.float64, backend
        )
        signs = compute_sign_flips(subspace.components, backend)
        gains = signs / xp.sqrt(subspace.variances + _NOISE_VARIANCE)
        filters = subspace.components * gains[:, None]
        weights.append(xp.astype(filters, xp.float32))
        biases.append(xp.astype(filters @ mean[:, None], xp.float32))
    return PCAFilterBank(tuple(weights), tuple(biases))


def _compute_view(view: str, features: Array, backend: Backend) -> FeatureMap:
    """Derive the feature map named `view` from (n, rows, columns, d) patch features."""
    xp = backend.xp
    if view == "global_max":
        return FeatureMap(xp.max(features, axis=(1, 2), keepdims=True), None)
    if view == "layout":
        stride = max(math.sqrt(features.shape[1] * features.shape[2]) / _LAYOUT_MAP_SIZE, 1)
        grid_shape = tuple(max(round(size / stride), 1) for size in features.shape[1:3])
        channels_first = xp.permute_dims(features, (0, 3, 1, 2))
        downsampled = resample(channels_first, grid_shape, stride / 2, backend)
        return FeatureMap(xp.permute_dims(downsampled, (0, 2, 3, 1)), stride * PATCH_SIZE)
    return FeatureMap(features, PATCH_SIZE)


def build_pyramid(pixels: Array, scale_count: int, backend: Backend) -> list[Array]:
    """Convert (n, h, w, c) pixels to float32 (n, c, h, w) images, halving h and w at each scale."""
    xp = backend.xp
    images = _make_contiguous(xp.permute_dims(backend.asarray(pixels), (0, 3, 1, 2)), backend)
    pyramid = [xp.astype(images, xp.float32)]
    while len(pyramid) < scale_count:
        images = pyramid[-1]
        even_height = images.shape[2] // 2 * 2
        if even_height > 0:
            images = (images[:, :, 0:even_height:2, :] + images[:, :, 1:even_height:2, :]) * 0.5
        even_width = images.shape[3] // 2 * 2
        if even_width > 0:
            images = (images[:, :, :, 0:even_width:2] + images[:, :, :, 1:even_width:2]) * 0.5
        pyramid.append(images)
    return pyramid


def _make_contiguous(array: Array, backend: Backend) -> Array:
    return backend.xp.reshape(backend.xp.reshape(array, (-1,)), array.shape)


def _unfold_windows(images: Array, scale_index: int, backend: Backend) -> Array:
    """Unfold (n, c, h, w) images to (n, 25 * c, rows, columns) windows, with edge padding."""
    xp = backend.xp
    height, width = images.shape[2:]
    stride = 2 if scale_index < _STRIDED_SCALE_COUNT else 1
    padding = _KERNEL_SIZE // 2
    offsets = range(_KERNEL_SIZE)
    windows = xp.concat(
        [images[..., :1]] * padding + [images] + [images[..., -1:]] * padding, axis=3
    )
    windows = xp.concat([windows[..., x : x + width : stride] for x in offsets], axis=1)
    windows = xp.concat(
        [windows[..., :1, :]] * padding + [windows] + [windows[..., -1:, :]] * padding, axis=2
    )
    return xp.concat([windows[..., y : y + height : stride, :] for y in offsets], axis=1)
