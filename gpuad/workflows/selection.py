"""Selecting a sweep's best candidate on half of the labeled images; the rest measure it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuad.datasets.layouts import Category
from gpuad.metrics.image import compute_auroc_interval
from gpuad.values import format_value
from gpuad.workflows.sweep_file import Row


@dataclass(frozen=True)
class BestCandidate:
    """The winner of a sweep. With several categories, each AUROC is the mean over them.

    Attributes:
        params: Its value of each swept parameter, as `gpuad.create` takes them.
        auroc: Its AUROC on the held-out images, which the selection did not use. None if a category
            has fewer than 2 normal or 2 anomalous test images; all images then select.
        interval: The 95% confidence interval `(lower, upper)` of `auroc`, or None as for `auroc`.
        optimistic_auroc: The grid's highest AUROC on all images, which selection bias inflates.
    """

    params: dict[str, Any]
    auroc: float | None
    interval: tuple[float, float] | None
    optimistic_auroc: float


def compute_selection_mask(category: Category) -> np.ndarray | None:
    """Split the labeled test images in half, deterministically and stratified by defect type.

    Returns:
        Whether each image is in the selection half: bool, shape (labeled_count,). None if a class
        has fewer than 2 images.
    """
    is_anomalous = category.defective
    if min(is_anomalous.sum(), (~is_anomalous).sum()) < 2:
        return None
    defect_types = np.array([name for name in category.defect_types if name is not None])
    # The legacy generator, because its stream never changes and stored results depend on it.
    tie_breakers = np.random.RandomState(0).permutation(len(defect_types))
    order = np.lexsort((tie_breakers, defect_types, is_anomalous))
    selection_mask = np.zeros(len(defect_types), dtype=bool)
    selection_mask[order[::2]] = True
    return selection_mask


def select_best_candidate(
    rows: Sequence[Row], swept_params: Sequence[str], categories: Sequence[Category]
) -> BestCandidate | None:
    """Return the candidate with the best mean over `categories`; None if none succeeded on all."""
    groups = _group_rows_by_candidate(rows, swept_params, categories)
    if not groups:
        return None
    has_holdout = all(row["holdout_auroc"] is not None for row in groups[0])
    selection_metric = "selection_auroc" if has_holdout else "image_auroc"
    best_rows = max(groups, key=lambda group: _compute_mean(group, selection_metric))
    params = {name: best_rows[0][name] for name in swept_params}
    optimistic_auroc = max(_compute_mean(group, "image_auroc") for group in groups)
    if not has_holdout:
        return BestCandidate(params, None, None, optimistic_auroc)

    # The categories are independent, so their margins add in quadrature (Zou and Donner's MOVER).
    margins = [
        _compute_margins(row["holdout_auroc"], category)
        for row, category in zip(best_rows, categories, strict=True)
    ]
    lower_margin, upper_margin = np.linalg.norm(margins, axis=0) / len(best_rows)
    auroc = _compute_mean(best_rows, "holdout_auroc")
    interval = auroc - float(lower_margin), auroc + float(upper_margin)
    return BestCandidate(params, auroc, interval, optimistic_auroc)


def _group_rows_by_candidate(
    rows: Sequence[Row], swept_params: Sequence[str], categories: Sequence[Category]
) -> list[list[Row]]:
    """Return one row per category, in order, for each candidate that succeeded on all of them."""
    category_names = [category.name for category in categories]
    rows_by_candidate: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in rows:
        if row["category"] in category_names and not row["failure"]:
            candidate_key = tuple(format_value(row[name]) for name in swept_params)
            rows_by_candidate.setdefault(candidate_key, {})[row["category"]] = row
    return [
        [rows_by_category[name] for name in category_names]
        for rows_by_category in rows_by_candidate.values()
        if len(rows_by_category) == len(category_names)
    ]


def _compute_mean(rows: list[Row], metric: str) -> float:
    return float(sum(row[metric] for row in rows)) / len(rows)


def _compute_margins(holdout_auroc: float, category: Category) -> np.ndarray:
    """Return the signed offsets from `holdout_auroc` to its 95% interval's bounds, shape (2,)."""
    selection_mask = compute_selection_mask(category)
    assert selection_mask is not None
    is_anomalous = category.defective[~selection_mask]
    anomalous_count = int(is_anomalous.sum())
    normal_count = len(is_anomalous) - anomalous_count
    bounds = compute_auroc_interval(holdout_auroc, anomalous_count, normal_count)
    return np.array([bound - holdout_auroc for bound in bounds])
