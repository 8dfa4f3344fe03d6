"""The mapping from a sample's input pixels back to its source image."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from gpuad.interfaces import Box, Shape
from gpuad.preprocessing.roi import RegionOfInterest


class SampleTransform(NamedTuple):
    """The sample covers `box` of an upright image of `source_shape`, within the mask of `roi`."""

    source_shape: Shape
    box: Box
    roi: RegionOfInterest | None = None

    def project_to_source(self, plane: np.ndarray) -> np.ndarray:
        """Return a float32 or uint8 map of the sample on the source's pixels; 0 outside `box`."""
        x, y, width, height = self.box
        resized = Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR)
        patch = np.asarray(resized)
        if patch.shape == self.source_shape:
            return patch
        projected = np.zeros(self.source_shape, patch.dtype)
        projected[y : y + height, x : x + width] = patch
        return projected
