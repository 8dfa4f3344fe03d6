"""Anomaly maps: resampling patch scores to pixels, and reducing a map to an image score."""

from functools import lru_cache
from typing import Literal

import numpy as np

from gpuad.backend import Array, Backend

Interpolation = float | Literal["cover", "linear", "bicubic"]

# Gaussian weights below exp(-_MAX_EXPONENT) are set to 0, because subnormal floats are slow.
_MAX_EXPONENT = 16


def compute_top_k_mean(values: Array, fraction: float, backend: Backend) -> Array:
    """Return the mean (n,) of the largest `fraction` of each map in `values` (n, ...).

    At least one value, the maximum, is used.
    """
    xp = backend.xp
    flattened = xp.reshape(values, (values.shape[0], -1))
    k = round(flattened.shape[1] * fraction)
    if k <= 1:
        return xp.max(flattened, axis=1)
    if fraction == 1:
        return xp.mean(flattened, axis=1)
    return xp.mean(backend.select_top_k(flattened, k), axis=1)


def resample(
    grids: Array, shape: tuple[int, ...], blend: Interpolation, backend: Backend, window: int = 1
) -> Array:
    """Resize the last two axes of `grids` with a separable filter.

    Args:
        grids: One value per patch, shape (..., rows, columns). The patches extend from one edge
            of the image to the other.
        shape: Output (height, width).
        blend: Interpolation mode. A float is the sigma of Gaussian weights, in strides. "linear"
            is bilinear, "bicubic" matches Pillow, and "cover" averages the patches that contain
            the output position.
        backend: Backend that holds the arrays.
        window: Patch width, in strides.

    Returns:
        Array of shape (..., *shape).
    """
    xp = backend.xp
    input_height, input_width = grids.shape[-2:]
    height, width = shape
    y_matrix = backend.upload_constant(
        compute_resampling_matrix(input_height, height, blend, window)
    )
    x_matrix = backend.upload_constant(compute_resampling_matrix(input_width, width, blend, window))
    resampled_rows = xp.reshape(grids, (-1, input_width)) @ x_matrix.T
    return y_matrix @ xp.reshape(resampled_rows, (*grids.shape[:-1], width))


@lru_cache(maxsize=64)
def compute_resampling_matrix(
    input_size: int,
    output_size: int,
    interpolation: Interpolation,
    window: int,
    dtype: type[np.floating] = np.float32,
) -> np.ndarray:
    """Return the weights (output_size, input_size) for one axis. Each row sums to 1.

    See `resample` for the interpolation modes and `window`.
    """
    positions = (np.arange(output_size) + 0.5) * (input_size + window - 1) / output_size
    offsets = positions[:, None] - np.arange(input_size) - window / 2
    if interpolation == "cover":
        weights = np.where(np.abs(offsets) <= window / 2, 1.0, 0.0)
    elif interpolation == "linear":
        weights = np.maximum(1 - np.abs(offsets), 0)
    elif interpolation == "bicubic":
        distances = np.abs(offsets) / max(input_size / output_size, 1)
        main_lobe = (1.5 * distances - 2.5) * distances**2 + 1
        side_lobe = -0.5 * (distances - 1) * (distances - 2) ** 2
        weights = np.select([distances < 1, distances < 2], [main_lobe, side_lobe])
    else:
        exponents = (offsets / interpolation) ** 2 / 2
        exponents -= exponents.min(axis=1, keepdims=True)
        weights = np.exp(-exponents.clip(max=_MAX_EXPONENT))
        weights[exponents >= _MAX_EXPONENT] = 0
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), dtype=dtype)
