"""Synthetic anomalies, which measure how similar unrelated anomalies are in feature space."""

import numpy as np
from PIL import Image, ImageDraw

_ANOMALY_COUNT = 6
_GRAY_ANOMALY_COUNT = 3
_VERTEX_COUNT = 5


def add_synthetic_anomalies(
    image: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw random lines and polygons, at 75% opacity, on a copy of `image`.

    Args:
        image: Pixels from 0 to 255, shape (h, w, c).
        rng: The source of positions, sizes and colors.

    Returns:
        The modified image, and a boolean mask of the modified pixels, shape (h, w).
    """
    height, width, channel_count = image.shape
    augmented = image.astype(np.float32)
    anomaly_mask = np.zeros((height, width), bool)
    for index in range(_ANOMALY_COUNT):
        vertex_std = rng.uniform(6, 14)
        center = rng.uniform(0.1, 0.9, 2) * (width, height)
        vertices = center + rng.normal(0, vertex_std, (_VERTEX_COUNT, 2))
        canvas = Image.new("1", (width, height))
        if index % 2:
            ImageDraw.Draw(canvas).polygon(vertices.ravel().tolist(), fill=1)
        else:
            ImageDraw.Draw(canvas).line(vertices[:2].ravel().tolist(), fill=1, width=2)
        mask = np.asarray(canvas)
        color = rng.uniform(0, 255, 1 if index < _GRAY_ANOMALY_COUNT else channel_count)
        augmented[mask] = (augmented[mask] + color * 3) / 4
        anomaly_mask |= mask
    return augmented.astype(image.dtype), anomaly_mask
