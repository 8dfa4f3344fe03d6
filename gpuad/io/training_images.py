"""Reading the training images, which also fits the preprocessor."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

import numpy as np

from gpuad.backend import to_numpy
from gpuad.errors import DataError
from gpuad.interfaces import Shape
from gpuad.io.arrays import is_uint8
from gpuad.io.batches import ImageBatch, raise_image_errors
from gpuad.io.decoding import DecodedImage
from gpuad.io.items import ImageItem, decode_item, read_samples, read_source_shape
from gpuad.io.prefetch import prefetch_map
from gpuad.io.reading import (
    Decoder,
    DecodeResult,
    assemble_batch,
    is_too_large,
    list_unreadable,
    read_all,
)
from gpuad.io.roi_param import load_roi
from gpuad.io.sources import ImageSource
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.preprocessing.intensity import IntensityScaler
from gpuad.preprocessing.invalid_pixels import InvalidPixels
from gpuad.progress import log

_LAZY_SAMPLE_SIZE = 32
_INVALID_PIXEL_SAMPLE_SIZE = 16
# A zero-shot model doubts an image's bit depth only if it is far from mid-gray.
_DEFAULT_INTENSITY = IntensityScaler({"uint8": 255.0}, 0.4)


def read_training_images(
    source: ImageSource, config: PreprocessingConfig, *, lazy: bool = False
) -> ImageBatch:
    """Return all images as one batch, with the preprocessor that they determine.

    With `lazy`, a large source stays on disk, and a sample of it determines the intensity scale.
    """
    first_shapes = _read_first_shape(source)
    if not first_shapes:
        raise_image_errors(list_unreadable(source))
        preprocessor = config.build_preprocessor(
            [], load_roi(config.roi, []), 3, _DEFAULT_INTENSITY
        )
        return read_all(ImageSource.from_items([]), preprocessor)

    roi = load_roi(config.roi, first_shapes)
    image_count = source.count or 0
    if source.array is not None and is_uint8(source.array):
        sample = to_numpy(source.array[:: max(image_count // 16, 1), ...])
        intensity = IntensityScaler.fit(list(sample))
        channel_count = source.array.shape[3]
        return read_all(
            source, config.build_preprocessor(first_shapes, roi, channel_count, intensity)
        )

    # The median aspect ratio is known only after decoding, so assume the first image's.
    assumed_shape = config.compute_shape(first_shapes, roi)
    invalid_pixels = _fit_invalid_pixels(source)
    decoder = Decoder(assumed_shape, config.grayscale, roi, invalid_pixels=invalid_pixels)
    if lazy and is_too_large(source, assumed_shape):
        step = math.ceil(image_count / _LAZY_SAMPLE_SIZE)
        results = list(decoder.decode_all(source.select(np.arange(0, image_count, step))))
        shapes = list(filter(None, prefetch_map(read_source_shape, source.items, 256)))
        preprocessor = config.build_preprocessor(shapes, roi, *_infer_encoding(results))
        preprocessor = replace(preprocessor, invalid_pixels=invalid_pixels)
        return read_all(source, preprocessor, lazy=True)

    results = list(decoder.decode_all(source))
    shapes = [decoded.size for _, decoded in results if isinstance(decoded, DecodedImage)]
    shapes = shapes or first_shapes
    shape = config.compute_shape(shapes, roi)
    if shape != assumed_shape:
        decoder = Decoder(shape, config.grayscale, roi, invalid_pixels=invalid_pixels)
        results = list(decoder.decode_all(source))
    preprocessor = config.build_preprocessor(shapes, roi, *_infer_encoding(results))
    preprocessor = replace(preprocessor, invalid_pixels=invalid_pixels)
    return assemble_batch(results, preprocessor, count()).raise_on_error()


def estimate_pixels(
    source: ImageSource, config: PreprocessingConfig
) -> tuple[tuple[int, ...], int] | None:
    """Return the (n, h, w, c) shape and the bytes of the pixels, judging by the first image."""
    if not source.count:
        return None
    first = next(iter(source.items)) if source.array is None else source.array[0, :1, :1, :]
    try:
        pixels, first_shape, _ = decode_item(first, (1, 1), config.grayscale)
    except DataError:  # Reading all images will report it.
        return None
    shapes = [first_shape] if source.array is None else _read_first_shape(source)
    input_shape = config.compute_shape(shapes, load_roi(config.roi, shapes))
    shape = source.count, *input_shape, pixels.shape[2]
    return shape, math.prod(shape) * (1 if pixels.dtype == np.uint8 else 4)


def _read_first_shape(source: ImageSource) -> list[Shape]:
    """Return the shape of the first readable image, or an empty list."""
    if source.array is not None:
        return [(source.array.shape[1], source.array.shape[2])] if source.count else []
    return list(islice(filter(None, map(read_source_shape, source.items)), 1))


def _fit_invalid_pixels(source: ImageSource) -> InvalidPixels | None:
    """Return the replacement of invalid pixels that a sample of the images needs, if any."""
    if _read_depth_map(next(iter(source.items))) is None:
        return None
    image_count = source.count or 0
    step = math.ceil(image_count / _INVALID_PIXEL_SAMPLE_SIZE)
    sample = source.select(np.arange(0, image_count, step))
    images = prefetch_map(_read_depth_map, sample.items, _INVALID_PIXEL_SAMPLE_SIZE)
    invalid_pixels = InvalidPixels.fit([image for image in images if image is not None])
    if invalid_pixels:
        log.warning(
            "The training images have invalid pixels (%s). %s",
            ", ".join(f"{marker:g}" for marker in invalid_pixels.markers) or "NaN or infinite",
            "Small holes are filled from their surroundings, and larger ones count as 0."
            if invalid_pixels.fills_holes
            else "They count as 0.",
        )
    return invalid_pixels


def _read_depth_map(item: ImageItem) -> np.ndarray | None:
    """Return the samples of an image that has one channel of more than 8 bits, and else None."""
    with suppress(DataError):  # Reading all images will report it.
        samples = read_samples(item)
        if samples.shape[2] == 1 and samples.dtype != np.uint8:
            return samples
    return None


def _infer_encoding(results: list[DecodeResult]) -> tuple[int, IntensityScaler]:
    """Return the images' channel count and intensity scale."""
    images = [decoded.pixels for _, decoded in results if isinstance(decoded, DecodedImage)]
    if not images:
        return 1, _DEFAULT_INTENSITY
    channel_counts = {image.shape[2] for image in images}
    # An editor often saves a few of a set of gray files as RGB.
    if 1 in channel_counts and all((image == image[..., :1]).all() for image in images):
        channel_counts = {1}
    return max(channel_counts), IntensityScaler.fit(images)
