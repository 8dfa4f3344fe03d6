"""The transform from a source image to a model's input pixels. The training images fix it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.errors import DataError
from gpuad.interfaces import Shape, register_serializable
from gpuad.preprocessing.intensity import IntensityScaler
from gpuad.preprocessing.invalid_pixels import InvalidPixels
from gpuad.preprocessing.roi import RegionOfInterest
from gpuad.preprocessing.sample_transform import SampleTransform
from gpuad.preprocessing.transforms import convert_frames, convert_high_depth_frames

# An image is stretched to the input shape, but by no more than this factor.
_MAX_STRETCH = 2.0
# A log aspect ratio below this counts as square, and so as neither portrait nor landscape.
_SQUARE_TOLERANCE = 0.1


@register_serializable("preprocessor")
@dataclass(frozen=True)
class PreProcessor:
    """The fitted preprocessing.

    Attributes:
        height: The input height in pixels.
        width: The input width in pixels.
        channels: 1 or 3.
        aspect_ratios: The training images' widths over heights. If empty, any shape is accepted.
        intensity: Scales pixel values to 0..255.
        source_shape: The shape of the largest training image.
        roi: The region of each image that is inspected.
        min_defect_size: The width of the smallest defect that matters, in input pixels.
        invalid_pixels: Replaces unmeasured pixels, if the training images have them.
    """

    height: int
    width: int
    channels: int
    aspect_ratios: tuple[float, ...]
    intensity: IntensityScaler
    source_shape: Shape | None = None
    roi: RegionOfInterest | None = None
    min_defect_size: float | None = None
    invalid_pixels: InvalidPixels | None = None

    @property
    def shape(self) -> Shape:
        """The input height and width."""
        return self.height, self.width

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The input height, width and channel count."""
        return self.height, self.width, self.channels

    @property
    def source_pixel_ratio(self) -> float | None:
        """The width of an input pixel, in pixels of the largest training image."""
        if self.source_shape is None:
            return None
        _, _, width, height = self.get_transform(self.source_shape).box
        return math.sqrt(width * height / math.prod(self.shape))

    @cached_property
    def roi_weights(self) -> np.ndarray | None:
        """The region's mask at the input size, as float32; None if there is no mask."""
        mask = self.roi.get_mask(self.shape) if self.roi else None
        return None if mask is None else mask.astype(np.float32)

    def check_shape(self, source_shape: Shape) -> None:
        """Raise if an image of that shape is rotated or much stretched against the training set."""
        if self.roi:
            self.roi.check_shape(source_shape)
        height, width = source_shape
        actual = math.log(width / height)

        def is_compatible(aspect_ratio: float) -> bool:
            expected = math.log(aspect_ratio)
            is_rotated = (
                expected * actual < 0 and min(abs(expected), abs(actual)) > _SQUARE_TOLERANCE
            )
            return not is_rotated and abs(expected - actual) <= math.log(_MAX_STRETCH)

        if self.aspect_ratios and not any(map(is_compatible, self.aspect_ratios)):
            limits = f"{min(self.aspect_ratios):.2f}", f"{max(self.aspect_ratios):.2f}"
            raise DataError(
                f"it is {width} wide and {height} high, but the training images' width is "
                f"{' to '.join(dict.fromkeys(limits))} times their height. Turn or crop it to "
                "match, or fit with size=HxW to stretch every image"
            )

    def get_transform(self, source_shape: Shape) -> SampleTransform:
        """Return the mapping from the input pixels back to an upright image of that shape."""
        if self.roi:
            return SampleTransform(source_shape, self.roi.get_source_box(source_shape), self.roi)
        return SampleTransform(source_shape, (0, 0, source_shape[1], source_shape[0]))

    def transform_frames(self, frames: Array, backend: Backend) -> Array:
        """Return the input pixels of uint8 (n, h, w, 1 or 3) frames, on any backend."""
        if self.roi:
            frames = self.roi.crop(frames, backend)
        return convert_frames(frames, self.image_shape, backend)

    def transform_high_depth_frames(
        self, frames: Array, dtype_name: str, white_level: float, backend: Backend
    ) -> Array:
        """Return the float32 input pixels of high-depth frames, on any backend.

        Args:
            frames: The samples as float32, shape (n, h, w, 1 or 3).
            dtype_name: Their original dtype, "uint16" or "float32".
            white_level: The sample value that maps to 255.
            backend: The backend that holds `frames`.
        """
        if self.invalid_pixels:
            frames = self.invalid_pixels.replace_in_frames(frames, backend)
        if self.roi:
            frames = self.roi.crop(frames, backend)
        pixels = convert_high_depth_frames(frames, dtype_name, self.image_shape, backend)
        return pixels * (255 / white_level)
