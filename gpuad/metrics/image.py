"""Image-level detection metrics on NumPy arrays. Higher scores are more anomalous."""

import numpy as np

# The standard normal quantile of a two-sided 95% interval.
_Z_95 = 1.96


def compute_auroc(is_anomalous: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Compute the area under the ROC curve from the Mann-Whitney U statistic.

    Args:
        is_anomalous: Boolean labels with both classes present, shape (n,).
        scores: Anomaly scores, shape (..., n). A tied pair counts as half.

    Returns:
        The AUROC of each row of `scores`, in [0, 1], shape (...).
    """
    anomalous_count = int(np.sum(is_anomalous))
    normal_count = int(np.sum(~is_anomalous))
    rank_sum = _compute_midranks(scores)[..., is_anomalous].sum(axis=-1)
    u_statistic = rank_sum - anomalous_count * (anomalous_count - 1) / 2
    return np.asarray(u_statistic / (anomalous_count * normal_count))


def count_labels_by_score(
    is_anomalous: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the normal and the anomalous images at each distinct score.

    Args:
        is_anomalous: Boolean labels, shape (n,).
        scores: Anomaly scores, shape (n,).

    Returns:
        `(normal_counts, anomalous_counts)`, each in order of decreasing score.
    """
    distinct_scores, score_indices = np.unique(-scores, return_inverse=True)
    normal_counts = np.bincount(score_indices, ~is_anomalous, len(distinct_scores))
    anomalous_counts = np.bincount(score_indices, is_anomalous, len(distinct_scores))
    return normal_counts, anomalous_counts


def compute_cumulative_rate(counts: np.ndarray) -> np.ndarray:
    """Compute the fraction of one class at or above each threshold: its TPR or FPR.

    Args:
        counts: Samples of that class at each score, in order of decreasing score, shape (k,).

    Returns:
        Rates that rise from 0 to 1, shape (k + 1,).
    """
    return np.asarray(np.cumulative_sum(counts, include_initial=True) / counts.sum())


def compute_average_precision(normal_counts: np.ndarray, anomalous_counts: np.ndarray) -> float:
    """Compute scikit-learn's average precision from the output of `count_labels_by_score`."""
    precision = anomalous_counts.cumsum() / (normal_counts + anomalous_counts).cumsum()
    return float(anomalous_counts @ precision / anomalous_counts.sum())


def compute_best_f1(normal_counts: np.ndarray, anomalous_counts: np.ndarray) -> float:
    """Compute the maximum F1 score over all thresholds from the output of `count_labels_by_score`.

    The threshold is chosen on the evaluated samples, so the result is optimistic.
    """
    true_positives = anomalous_counts.cumsum()
    predicted_positives = (normal_counts + anomalous_counts).cumsum()
    return float(np.max(2 * true_positives / (predicted_positives + anomalous_counts.sum())))


def compute_auroc_interval(
    auroc: float, anomalous_count: int, normal_count: int
) -> tuple[float, float]:
    """Return the `(lower, upper)` bounds of a 95% confidence interval for an observed `auroc`.

    It uses Newcombe's (2006) score method, whose interval has nonzero width even at `auroc=1`.
    """
    candidates = np.linspace(0, 1, 10_001)
    mean_class_size = (anomalous_count + normal_count) / 2
    pair_correlation = (1 - candidates) / (2 - candidates) + candidates / (1 + candidates)
    variance_inflation = 1 + (mean_class_size - 1) * pair_correlation
    variance = candidates * (1 - candidates) * variance_inflation / (anomalous_count * normal_count)
    accepted = candidates[(candidates - auroc) ** 2 <= _Z_95**2 * variance]
    return float(accepted.min(initial=auroc)), float(accepted.max(initial=auroc))


def compute_max_relative_difference(reference: np.ndarray, scores: np.ndarray) -> float:
    """Return the maximum of `|scores - reference| / |reference|`.

    The denominator is at least 1% of the median `|reference|`, so that a reference score near 0
    does not dominate.
    """
    magnitudes = np.abs(reference)
    min_denominator = max(0.01 * float(np.median(magnitudes)), float(np.finfo(float).tiny))
    return float(np.max(np.abs(scores - reference) / np.maximum(magnitudes, min_denominator)))


def _compute_midranks(values: np.ndarray) -> np.ndarray:
    """Return zero-based ranks along the last axis, averaged over each run of tied values.

    It replaces `scipy.stats.rankdata`, whose import takes 0.5 s.
    """
    order = np.argsort(values, axis=-1)
    sorted_values = np.take_along_axis(values, order, axis=-1)
    indices = np.arange(values.shape[-1])
    is_run_start = np.ones(values.shape, dtype=bool)
    is_run_start[..., 1:] = sorted_values[..., 1:] != sorted_values[..., :-1]
    is_run_end = np.roll(is_run_start, -1, axis=-1)
    min_ranks = np.maximum.accumulate(np.where(is_run_start, indices, 0), axis=-1)
    run_end_indices = np.where(is_run_end, indices, len(indices))
    max_ranks = np.minimum.accumulate(run_end_indices[..., ::-1], axis=-1)[..., ::-1]
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, (min_ranks + max_ranks) / 2, axis=-1)
    return ranks
