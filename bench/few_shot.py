"""Image AUROC from 1 and from 4 normal images: python -m bench.few_shot ROOT [METHOD...]

Trial t of k shots fits on the sorted training files t * k to (t + 1) * k - 1. Each value is the
mean of 3 trials.
"""

import sys

import numpy as np

import gpuad
from gpuad.batching import get_batch_slices
from gpuad.datasets.layouts import Category, find_categories
from gpuad.metrics.image import compute_auroc
from gpuad.reporting.tables import format_fraction, format_table

_TRIAL_COUNT = 3


def compute_mean_auroc(method: str, shot_count: int, category: Category) -> float:
    """Return the mean image AUROC of fits on disjoint sets of `shot_count` training images."""
    detector = gpuad.create(method, false_alarm_rate=None).configure_for_category(category.name)
    scores = []
    for trial_slice in get_batch_slices(_TRIAL_COUNT * shot_count, shot_count):
        detector.fit(category.train[trial_slice])
        scores.append(detector.anomaly_score(category.test))
    return float(compute_auroc(category.defective, np.stack(scores)).mean())


def main(root: str, *methods: str) -> None:
    """Print a table with a row for each method and shot count, and a column for each category."""
    categories = find_categories(root)
    rows = []
    for method in methods or ("patch-pca", "dino"):
        for shot_count in 1, 4:
            aurocs = [compute_mean_auroc(method, shot_count, category) for category in categories]
            cells = [format_fraction(auroc) for auroc in [*aurocs, np.mean(aurocs)]]
            rows.append([method, str(shot_count), *cells])
    category_names = [category.name for category in categories]
    print(format_table(["method", "images", *category_names, "mean"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
