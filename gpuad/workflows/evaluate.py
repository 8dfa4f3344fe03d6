"""Evaluation of methods, or of a fitted model, on a labeled dataset."""

from collections.abc import Sequence
from copy import copy
from itertools import chain
from pathlib import Path
from typing import Any, overload

import numpy as np

from gpuad.datasets.course import find_sample_submission, read_submission_template
from gpuad.datasets.layouts import Category, find_categories
from gpuad.datasets.masks import list_mask_files, read_masks
from gpuad.detectors import DEFAULT_METHOD, create_detectors
from gpuad.detectors.base import Detector
from gpuad.detectors.loading import load
from gpuad.errors import UsageError
from gpuad.io.cache import enable_cache
from gpuad.io.sources import ImageSource
from gpuad.progress import log, track_progress
from gpuad.reporting.tables import open_csv_writer
from gpuad.storage.outputs import PathLike, check_outputs
from gpuad.values import format_value
from gpuad.workflows.evaluate_category import GroundTruthMasks, evaluate_category
from gpuad.workflows.evaluate_report import write_evaluate_report
from gpuad.workflows.evaluation import Comparison, Report
from gpuad.workflows.loading import share_category_decodes


@overload
def evaluate(
    root: PathLike,
    method: str | None = None,
    *,
    model: Detector | PathLike | None = None,
    categories: str | Sequence[str] | None = None,
    report: PathLike | None = None,
    submission: PathLike | None = None,
    pixel_metrics: bool = True,
    **params: Any,
) -> Report: ...


# Not Sequence[str], which would also match a single str.
@overload
def evaluate(
    root: PathLike,
    method: list[str] | tuple[str, ...],
    *,
    model: Detector | PathLike | None = None,
    categories: str | Sequence[str] | None = None,
    report: PathLike | None = None,
    submission: PathLike | None = None,
    pixel_metrics: bool = True,
    **params: Any,
) -> Comparison: ...


def evaluate(
    root: PathLike,
    method: str | Sequence[str] | None = None,
    *,
    model: Detector | PathLike | None = None,
    categories: str | Sequence[str] | None = None,
    report: PathLike | None = None,
    submission: PathLike | None = None,
    pixel_metrics: bool = True,
    **params: Any,
) -> Report | Comparison:
    """Fit on each category's normal images, and compute metrics on its labeled test images.

    Args:
        root: Path of the dataset: one category's directory, a directory of categories, or a CSV
            file.
        method: A name from `gpuad.methods()`, or a list or tuple of names to compare. The default,
            None, selects "dino" unless `model` is set.
        model: A fitted detector, or the path of a model file, to evaluate without fitting. If
            `method` is also set, it is instead that method's `model` parameter, as in "winclip".
            Default: None.
        categories: The name or names of the categories to evaluate. The default, None, selects all.
        report: Path of an HTML report to write. Default: None.
        submission: Path of the course's submission CSV file to write, for a single method. The
            test images then need no labels. Default: None.
        pixel_metrics: Whether to compute pixel and region metrics, which require ground-truth masks
            and a method with anomaly maps. Default: True.
        **params: Detector parameters, such as `size=256` or `backend="cpu"`. Each method receives
            those that it defines. A fitted `model` accepts only those that need no new fit.

    Returns:
        A `Comparison` if `method` is a list or tuple, and otherwise a `Report`.

    Raises:
        UsageError: If a method, parameter or category is invalid, an output path is also an input,
            or `submission` is set with several methods.
        DataError: If `root` matches no layout, lacks required images or labels, or contains an
            unreadable image or mask.
    """
    if method and model:
        params = params | {"model": model}
        model = None
    needs_fit = not model
    detectors = _resolve_detectors(method, model, params)
    if submission and len(detectors) > 1:
        raise UsageError(f"submission requires one method, but got {len(detectors)}. Pass one.")
    outputs = [(report, "page"), (submission, "table")]
    check_outputs(*outputs)

    needs_training_images = needs_fit and any(
        detector.build_spec().min_image_count for detector in detectors
    )
    dataset = find_categories(
        root,
        categories,
        need_labels=not submission,
        need_training=needs_training_images,
        may_split=needs_fit,
    )
    dataset_files = chain.from_iterable(
        category.files + list_mask_files(category) for category in dataset
    )
    check_outputs(
        *outputs, inputs=chain(dataset_files, [find_sample_submission(Path(root)), model])
    )
    template = None
    if submission:
        template = read_submission_template(Path(root), [category.test for category in dataset])
    if needs_fit:
        _check_resources(detectors, dataset)
    if not all(category.is_split for category in dataset):
        log.warning(
            "The dataset has no train/test split, so every good image is tested. The metrics are "
            "optimistic if the model was fitted on any of them."
        )

    reports = _evaluate_dataset(
        detectors,
        dataset,
        needs_fit=needs_fit,
        with_pixel_metrics=pixel_metrics,
        with_sections=bool(report),
    )
    first_report = reports[detectors[0].method]
    is_comparison = method is not None and not isinstance(method, str)
    evaluation = Comparison(reports) if is_comparison else first_report

    if submission and template:
        calibrated_scores = [result.calibrated for result in first_report.categories.values()]
        # In the course's format, a higher score is more normal.
        normality_scores = -np.concatenate(calibrated_scores)
        with open_csv_writer(submission, template.header) as write_rows:
            write_rows(template.fill_scores(normality_scores.tolist()))
    if report:
        metadata = {"model": str(detectors[0].file_)} if model else {}
        metadata["folder"] = str(Path(root).absolute())
        backend_names = [method_report.backend.name for method_report in reports.values()]
        metadata["backend"] = ", ".join(dict.fromkeys(backend_names))
        for name, value in params.items():
            if value is not None:
                metadata[name] = format_value(value)
        write_evaluate_report(report, list(reports.values()), metadata, evaluation.table())
    return evaluation


def _resolve_detectors(
    method: str | Sequence[str] | None, model: Detector | PathLike | None, params: dict[str, Any]
) -> list[Detector]:
    if isinstance(model, Detector):
        return [copy(model).set_params(**params)]
    if model:
        return [load(model, **params)]
    if isinstance(method, str):
        return create_detectors([method], params)
    return create_detectors(method or [DEFAULT_METHOD], params)


def _check_resources(detectors: list[Detector], dataset: list[Category]) -> None:
    """Raise if a detector lacks a package, or the memory to fit the largest category."""
    largest_training_set = max((category.train for category in dataset), key=len)
    for detector in detectors:
        detector.check_installed()
        detector.check_memory(ImageSource.from_items(largest_training_set))


def _evaluate_dataset(
    detectors: list[Detector],
    dataset: list[Category],
    *,
    needs_fit: bool,
    with_pixel_metrics: bool,
    with_sections: bool,
) -> dict[str, Report]:
    """Return each detector's report, by method name."""
    # All masks are read first, so that an invalid one is reported before any fit.
    masks_by_category = {}
    if with_pixel_metrics:
        masks_by_category = {
            category.name: _read_masks_if_usable(category, detectors) for category in dataset
        }

    reports = {}
    for detector in detectors:
        # A fitted model stays on the backend that it was fitted or loaded on.
        context = detector.create_context() if needs_fit else detector.predictor.context
        reports[detector.method] = Report(
            detector.method, detector.get_params(), context.backend, {}
        )

    preprocessing_configs = [detector.preprocessing_config for detector in detectors]
    for index, category in enumerate(track_progress(dataset, "categories", len(dataset))):
        with enable_cache(), share_category_decodes(category, preprocessing_configs):
            for detector in detectors:
                reports[detector.method].categories[category.name] = evaluate_category(
                    detector,
                    category,
                    masks_by_category.get(category.name) if detector.has_maps else None,
                    remaining_categories=dataset[index + 1 :],
                    needs_fit=needs_fit,
                    with_section=with_sections,
                )
    return reports


def _read_masks_if_usable(category: Category, detectors: list[Detector]) -> GroundTruthMasks | None:
    """Return the masks of `category`, or log why it gets no pixel metrics and return None."""
    if not any(detector.has_maps for detector in detectors):
        log.info("%s: no pixel metrics, since %s has no maps.", category.name, detectors[0].method)
        return None
    masks = read_masks(category)
    if masks is None:
        log.info("%s: no pixel metrics, since it has no ground_truth masks.", category.name)
    return masks
