"""Decoding a source into batches, on threads. An image that fails does not affect the others."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from gpuad.backend import Array, get_backend
from gpuad.batching import get_batch_slices
from gpuad.errors import DataError, ImageError
from gpuad.interfaces import Shape
from gpuad.io.arrays import is_uint8
from gpuad.io.batches import ImageBatch, SourceImage
from gpuad.io.cache import get_read_cache
from gpuad.io.decoding import DecodedImage
from gpuad.io.items import ImageItem, decode_item, get_source_name, replace_invalid_pixels
from gpuad.io.prefetch import get_decoder_count, prefetch_map
from gpuad.io.shared_decodes import shared_decodes
from gpuad.io.sources import ImageSource
from gpuad.preprocessing.intensity import IntensityScaler
from gpuad.preprocessing.invalid_pixels import InvalidPixels
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.preprocessing.roi import RegionOfInterest
from gpuad.progress import log, track_progress
from gpuad.quality.color import has_color

_MAX_RESIDENT_BYTES = 256 << 20
_DEFAULT_PREFETCH_COUNT = 64


class DecodeResult(NamedTuple):
    """An item, and its decoded image or the reason why there is none."""

    item: ImageItem
    decoded: DecodedImage | DataError


class _ColorDecodeResult(DecodeResult):
    """The result for an image that lost visible color in its conversion to gray."""


class Decoder:
    """Decodes, crops and resizes items on the host. It uses the cache that is active at creation.

    With `color_check_intensity`, the scale of the pixels, it marks the images that have color.
    """

    def __init__(
        self,
        shape: Shape,
        grayscale: bool,
        roi: RegionOfInterest | None = None,
        keep_originals: bool = False,
        color_check_intensity: IntensityScaler | None = None,
        invalid_pixels: InvalidPixels | None = None,
    ) -> None:
        self._shape = shape
        self._grayscale = grayscale
        self._roi = roi
        self._keep_originals = keep_originals
        self._color_check_intensity = color_check_intensity
        self._invalid_pixels = invalid_pixels
        self._cache = shared_decodes.get() or get_read_cache()

    def decode(self, item: ImageItem) -> DecodeResult:
        """Decode one item. This is thread-safe."""
        try:
            if not (self._roi or self._keep_originals or self._invalid_pixels):
                return self._resize(item)
            valid_item = replace_invalid_pixels(item, self._invalid_pixels)
            original, source_shape, _ = decode_item(valid_item, None, grayscale=False)
            cropped = original
            if self._roi:
                cropped = self._roi.crop(original[None], get_backend("cpu"))[0]
            result = self._resize(cropped)
        except DataError as error:
            # A new error, since the traceback would keep the image in memory.
            return DecodeResult(item, DataError(str(error)))
        kept = original if self._keep_originals else None
        assert isinstance(result.decoded, DecodedImage)
        decoded = result.decoded._replace(size=source_shape, original=kept)
        return result._replace(item=item, decoded=decoded)

    def _resize(self, item: ImageItem) -> DecodeResult:
        decode = partial(decode_item, item, self._shape, cache=self._cache)
        if self._color_check_intensity is None:
            return DecodeResult(item, decode(self._grayscale))
        decoded = decode(grayscale=False)
        first_channel = decoded.pixels[..., :1]
        if decoded.pixels.shape[2] == 1 or (decoded.pixels == first_channel).all():
            return DecodeResult(item, decoded._replace(pixels=first_channel))
        # Converting to gray after the resize would round differently, and so change the score.
        gray = decode(grayscale=True)
        if has_color(self._color_check_intensity.apply(decoded.pixels)):
            return _ColorDecodeResult(item, gray)
        return DecodeResult(item, gray)

    def decode_all(
        self, source: ImageSource, ahead: int = _DEFAULT_PREFETCH_COUNT
    ) -> Iterator[DecodeResult]:
        """Decode a source in order, on threads, at most `ahead` images ahead of the caller."""
        results = prefetch_map(self.decode, source.items, 0 if source.count == 1 else ahead)
        return track_reading(results, source)


def create_decoder(
    preprocessor: PreProcessor, keep_originals: bool = False, check_color: bool = False
) -> Decoder:
    """Return the decoder for a fitted preprocessor."""
    grayscale = preprocessor.channels == 1
    intensity = preprocessor.intensity if check_color and grayscale else None
    return Decoder(
        preprocessor.shape,
        grayscale,
        preprocessor.roi,
        keep_originals,
        intensity,
        preprocessor.invalid_pixels,
    )


def track_reading[T](results: Iterable[T], source: ImageSource) -> Iterator[T]:
    """Yield a result for each image of `source`, with a progress bar unless it is a stream."""
    if source.count is None:
        return iter(results)
    return iter(track_progress(results, "reading", source.count))


@dataclass(frozen=True)
class LazyPixels:
    """An (n, h, w, c) array that is too large to hold. Indexing it decodes the requested images."""

    preprocessor: PreProcessor
    source: ImageSource

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.source.count or 0, *self.preprocessor.image_shape

    def __getitem__(self, key: tuple[slice | np.ndarray, EllipsisType]) -> Array:
        indices = np.arange(self.shape[0])[key[0]]
        try:
            return read_all(self.source.select(indices), self.preprocessor).pixels
        except ImageError:  # Name every bad file, not only those of this batch.
            batches = read_batches(self.source, self.preprocessor, _DEFAULT_PREFETCH_COUNT)
            errors = [image.error for batch in batches for image in batch.images if image.error]
            raise ImageError(errors) from None


def plan_batches(
    source: ImageSource, batch_size: int, low_latency: bool, keep_originals: bool
) -> tuple[int, int]:
    """Return the batch size, and the number of images to decode ahead.

    With `low_latency`, each frame of a stream is a batch, and none is taken before it is needed.
    """
    if low_latency and source.is_stream:
        return 1, 0
    if keep_originals or source.is_stream:  # Each such image is held at its full size.
        batch_size = min(batch_size, 4 * get_decoder_count())
    return batch_size, batch_size


def read_batches(
    source: ImageSource,
    preprocessor: PreProcessor,
    batch_size: int,
    *,
    low_latency: bool = False,
    keep_originals: bool = False,
    check_color: bool = False,
) -> Iterator[ImageBatch]:
    """Yield host batches, decoding one ahead of the caller. No images give one empty batch.

    With `check_color`, each image of a gray model is marked if it has color.
    """
    if not keep_originals and _is_preprocessed(source, preprocessor):
        yield from split_batch(read_all(source, preprocessor), batch_size)
        return
    batch_size, ahead = plan_batches(source, batch_size, low_latency, keep_originals)
    results = create_decoder(preprocessor, keep_originals, check_color).decode_all(source, ahead)
    for start in count(0, batch_size):
        batch_results = list(islice(results, batch_size))
        if start and not batch_results:
            return
        yield assemble_batch(batch_results, preprocessor, count(start))


def split_batch(
    batch: ImageBatch, batch_size: int, check_color: bool = False
) -> Iterator[ImageBatch]:
    """Yield what `read_all` returned in smaller batches. `check_color` applies to lazy pixels."""
    if isinstance(batch.pixels, LazyPixels):
        source = batch.pixels.source
        yield from read_batches(source, batch.preprocessor, batch_size, check_color=check_color)
    elif len(batch.images) <= batch_size:
        yield batch
    else:
        for rows in get_batch_slices(len(batch.images), batch_size):
            pixels = batch.pixels[rows, ...]
            yield ImageBatch.from_images(batch.preprocessor, pixels, batch.images[rows])


def read_all(
    source: ImageSource,
    preprocessor: PreProcessor,
    *,
    lazy: bool = False,
    check_color: bool = False,
) -> ImageBatch:
    """Return all images as one batch, or raise an error that names every one that fails.

    With `lazy`, the pixels of a large source are `LazyPixels`. `check_color` is as in
    `read_batches`.
    """
    if lazy and is_too_large(source, preprocessor.shape):
        images = [SourceImage(item, None) for item in source.items]
        return ImageBatch.from_images(preprocessor, LazyPixels(preprocessor, source), images)
    if _is_preprocessed(source, preprocessor):
        images = [SourceImage(None, preprocessor.shape)] * (source.count or 0)
        return ImageBatch.from_images(preprocessor, source.array, images)
    results = list(create_decoder(preprocessor, check_color=check_color).decode_all(source))
    return assemble_batch(results, preprocessor, count()).raise_on_error()


def list_unreadable(source: ImageSource) -> list[str]:
    """Return an error message for each image that cannot be decoded."""
    results = Decoder((1, 1), grayscale=True).decode_all(source)
    return [
        f"{get_source_name(item, index)}: {decoded}."
        for index, (item, decoded) in enumerate(results)
        if isinstance(decoded, DataError)
    ]


def is_too_large(source: ImageSource, shape: Shape) -> bool:
    """Return whether the source's images should stay on disk, at that input shape."""
    return source.array is None and (source.count or 0) * 3 * math.prod(shape) > _MAX_RESIDENT_BYTES


def assemble_batch(
    results: list[DecodeResult], preprocessor: PreProcessor, indices: Iterator[int]
) -> ImageBatch:
    """Check and scale decoded images. `results` is emptied, so that the pixels are held once.

    `indices` yields each image's position in its source, which names it in messages.
    """
    is_high_depth = any(
        isinstance(decoded, DecodedImage) and decoded.pixels.dtype != np.uint8
        for _, decoded in results
    )
    dtype = np.float32 if is_high_depth else np.uint8
    pixels = np.empty((len(results), *preprocessor.image_shape), dtype)
    images = []
    gray_names = []
    sample_count = 0
    results.reverse()
    while results:
        is_color = isinstance(results[-1], _ColorDecodeResult)
        item, decoded = results.pop()
        name = get_source_name(item, next(indices))
        try:
            if isinstance(decoded, DataError):
                raise decoded
            preprocessor.check_shape(decoded.size)
            channels = decoded.pixels[..., : preprocessor.channels]
            pixels[sample_count] = preprocessor.intensity.apply(channels)
        except DataError as error:
            images.append(SourceImage(item, None, f"{name}: {error}."))
            continue
        sample_count += 1
        images.append(
            SourceImage(item, decoded.size, original=decoded.original, has_color=is_color)
        )
        if decoded.pixels.shape[2] < preprocessor.channels:
            gray_names.append(name)
    _warn_about_gray_images(gray_names)
    return ImageBatch.from_images(preprocessor, pixels[:sample_count], images)


def _warn_about_gray_images(names: Sequence[str]) -> None:
    if names:
        log.warning(
            "%s%s: grey, where the model sees colour. Set grayscale=true to ignore colour.",
            names[0],
            f" and {len(names) - 1} more" if len(names) > 1 else "",
        )


def _is_preprocessed(source: ImageSource, preprocessor: PreProcessor) -> bool:
    """Return whether the source is an array that already holds input pixels."""
    return (
        source.array is not None
        and tuple(source.array.shape[1:]) == preprocessor.image_shape
        and not preprocessor.roi
        and "uint8" in preprocessor.intensity.white_levels
        and is_uint8(source.array)
    )
