"""Grid search: evaluating every combination of parameter values on every category."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from gpuad import param_validation
from gpuad.backend import GPU_BACKENDS, list_gpu_ids, resolve_backend_name
from gpuad.datasets.layouts import Category, find_categories
from gpuad.detectors import DEFAULT_METHOD, create
from gpuad.detectors.base import Detector
from gpuad.errors import UsageError
from gpuad.io.roi_param import compute_roi_digest
from gpuad.progress import log, track_progress
from gpuad.storage.outputs import ANY_KIND, PathLike, check_outputs
from gpuad.storage.sweep_format_1 import get_resume_defaults
from gpuad.values import format_value
from gpuad.workflows.grid import Grid, expand_grid
from gpuad.workflows.sweep_file import Experiment, Row, RowKey, SweepFile, open_sweep_file
from gpuad.workflows.sweep_prefetch import ImagePrefetcher
from gpuad.workflows.sweep_rows import SweepRows
from gpuad.workflows.sweep_tasks import plan_tasks, run_task

# These do not affect a row, so a sweep may resume with other values.
_RESULT_INDEPENDENT_PARAMS = (
    "backend",
    "false_alarm_rate",
    "threshold",
    "keep_suspects",
    "channel_order",
    "min_area",
)
# About this many candidates are checked for unused parameters, since each check builds specs.
_UNUSED_PARAM_SAMPLE_SIZE = 64

#: The formatted value of each swept parameter.
type CandidateKey = tuple[str, ...]


def sweep(
    root: PathLike,
    method: str = DEFAULT_METHOD,
    grid: Grid | None = None,
    *,
    categories: str | Sequence[str] | None = None,
    csv: PathLike | None = None,
    plot: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **params: Any,
) -> SweepRows:
    """Measure the image AUROC of each combination of `grid`'s values, on each category.

    A candidate that fails does not stop the others: its row holds the error message.

    Args:
        root: A labeled dataset: one category's directory, a directory of categories, or a CSV file.
        method: Name of the method, as `gpuad.methods()` lists them. Default: "dino".
        grid: Required. The values of each swept parameter: an iterable, a single value, or a string
            of comma-separated values and `START:STOP:COUNT[:log]` ranges, as in "1e-4:1e-1:10:log".
            At most 1,000,000 combinations.
        categories: Name or names of the categories to evaluate. Default: all.
        csv: File that rows are appended to as they finish. If it exists, only its missing and
            failed rows are computed. Default: no file.
        plot: A .png, .svg or .pdf file for a plot of AUROC over the grid. Default: no plot.
        workers: Number of local Dask worker processes, each with one GPU if there are any.
            Default: run in this process.
        scheduler: Address of a running Dask scheduler, instead of `workers`. Its workers need
            `root` at the same absolute path.
        **params: Parameters of the method that are fixed for all candidates, including `backend`.

    Returns:
        A list with one dict for each category and candidate, with the methods `winner()` and
        `summary()`.

    Raises:
        UsageError: An argument, a parameter or a grid value is invalid.
        DataError: The dataset or an image is unusable, or `csv` belongs to another sweep.
        BackendError: The backend, an optional package or the scheduler is unavailable.
    """
    grid = grid or {}
    if csv:
        defaults = get_resume_defaults(Path(csv), method)
        params = {name: value for name, value in defaults.items() if name not in grid} | params
    base_detector = create(method, **params)
    candidates = expand_grid(base_detector, grid)
    swept_params = tuple(grid)
    _check_fixed_params(params, swept_params, candidates)
    (param_validation.POSITIVE_INTEGER | param_validation.NONE).check("workers", workers)
    if workers and scheduler:
        raise UsageError("Pass workers or scheduler, not both.")
    uses_dask = bool(workers or scheduler)
    # Dask workers check their own backends, so this process then needs no GPU.
    deferred_checks = [] if uses_dask else _check_missing_backends(candidates)
    if plot:
        from gpuad.reporting.plots import check_plot_path, write_sweep_plot

        check_plot_path(plot)
    outputs = [(csv, ANY_KIND), (plot, "plot")]
    check_outputs(*outputs)
    dataset = find_categories(
        Path(root).absolute() if scheduler else root,
        categories,
        need_training=base_detector.build_spec().min_image_count > 0,
    )
    check_outputs(*outputs, inputs=(path for category in dataset for path in category.files))

    digests = {}
    if csv or uses_dask:
        digests = {category.name: category.compute_digest() for category in dataset}
    candidates_by_key = {
        tuple(format_value(getattr(candidate, name)) for name in swept_params): candidate
        for candidate in candidates
    }
    experiment = _build_experiment(base_detector, swept_params, candidates_by_key, digests)

    with ExitStack() as stack:
        sweep_file = stack.enter_context(open_sweep_file(Path(csv), experiment)) if csv else None
        rows_by_key = sweep_file.finished_rows if sweep_file else {}
        pending = [
            (category, _list_pending(category, candidates_by_key, rows_by_key))
            for category in dataset
        ]
        pending_count = sum(len(category_candidates) for _, category_candidates in pending)
        log.info("%d of %d rows to compute", pending_count, len(candidates) * len(dataset))
        if uses_dask and pending_count:
            from gpuad.workflows import cluster

            client = stack.enter_context(cluster.connect(workers, scheduler, base_detector.backend))
            tasks = plan_tasks(pending, swept_params, cluster.count_workers(client))
            batches = cluster.run_tasks(client, tasks, digests)
        else:
            tasks = plan_tasks(pending, swept_params, worker_count=1)
            prefetcher = stack.enter_context(ImagePrefetcher(tasks))
            for detector in deferred_checks:  # The device starts while the first images decode.
                detector.check_installed()
            batches = chain.from_iterable(run_task(task, prefetcher.load_images) for task in tasks)
        for row in track_progress(_save_rows(batches, sweep_file), "sweep", pending_count):
            rows_by_key[experiment.get_row_key(row)] = row

    # A row from the file holds parsed values, which may differ in type from the grid's.
    ordered_rows = (
        rows_by_key[category.name, *key] | {name: getattr(candidate, name) for name in swept_params}
        for category in dataset
        for key, candidate in candidates_by_key.items()
    )
    rows = SweepRows(ordered_rows, method, params, swept_params, dataset)
    if plot:
        write_sweep_plot(plot, rows, swept_params)
    return rows


def _check_fixed_params(
    params: dict[str, Any], swept_params: tuple[str, ...], candidates: list[Detector]
) -> None:
    """Raise if one of `params` is also swept, and warn about those that no candidate uses."""
    if duplicates := [name for name in swept_params if name in params]:
        raise UsageError(f"{duplicates[0]} is both fixed and in the grid. Specify it once.")
    unused = set(params)
    step = max(len(candidates) // _UNUSED_PARAM_SAMPLE_SIZE, 1)
    for candidate in [*candidates[::step], candidates[-1]]:
        if not unused:
            break
        unused &= set(candidate.list_unused_params())
    if unused:
        method = candidates[0].method
        log.warning("With these settings, %s does not use %s.", method, ", ".join(sorted(unused)))


def _check_missing_backends(candidates: list[Detector]) -> list[Detector]:
    """Raise if a named backend is missing, and return a candidate for each one not yet started."""
    deferred_checks = []
    for backend, candidate in {candidate.backend: candidate for candidate in candidates}.items():
        if _is_known_present(resolve_backend_name(backend)):
            deferred_checks.append(candidate)
        else:
            candidate.check_installed()
    return deferred_checks


def _is_known_present(backend_name: str) -> bool:
    """Return whether the backend's package and device exist, without starting the device."""
    if backend_name in ("auto", "cpu"):
        return True
    if backend_name not in GPU_BACKENDS or find_spec(backend_name) is None:
        return False
    return backend_name == "torch" or bool(list_gpu_ids(backend_name))  # torch has a CPU device.


def _build_experiment(
    base_detector: Detector,
    swept_params: tuple[str, ...],
    candidate_keys: Iterable[CandidateKey],
    digests: dict[str, str],
) -> Experiment:
    fixed_params = {
        name: format_value(value)
        for name, value in base_detector.get_params().items()
        if name not in swept_params + _RESULT_INDEPENDENT_PARAMS
    }
    # A mask file may change while its path stays the same.
    if base_detector.roi is not None and "roi" in fixed_params:
        fixed_params["roi"] = compute_roi_digest(base_detector.roi)
    columns = zip(*candidate_keys, strict=True)
    grid = {name: set(values) for name, values in zip(swept_params, columns, strict=True)}
    return Experiment(base_detector.method, swept_params, fixed_params, digests, grid)


def _list_pending(
    category: Category,
    candidates_by_key: Mapping[CandidateKey, Detector],
    finished_rows: Mapping[RowKey, Row],
) -> list[Detector]:
    return [
        candidate
        for key, candidate in candidates_by_key.items()
        if (category.name, *key) not in finished_rows
    ]


def _save_rows(batches: Iterable[list[Row]], sweep_file: SweepFile | None) -> Iterator[Row]:
    """Yield each row, after its batch is appended to `sweep_file`."""
    if sweep_file:
        sweep_file.rewrite()
    for batch in batches:
        if sweep_file:
            sweep_file.append(batch)
        yield from batch
