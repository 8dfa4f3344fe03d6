"""Resolving whatever a caller passes as `images`, once, into an `ImageSource`."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from gpuad.backend import Array, take_rows, to_numpy
from gpuad.errors import DataError, UsageError
from gpuad.io.arrays import as_batch, as_image, is_pixel_array
from gpuad.io.directory_labels import select_normal_files
from gpuad.io.discovery import require_images
from gpuad.io.items import ImageItem, copy_item


class SupportsDLPack(Protocol):
    """A NumPy or CuPy array, or a torch tensor."""

    def __dlpack__(self, /, *args: Any, **kwargs: Any) -> Any: ...


type ImageLike = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | SupportsDLPack
)
#: A directory, a file, encoded bytes, a PIL image or an array; a list or a generator of those; or
#: one array of shape (n, h, w[, c]).
type Images = ImageLike | Iterable[ImageLike]

_ENCODED_TYPES = bytes | bytearray | memoryview
_SINGLE_IMAGE_TYPES: Any = str | os.PathLike | Image.Image | _ENCODED_TYPES


@dataclass(frozen=True)
class ImageSource:
    """A sequence of images, with directories expanded and arrays in (h, w, c) RGB order.

    Attributes:
        items: The images. An iterator, as from a camera, is consumed no further than needed.
        array: The same images as one (n, h, w, c) array on any device, if they were given so.
        count: The number of images, or None for an iterator.
    """

    items: Iterable[ImageItem]
    count: int | None
    array: Array | None = None

    @classmethod
    def from_items(cls, items: Sequence[ImageItem]) -> "ImageSource":
        """Return the source of images that need no further resolving."""
        return cls(items, len(items))

    @classmethod
    def from_array(cls, array: Array) -> "ImageSource":
        """Return the source of an (n, h, w, c) array."""
        return cls(_ArrayRows(array), array.shape[0], array)

    @property
    def is_stream(self) -> bool:
        """Whether the images arrive one by one."""
        return self.count is None

    def list_paths(self) -> list[Path]:
        """Return the files that are known before any image is read."""
        if self.is_stream or self.array is not None:
            return []
        return [item for item in self.items if isinstance(item, Path)]

    def select(self, indices: np.ndarray) -> "ImageSource":
        """Return the images at `indices`."""
        if self.array is not None:
            return self.from_array(take_rows(self.array, indices))
        items = list(self.items)
        return self.from_items([items[index] for index in indices])


@dataclass(frozen=True)
class _ArrayRows:
    """An array's images on the host. It is downloaded only if they are requested."""

    array: Array

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(to_numpy(self.array))


def resolve_images(
    images: Images, *, bgr: bool = False, source_channels: int | None = None
) -> ImageSource:
    """Return the source of images to score. A generator stays a stream.

    Args:
        images: What the caller passed.
        bgr: Whether arrays have their channels in BGR order.
        source_channels: Helps to tell an array's axes apart; see `as_batch`.
    """
    if is_pixel_array(images):
        return ImageSource.from_array(as_batch(images, bgr, source_channels))
    entries = _as_iterable(images)
    items = _expand_directories(_normalize_items(entries, bgr))
    if isinstance(entries, Collection):
        return ImageSource.from_items(list(items))
    return ImageSource(items, None)


def resolve_training_images(
    images: Images, *, bgr: bool = False, source_channels: int | None = None, normal_only: bool
) -> ImageSource:
    """Return the source of images to learn from, which is never a stream.

    With `normal_only`, directories whose names suggest defects are left out.
    """
    if is_pixel_array(images):
        return ImageSource.from_array(as_batch(images, bgr, source_channels))
    entries = _normalize_items(_as_iterable(images), bgr)
    if not normal_only:
        return ImageSource.from_items(list(_expand_directories(entries)))
    items: list[ImageItem] = []
    for is_path, group in groupby(entries, lambda entry: isinstance(entry, Path)):
        members = list(group)
        items += select_normal_files(members) if is_path else members
    return ImageSource.from_items(items)


def _as_iterable(images: Any) -> Iterable[Any]:
    if isinstance(images, _SINGLE_IMAGE_TYPES):
        return [images]
    if not isinstance(images, Iterable):
        raise UsageError(
            f"images must be a directory, a file, a list or an array; got {type(images).__name__}."
        )
    return images


def _normalize_items(entries: Iterable[Any], bgr: bool) -> Iterator[ImageItem]:
    is_stream = not isinstance(entries, Collection)
    for entry in entries:
        if isinstance(entry, str | os.PathLike):
            item: ImageItem = Path(entry)
        elif isinstance(entry, _ENCODED_TYPES):
            item = bytes(entry)
        elif is_pixel_array(entry):
            item = as_image(entry, bgr)
        elif isinstance(entry, Image.Image | DataError):
            item = entry
        else:
            raise UsageError(
                "Each image must be a path, bytes, a PIL image or an array; got "
                f"{type(entry).__name__}."
            )
        yield copy_item(item) if is_stream else item


def _expand_directories(items: Iterable[ImageItem]) -> Iterator[ImageItem]:
    for item in items:
        if isinstance(item, Path) and item.is_dir():
            yield from require_images(item)
        else:
            yield item
