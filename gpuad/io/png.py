"""PNG decoding with libpng, which keeps 16 bits and takes half of Pillow's time."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np

from gpuad.io.headers import Header, check_frame_count, check_pixel_count, parse_orientation

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER = struct.Struct(">I4s")  # Data length, type.
_CHECKSUM_BYTES = 4
_CRITICAL_CHUNK_TYPES = b"IHDR", b"PLTE", b"IDAT", b"IEND"
_ORIENTATION_KEYWORDS = b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp"
_MAX_TEXT_BYTES = 16 << 20


def read_png(content: bytes) -> tuple[np.ndarray, int]:
    """Return the stored pixels, uint8 or uint16 of shape (h, w[, c]), and the orientation."""
    chunks = list(_iterate_chunks(content))
    header = _parse_header(chunks)
    check_pixel_count(header.height * header.width)
    # libpng never sees the metadata, so it can neither reject it nor warn about it.
    critical_chunks = [chunk for chunk_type, chunk in chunks if chunk_type in _CRITICAL_CHUNK_TYPES]
    pixels = imagecodecs.png_decode(b"".join([PNG_SIGNATURE, *critical_chunks]))
    return pixels, header.orientation


def read_png_header(content: bytes) -> Header:
    """Return the size and the orientation without decoding the pixels."""
    return _parse_header(list(_iterate_chunks(content)))


def _iterate_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's type, and the chunk with its header and checksum."""
    view = memoryview(content)
    start = len(PNG_SIGNATURE)
    chunk_type = b""
    while chunk_type != b"IEND" and start + _CHUNK_HEADER.size <= len(content):
        length, chunk_type = _CHUNK_HEADER.unpack_from(content, start)
        stop = start + _CHUNK_HEADER.size + length + _CHECKSUM_BYTES
        yield chunk_type, view[start:stop]
        start = stop


def _parse_header(chunks: list[tuple[bytes, memoryview]]) -> Header:
    if not chunks or chunks[0][0] != b"IHDR":
        raise ValueError("the IHDR chunk is missing")
    width, height = struct.unpack_from(">II", chunks[0][1], _CHUNK_HEADER.size)
    metadata: dict[str, Any] = {}
    for chunk_type, chunk in chunks:
        data = chunk[_CHUNK_HEADER.size : -_CHECKSUM_BYTES]
        if chunk_type == b"acTL":
            check_frame_count(int.from_bytes(data[:4]))
        elif chunk_type == b"eXIf":
            metadata["exif"] = bytes(data)
        elif chunk_type in (b"tEXt", b"zTXt", b"iTXt"):
            with suppress(zlib.error):
                metadata |= _parse_text(chunk_type, bytes(data))
    return Header(height, width, parse_orientation(metadata))


def _parse_text(chunk_type: bytes, data: bytes) -> dict[str, bytes | str]:
    """Return a text chunk as an entry of Pillow's `Image.info`, if it can hold an orientation."""
    keyword, _, text = data.partition(b"\0")
    if keyword not in _ORIENTATION_KEYWORDS:
        return {}
    is_compressed = chunk_type == b"zTXt"
    if is_compressed:
        text = text[1:]
    elif chunk_type == b"iTXt":
        is_compressed = text.startswith(b"\1")
        text = text[2:].split(b"\0", 2)[-1]  # Skip the language and the translated keyword.
    if is_compressed:
        text = zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES)
    return {keyword.decode(): text if keyword == b"exif" else text.decode("latin-1")}
