"""The region of interest: the part of each image that is inspected."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from PIL import Image

from gpuad.backend import Array, Backend
from gpuad.errors import DataError
from gpuad.interfaces import Box, Shape, register_serializable

# An image of another size counts as a resized one if its log aspect ratio differs by less.
_MAX_ASPECT_DIFFERENCE = 0.01
# The fill color is the mean of a grid of about this many pixels a side.
_FILL_SAMPLE_SIDE = 256


@register_serializable("roi")
@dataclass(frozen=True)
class RegionOfInterest:
    """A box, and optionally a mask within it.

    Attributes:
        source_shape: The shape of the images that `box` refers to.
        box: The bounding box of the region.
        packed_mask: With a mask, its "bits" within the box, packed along each row.
    """

    source_shape: Shape
    box: Box
    packed_mask: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "RegionOfInterest":
        """Return the region of a boolean mask that is not empty."""
        box = get_bounding_box(mask)
        x, y, width, height = box
        cropped = mask[y : y + height, x : x + width]
        return cls(mask.shape, box, {} if cropped.all() else {"bits": np.packbits(cropped, axis=1)})

    @cached_property
    def _mask(self) -> np.ndarray:
        return np.unpackbits(self.packed_mask["bits"], axis=1, count=self.box[2]).view(bool)

    def get_mask(self, shape: Shape) -> np.ndarray | None:
        """Return the mask of the box, resized to `shape`; None if the whole box counts."""
        if not self.packed_mask:
            return None
        if shape == self._mask.shape:
            return self._mask
        return np.asarray(Image.fromarray(self._mask).resize(shape[::-1], Image.Resampling.NEAREST))

    def get_source_box(self, source_shape: Shape) -> Box:
        """Return the box, scaled to an image of that shape."""
        x, y, width, height = self.box
        y_scale = source_shape[0] / self.source_shape[0]
        x_scale = source_shape[1] / self.source_shape[1]
        return (
            int(x * x_scale),
            int(y * y_scale),
            max(int(width * x_scale), 1),
            max(int(height * y_scale), 1),
        )

    def check_shape(self, source_shape: Shape) -> None:
        """Raise if an image of that shape has another aspect ratio than the region's images."""
        height, width = source_shape
        expected_height, expected_width = self.source_shape
        if (
            abs(math.log(height / width * expected_width / expected_height))
            > _MAX_ASPECT_DIFFERENCE
        ):
            raise DataError(
                f"it is {width} wide and {height} high, but the roi is for photos that are "
                f"{expected_width} wide and {expected_height} high. Turn or crop it to match"
            )

    def crop(self, frames: Array, backend: Backend) -> Array:
        """Return the box of (n, h, w, c) frames.

        Pixels outside the mask get the mean color of those inside, so a blank frame stays blank.
        """
        xp = backend.xp
        source_shape = frames.shape[1], frames.shape[2]
        self.check_shape(source_shape)
        x, y, width, height = self.get_source_box(source_shape)
        cropped = frames[:, y : y + height, x : x + width, :]
        host_mask = self.get_mask((height, width))
        if host_mask is None:
            return cropped
        # Only the stored mask is the same object on every call.
        upload = backend.upload_constant if host_mask is self._mask else backend.asarray
        mask = upload(host_mask)[..., None]
        step = max(math.isqrt(self.box[2] * self.box[3]) // _FILL_SAMPLE_SIDE, 1)
        sample = xp.astype(cropped[:, ::step, ::step, :], xp.float32)
        sample = sample * xp.astype(mask[::step, ::step, :], xp.float32)
        # Summed by rows first, which keeps float32's rounding error small.
        total = xp.sum(xp.sum(sample, axis=2, keepdims=True), axis=1, keepdims=True)
        color = total / max(int(host_mask[::step, ::step].sum()), 1)
        if backend.is_device:  # Not every device selects among bytes.
            return xp.where(mask, xp.astype(cropped, xp.float32), xp.floor(color))
        return xp.where(mask, cropped, xp.astype(color, frames.dtype))

    def to_param(self) -> Box | np.ndarray:
        """Return the value of the `roi` parameter that gives this region."""
        if not self.packed_mask:
            return self.box
        x, y, width, height = self.box
        mask = np.zeros(self.source_shape, bool)
        mask[y : y + height, x : x + width] = self._mask
        return mask


def get_bounding_box(mask: np.ndarray) -> Box:
    """Return the bounding box of a mask that is not empty."""
    rows = np.flatnonzero(mask.any(axis=1)).tolist()
    columns = np.flatnonzero(mask.any(axis=0)).tolist()
    return columns[0], rows[0], columns[-1] + 1 - columns[0], rows[-1] + 1 - rows[0]
