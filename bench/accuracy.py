"""Image AUROC, and recall and false alarm rate at the default threshold, for each category.

    python -m bench.accuracy data/mvtec data/real --method dino [--set NAME=VALUE] [--dirty]

`--dirty` contaminates the training set with a black frame, and with anomalous test images that
number 3% of it. Those images are excluded from the metrics.
"""

from argparse import ArgumentParser
from typing import NamedTuple

import numpy as np
from PIL import Image

import gpuad
from bench.harness import iter_categories, parse_params
from gpuad.datasets.layouts import Category
from gpuad.metrics.image import compute_auroc
from gpuad.verdicts import Verdict

_CONTAMINATION = 0.03


class Metrics(NamedTuple):
    """Image-level metrics, each in [0, 1]."""

    auroc: float
    recall: float
    false_alarm_rate: float


def compute_metrics(is_anomalous: np.ndarray, scores: np.ndarray, verdicts: np.ndarray) -> Metrics:
    """Return the metrics of `scores` and `verdicts` against the labels, all of shape (n,)."""
    is_rejected = verdicts == Verdict.FAIL
    return Metrics(
        auroc=float(compute_auroc(is_anomalous, scores)),
        recall=is_rejected[is_anomalous].mean(),
        false_alarm_rate=is_rejected[~is_anomalous].mean(),
    )


def evaluate_category(detector: gpuad.Detector, category: Category, contaminate: bool) -> Metrics:
    """Fit on the category's training images, contaminated if requested, and score its test set."""
    train = list(category.train)
    is_anomalous = category.defective
    is_held_out = np.ones(len(is_anomalous), bool)
    if contaminate:
        outlier_count = max(round(_CONTAMINATION * len(train)), 1)
        rng = np.random.default_rng(0)
        outlier_indices = rng.choice(np.flatnonzero(is_anomalous), outlier_count, replace=False)
        # As bytes, because `fit` would infer their labels from the directory names.
        train += [category.test[index].read_bytes() for index in outlier_indices]
        with Image.open(train[0]) as first_image:
            train.append(Image.new(first_image.mode, first_image.size))
        is_held_out[outlier_indices] = False
    detector = detector.configure_for_category(category.name).fit(train)
    result = detector.inspect(category.test, maps=False)
    return compute_metrics(
        is_anomalous[is_held_out], result.scores[is_held_out], result.verdicts[is_held_out]
    )


def _print_row(name: str, metrics: Metrics) -> None:
    auroc, recall, false_alarm_rate = metrics
    print(f"| {name} | {auroc:.3f} | {recall:.1%} | {false_alarm_rate:.1%} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    """Print a Markdown table with a row for each category, and their mean."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+")
    parser.add_argument("--method", default="dino")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--dirty", action="store_true")
    arguments = parser.parse_args(argv)
    detector = gpuad.create(arguments.method, **parse_params(arguments.set))
    print("| Set | AUROC | Defects caught | False alarms |\n|---|---|---|---|")
    rows = []
    for category in iter_categories(arguments.roots):
        metrics = evaluate_category(detector, category, contaminate=arguments.dirty)
        _print_row(category.name, metrics)
        rows.append(metrics)
    _print_row("Mean", Metrics(*np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
