"""Gray conversion and resizing of frames, for a device or an export.

The host uses Pillow's routines while it decodes. A device gives the same values. An export computes
in float32, since not every runtime has float64, and may differ by one gray level in a few pixels.
"""

from functools import lru_cache

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.numerics.maps import compute_resampling_matrix
from gpuad.preprocessing.intensity import LUMA_WEIGHTS, MAX_UNIT_RANGE_VALUE, SENSOR_WHITE_LEVELS

# Pillow's fixed-point ITU-R 601 weights.
_FIXED_POINT_LUMA_WEIGHTS = np.array([[19595], [38470], [7471]], np.float32) / 65536
# Each band of this many output rows reads only the input rows that it needs.
_BAND_ROW_COUNT = 16
# Pillow rounds its weights to this many fractional bits. float64 then holds every sum exactly.
_WEIGHT_BITS = 22


def convert_frames(frames: Array, image_shape: tuple[int, int, int], backend: Backend) -> Array:
    """Return 8-bit (n, h, w, 1 or 3) frames with that height, width and channel count."""
    xp = backend.xp
    height, width, channel_count = image_shape
    if frames.shape[3] > channel_count:
        luma = xp.astype(frames, xp.float32) @ backend.upload_constant(_FIXED_POINT_LUMA_WEIGHTS)
        frames = xp.floor(luma + 0.5)
    frames = _resize_frames(frames, height, width, backend, is_8_bit=True)
    return _repeat_channels(frames, channel_count, backend)


def convert_high_depth_frames(
    frames: Array, dtype_name: str, image_shape: tuple[int, int, int], backend: Backend
) -> Array:
    """Return float32 (n, h, w, 1 or 3) frames with that height, width and channel count.

    `dtype_name`, "uint16" or "float32", is the frames' original dtype. As on the host, the result
    is clipped at each frame's black and white levels, and rounded if that is an integer.
    """
    xp = backend.xp
    height, width, channel_count = image_shape
    min_values = xp.min(frames, axis=(1, 2, 3), keepdims=True)
    max_values = xp.max(frames, axis=(1, 2, 3), keepdims=True)
    white_levels = max_values
    for level in reversed(SENSOR_WHITE_LEVELS):
        white_levels = xp.where(max_values <= level, level, white_levels)
    if dtype_name == "float32":
        is_unit_range = max_values <= MAX_UNIT_RANGE_VALUE
        white_levels = xp.where(is_unit_range, xp.maximum(max_values, 1.0), white_levels)
    if frames.shape[3] > channel_count:
        frames = frames @ backend.asarray(LUMA_WEIGHTS[:, None])
    # Without its offset, a narrow range such as a thermal image's keeps its precision in float32.
    frames = _resize_frames(frames - min_values, height, width, backend, is_8_bit=False)
    frames = frames + min_values
    frames = xp.minimum(xp.maximum(frames, xp.minimum(min_values, 0.0)), white_levels)
    if dtype_name != "float32":
        frames = xp.floor(frames + 0.5)
    return _repeat_channels(frames, channel_count, backend)


def _repeat_channels(frames: Array, channel_count: int, backend: Backend) -> Array:
    if frames.shape[3] == channel_count:
        return frames
    return backend.xp.concat([frames] * channel_count, axis=3)


def _resize_frames(
    frames: Array, height: int, width: int, backend: Backend, is_8_bit: bool
) -> Array:
    xp = backend.xp
    # Pillow rounds between its two passes, so their order matters. This is its rule.
    is_vertical_first = frames.shape[1] - height > max(2 * (frames.shape[2] - width), 0)
    passes = [(1, height), (2, width)] if is_vertical_first else [(2, width), (1, height)]
    for axis, length in passes:
        if frames.shape[axis] != length:
            order = (1, 0, 2, 3) if axis == 1 else (2, 1, 0, 3)  # Each is its own inverse.
            resized = _resize_first_axis(xp.permute_dims(frames, order), length, backend)
            if is_8_bit:
                resized = _round_to_8_bits(resized, backend)
            frames = xp.permute_dims(resized, order)
    return frames


def _resize_first_axis(values: Array, length: int, backend: Backend) -> Array:
    """Resize by products, since not every runtime applies the antialiasing of ONNX's Resize."""
    xp = backend.xp
    source_length, *other_lengths = values.shape
    indices, weights = _plan_bands(
        source_length, length, np.float32 if backend.is_tracing else np.float64
    )
    weights = backend.upload_constant(weights)
    bands = xp.take(
        xp.reshape(values, (source_length, -1)), backend.upload_constant(indices), axis=0
    )
    bands = xp.reshape(xp.astype(bands, weights.dtype), (*weights.shape[::2], -1))
    return xp.reshape(weights @ bands, (-1, *other_lengths))[:length, ...]


def _round_to_8_bits(values: Array, backend: Backend) -> Array:
    xp = backend.xp
    values = xp.minimum(xp.maximum(values + 0.5, 0.0), 255.0)
    # A cast truncates, and bytes make the next pass read less.
    return xp.floor(values) if backend.is_tracing else xp.astype(values, xp.uint8)


@lru_cache(maxsize=64)
def _plan_bands(
    source_length: int, length: int, dtype: type[np.floating]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat input indices that the bands read, and weights (bands, rows, inputs)."""
    weights = compute_resampling_matrix(source_length, length, "bicubic", 1, np.float64)
    weights = np.trunc(weights * 2**_WEIGHT_BITS + np.copysign(0.5, weights)) / 2**_WEIGHT_BITS
    weights = np.pad(weights, [(0, -length % _BAND_ROW_COUNT), (0, 0)], "edge")
    bands = weights.reshape(-1, _BAND_ROW_COUNT, source_length)
    is_read = np.abs(bands).max(axis=1) > 0
    starts = is_read.argmax(axis=1)
    stops = source_length - is_read[:, ::-1].argmax(axis=1)
    band_length = int((stops - starts).max())
    indices = np.minimum(starts, source_length - band_length)[:, None] + np.arange(band_length)
    return indices.ravel(), np.take_along_axis(bands, indices[:, None], axis=2).astype(dtype)
