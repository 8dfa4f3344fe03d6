"""What an image file says apart from its pixels: its kind, its size and its orientation."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from gpuad.errors import DataError

#: The count of leading bytes that identify a file's format.
SIGNATURE_BYTES = 256
_MAX_PIXEL_COUNT = 250_000_000

_VIDEO_CAUSE = "it is a video. Extract its frames as images, as with: ffmpeg -i VIDEO %06d.png"
# The first match applies: HEIF, AVIF and Canon's raw files share their container with MP4.
_CAUSES_BY_SIGNATURE = {
    rb"....ftypavi[fs]": "it is a damaged AVIF file. Copy or capture the image again",
    rb"....ftyp(hei|hev|mif|msf)": "the HEIC format is not supported. Save it as PNG or JPEG",
    rb"....ftypcrx|FUJIFILM|IIR[OS]|IIU\0": "raw files are not supported. Save it as PNG or TIFF",
    rb"....(ftyp|moov|mdat|wide)": _VIDEO_CAUSE,  # MP4, QuickTime
    rb"RIFF....AVI |\x1a\x45\xdf\xa3": _VIDEO_CAUSE,  # AVI, Matroska and WebM
    rb"\0\0\x01[\xb3\xba]|(....)?G.{187}(....)?G": _VIDEO_CAUSE,  # MPEG program, transport streams
    rb"\0\0\0\x01[\x09\x27\x40\x46\x67]": _VIDEO_CAUSE,  # H.264, H.265
    rb"\x30\x26\xb2\x75|FLV\x01|YUV4MPEG2": _VIDEO_CAUSE,  # WMV, Flash, Y4M
}


class Header(NamedTuple):
    """An image's size in pixels as stored, and its EXIF orientation from 1 to 8."""

    height: int
    width: int
    orientation: int

    @property
    def upright_shape(self) -> tuple[int, int]:
        """The (height, width) after the orientation is applied."""
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def check_pixel_count(pixel_count: int) -> None:
    """Raise `DataError` if an image of `pixel_count` pixels is too large to decode."""
    if pixel_count > _MAX_PIXEL_COUNT:
        raise DataError(
            f"it has more than {_MAX_PIXEL_COUNT // 10**6} megapixels. Crop or downscale it"
        )


def check_frame_count(frame_count: int) -> None:
    """Raise `DataError` for an animation."""
    if frame_count > 1:
        raise DataError(f"it has {frame_count} frames. Save each as a separate file")


def describe_unsupported_file(signature: bytes) -> str:
    """Return the cause and the remedy for an unidentified file that starts with `signature`."""
    for pattern, cause in _CAUSES_BY_SIGNATURE.items():
        if re.match(pattern, signature, re.DOTALL):
            return cause
    return (
        "it is damaged, or its format or bit depth is not supported. "
        "Save it again as a PNG, JPEG or TIFF file"
    )


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF or XMP orientation. Invalid metadata counts as upright, as in a viewer."""
    with suppress(Exception):  # Pillow's EXIF parser raises many exception types.
        return normalize_orientation(image.getexif().get(ExifTags.Base.Orientation))
    return 1


def parse_orientation(metadata: dict[str, Any]) -> int:
    """Return the orientation in `metadata`, which has the keys of Pillow's `Image.info`."""
    if not metadata:
        return 1
    image = Image.new("L", (1, 1))
    image.info.update(metadata.items())
    return read_orientation(image)


def normalize_orientation(value: Any) -> int:
    """Return an Orientation tag's `value` if it is from 1 to 8, and else 1."""
    return int(value) if value in range(1, 9) else 1
