"""A seeded train/test split for a dataset that has none."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuad.datasets.category import GOOD, Category
from gpuad.errors import DataError
from gpuad.io.sources import ImageSource
from gpuad.io.training_images import read_training_images
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.progress import log
from gpuad.quality.duplicates import find_original_indices
from gpuad.quality.statistics import compute_image_statistics

_TEST_FRACTION = 0.25


def split_category(category: Category) -> Category:
    """Return a copy of `category` with about 75% of its normal images moved to `train`.

    Near-duplicates stay in the same split, so that no training image leaks into the test split.

    Raises:
        DataError: If there are fewer than 2 distinct normal images.
    """
    samples = list(zip(category.test, category.defect_types, strict=True))
    normal_images = [path for path, defect_type in samples if defect_type == GOOD]
    group_ids = _group_near_duplicates(normal_images)
    # RandomState guarantees a stable stream across NumPy versions, and stored sweeps depend on it.
    shuffled_groups = np.random.RandomState(0).permutation(np.unique(group_ids))
    group_count = len(shuffled_groups)
    if group_count < 2:
        raise DataError(f"{category.name} has fewer than 2 distinct good images. Add more.")
    test_group_count = max(round(_TEST_FRACTION * group_count), 1)
    is_test = np.isin(group_ids, shuffled_groups[:test_group_count])
    train = [normal_images[index] for index in np.flatnonzero(~is_test)]
    log.warning(
        "%s has no train/test split, so a seeded split assigns %d good images to training and %d "
        "to testing. Near-duplicates (%d) stay in the same split as their originals.",
        category.name,
        len(train),
        is_test.sum(),
        len(normal_images) - group_count,
    )
    train_paths = set(train)
    test = [path for path, _ in samples if path not in train_paths]
    defect_types = [defect_type for path, defect_type in samples if path not in train_paths]
    return replace(category, train=train, test=test, defect_types=defect_types, is_split=True)


def _group_near_duplicates(paths: list[Path]) -> np.ndarray:
    """Return a group ID for each image. Near-duplicates have the same ID."""
    if not paths:
        return np.empty(0)
    batch = read_training_images(ImageSource.from_items(paths), PreprocessingConfig(128), lazy=True)
    return find_original_indices(compute_image_statistics(batch.pixels, with_fingerprints=True))
