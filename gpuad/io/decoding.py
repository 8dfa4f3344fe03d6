"""Decoding of one file, PIL image or array to resized pixels, with EXIF orientation applied.

Pixels keep their dtype: uint8, uint16 or float32. `IntensityScaler` maps those to one scale.
Error messages omit the image's name, which the caller prepends.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from gpuad.errors import DataError
from gpuad.interfaces import Shape
from gpuad.io.formats import open_image, read_file, read_upright_shape
from gpuad.io.headers import read_orientation
from gpuad.preprocessing.intensity import LUMA_WEIGHTS, infer_white_level

#: Increase this whenever a file decodes differently, so that cached pixels are not reused.
DECODER_VERSION = 2

_HIGH_DEPTH_GRAY_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
# By EXIF orientation: whether to flip horizontally, then the count of `np.rot90` rotations.
_ORIENTATION_TRANSFORMS = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}
_PILLOW_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DecodedImage(NamedTuple):
    """One decoded image.

    Attributes:
        pixels: uint8, uint16 or float32, shape (h, w, 1 or 3).
        size: The (height, width) after EXIF orientation and before resizing.
        original: The pixels before resizing, if those were requested.
    """

    pixels: np.ndarray
    size: Shape
    original: np.ndarray | None = None


def decode_file(source: bytes | Path, shape: Shape | None, grayscale: bool) -> DecodedImage:
    """Decode an image file.

    Args:
        source: The file's path or its content.
        shape: The (height, width) to resize to, or None to keep the size.
        grayscale: Whether to convert color to one channel.

    Raises:
        DataError: If the file is empty, corrupt, too large, multi-frame or unsupported.
    """
    return _convert(_orient(*read_file(source)), shape, grayscale)


def decode_image(image: Image.Image, shape: Shape | None, grayscale: bool) -> DecodedImage:
    """Decode a PIL image. `shape` and `grayscale` are as in `decode_file`."""
    return _convert(_load_upright(image), shape, grayscale)


def decode_array(array: np.ndarray, shape: Shape | None, grayscale: bool) -> DecodedImage:
    """Convert an array to a `DecodedImage`.

    Args:
        array: Shape (h, w) or (h, w, c). If c is 2 or 4, the last channel is alpha and is dropped.
        shape: The (height, width) to resize to, or None to keep the size.
        grayscale: Whether to convert color to one channel.

    Raises:
        DataError: If the array's shape or dtype is not an image's, or a value is not finite.
    """
    return _convert(array, shape, grayscale)


def decode_samples(source: bytes | Path | Image.Image | np.ndarray) -> np.ndarray:
    """Return the upright pixels at full size, shape (h, w, 1 or 3). They may be NaN or infinite."""
    if isinstance(source, Image.Image):
        source = _load_upright(source)
    elif not isinstance(source, np.ndarray):
        source = _orient(*read_file(source))
    if isinstance(source, Image.Image) and source.mode not in _HIGH_DEPTH_GRAY_MODES:
        return _convert_8_bit_image(source, None, grayscale=False).pixels
    return _normalize_array(np.asarray(source))


def read_image_shape(path: Path) -> Shape | None:
    """Return (height, width) after EXIF orientation, or None if the file is unreadable."""
    with suppress(Exception):
        return read_upright_shape(path)
    return None


def read_alpha_channel(path: Path) -> np.ndarray | None:
    """Return the alpha channel after EXIF orientation, shape (h, w), or None if there is none."""
    # `decode_file` reports the error of an unreadable file.
    with suppress(Exception), open_image(path, "PNG", "TIFF") as image:
        if image.has_transparency_data:
            return np.asarray(_load_upright(image).convert("RGBA").getchannel("A"))
    return None


def _load_upright(image: Image.Image) -> Image.Image:
    image.load()  # This applies a TIFF's orientation, and removes its tag.
    return _transpose_image(image, read_orientation(image))


def _transpose_image(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(_PILLOW_TRANSPOSITIONS[orientation])


def _orient(pixels: np.ndarray | Image.Image, orientation: int) -> np.ndarray | Image.Image:
    """Return the pixels upright."""
    if isinstance(pixels, Image.Image):
        return _transpose_image(pixels, orientation)
    if orientation == 1:
        return pixels
    if pixels.dtype == np.uint8:  # Pillow copies a transposed array slowly.
        return _transpose_image(_to_pillow_image(_normalize_array(pixels)), orientation)
    should_flip, rotation_count = _ORIENTATION_TRANSFORMS[orientation]
    return np.rot90(pixels[:, ::-1] if should_flip else pixels, rotation_count)


def _convert(
    pixels: np.ndarray | Image.Image, shape: Shape | None, grayscale: bool
) -> DecodedImage:
    """Resize upright pixels, and convert them to gray if requested."""
    # Pillow's convert() would clip the high-depth modes at 255.
    if isinstance(pixels, Image.Image) and pixels.mode not in _HIGH_DEPTH_GRAY_MODES:
        return _convert_8_bit_image(pixels, shape, grayscale)
    array = np.asarray(pixels)
    if array.dtype == np.uint8 and array.shape[2:] == (4,) and array.size:
        # Pillow drops the alpha channel faster than a strided copy does.
        return _convert_8_bit_image(Image.fromarray(array), shape, grayscale)
    array = _normalize_array(array)
    height, width, channel_count = array.shape
    if array.dtype != np.uint8:
        return DecodedImage(_convert_high_depth_array(array, shape, grayscale), (height, width))
    if shape in (None, (height, width)) and (channel_count == 1 or not grayscale):
        return DecodedImage(array, (height, width))
    return _convert_8_bit_image(_to_pillow_image(array), shape, grayscale)


def _convert_8_bit_image(image: Image.Image, shape: Shape | None, grayscale: bool) -> DecodedImage:
    if image.mode in ("P", "PA"):  # a direct conversion makes Pillow warn about transparency
        image = image.convert("RGBA")
    mode = "L" if grayscale or image.mode in ("1", "L", "LA") else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return DecodedImage(np.atleast_3d(_resize_to_array(image, shape)), (image.height, image.width))


def _convert_high_depth_array(
    array: np.ndarray, shape: Shape | None, grayscale: bool
) -> np.ndarray:
    min_value = float(array.min())
    max_value = float(array.max())
    if not np.isfinite(min_value + max_value):
        raise DataError("it has NaN or infinite pixels. Replace them with finite values")
    channel_count = array.shape[2]
    if grayscale and channel_count == 3:
        channels = [array.astype(np.float32) @ LUMA_WEIGHTS]
    else:
        channels = [array[:, :, index].astype(np.float32) for index in range(channel_count)]
    pixels = np.dstack([_resize_to_array(Image.fromarray(channel), shape) for channel in channels])
    # Clip bicubic overshoot at black and white, as resizing an 8-bit image does.
    white_level = infer_white_level(max_value, array.dtype.name)
    pixels = pixels.clip(min(min_value, 0), max(max_value, white_level))
    return pixels if array.dtype == np.float32 else pixels.round().astype(np.uint16)


def _normalize_array(array: np.ndarray) -> np.ndarray:
    """Return an image as uint8, uint16 or float32 without alpha, shape (h, w, 1 or 3)."""
    if array.ndim not in (2, 3) or array.size == 0 or np.atleast_3d(array).shape[2] > 4:
        raise DataError(
            f"shape {array.shape} is not an image shape. Pass (height, width[, channels])"
        )
    array = np.atleast_3d(array)
    channel_count = 3 if array.shape[2] >= 3 else 1
    return _convert_to_pixel_dtype(array[:, :, :channel_count])


def _to_pillow_image(array: np.ndarray) -> Image.Image:
    return Image.fromarray(array if array.shape[2] == 3 else array[:, :, 0])


def _convert_to_pixel_dtype(array: np.ndarray) -> np.ndarray:
    """Convert a boolean, integer or floating-point array to uint8, uint16 or float32."""
    if array.dtype.kind == "b":
        return array.astype(np.uint8) * np.uint8(255)
    if array.dtype.kind not in "iuf":
        raise DataError(f"dtype {array.dtype} is not a pixel type. Pass integers or floats")
    if array.dtype.kind == "u" and array.dtype.itemsize <= 2:
        return array.astype(f"u{array.dtype.itemsize}", copy=False)
    if array.dtype.kind != "f" and array.min() >= 0 and array.max() <= 0xFFFF:
        return array.astype(np.uint16)  # `IntensityScaler` determines the effective bit depth
    return array.astype(np.float32, copy=False)


def _resize_to_array(image: Image.Image, shape: Shape | None) -> np.ndarray:
    if shape is not None and shape != (image.height, image.width):
        image = image.resize(shape[::-1], Image.Resampling.BICUBIC)
    return np.asarray(image)
