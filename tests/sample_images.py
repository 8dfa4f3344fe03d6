"""Seeded synthetic test images."""

from typing import NamedTuple

import numpy as np

from gpuad.datasets.samples import DEFECTS, draw_part


class SampleArrays(NamedTuple):
    """A synthetic dataset in memory.

    Attributes:
        train: Normal images, shape (n_train, size, size, channels).
        test: Normal images followed by anomalous ones, shape (n_test, size, size, channels).
        defective: Boolean label of each test image, shape (n_test,).
        masks: Boolean ground-truth masks of the test images, shape (n_test, size, size).
    """

    train: np.ndarray
    test: np.ndarray
    defective: np.ndarray
    masks: np.ndarray


def create_sample_arrays(part="board", size=32, train=40, test=24, seed=0):
    """Generate `train` normal images and `test` test images, of which half are anomalous."""
    rng = np.random.default_rng(seed)
    normal_test_count = test // 2
    defect_types = ["good"] * (train + normal_test_count)
    defect_types += [DEFECTS[index % 3] for index in range(test - normal_test_count)]
    samples = [draw_part(part, defect_type, size, rng) for defect_type in defect_types]
    images = np.stack([image for image, _ in samples])
    masks = np.stack([mask for _, mask in samples])
    is_anomalous = np.array(defect_types[train:]) != "good"
    return SampleArrays(images[:train], images[train:], is_anomalous, masks[train:] > 0)
