"""A sweep's unit of work: candidates that share their expensive steps, on one category."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuad.batching import get_batch_slices
from gpuad.datasets.layouts import Category
from gpuad.detectors.base import Detector
from gpuad.errors import BackendError, GpuadError, OutOfMemoryError
from gpuad.io.sources import ImageSource
from gpuad.metrics.image import compute_auroc
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.training.candidates import score_candidates
from gpuad.training.checks import check_data
from gpuad.values import format_value
from gpuad.workflows.loading import CategoryImages
from gpuad.workflows.selection import compute_selection_mask
from gpuad.workflows.sweep_file import METRIC_COLUMNS, Row

#: The category's name, and the formatted preprocessing parameters.
type ImagesKey = tuple[str, str]


@dataclass(frozen=True)
class Task:
    """Candidates with the same preprocessing, extractor, seed, backend and precision.

    Attributes:
        category: The category to evaluate them on.
        swept_params: Names of the grid's parameters.
        candidates: An unfitted detector for each combination of values.
    """

    category: Category
    swept_params: tuple[str, ...]
    candidates: list[Detector]

    @property
    def preprocessing_config(self) -> PreprocessingConfig:
        """The preprocessing that all candidates share."""
        return self.candidates[0].preprocessing_config

    @property
    def images_key(self) -> ImagesKey:
        """A key that is equal for tasks that use the same decoded images."""
        return self.category.name, _format_config(self.preprocessing_config)

    def build_row(
        self, candidate: Detector, metrics: Sequence[float | None], failure: str = ""
    ) -> Row:
        """Return the row of `candidate`, with `metrics` in the order of `METRIC_COLUMNS`."""
        return {
            "category": self.category.name,
            **{name: getattr(candidate, name) for name in self.swept_params},
            **dict(zip(METRIC_COLUMNS, metrics, strict=True)),
            "failure": " ".join(failure.split()),
        }

    def build_failed_rows(self, candidates: Sequence[Detector], failure: str) -> list[Row]:
        """Return a row without metrics for each candidate, with the error message `failure`."""
        metrics = [None] * len(METRIC_COLUMNS)
        return [self.build_row(candidate, metrics, failure) for candidate in candidates]


def plan_tasks(
    pending: Sequence[tuple[Category, list[Detector]]],
    swept_params: tuple[str, ...],
    worker_count: int,
) -> list[Task]:
    """Group the pending candidates of each category into tasks.

    Tasks are sorted by `images_key`, so that images are decoded once. A group is split only to give
    each of `worker_count` workers a task.
    """
    tasks = [
        Task(category, swept_params, group)
        for category, candidates in pending
        for group in _group_candidates(candidates)
    ]
    tasks.sort(key=lambda task: task.images_key)
    split_count = math.ceil(worker_count / max(len(tasks), 1))
    return [subtask for task in tasks for subtask in _split_task(task, split_count)]


def run_task(task: Task, load_images: Callable[[Task], CategoryImages]) -> Iterator[list[Row]]:
    """Yield the task's rows in batches, as they finish.

    A candidate that fails yields a row with its error. An error of `load_images` propagates.
    """
    try:
        task.candidates[0].check_memory(ImageSource.from_items(task.category.train))
    except OutOfMemoryError as error:
        yield task.build_failed_rows(task.candidates, str(error))
        return
    images = load_images(task)
    valid_candidates = []
    for candidate in task.candidates:
        try:
            check_data(candidate.build_spec(), images.train.pixels.shape)
            valid_candidates.append(candidate)
        except GpuadError as error:
            yield task.build_failed_rows([candidate], str(error))
    yield from compute_candidate_rows(task, valid_candidates, images)


def compute_candidate_rows(
    task: Task, candidates: list[Detector], images: CategoryImages
) -> Iterator[list[Row]]:
    """Fit and score `candidates`, a subset of the task's, and yield their rows in batches."""
    if not candidates:
        return
    category = task.category
    unfinished = dict(enumerate(candidates))
    context = candidates[0].create_context()
    seed = candidates[0].random_state
    selection_mask = compute_selection_mask(category)
    try:
        specs = [
            candidate.configure_for_category(category.name).build_spec() for candidate in candidates
        ]
        batches = score_candidates(specs, images.train, images.test.pixels, seed, context)
        for indices, scores in batches:
            if not np.isfinite(scores).all():
                raise ArithmeticError("an anomaly score is NaN or infinite")
            labeled_scores = scores[:, category.labelled]
            metric_rows = _compute_metrics(category.defective, labeled_scores, selection_mask)
            yield [
                task.build_row(unfinished.pop(index), metrics)
                for index, metrics in zip(indices, metric_rows, strict=True)
            ]
        return
    except BackendError:
        raise
    except Exception as error:  # No other error of one candidate may stop the rest.
        failure = str(error) if isinstance(error, GpuadError) else repr(error)
    context.backend.release_memory()
    remaining = list(unfinished.values())
    if len(candidates) == 1:
        yield task.build_failed_rows(remaining, failure)
        return
    # Bisection isolates the failing candidate, and shrinks a batch that ran out of memory.
    middle = len(remaining) // 2
    yield from compute_candidate_rows(task, remaining[:middle], images)
    yield from compute_candidate_rows(task, remaining[middle:], images)


def _format_config(config: PreprocessingConfig) -> str:
    return ";".join(map(format_value, vars(config).values()))


def _group_candidates(candidates: list[Detector]) -> list[list[Detector]]:
    groups: dict[str, list[Detector]] = {}
    for candidate in candidates:
        shared_params = (
            _format_config(candidate.preprocessing_config),
            candidate.random_state,
            candidate.backend,
            candidate.build_spec().extractor,
            getattr(candidate, "precision", None),
        )
        groups.setdefault(repr(shared_params), []).append(candidate)
    return list(groups.values())


def _split_task(task: Task, split_count: int) -> list[Task]:
    candidate_count = len(task.candidates)
    chunks = get_batch_slices(candidate_count, math.ceil(candidate_count / split_count))
    return [replace(task, candidates=task.candidates[chunk]) for chunk in chunks]


def _compute_metrics(
    is_anomalous: np.ndarray, scores: np.ndarray, selection_mask: np.ndarray | None
) -> list[tuple[float | None, ...]]:
    """Return `METRIC_COLUMNS` for each row of `scores`, shape (candidate_count, labeled_count)."""
    image_aurocs = compute_auroc(is_anomalous, scores).tolist()
    if selection_mask is None:
        return [(auroc, None, None) for auroc in image_aurocs]
    selection_aurocs, holdout_aurocs = (
        compute_auroc(is_anomalous[mask], scores[:, mask]).tolist()
        for mask in (selection_mask, ~selection_mask)
    )
    return list(zip(image_aurocs, selection_aurocs, holdout_aurocs, strict=True))
