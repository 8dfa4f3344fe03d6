"""Decoding a category's images once, for the workflows that reuse them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import NamedTuple

from gpuad.datasets.layouts import Category
from gpuad.errors import ImageError
from gpuad.io.batches import ImageBatch
from gpuad.io.cache import enable_cache
from gpuad.io.items import read_source_shape
from gpuad.io.prefetch import prefetch_map
from gpuad.io.reading import list_unreadable, read_all
from gpuad.io.shared_decodes import share_decodes
from gpuad.io.sources import ImageSource
from gpuad.io.training_images import read_training_images
from gpuad.preprocessing.config import PreprocessingConfig


class CategoryImages(NamedTuple):
    """A category's decoded images. Both batches use the preprocessor that `train` determined."""

    train: ImageBatch
    test: ImageBatch


@enable_cache()
def load_category(
    category: Category,
    config: PreprocessingConfig,
    remaining_categories: Sequence[Category] = (),
    *,
    lazy: bool = False,
    cancel_event: Event | None = None,
) -> CategoryImages:
    """Decode a category's training and test images, through the disk cache.

    Args:
        category: The category to decode.
        config: The input size and the other preprocessing parameters.
        remaining_categories: Categories whose unreadable files an `ImageError` also lists.
        lazy: Whether a large set of images stays on disk, as `LazyPixels`.
        cancel_event: An event that another thread sets to stop the decoding.

    Raises:
        ImageError: An image is unusable. The error lists all such files.
        concurrent.futures.CancelledError: `cancel_event` was set.
    """

    def create_source(paths: list[Path]) -> ImageSource:
        if cancel_event is None:
            return ImageSource.from_items(paths)
        return ImageSource(_CancellablePaths(paths, cancel_event), len(paths))

    try:
        train = read_training_images(create_source(category.train), config, lazy=lazy)
        test_source = create_source(category.test)
        check_color = not config.grayscale
        test = read_all(test_source, train.preprocessor, lazy=lazy, check_color=check_color)
    except ImageError as error:
        unchecked_paths = list(category.test)
        for remaining_category in remaining_categories:
            unchecked_paths += remaining_category.train + remaining_category.test
        problems = error.problems + list_unreadable(create_source(unchecked_paths))
        raise ImageError(list(dict.fromkeys(problems))) from None
    return CategoryImages(train, test)


def share_category_decodes(
    category: Category, configs: Sequence[PreprocessingConfig]
) -> AbstractContextManager[None]:
    """Return a context within which each file is decoded once for all `configs` without an ROI."""
    uncropped_configs = [config for config in configs if config.roi is None]
    if len(uncropped_configs) < 2:
        return nullcontext()
    shapes = list(filter(None, prefetch_map(read_source_shape, category.train, ahead=256)))
    if not shapes:
        return nullcontext()
    input_formats = {
        (config.compute_shape(shapes, None), bool(config.grayscale)) for config in uncropped_configs
    }
    return share_decodes(input_formats)


@dataclass(frozen=True)
class _CancellablePaths:
    """Paths whose iteration raises `CancelledError` once `cancel_event` is set."""

    paths: list[Path]
    cancel_event: Event

    def __iter__(self) -> Iterator[Path]:
        for path in self.paths:
            if self.cancel_event.is_set():
                raise CancelledError
            yield path
