"""Splitting one downloaded buffer back into its arrays."""

from collections.abc import Sequence

import numpy as np


def unpack_arrays(
    buffer: np.ndarray, layouts: Sequence[tuple[tuple[int, ...], np.dtype]]
) -> list[np.ndarray]:
    """Return a copy of each array in a uint8 `buffer`, given their shapes and dtypes in order.

    They are copies, since a view would keep the pinned buffer out of its pool.
    """
    arrays = []
    offset = 0
    for shape, dtype in layouts:
        view = np.ndarray(shape, dtype, buffer, offset)
        arrays.append(view.copy())
        offset += view.nbytes
    return arrays
