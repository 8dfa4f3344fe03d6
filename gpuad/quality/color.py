"""Detecting color in an image that a gray model would see without it."""

import numpy as np

# Averaging blocks of this side removes a sensor's and JPEG's chroma noise.
_BLOCK_SIDE = 4
# In gray levels, between a block's highest and lowest channel.
_MAX_GRAY_CHROMA = 12


def has_color(pixels: np.ndarray) -> bool:
    """Return whether any part of an (h, w, 3) image with values in 0..255 is visibly colored."""
    means = pixels.astype(np.float32)
    for axis in (0, 1):
        # The last block is a whole one too, since a narrow one would keep its noise.
        side = min(_BLOCK_SIDE, means.shape[axis])
        last_start = means.shape[axis] - side
        starts = np.append(np.arange(0, last_start, side), last_start)
        means = np.mean([means.take(starts + offset, axis) for offset in range(side)], axis=0)
    return bool(np.ptp(means, axis=2).max() > _MAX_GRAY_CHROMA)
