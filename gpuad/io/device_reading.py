"""Reading for a device: threads decode into pinned buffers, and the device resizes the batch.

That covers 8-bit frames of the training images' size, and frames that are on a device already.
Any other image is preprocessed on the host, as is a three-channel one whose color is checked.
"""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from gpuad.backend import (
    Array,
    Backend,
    get_array_backend_name,
    iterate_oom_attempts,
    take_rows,
    to_backend,
)
from gpuad.batching import get_batch_slices
from gpuad.errors import DataError
from gpuad.io.arrays import is_uint8
from gpuad.io.batches import ImageBatch, SourceImage
from gpuad.io.cache import get_read_cache
from gpuad.io.device_jpeg import DeviceJpegDecoder, is_device_decoding_enabled, read_plain_jpeg
from gpuad.io.items import ImageItem, decode_item
from gpuad.io.prefetch import prefetch_map
from gpuad.io.reading import (
    DecodeResult,
    assemble_batch,
    create_decoder,
    plan_batches,
    read_batches,
    track_reading,
)
from gpuad.io.sources import ImageSource
from gpuad.preprocessing.preprocessor import PreProcessor

# Resizing takes about this many bytes of device memory for each byte of the frames.
_RESIZE_BYTES_PER_BYTE = 16
_MAX_BUFFER_BYTES = 128 << 20


class _Slot(NamedTuple):
    """An item and its row in the batch.

    Its frame is `device_frame`, or is still encoded in `jpeg`, or else is that row of `buffer`.
    """

    item: ImageItem
    buffer: np.ndarray
    row: int
    device_frame: Array | None = None
    jpeg: bytes | None = None


def read_device_batches(
    source: ImageSource,
    preprocessor: PreProcessor,
    batch_size: int,
    backend: Backend,
    *,
    low_latency: bool = False,
    keep_originals: bool = False,
    check_color: bool = False,
) -> Iterator[ImageBatch]:
    """Yield the batches of `read_batches`, with as much preprocessing as possible on the device."""
    frame_shape = _get_frame_shape(source, preprocessor, check_color)
    # The image cache holds resized pixels, and so beats any decoding.
    if frame_shape is None or keep_originals or get_read_cache():
        yield from read_batches(
            source,
            preprocessor,
            batch_size,
            low_latency=low_latency,
            keep_originals=keep_originals,
            check_color=check_color,
        )
        return
    batch_size = min(batch_size, max(_MAX_BUFFER_BYTES // math.prod(frame_shape), 1))
    if source.array is not None:
        for rows in get_batch_slices(source.array.shape[0], batch_size):
            frames = to_backend(source.array[rows, ...], backend)
            images = [SourceImage(None, frame_shape[:2])] * frames.shape[0]
            pixels = _transform_frames(frames, preprocessor, backend)
            yield ImageBatch.from_images(preprocessor, pixels, images)
        return

    batch_size, ahead = plan_batches(source, batch_size, low_latency, keep_originals)
    loader = _FrameLoader(preprocessor, frame_shape, backend, check_color)
    slots = loader.assign_slots(source, batch_size)
    results = prefetch_map(loader.load, slots, 0 if source.count == 1 else 2 * ahead)
    results = track_reading(results, source)
    for start in count(0, batch_size):
        batch_results = list(islice(results, batch_size))
        if not batch_results:
            return
        yield loader.assemble(batch_results, start)


def _get_frame_shape(
    source: ImageSource, preprocessor: PreProcessor, check_color: bool
) -> tuple[int, int, int] | None:
    """Return the (h, w, c) shape of the frames that the device takes, or None if it takes none."""
    if source.count == 0 or "uint8" not in preprocessor.intensity.white_levels:
        return None
    if source.array is None:
        if preprocessor.source_shape is None:
            return None
        return *preprocessor.source_shape, preprocessor.channels
    _, height, width, channel_count = source.array.shape
    if not is_uint8(source.array) or channel_count not in (3, preprocessor.channels):
        return None
    if check_color and channel_count > preprocessor.channels:
        return None
    try:
        preprocessor.check_shape((height, width))
    except DataError:  # The host path reports it for each image.
        return None
    return height, width, channel_count


def _transform_frames(frames: Array, preprocessor: PreProcessor, backend: Backend) -> Array:
    """Return the uint8 input pixels. Frames that need no transform stay where they are."""
    if tuple(frames.shape[1:]) == preprocessor.image_shape and not preprocessor.roi:
        return frames

    def transform(backend: Backend) -> Array:
        xp = backend.xp
        staged = backend.upload_if_small(frames)
        frame_bytes = _RESIZE_BYTES_PER_BYTE * math.prod(frames.shape[1:])
        chunks = []
        for rows in backend.get_chunk_slices(frames.shape[0], frame_bytes):
            pixels = preprocessor.transform_frames(backend.asarray(staged[rows, ...]), backend)
            chunks.append(xp.astype(pixels, xp.uint8, copy=False))
        # Later steps read a transposed layout slowly, and flattening undoes it.
        pixels = xp.concat([xp.reshape(chunk, (-1,)) for chunk in chunks])
        return xp.reshape(pixels, (-1, *preprocessor.image_shape))

    for attempt in iterate_oom_attempts("Resizing these images", backend):
        with attempt as attempt_backend:
            pixels = transform(attempt_backend)
    return pixels


class _FrameLoader:
    """Sorts items into frames in a pinned buffer, frames on a device, and all others."""

    def __init__(
        self,
        preprocessor: PreProcessor,
        frame_shape: tuple[int, int, int],
        backend: Backend,
        check_color: bool,
    ) -> None:
        self._preprocessor = preprocessor
        self._frame_shape = frame_shape
        self._backend = backend
        # To apply a mask or to check the color, the host needs a frame before it is gray.
        self._grayscale = preprocessor.channels == 1 and not (preprocessor.roi or check_color)
        self._host_decoder = create_decoder(preprocessor, check_color=check_color)
        self._jpeg_decoder = (
            DeviceJpegDecoder(backend) if is_device_decoding_enabled(backend) else None
        )

    def assign_slots(self, source: ImageSource, batch_size: int) -> Iterator[_Slot]:
        """Yield a slot for each item. A buffer returns to its pool once its batch is uploaded."""
        row_count = min(batch_size, source.count or batch_size)
        for index, item in enumerate(source.items):
            if index % batch_size == 0:
                buffer = self._backend.allocate_host_buffer((row_count, *self._frame_shape))
            yield _Slot(item, buffer, index % batch_size)

    def load(self, slot: _Slot) -> _Slot | DecodeResult:
        """Return the slot if it now has a frame, else the host's result. This is thread-safe."""
        item = slot.item
        if _is_on_device(item):
            is_frame = is_uint8(item) and (*item.shape, 1)[:3] == self._frame_shape
            return slot._replace(device_frame=item) if is_frame else self._host_decoder.decode(item)
        if self._jpeg_decoder and self._jpeg_decoder.is_usable:
            content = read_plain_jpeg(item, self._frame_shape)
            if content is not None:
                return slot._replace(jpeg=content)
        return self._load_on_host(slot)

    def _load_on_host(self, slot: _Slot) -> _Slot | DecodeResult:
        item = slot.item
        if (
            isinstance(item, np.ndarray)
            and item.dtype == np.uint8
            and item.shape == self._frame_shape
        ):
            frame = item
        else:
            try:
                frame = decode_item(item, None, self._grayscale).pixels
            except DataError as error:
                return DecodeResult(item, DataError(str(error)))
        if frame.shape != self._frame_shape or frame.dtype != np.uint8:
            return self._host_decoder.decode(frame)._replace(item=item)
        slot.buffer[slot.row] = frame
        return slot

    def assemble(self, results: list[_Slot | DecodeResult], start: int) -> ImageBatch:
        """Upload and preprocess a batch whose first image has the index `start` in its source."""
        backend = self._backend
        self._decode_jpegs(results)
        slots = [result for result in results if isinstance(result, _Slot)]
        other_rows = [row for row, result in enumerate(results) if not isinstance(result, _Slot)]
        others = assemble_batch(
            [result for result in results if isinstance(result, DecodeResult)],
            self._preprocessor,
            (start + row for row in other_rows),
        )
        if not slots:
            return others
        pixels = _transform_frames(self._gather_frames(slots), self._preprocessor, backend)
        images = {slot.row: SourceImage(slot.item, self._frame_shape[:2]) for slot in slots}
        images.update(zip(other_rows, others.images, strict=True))
        if others.samples:
            other_pixels = backend.asarray(others.pixels)
            pixels = backend.xp.concat([backend.asarray(pixels, other_pixels.dtype), other_pixels])
            rows = [slot.row for slot in slots]
            rows += [other_rows[sample.image_index] for sample in others.samples]
            pixels = take_rows(pixels, np.argsort(rows))
        ordered_images = [images[row] for row in range(len(results))]
        return ImageBatch.from_images(self._preprocessor, pixels, ordered_images)

    def _decode_jpegs(self, results: list[_Slot | DecodeResult]) -> None:
        slots = [result for result in results if isinstance(result, _Slot) and result.jpeg]
        if not slots or self._jpeg_decoder is None:
            return
        frames = self._jpeg_decoder.decode([slot.jpeg for slot in slots if slot.jpeg])
        for slot, frame in zip(slots, frames, strict=True):
            if frame is None:
                results[slot.row] = self._load_on_host(slot)
            else:
                results[slot.row] = slot._replace(device_frame=frame)

    def _gather_frames(self, slots: list[_Slot]) -> Array:
        backend = self._backend
        host_rows = [slot.row for slot in slots if slot.device_frame is None]
        if len(host_rows) == slots[-1].row + 1:
            return slots[0].buffer[: len(host_rows)]
        uploaded = backend.asarray(slots[0].buffer[: host_rows[-1] + 1]) if host_rows else None

        def get_frame(slot: _Slot) -> Array:
            if uploaded is not None and slot.device_frame is None:
                return uploaded[slot.row, ...]
            frame = backend.asarray(to_backend(slot.device_frame, backend))
            return backend.xp.reshape(frame, self._frame_shape)

        return backend.xp.stack([get_frame(slot) for slot in slots])


def _is_on_device(item: ImageItem) -> bool:
    return get_array_backend_name(item) != "cpu"
