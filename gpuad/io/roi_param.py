"""The `roi` parameter: a box, or a mask given as a file, a PIL image or an array."""

import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpuad import param_validation
from gpuad.backend import is_array
from gpuad.errors import DataError, UsageError
from gpuad.interfaces import Box, Shape
from gpuad.io.decoding import read_alpha_channel
from gpuad.io.items import decode_item
from gpuad.preprocessing.roi import RegionOfInterest

_COORDINATE = param_validation.make_integer_constraint(-(10**9))
_BOX_PATTERN = re.compile(r"[(\[]?( *-?\d{1,9} *[,x]){3} *-?\d{1,9} *[)\]]?")


def parse_box(roi: object) -> Box | None:
    """Return a box from four integers or their text, or None if `roi` is anything else."""
    if isinstance(roi, str) and _BOX_PATTERN.fullmatch(roi):
        roi = [int(number) for number in re.findall(r"-?\d+", roi)]
    if isinstance(roi, tuple | list) and len(roi) == 4 and all(map(_COORDINATE.accepts, roi)):
        return int(roi[0]), int(roi[1]), int(roi[2]), int(roi[3])
    return None


def _is_roi(roi: Any) -> bool:
    if box := parse_box(roi):
        return min(box[:2]) >= 0 and min(box[2:]) > 0
    is_image = isinstance(roi, Image.Image) or (is_array(roi) and roi.ndim in (2, 3))
    return is_image or param_validation.PATH.accepts(roi)


ROI = param_validation.Constraint(
    "a mask image, or a box x,y,width,height that is not empty", _is_roi
)


def load_roi(roi: Any, source_shapes: Sequence[Shape]) -> RegionOfInterest | None:
    """Return the region that the parameter describes, for training images of those shapes."""
    if roi is None:
        return None
    box = parse_box(roi)
    if box is None:
        return RegionOfInterest.from_mask(_load_mask(roi, source_shapes))
    if not source_shapes:
        raise UsageError("A box as roi needs a photo to lie on. Give one, or give a mask.")
    height, width = source_shapes[0]
    if box[0] + box[2] > width or box[1] + box[3] > height:
        raise UsageError(
            f"roi {box} reaches outside the photos, which are {width} wide and {height} high. "
            "Give x, y, width and height in their pixels."
        )
    return RegionOfInterest(source_shapes[0], box)


def compute_roi_digest(roi: Any) -> str:
    """Return a short text that changes whenever the region does."""
    if box := parse_box(roi):
        return ",".join(map(str, box))
    region = RegionOfInterest.from_mask(_load_mask(roi, []))
    box_checksum = zlib.crc32(repr(region.box).encode())
    return f"{zlib.crc32(region.packed_mask.get('bits', b''), box_checksum):08x}"


def _load_mask(roi: Any, source_shapes: Sequence[Shape]) -> np.ndarray:
    """Return the bright, opaque pixels of a mask image."""
    is_path = isinstance(roi, str | os.PathLike)
    name = f"roi {roi}" if is_path else "roi"
    try:
        decoded = decode_item(Path(roi) if is_path else roi, None, grayscale=True)
    except DataError as error:
        raise DataError(f"{name}: {error}.") from error
    gray = decoded.pixels[:, :, 0].astype(np.float32)
    alpha = read_alpha_channel(Path(roi)) if is_path else None
    if alpha is not None:
        gray *= alpha
    mask = np.asarray(gray > gray.max() / 2)
    if source_shapes and mask.shape not in source_shapes:
        height, width = source_shapes[0]
        raise DataError(
            f"{name} is {mask.shape[1]} wide and {mask.shape[0]} high, but the photos are "
            f"{width} wide and {height} high. Draw it on one of them."
        )
    if not mask.any():
        raise DataError(f"{name} is empty. Paint the part to inspect white, on black.")
    return mask
