"""How a part's features change when it is slightly shifted or rotated.

A Gaussian per position knows only the poses of its training images. If those are nearly equal, a
shift of a few pixels scores like a defect.
"""

import math

import numpy as np
from PIL import Image

from gpuad.backend import Array, to_numpy
from gpuad.interfaces import ExecutionContext, FittedFeatureExtractor

#: The reference image is chosen from this many training images.
REFERENCE_CANDIDATE_COUNT = 9
#: In pixels. On a larger input, the deviations would need more memory than the rest of the fit.
MAX_INPUT_AREA = 768**2

_POSE_COUNT = 18
# As a fraction of the longer side. It covers a shift of 1% from a pose that is off center itself.
_MAX_SHIFT = 0.023
_ANGLES_DEGREES = (-1.0, 0.0, 1.0)
# Steps of this angle, in radians, spread the shifts evenly over a disk.
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_MEDOID_STRIDE = 4


def extract_pose_deviations(
    extractor: FittedFeatureExtractor, pixels: Array, context: ExecutionContext
) -> dict[str, Array]:
    """Return how each feature map changes with the pose, shape (poses, rows, columns, d).

    Args:
        extractor: Computes the feature maps.
        pixels: Training images (n, h, w, c). The most typical one is shifted and rotated.
        context: The backend and the precision.
    """
    reference = _select_medoid(to_numpy(pixels))
    images = np.stack([reference, *_create_poses(reference)])
    return {
        name: feature_map.values[1:, ...] - feature_map.values[:1, ...]
        for name, feature_map in extractor.extract(images, context).items()
    }


def _select_medoid(images: np.ndarray) -> np.ndarray:
    """Return the image that is nearest to the median image, and so least likely to be defective."""
    samples = images[:, ::_MEDOID_STRIDE, ::_MEDOID_STRIDE].astype(np.float32)
    errors = (samples - np.median(samples, axis=0)) ** 2
    return np.asarray(images[errors.mean(axis=(1, 2, 3)).argmin()])


def _create_poses(image: np.ndarray) -> list[np.ndarray]:
    """Return an (h, w, c) image in each pose. The borders are filled by reflection."""
    height, width, _ = image.shape
    max_shift = _MAX_SHIFT * max(height, width)
    margin = math.ceil(2 * max_shift) + 2
    padded = np.pad(image, [(margin, margin), (margin, margin), (0, 0)], "reflect")
    channels = [Image.fromarray(channel) for channel in np.moveaxis(padded, 2, 0)]
    poses = []
    for index in range(_POSE_COUNT):
        radius = max_shift * math.sqrt((index + 0.5) / _POSE_COUNT)
        direction = index * _GOLDEN_ANGLE
        shift = radius * math.cos(direction), radius * math.sin(direction)
        angle = _ANGLES_DEGREES[index % len(_ANGLES_DEGREES)]
        warped = [
            np.asarray(channel.rotate(angle, Image.Resampling.BICUBIC, translate=shift))
            for channel in channels
        ]
        poses.append(np.stack(warped, axis=2)[margin:-margin, margin:-margin])
    return poses
