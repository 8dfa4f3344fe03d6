"""TIFF decoding with tifffile, which exposes pages, previews and photometric tags."""

from typing import Any

import numpy as np
import tifffile
from PIL import Image

from gpuad.errors import DataError
from gpuad.io.headers import check_pixel_count, normalize_orientation

_THUMBNAIL_SIZE = 16
# The maximum absolute difference between the thumbnails of an image and its preview.
_PREVIEW_TOLERANCE = 0.04
_PHOTOMETRIC = tifffile.PHOTOMETRIC
_JPEG_COMPRESSIONS = tifffile.COMPRESSION.OJPEG, tifffile.COMPRESSION.JPEG


def read_tiff(file: Any) -> tuple[np.ndarray, int]:
    """Decode the largest page of a TIFF file.

    Args:
        file: Path or binary file object.

    Returns:
        `(pixels, orientation)`: pixels of shape (height, width, channels) in their stored
        orientation, and the value of the Orientation tag, from 1 to 8.

    Raises:
        DataError: If the file has several images, too many pixels or an unsupported encoding.
        ValueError: If the pixel data is truncated.
    """
    with tifffile.TiffFile(file) as tiff:
        top_level_pages: list[Any] = [page.aspage() for page in tiff.pages]
        subpages = [subpage for page in top_level_pages for subpage in page.pages or ()]
        pages = top_level_pages + subpages
        main_page = max(pages, key=_count_pixels)
        check_pixel_count(_count_pixels(main_page))
        pixels = _decode_page(main_page)
        other_pages = (page for page in pages if page is not main_page and not page.is_mask)
        if not all(_is_preview(page, main_page, pixels) for page in other_pages):
            raise DataError(f"it has {len(pages)} pages. Save each page as a separate file")
        orientation = main_page.tags.valueof("Orientation") or pages[0].tags.valueof("Orientation")
        return pixels, normalize_orientation(orientation)


def _count_pixels(page: Any) -> int:
    return int(page.imagewidth * page.imagelength)


def _decode_page(page: Any) -> np.ndarray:
    """Decode a page to grayscale or RGB, shape (height, width, channels)."""
    segments = zip(page.dataoffsets, page.databytecounts, strict=True)
    end_offset = max(offset + byte_count for offset, byte_count in segments)
    if end_offset > page.parent.filehandle.size:
        raise ValueError("the pixel data extends past the end of the file")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise DataError(f"its TIFF compression, {name}, is not supported. Save it with LZW or none")
    pixels = page.asarray(squeeze=False, maxworkers=1)
    plane_count, depth, height, width, sample_count = pixels.shape
    if depth > 1:
        raise DataError(f"it has {depth} pages. Save each page as a separate file")
    pixels = np.moveaxis(pixels[:, 0], 0, 2).reshape(height, width, plane_count * sample_count)
    if page.photometric == _PHOTOMETRIC.PALETTE:
        palette = page.colormap.T
        if palette.max() > 255:
            palette = palette >> 8
        return np.asarray(palette.astype(np.uint8)[pixels[..., 0].astype(int)])
    white_level = 1.0 if pixels.dtype.kind == "f" else 2 ** int(np.max(page.bitspersample)) - 1
    if pixels.dtype.kind in "bu" and white_level < 255:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // white_level)
        white_level = 255
    if page.photometric == _PHOTOMETRIC.MINISWHITE:
        return np.asarray(white_level - pixels[..., :1])
    if page.photometric == _PHOTOMETRIC.SEPARATED and pixels.shape[2] >= 4:
        rgb = (white_level - pixels[..., :3]) * (1 - pixels[..., 3:4] / np.float32(white_level))
        return np.asarray(rgb if white_level == 1 else rgb.round(), pixels.dtype)
    if page.photometric == _PHOTOMETRIC.YCBCR:
        is_jpeg = page.is_jfif or page.compression in _JPEG_COMPRESSIONS
        if not is_jpeg:  # The JPEG decoder already converts to RGB.
            image = Image.frombytes("YCbCr", (width, height), pixels.tobytes())
            return np.asarray(image.convert("RGB"))
    elif page.photometric not in (_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.RGB):
        raise DataError("its color space is not grayscale, RGB or CMYK. Save it as RGB")
    return np.asarray(pixels)


def _is_preview(page: Any, main_page: Any, main_pixels: np.ndarray) -> bool:
    """Return whether `page` is smaller, and is tagged as a preview or has the same content."""
    if _count_pixels(page) >= _count_pixels(main_page):
        return False
    if page.is_reduced:
        return True
    difference = _make_thumbnail(_decode_page(page)) - _make_thumbnail(main_pixels)
    return bool(np.abs(difference).max() < _PREVIEW_TOLERANCE)


def _make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return a square grayscale thumbnail, scaled to a maximum of 1."""
    gray = Image.fromarray(pixels[..., :3].mean(axis=2, dtype=np.float32))
    resized = gray.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
    thumbnail = np.asarray(resized)
    return np.asarray(thumbnail / (thumbnail.max() or 1))
