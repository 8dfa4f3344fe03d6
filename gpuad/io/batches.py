"""A batch of samples: the input pixels, and the source images that they came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from gpuad.backend import Array
from gpuad.errors import ImageError
from gpuad.interfaces import Shape
from gpuad.io.items import ImageItem
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.preprocessing.sample_transform import SampleTransform


class SourceImage(NamedTuple):
    """One image as the caller gave it.

    Attributes:
        item: The image, or None for a row of an array that needed no decoding.
        shape: The upright image's height and width; None after an error or before decoding.
        error: Why it yields no sample, or "".
        original: Its decoded pixels at full size, if those were requested.
        has_color: Whether it has color that its gray sample lacks, if that was checked.
    """

    item: ImageItem
    shape: Shape | None
    error: str = ""
    original: np.ndarray | None = None
    has_color: bool = False

    @property
    def path(self) -> Path | None:
        """The image's file, or None if it is in memory."""
        return self.item if isinstance(self.item, Path) else None


class Sample(NamedTuple):
    """One model input: its source's index in `ImageBatch.images`, and the way back to it."""

    image_index: int
    transform: SampleTransform


@dataclass(frozen=True)
class ImageBatch:
    """Preprocessed samples, and every source image, including those that failed.

    Attributes:
        preprocessor: What produced the pixels.
        pixels: Shape (len(samples), h, w, c), on the host or on a device.
        samples: An entry for each row of `pixels`.
        images: An entry for each source image.
    """

    preprocessor: PreProcessor
    pixels: Array
    samples: Sequence[Sample]
    images: Sequence[SourceImage]

    @classmethod
    def from_images(
        cls, preprocessor: PreProcessor, pixels: Array, images: Sequence[SourceImage]
    ) -> Self:
        """Return the batch in which each image without an error yields one sample."""
        shapes = {
            index: image.shape or preprocessor.source_shape or preprocessor.shape
            for index, image in enumerate(images)
            if not image.error
        }
        transforms = {shape: preprocessor.get_transform(shape) for shape in set(shapes.values())}
        samples = [Sample(index, transforms[shape]) for index, shape in shapes.items()]
        return cls(preprocessor, pixels, samples, images)

    def raise_on_error(self) -> Self:
        """Return this batch, or raise an error that names every image that failed."""
        raise_image_errors(image.error for image in self.images)
        return self


def raise_image_errors(errors: Iterable[str]) -> None:
    """Raise an `ImageError` with those of `errors` that are not empty, if any."""
    if messages := [error for error in errors if error]:
        raise ImageError(messages)
