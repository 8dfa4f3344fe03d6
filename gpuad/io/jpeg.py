"""JPEG decoding with libjpeg-turbo, at 8 to 16 bits, that rejects a file that lost data.

libjpeg only warns if the compressed data ends early, and fills the rest of the image with mid-gray.
Neither Pillow nor imagecodecs exposes that warning.
"""

import io
import re
import struct
from itertools import cycle, islice
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import JpegImagePlugin

from gpuad.io.headers import Header, check_pixel_count, parse_orientation

JPEG_SIGNATURE = b"\xff\xd8\xff"

_HUFFMAN_TABLES = 0xC4
_RESTART_MARKERS = range(0xD0, 0xD8)
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_APP1 = 0xE1
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {_HUFFMAN_TABLES, 0xC8, 0xCC}
_HUFFMAN_DCT_MARKERS = 0xC0, 0xC1, 0xC2
_PROGRESSIVE_MARKERS = 0xC2, 0xCA
_FIRST_ARITHMETIC_MARKER = 0xC9
_MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xd7\xd9-\xfe]")

_EXIF_PREFIX = b"Exif\0\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
# A sector that was never written.
_ZERO_RUN = bytes(512)
# Any bytes but 0x00, which libjpeg substitutes for missing data, and 0xFF, which starts a marker.
_PROBE_DATA = b"\x5a\xa7" * 64


class _Segment(NamedTuple):
    """A marker's second byte, its payload, and the offsets at which both start and stop."""

    marker: int
    payload: bytes
    start: int
    stop: int


class _Scan(NamedTuple):
    """A scan's header, the offsets of its data, and the restart marker that would come next."""

    header: bytes
    start: int
    stop: int
    next_restart: int


def read_jpeg(content: bytes) -> tuple[np.ndarray, int]:
    """Return the stored pixels, uint8 or uint16 of shape (h, w[, 3]), and the orientation.

    Raises:
        ValueError: If compressed data is missing.
    """
    segments = _parse_segments(content)
    header = _parse_header(segments)
    check_pixel_count(header.height * header.width)
    frame = _find_frame(segments)
    scans = _list_scans(segments, len(content))
    _check_scans(scans, frame)
    is_cmyk = frame.payload[5] == 4
    decode = _decode_cmyk if is_cmyk else imagecodecs.jpeg8_decode
    pixels = decode(content)

    has_end_marker = segments[-1].marker == _END_OF_IMAGE
    # An arithmetic encoder may omit trailing zeros, so a probe would change a valid image.
    if frame.marker >= _FIRST_ARITHMETIC_MARKER:
        if not has_end_marker:
            raise ValueError("the end marker is missing")
        return pixels, header.orientation
    # A single scan is complete unless the last pixel is mid-gray.
    mid_gray = 1 << (frame.payload[0] - 1)
    has_single_scan = len(scans) == 1 and has_end_marker and not is_cmyk
    needs_probe = not has_single_scan or (pixels[-1, -1] == mid_gray).all()
    if len(scans) == 1 and frame.marker in _HUFFMAN_DCT_MARKERS:
        zero_run_stop = _find_zero_run(content, segments, scans[0])
        if zero_run_stop is not None:
            scans = [scans[0]._replace(stop=zero_run_stop)]
            needs_probe = True
    if needs_probe and not np.array_equal(decode(_insert_probes(content, scans)), pixels):
        raise ValueError("part of the compressed data is missing")
    return pixels, header.orientation


def read_jpeg_header(content: bytes) -> Header:
    """Return the size and the orientation without decoding the pixels."""
    return _parse_header(_parse_segments(content))


def _decode_cmyk(content: bytes) -> np.ndarray:
    """Return RGB pixels. Pillow knows Adobe's inverted CMYK."""
    return np.asarray(JpegImagePlugin.JpegImageFile(io.BytesIO(content)).convert("RGB"))


def _parse_segments(content: bytes) -> list[_Segment]:
    """Return the segments of the file's first image, including its restart markers."""
    segments = []
    offset = 0
    while match := _MARKER_PATTERN.search(content, offset):
        offset = match.end()
        marker = content[offset - 1]
        payload = b""
        if marker not in _RESTART_MARKERS and marker != _END_OF_IMAGE:
            length = int.from_bytes(content[offset : offset + 2])
            payload = content[offset + 2 : offset + length]
            offset += length
        segments.append(_Segment(marker, payload, match.start(), offset))
        if marker == _END_OF_IMAGE:
            break
    return segments


def _find_frame(segments: list[_Segment]) -> _Segment:
    for segment in segments:
        if segment.marker in _FRAME_MARKERS:
            return segment
    raise ValueError("the frame header is missing")


def _parse_header(segments: list[_Segment]) -> Header:
    height, width = struct.unpack_from(">HH", _find_frame(segments).payload, 1)
    metadata: dict[str, bytes] = {}
    for marker, payload, _, _ in segments:
        if marker == _APP1 and payload.startswith(_EXIF_PREFIX):
            metadata["exif"] = metadata.get("exif", b"") + payload.removeprefix(_EXIF_PREFIX)
        elif marker == _APP1 and payload.startswith(_XMP_PREFIX):
            metadata["xmp"] = payload
    return Header(height, width, parse_orientation(metadata))


def _list_scans(segments: list[_Segment], file_size: int) -> list[_Scan]:
    """Return the scans. Raise if a restart marker is out of sequence."""
    scans = []
    for index, segment in enumerate(segments):
        if segment.marker != _START_OF_SCAN:
            continue
        stop = file_size
        restart_markers = cycle(_RESTART_MARKERS)
        for following in islice(segments, index + 1, None):
            if following.marker not in _RESTART_MARKERS:
                stop = following.start
                break
            if following.marker != next(restart_markers):
                raise ValueError("a restart interval is missing")
        scans.append(_Scan(segment.payload, segment.stop, stop, next(restart_markers)))
    return scans


def _check_scans(scans: list[_Scan], frame: _Segment) -> None:
    """Raise unless each component has a scan that completes its last coefficient."""
    incomplete_components = set(frame.payload[6::3])
    for scan in scans:
        _, last_coefficient, approximation = scan.header[-3:]
        is_final = last_coefficient == 63 and approximation & 0x0F == 0
        if is_final or frame.marker not in _PROGRESSIVE_MARKERS:
            incomplete_components -= set(scan.header[1:-3:2])
    if incomplete_components:
        raise ValueError("a scan is missing")


def _insert_probes(content: bytes, scans: list[_Scan]) -> bytes:
    """Append extra data to each scan. A decoder reads it only if that scan is incomplete."""
    pieces = []
    offset = 0
    for scan in scans:
        restart_marker = bytes([0xFF, scan.next_restart])
        pieces += [content[offset : scan.stop], _PROBE_DATA, restart_marker, _PROBE_DATA]
        offset = scan.stop
    return b"".join([*pieces, bytes([0xFF, _END_OF_IMAGE])])


def _find_zero_run(content: bytes, segments: list[_Segment], scan: _Scan) -> int | None:
    """Return the offset after the first run of zeros in `scan` that cannot be image data."""
    start = content.find(_ZERO_RUN, scan.start, scan.stop)
    if start < 0:
        return None
    # Zero bits repeat each table's first symbol. If that ends the block, they encode a flat area.
    ac_table_id = 0x10 | (scan.header[2] & 0x0F)
    if _parse_first_symbols(segments).get(ac_table_id) == b"\0":
        return None
    return start + len(_ZERO_RUN)


def _parse_first_symbols(segments: list[_Segment]) -> dict[int, bytes]:
    """Return the symbol with the shortest code in each Huffman table, by the table's identifier."""
    first_symbols = {}
    for marker, payload, _, _ in segments:
        # A table has an identifier, the counts of codes of 1 to 16 bits, and the symbols.
        while marker == _HUFFMAN_TABLES and payload:
            first_symbols[payload[0]] = payload[17:18]
            payload = payload[17 + sum(payload[1:17]) :]
    return first_symbols
