"""Centering and scaling in chunks, so that no floating-point copy of the data is ever held."""

from dataclasses import dataclass
from typing import Any

from gpuad.backend import Array, Backend
from gpuad.interfaces import register_serializable

_ALL_COLUMNS = slice(None)
# With smaller chunks, the matrix products would be memory-bound.
_COLUMN_STEP = 256
_ROW_STEP = 1024
_GRAM_CHUNK_ELEMENTS = 1 << 21


@register_serializable("scaling")
@dataclass(frozen=True)
class Scaling:
    """Per-feature standardization.

    Attributes:
        mean: Shape (d,).
        scale: Standard deviations (d,), with 1 for a constant feature, or None to only center.
    """

    mean: Array
    scale: Array | None

    def center(self, data: Array, backend: Backend, columns: slice = _ALL_COLUMNS) -> Array:
        """Return `data[:, columns]` minus its mean, as a new array."""
        source = backend.asarray(data[:, columns])
        if source.dtype == self.mean.dtype:
            return source - self.mean[columns]
        chunk = backend.xp.astype(source, self.mean.dtype)
        chunk -= self.mean[columns]
        return chunk

    def apply(self, data: Array, backend: Backend, columns: slice = _ALL_COLUMNS) -> Array:
        """Return `data[:, columns]` centered and scaled, as a new array."""
        chunk = self.center(data, backend, columns)
        if self.scale is not None:
            chunk *= 1 / self.scale[columns]
        return chunk

    def apply_inverse(self, standardized: Array) -> Array:
        """Convert `standardized` (n, d) back to the data's original units."""
        if self.scale is None:
            return standardized + self.mean
        return standardized * self.scale + self.mean


def get_column_chunks(data: Array, backend: Backend, multiple_of: int = 1) -> list[slice]:
    """Split the columns of `data` (n, d) into slices that start at multiples of `multiple_of`."""
    row_count, column_count = data.shape
    step = _COLUMN_STEP if multiple_of == 1 else _COLUMN_STEP // 4 * multiple_of
    return backend.get_chunk_slices(column_count, 4 * max(row_count, 32), step)


def get_gram_chunks(data: Array, backend: Backend, multiple_of: int = 1) -> list[slice]:
    """Return wider slices than `get_column_chunks`, for sums with an (n, n) term per chunk."""
    row_count, column_count = data.shape
    # `block_bytes` is reduced after an out-of-memory error.
    element_count = min(_GRAM_CHUNK_ELEMENTS, 2 * backend.block_bytes)
    step = max(row_count, element_count // max(row_count, 256))
    step -= step % multiple_of
    return backend.get_chunk_slices(column_count, 4 * max(row_count, 32), step)


def get_row_chunks(data: Array, backend: Backend) -> list[slice]:
    """Split the rows of `data` (n, d) into slices."""
    row_count, column_count = data.shape
    return backend.get_chunk_slices(row_count, 4 * column_count, _ROW_STEP)


def allocate_scaling(
    feature_count: int, standardize: bool, dtype: Any, backend: Backend
) -> Scaling:
    """Return a zero-filled `Scaling`, for `fit_transform_columns` to fill."""
    scale = backend.zeros(feature_count, dtype) if standardize else None
    return Scaling(backend.zeros(feature_count, dtype), scale)


def fit_transform_columns(scaling: Scaling, data: Array, columns: slice, backend: Backend) -> Array:
    """Fit `scaling` in place on `data[:, columns]`, and return those columns transformed."""
    xp = backend.xp
    row_count = data.shape[0]
    source = backend.asarray(data[:, columns])
    chunk = xp.astype(source, scaling.mean.dtype)
    # A constant column must center to exactly 0, or scaling would amplify its rounding error.
    # Sums of uint8 values are exact; other data is first shifted by its first row.
    origin: Array = 0
    if source.dtype != xp.uint8 or row_count >= 1 << 16:
        origin = xp.asarray(chunk[0, :], copy=True)
        chunk -= origin
    mean = (xp.ones(row_count, dtype=chunk.dtype, device=backend.device) @ chunk) / row_count
    chunk -= mean
    scaling.mean[columns] = mean + origin
    if scaling.scale is not None:
        scale = compute_scale(backend.compute_squared_column_norms(chunk) / row_count, backend)
        scaling.scale[columns] = scale
        chunk *= 1 / scale
    return chunk


def fit_scaling(data: Array, standardize: bool, dtype: Any, backend: Backend) -> Scaling:
    """Compute the column means of `data` (n, d) and, if `standardize`, the standard deviations."""
    scaling = allocate_scaling(data.shape[1], standardize, dtype, backend)

    def fit_chunk(columns: slice) -> None:
        fit_transform_columns(scaling, data, columns, backend)

    backend.map(fit_chunk, get_column_chunks(data, backend))
    return scaling


def compute_scale(variance: Array, backend: Backend) -> Array:
    """Return the standard deviation, or 1 for a constant feature, as in scikit-learn."""
    xp = backend.xp
    return xp.where(variance > 0, xp.sqrt(variance), xp.ones_like(variance))
