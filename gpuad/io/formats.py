"""Selection of the decoder for an image file.

Samples of more than 8 bits keep their stored values in every container, so that a file scores like
an array of the same samples. Error messages omit the file's name, which the caller prepends.
"""

import io
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, UnidentifiedImageError

from gpuad.errors import DataError
from gpuad.interfaces import Shape
from gpuad.io.headers import (
    SIGNATURE_BYTES,
    Header,
    check_frame_count,
    check_pixel_count,
    describe_unsupported_file,
    read_orientation,
)
from gpuad.io.jpeg import JPEG_SIGNATURE, read_jpeg, read_jpeg_header
from gpuad.io.png import PNG_SIGNATURE, read_png, read_png_header

# An allowlist, so that Pillow never starts an external decoder for a file with a false suffix.
_PILLOW_FORMATS = (
    *("BMP", "PPM", "WEBP", "GIF", "AVIF", "JPEG2000"),
    *("QOI", "SGI", "SUN", "PCX", "DIB", "TGA"),
)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A BMP with an info header of at least 40 bytes, whose compression is BI_BITFIELDS.
_BIT_FIELD_BMP_PATTERN = re.compile(rb"BM.{12}[\x28-\x7c]\0\0\0.{12}\x03\0\0\0", re.DOTALL)
_SGI_HEADER_BYTES = 512

_pixel_limit_lock = threading.Lock()
_saved_pixel_limits: list[int | None] = []


@contextmanager
def open_image(file: Any, *extra_formats: str) -> Iterator[Image.Image]:
    """Open `file` with Pillow, whose limit of 179 megapixels is disabled until the block exits."""
    with _pixel_limit_lock:
        _saved_pixel_limits.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
    try:
        with Image.open(file, formats=(*extra_formats, *_PILLOW_FORMATS)) as image:
            yield image
    finally:
        with _pixel_limit_lock:
            Image.MAX_IMAGE_PIXELS = _saved_pixel_limits.pop()


def read_file(source: bytes | Path) -> tuple[np.ndarray | Image.Image, int]:
    """Return the pixels of a file or of its content, as stored, and their orientation from 1 to 8.

    Raises:
        DataError: If the file is empty, corrupt, too large, multi-frame or unsupported.
        OSError: If the file cannot be opened.
    """
    signature = _read_signature(source)
    if not signature:
        raise DataError("the file is empty. Copy or capture the image again")
    try:
        return _run_decoder(source, signature)
    except (DataError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise DataError(describe_unsupported_file(signature)) from error
    except Exception as error:  # decoders raise many exception types for a corrupt file
        if re.search(r"unsupported|not supported|not implemented", str(error), re.IGNORECASE):
            raise DataError(
                f"it is damaged, or its encoding is not supported ({error}). "
                "Save it again as a PNG, JPEG or TIFF file"
            ) from error
        raise DataError(
            f"it is truncated or damaged ({error}). Copy or capture the image again"
        ) from error


def read_upright_shape(path: Path) -> Shape:
    """Return (height, width) after EXIF orientation. Most formats need no decoding for that."""
    signature = _read_signature(path)
    if signature.startswith(JPEG_SIGNATURE):
        return read_jpeg_header(path.read_bytes()).upright_shape
    if signature.startswith(PNG_SIGNATURE):
        return read_png_header(path.read_bytes()).upright_shape
    if signature.startswith(_TIFF_SIGNATURES) or _BIT_FIELD_BMP_PATTERN.match(signature):
        pixels, orientation = read_file(path)
        height, width = np.asarray(pixels).shape[:2]
        return Header(height, width, orientation).upright_shape
    with open_image(path) as image:
        return Header(image.height, image.width, read_orientation(image)).upright_shape


def _read_signature(source: bytes | Path) -> bytes:
    if isinstance(source, bytes):
        return source[:SIGNATURE_BYTES]
    if source.stat().st_size == 0:  # Opening a named pipe would block.
        return b""
    with source.open("rb") as file:
        return file.read(SIGNATURE_BYTES)


def _read_content(source: bytes | Path) -> bytes:
    return source if isinstance(source, bytes) else source.read_bytes()


def _run_decoder(source: bytes | Path, signature: bytes) -> tuple[np.ndarray | Image.Image, int]:
    if signature.startswith(JPEG_SIGNATURE):
        return read_jpeg(_read_content(source))
    if signature.startswith(PNG_SIGNATURE):
        return read_png(_read_content(source))
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    if signature.startswith(_TIFF_SIGNATURES):
        from gpuad.io.tiff import read_tiff

        return read_tiff(file)
    if not _BIT_FIELD_BMP_PATTERN.match(signature):
        return _read_with_pillow(file, source)
    with suppress(OSError):  # Pillow knows only the common bit masks.
        return _read_with_pillow(file, source)
    width, height = struct.unpack_from("<ii", signature, 18)
    check_pixel_count(abs(width * height))
    return imagecodecs.bmp_decode(_read_content(source)), 1


def _read_with_pillow(file: Any, source: bytes | Path) -> tuple[np.ndarray | Image.Image, int]:
    with open_image(file) as image:
        check_pixel_count(image.width * image.height)
        check_frame_count(getattr(image, "n_frames", 1))
        orientation = read_orientation(image)
        samples = _read_high_depth_samples(image, source)
        if samples is not None:
            return samples, orientation
        image.load()
        return image, orientation


def _read_high_depth_samples(image: Any, source: bytes | Path) -> np.ndarray | None:
    """Return the samples if Pillow may truncate them to 8 bits or stretch them to 16, else None."""
    if image.format == "JPEG2000" and image.mode in ("I;16", "LA", "RGB", "RGBA"):
        return np.asarray(imagecodecs.jpeg2k_decode(_read_content(source)))
    if image.format == "AVIF":
        return _read_avif_samples(image, _read_content(source))
    if image.format == "SGI":
        return _read_sgi_samples(image, _read_content(source))
    if image.format == "PPM" and image.tile[0].codec_name != "raw" and image.mode != "1":
        max_value = image.tile[0].args[-1]
        return _read_pnm_samples(image, _read_content(source)) if max_value > 0xFF else None
    return None


def _read_avif_samples(image: Any, content: bytes) -> np.ndarray | None:
    bit_depth = imagecodecs.avif_info(content)["bitspersample"]
    # Encoders store ordinary 8-bit color images in 10 bits, to reduce banding.
    if bit_depth == 8 or (bit_depth == 10 and image.mode != "L"):
        return None
    return np.asarray(imagecodecs.avif_decode(content))


def _read_sgi_samples(image: Any, content: bytes) -> np.ndarray | None:
    is_compressed, sample_bytes = content[2:4]
    if sample_bytes == 1:
        return None
    if is_compressed:
        raise DataError("compressed 16-bit SGI is not supported. Save it as PNG or TIFF")
    shape = len(image.getbands()), image.height, image.width
    planes = np.frombuffer(content, ">u2", np.prod(shape), _SGI_HEADER_BYTES).reshape(shape)
    return np.moveaxis(planes, 0, 2)[::-1]


def _read_pnm_samples(image: Any, content: bytes) -> np.ndarray:
    shape = image.height, image.width, len(image.getbands())
    sample_count = np.prod(shape)
    codec_name, _, offset, _ = image.tile[0]
    if codec_name == "ppm_plain":
        tokens = re.sub(rb"#[^\r\n]*", b"", content[offset:]).split()
        return np.array(tokens[:sample_count]).astype(np.uint16).reshape(shape)
    return np.frombuffer(content, ">u2", sample_count, offset).reshape(shape)
