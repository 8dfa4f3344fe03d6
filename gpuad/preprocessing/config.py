"""The preprocessing parameters. With the training images' shapes, they fix a `PreProcessor`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpuad import param_validation
from gpuad.errors import UsageError
from gpuad.interfaces import Shape
from gpuad.preprocessing.intensity import IntensityScaler
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.preprocessing.roi import RegionOfInterest

#: The side of a square of the same area, or a height and width as a pair or as "HxW".
Size = int | tuple[int, int] | str

MAX_SIDE = 8192
#: The width in input pixels from which a defect is detected.
MIN_DETECTABLE_WIDTH = 4
_SIDE = param_validation.make_integer_constraint(1, MAX_SIDE)


def parse_fixed_shape(size: object) -> Shape | None:
    """Return (height, width) if `size` is a pair or "HxW", and else None."""
    if isinstance(size, str) and (match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size)):
        size = int(match[1]), int(match[2])
    if isinstance(size, tuple | list) and len(size) == 2 and all(map(_SIDE.accepts, size)):
        return int(size[0]), int(size[1])
    return None


SIZE = _SIDE | param_validation.Constraint(
    "two, as HxW", lambda size: parse_fixed_shape(size) is not None
)


def compute_input_shape(size: Any, aspect_ratio: float) -> Shape:
    """Return about `size` x `size` pixels at that width over height, unless `size` is a shape."""
    if shape := parse_fixed_shape(size):
        return shape
    stretch = math.sqrt(aspect_ratio)
    return max(round(int(size) / stretch), 1), max(round(int(size) * stretch), 1)


@dataclass(frozen=True)
class PreprocessingConfig:
    """The detector's parameters of the same names."""

    size: Size
    grayscale: bool = False
    roi: Any = None
    smallest_defect: float | None = None

    def compute_shape(self, source_shapes: Sequence[Shape], roi: RegionOfInterest | None) -> Shape:
        """Return the input shape: `size`, or larger if `smallest_defect` requires it."""
        shapes = _get_inspected_shapes(source_shapes, roi)
        aspect_ratios = sorted(width / height for height, width in shapes)
        shape = compute_input_shape(self.size, aspect_ratios[len(shapes) // 2] if shapes else 1.0)
        if not self.smallest_defect:
            return shape
        if not shapes:
            raise UsageError("smallest_defect needs a photo, to know their size. Give one.")
        defect_width = self.smallest_defect * _compute_scale(shape, shapes)
        enlargement = max(MIN_DETECTABLE_WIDTH / defect_width, 1)
        height, width = (round(enlargement * side) for side in shape)
        if enlargement > 1 and max(height, width) > MAX_SIDE:
            raise UsageError(
                f"smallest_defect={self.smallest_defect:g} needs a working size of {height} x "
                f"{width}, and the limit is {MAX_SIDE} a side. Raise it, or set a smaller roi."
            )
        return height, width

    def build_preprocessor(
        self,
        source_shapes: Sequence[Shape],
        roi: RegionOfInterest | None,
        channel_count: int,
        intensity: IntensityScaler,
    ) -> PreProcessor:
        """Return the preprocessor for training images of those shapes and that channel count."""
        shape = self.compute_shape(source_shapes, roi)
        aspect_ratios = set()
        if not roi and not parse_fixed_shape(self.size):  # A roi checks shapes itself.
            aspect_ratios = {float(f"{width / height:.3g}") for height, width in source_shapes}
        min_defect_size = None
        if self.smallest_defect:
            scale = _compute_scale(shape, _get_inspected_shapes(source_shapes, roi))
            min_defect_size = self.smallest_defect * scale
        largest_shape = max(source_shapes, key=math.prod, default=None)
        return PreProcessor(
            *shape,
            channels=1 if self.grayscale or channel_count < 3 else 3,
            aspect_ratios=tuple(sorted(aspect_ratios)),
            intensity=intensity,
            source_shape=roi.source_shape if roi else largest_shape,
            roi=roi,
            min_defect_size=min_defect_size,
        )


def _get_inspected_shapes(
    source_shapes: Sequence[Shape], roi: RegionOfInterest | None
) -> Sequence[Shape]:
    return [(roi.box[3], roi.box[2])] if roi else source_shapes


def _compute_scale(shape: Shape, source_shapes: Sequence[Shape]) -> float:
    """Return input pixels per pixel of the largest source image."""
    return math.sqrt(math.prod(shape) / max(map(math.prod, source_shapes)))
