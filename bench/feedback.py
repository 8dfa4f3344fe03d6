"""The effect of `update` with five known defects, or with five examples of a benign mark.

    python -m bench.feedback data/mvtec data/real [--method dino]

The five examples are test images, and are excluded from the metrics. "With five of one" takes all
five from one defect type, and scores the other types. The marks are drawn on up to 14 normal test
images.
"""

import copy
from argparse import ArgumentParser
from collections.abc import Iterable

import numpy as np
from PIL import Image

import gpuad
from bench.accuracy import compute_metrics
from bench.benign_marks import MARK_TYPES, add_benign_mark
from bench.harness import iter_categories
from gpuad.datasets.layouts import Category
from gpuad.verdicts import Verdict

_TRIAL_COUNT = 4
_EXAMPLE_COUNT = 5
_MAX_MARKED_IMAGES = 14
_COLUMNS = (
    "AUROC",
    "With five",
    "Caught",
    "With five",
    "Rejected",
    "With five",
    "Other kinds",
    "With five of one",
    "Worst recall change",
    "Marked parts pass",
    "After the update",
    "Catch lost",
)


def evaluate_defect_feedback(
    detector: gpuad.Detector,
    category: Category,
    candidate_indices: np.ndarray,
    seed: int,
    *,
    exclude_candidates: bool,
) -> list[float]:
    """Return AUROC, recall and false alarm rate, each before and then after an update.

    Args:
        detector: A fitted detector, which is not modified.
        category: Provides the test images.
        candidate_indices: The anomalous test images that the examples are sampled from.
        seed: The seed of that sample.
        exclude_candidates: Whether the metrics exclude all candidates, or only the examples.
    """
    example_indices = np.random.default_rng(seed).permutation(candidate_indices)[:_EXAMPLE_COUNT]
    excluded_indices = candidate_indices if exclude_candidates else example_indices
    test_indices = np.delete(np.arange(len(category.test)), excluded_indices)
    example_paths = [category.test[index] for index in example_indices]
    test_paths = [category.test[index] for index in test_indices]
    is_anomalous = category.defective[test_indices]

    updated_detector = copy.copy(detector).update(defects=example_paths)
    metrics = []
    for evaluated_detector in detector, updated_detector:
        result = evaluated_detector.inspect(test_paths, maps=False)
        metrics.append(compute_metrics(is_anomalous, result.scores, result.verdicts))
    return list(np.transpose(metrics).ravel())


def evaluate_normal_feedback(
    detector: gpuad.Detector, category: Category, mark_type: str
) -> list[float]:
    """Return the pass rate of marked images before and after an update, and the loss in recall."""
    test_paths = np.array(category.test)
    normal_paths = test_paths[~category.defective][:_MAX_MARKED_IMAGES]
    anomalous_paths = list(test_paths[category.defective])
    rng = np.random.default_rng(1)
    marked_images = [add_benign_mark(Image.open(path), mark_type, rng) for path in normal_paths]
    held_out_images = marked_images[_EXAMPLE_COUNT:]

    updated_detector = copy.copy(detector).update(good=marked_images[:_EXAMPLE_COUNT])
    pass_rate_before = _compute_pass_rate(detector, held_out_images)
    pass_rate_after = _compute_pass_rate(updated_detector, held_out_images)
    miss_rate_before = _compute_pass_rate(detector, anomalous_paths)
    miss_rate_after = _compute_pass_rate(updated_detector, anomalous_paths)
    return [pass_rate_before, pass_rate_after, miss_rate_after - miss_rate_before]


def _compute_pass_rate(detector: gpuad.Detector, images: list) -> float:
    return np.mean(detector.inspect(images, maps=False).verdicts == Verdict.PASS)


def _evaluate_unseen_defect_types(
    detector: gpuad.Detector, category: Category
) -> list[list[float]]:
    """Return the metrics on the other defect types, for each update with one type."""
    defect_types = np.array(category.defect_types)
    unique_types = np.unique(defect_types[category.defective])
    if len(unique_types) < 2:
        return []
    trials = []
    for defect_type in unique_types[:_TRIAL_COUNT]:
        indices = np.flatnonzero(defect_types == defect_type)
        trials.append(
            evaluate_defect_feedback(detector, category, indices, 0, exclude_candidates=True)
        )
    return trials


def evaluate_category(detector: gpuad.Detector, category: Category) -> list[float]:
    """Return a value for each of `_COLUMNS`, for a detector that was fitted on `category`."""
    indices = np.flatnonzero(category.defective)
    defect_trials = [
        evaluate_defect_feedback(detector, category, indices, seed, exclude_candidates=False)
        for seed in range(_TRIAL_COUNT)
    ]
    type_trials = _evaluate_unseen_defect_types(detector, category)
    unseen_type_aurocs = np.mean(type_trials, axis=0)[:2] if type_trials else [np.nan, np.nan]
    recall_changes = [after - before for _, _, before, after, _, _ in defect_trials + type_trials]
    mark_trials = [
        evaluate_normal_feedback(detector, category, mark_type) for mark_type in MARK_TYPES
    ]
    return [
        *np.mean(defect_trials, axis=0),
        *unseen_type_aurocs,
        min(recall_changes),
        *np.mean(mark_trials, axis=0),
    ]


def _print_row(name: str, values: Iterable[float]) -> None:
    cells = " | ".join(f"{value:.3f}" for value in values)
    print(f"| {name} | {cells} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    """Print a Markdown table with a row for each category, and their mean."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+")
    parser.add_argument("--method", default="dino")
    arguments = parser.parse_args(argv)
    print(f"| Set | {' | '.join(_COLUMNS)} |")
    print("|---" * (len(_COLUMNS) + 1) + "|")
    rows = []
    for category in iter_categories(arguments.roots):
        row = evaluate_category(gpuad.create(arguments.method).fit(category.train), category)
        _print_row(category.name, row)
        rows.append(row)
    _print_row("Mean", np.nanmean(rows, axis=0))


if __name__ == "__main__":
    main()
