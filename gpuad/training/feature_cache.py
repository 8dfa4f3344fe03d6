"""Extracting the training images' features once, and keeping them in chunks."""

import math
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from tempfile import TemporaryFile

import numpy as np

from gpuad.backend import Array, Backend, take_rows, to_numpy
from gpuad.batching import get_batch_slices
from gpuad.errors import make_unknown_name_error
from gpuad.interfaces import PIXELS, ExecutionContext, FittedFeatureExtractor
from gpuad.progress import track_progress

_CHUNK_BYTES = 256 << 20
_MIN_CHUNK_SIZE = 4
_MIN_BATCH_BYTES = 16 << 20
# Chunks stay in memory up to this many blocks: gigabytes on a GPU, and only the first on a CPU.
_RESIDENT_BLOCK_COUNT = 4

#: For each feature map, a function that returns its array.
type _Chunk = dict[str, Callable[[], Array]]


@dataclass(frozen=True)
class FeatureCache:
    """The features of the training images, in learning order.

    Attributes:
        order: The index of each image that was extracted.
        is_kept: For each of those, whether it is still in use.
        chunks: Consecutive runs of the images' features.
    """

    order: np.ndarray
    is_kept: np.ndarray
    chunks: tuple[_Chunk, ...]

    @property
    def indices(self) -> np.ndarray:
        """The indices of the images that are in use."""
        return np.asarray(self.order[self.is_kept])

    def exclude(self, indices: np.ndarray) -> "FeatureCache":
        """Return a view without those images."""
        return replace(self, is_kept=self.is_kept & ~np.isin(self.order, indices))

    def iter_chunks(self, feature: str) -> Iterator[Array]:
        """Yield the named feature map of the images in use, a chunk at a time."""
        start = 0
        for chunk in self.chunks:
            values = chunk[feature]()
            is_kept = self.is_kept[start : start + values.shape[0]]
            start += values.shape[0]
            if is_kept.all():
                yield values
            elif is_kept.any():
                yield take_rows(values, np.flatnonzero(is_kept))


def extract_training_features(
    extractor: FittedFeatureExtractor | None,
    names: Collection[str],
    pixels: Array,
    order: np.ndarray,
    context: ExecutionContext,
) -> FeatureCache:
    """Return the named feature maps of the images in `order`. Large sets spill to disk."""
    is_kept = np.ones(len(order), bool)
    if not names or len(order) == 0:
        return FeatureCache(order, is_kept, ())
    if extractor is None:
        is_everything = np.array_equal(order, np.arange(pixels.shape[0]))
        selected = pixels if is_everything else take_rows(pixels, order)
        return FeatureCache(order, is_kept, ({PIXELS: lambda: selected},))

    backend = context.backend

    def extract(indices: np.ndarray) -> dict[str, Array]:
        features = extractor.extract(take_rows(pixels, indices), context)
        if unknown := sorted(set(names) - features.keys()):
            raise make_unknown_name_error("feature map", unknown[0], features)
        return {name: features[name].values for name in names}

    first_image = extract(order[:1])
    feature_bytes = 4 * sum(math.prod(values.shape) for values in first_image.values())
    image_bytes = max(feature_bytes, math.prod(pixels.shape[1:]))
    chunk_size = max(_CHUNK_BYTES // image_bytes, _MIN_CHUNK_SIZE)
    batch_size = max(max(_MIN_BATCH_BYTES, backend.block_bytes) // image_bytes, 2)
    spill_file = _SpillFile(backend)
    chunks: list[_Chunk] = []
    for chunk_rows in get_batch_slices(len(order), chunk_size):
        indices = order[chunk_rows]
        arrays = {
            name: backend.zeros((len(indices), *values.shape[1:]), backend.xp.float32)
            for name, values in first_image.items()
        }
        extracted_count = 0 if chunks else 1
        if extracted_count:
            _fill_rows(arrays, slice(1), first_image)
        batches = get_batch_slices(len(indices) - extracted_count, batch_size)
        for batch in track_progress(batches, "features", len(batches)):
            rows = slice(batch.start + extracted_count, batch.stop + extracted_count)
            _fill_rows(arrays, rows, extract(indices[rows]))
        fits_in_memory = (
            chunk_rows.stop * feature_bytes <= _RESIDENT_BLOCK_COUNT * backend.block_bytes
        )
        store = _keep_in_memory if fits_in_memory or not chunks else spill_file.append
        chunks.append({name: store(array) for name, array in arrays.items()})
        del arrays  # Before the next chunk is allocated.
    return FeatureCache(order, is_kept, tuple(chunks))


def _fill_rows(arrays: dict[str, Array], rows: slice, values: dict[str, Array]) -> None:
    for name, array in arrays.items():
        array[rows, ...] = values[name]


def _keep_in_memory(array: Array) -> Callable[[], Array]:
    return lambda: array


class _SpillFile:
    """An unnamed temporary file, which is closed when the last of its arrays is released."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, array: Array) -> Callable[[], Array]:
        """Write an array, and return a function that reads it back to the device."""
        host_array = to_numpy(array)
        offset = self._file.seek(0, 2)
        host_array.tofile(self._file)
        self._file.flush()
        dtype = host_array.dtype
        shape = host_array.shape

        def read() -> Array:
            # A new mapping each time, since a mapping keeps every page that it has read in memory.
            return self._backend.asarray(
                np.asarray(np.memmap(self._file, dtype, "r", offset, shape))
            )

        return read
