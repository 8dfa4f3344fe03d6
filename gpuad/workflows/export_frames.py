"""The frame format that an exported file takes, and the frames that it is verified on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuad.errors import DataError
from gpuad.inference.model import Model
from gpuad.interfaces import Shape
from gpuad.io.decoding import decode_array
from gpuad.io.items import ImageItem, get_source_name, read_samples, replace_invalid_pixels
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.preprocessing.synthetic_anomalies import add_synthetic_anomalies

_SYNTHETIC_FRAME_COUNT = 4
_NOISE_STD_GRAY_LEVELS = 4


class FrameFormat(NamedTuple):
    """The input of an exported file.

    Attributes:
        shape: The (height, width) in pixels.
        channels: 1 or 3.
        dtype: "uint8", "uint16" or "float32".
        white_level: The sample value that maps to 255.
    """

    shape: Shape
    channels: int = 3
    dtype: str = "uint8"
    white_level: float = 255.0


def infer_frame_format(
    preprocessor: PreProcessor, items: list[ImageItem], shape: Shape
) -> FrameFormat:
    """Return the format of the first of `items`, or else of the training images. uint8 is RGB."""
    intensity = preprocessor.intensity
    if items:
        samples = replace_invalid_pixels(_read_item(items[0], 0), preprocessor.invalid_pixels)
        white_level = intensity.get_white_level(samples)
        frame_format = FrameFormat(shape, samples.shape[2], samples.dtype.name, white_level)
    elif "uint8" in intensity.white_levels:
        return FrameFormat(shape)
    else:
        dtype_name, white_level = next(iter(intensity.white_levels.items()))
        frame_format = FrameFormat(shape, preprocessor.channels, dtype_name, white_level)
    return FrameFormat(shape) if frame_format.dtype == "uint8" else frame_format


def read_frames(
    preprocessor: PreProcessor, items: list[ImageItem], frame_format: FrameFormat
) -> Iterator[np.ndarray]:
    """Yield each item as a frame. One that has `frame_format` keeps its samples unchanged."""
    for index, item in enumerate(items):
        samples = _read_item(item, index)
        is_frame = samples.shape == (*frame_format.shape, frame_format.channels)
        if is_frame and samples.dtype == frame_format.dtype:
            yield samples
            continue
        try:
            samples = replace_invalid_pixels(samples, preprocessor.invalid_pixels)
            if samples.dtype != frame_format.dtype:
                samples = _scale_to_format(preprocessor.intensity.apply(samples), frame_format)
            yield _resize_to_format(samples, frame_format)
        except DataError as error:
            raise DataError(f"{get_source_name(item, index)}: {error}.") from error


def generate_synthetic_frames(model: Model, frame_format: FrameFormat) -> Iterator[np.ndarray]:
    """Yield the median training image with noise and synthetic anomalies, then a black frame."""
    rng = np.random.default_rng(0)
    input_shape = model.preprocessor.shape
    uniform_gray_level = 255 * model.preprocessor.intensity.brightness
    median_gray = model.quality.reference_images.get("median", uniform_gray_level)
    median_pixels = _scale_to_format(np.atleast_2d(median_gray), FrameFormat(input_shape))
    background = _resize_to_format(median_pixels, FrameFormat(input_shape))
    for _ in range(_SYNTHETIC_FRAME_COUNT):
        noise = rng.normal(0, _NOISE_STD_GRAY_LEVELS, (*input_shape, 1))
        anomalous_pixels, _ = add_synthetic_anomalies(background + noise, rng)
        yield _resize_to_format(_scale_to_format(anomalous_pixels, frame_format), frame_format)
    yield np.zeros((*frame_format.shape, frame_format.channels), frame_format.dtype)


def _read_item(item: ImageItem, index: int) -> np.ndarray:
    try:
        return read_samples(item)
    except DataError as error:
        raise DataError(f"{get_source_name(item, index)}: {error}.") from error


def _scale_to_format(pixels: np.ndarray, frame_format: FrameFormat) -> np.ndarray:
    """Convert pixels whose white is 255 to the format's dtype and white level."""
    samples = pixels.clip(0, 255) * (frame_format.white_level / 255)
    return np.asarray(samples, frame_format.dtype)


def _resize_to_format(samples: np.ndarray, frame_format: FrameFormat) -> np.ndarray:
    """Return `samples` with the format's shape and channel count."""
    pixels = decode_array(samples, frame_format.shape, frame_format.channels == 1).pixels
    return pixels.repeat(frame_format.channels // pixels.shape[2], axis=2)
