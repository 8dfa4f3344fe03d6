"""Decoding one image, in whichever form it was given."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpuad.backend import get_array_backend_name, get_backend, is_array, to_numpy
from gpuad.errors import DataError
from gpuad.interfaces import Shape
from gpuad.io.cache import PixelCache
from gpuad.io.decoding import (
    DecodedImage,
    decode_array,
    decode_file,
    decode_image,
    decode_samples,
    read_image_shape,
)
from gpuad.io.shared_decodes import SharedDecodes
from gpuad.preprocessing.invalid_pixels import InvalidPixels

#: A `Path`, encoded bytes, a PIL image or an array; or the `DataError` of an unreadable frame.
type ImageItem = Any

# A closed image fails an assertion.
_PILLOW_ERRORS = OSError, ValueError, AssertionError, AttributeError


def get_source_name(item: ImageItem, index: int) -> str:
    """Return the item's path, or "image N" if it is in memory."""
    return str(item) if isinstance(item, Path) else f"image {index}"


def copy_item(item: ImageItem) -> ImageItem:
    """Copy a frame, since a camera reuses its buffer and Pillow seeks to other pages."""
    if is_array(item):
        return get_backend(get_array_backend_name(item)).xp.asarray(item, copy=True)
    if not isinstance(item, Image.Image):
        return item
    try:
        return item.copy()
    except _PILLOW_ERRORS as error:
        return _make_read_error(error)


def decode_item(
    item: ImageItem,
    shape: Shape | None,
    grayscale: bool,
    cache: PixelCache | SharedDecodes | None = None,
) -> DecodedImage:
    """Return the upright image, resized unless `shape` is None. An error omits the item's name."""
    if isinstance(item, DataError):
        raise item
    if is_array(item):
        return decode_array(to_numpy(item), shape, grayscale)
    try:
        if isinstance(item, Image.Image):
            return decode_image(item, shape, grayscale)
        if isinstance(item, Path) and shape and cache:
            return cache.decode(item, shape, grayscale)
        return decode_file(item, shape, grayscale)
    except DataError:
        raise
    except _PILLOW_ERRORS as error:
        raise _make_read_error(error) from error


def read_samples(item: ImageItem) -> np.ndarray:
    """Return the upright pixels at full size, shape (h, w, 1 or 3). They may be NaN or infinite."""
    if isinstance(item, DataError):
        raise item
    try:
        return decode_samples(to_numpy(item) if is_array(item) else item)
    except DataError:
        raise
    except _PILLOW_ERRORS as error:
        raise _make_read_error(error) from error


def replace_invalid_pixels(item: ImageItem, invalid_pixels: InvalidPixels | None) -> ImageItem:
    """Return the item's full-size pixels without invalid ones, or `item` if the model has none."""
    return invalid_pixels.replace_in_image(read_samples(item)) if invalid_pixels else item


def read_source_shape(item: ImageItem) -> Shape | None:
    """Return the upright image's shape, or None if it is unreadable. Decoding it will say why."""
    if isinstance(item, Path):
        return read_image_shape(item)
    with suppress(DataError):
        height, width, _ = read_samples(item).shape
        return height, width
    return None


def _make_read_error(error: Exception) -> DataError:
    cause = getattr(error, "strerror", None) or str(error) or "it was closed"
    return DataError(f"cannot be read ({cause}). Check the file")
