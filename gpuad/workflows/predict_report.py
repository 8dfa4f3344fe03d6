"""The HTML report of a prediction run, with its follow-up commands."""

import os
from pathlib import Path
from typing import Any

from gpuad.detectors.base import Detector
from gpuad.io.items import get_source_name
from gpuad.io.sources import Images
from gpuad.postprocessing.result import Result
from gpuad.reporting.commands import (
    ReportActions,
    format_command,
    format_set_options,
    list_operating_points,
    quote_argument,
)
from gpuad.reporting.gallery import Gallery
from gpuad.reporting.page import write_page
from gpuad.reporting.section import Rejection, Section
from gpuad.storage.outputs import PathLike

# Windows limits a command line to 32,767 characters.
_MAX_FILE_LIST_LENGTH = 30_000
_THRESHOLD_PARAMS = "false_alarm_rate", "threshold"


def write_predict_report(
    path: PathLike,
    detector: Detector,
    images: Images,
    result: Result,
    gallery: Gallery,
    rejections: dict[int, Rejection],
    notes: list[str],
) -> None:
    """Write the report of a prediction run.

    Args:
        path: The output HTML file.
        detector: The detector that produced `result`.
        images: The caller's `images` argument, for the report's `predict` command.
        result: The result of all images.
        gallery: The gallery to which every batch was added.
        rejections: By image index, what the slider's thresholds do.
        notes: Paragraphs to display. Empty strings are skipped.
    """
    directories = {image_path.absolute().parent for image_path in result.paths if image_path}
    common_directory = Path(os.path.commonpath(directories)) if directories else None
    names = []
    for index, image_path in enumerate(result.paths):
        if image_path and common_directory:
            names.append(str(image_path.absolute().relative_to(common_directory)))
        else:
            names.append(get_source_name(None, index))
    section = Section(
        title="Verdicts",
        image_names=names,
        result=result,
        preprocessor=detector.model_.preprocessor,
        threshold=detector.threshold_,
        threshold_description=detector.describe_threshold(),
        notes=[note for note in notes if note],
        gallery_images=gallery.render_images(detector.model_, result),
        rejections=rejections,
        actions=_build_actions(detector, _list_image_arguments(images, result)),
    )
    metadata = {
        "model": str(detector.file_ or "not saved"),
        "method": detector.method,
        "folder": str(common_directory or "none; the images came from memory"),
    }
    write_page(path, "gpuad inspection", metadata, [section])


def _list_image_arguments(images: Images, result: Result) -> list[str] | None:
    """Return `ReportActions.image_arguments`.

    A directory may gain files after the run, so it is named only if its files are too many to list.
    """
    paths = [path for path in result.paths if path]
    if len(paths) < len(result):
        return ["PHOTOS"]
    if sum(len(quote_argument(path.absolute())) + 1 for path in paths) <= _MAX_FILE_LIST_LENGTH:
        return None
    items: Any = images if isinstance(images, list | tuple) else [images]
    if len(items) >= len(paths) or not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    return [quote_argument(Path(item).absolute()) for item in items]


def _build_actions(detector: Detector, image_arguments: list[str] | None) -> ReportActions:
    model_path = detector.file_ or Path("MODEL.gpuad")
    # Defaults are stated too, since the model file may hold other values.
    params = {name: getattr(detector, name) for name in detector.list_adjustable_params()}
    threshold_params = {name: params.pop(name) for name in _THRESHOLD_PARAMS}
    if weights_path := params.pop("weights", None):
        params["weights"] = Path(weights_path).absolute()
    if detector.backend:
        params["backend"] = detector.backend
    options = format_set_options(params)
    # With any other output, a second report's command would start again from the original model.
    update_command = format_command(["update", model_path, "-o", model_path])
    return ReportActions(
        predict_command=f"{format_command(['predict', model_path])} {options}",
        image_arguments=image_arguments,
        update_command=f"{update_command} {options}",
        threshold_options=format_set_options(threshold_params),
        update_errors={
            "good": detector.get_update_error(with_good=True),
            "defects": detector.get_update_error(with_good=False),
        },
        operating_points=list_operating_points(
            detector.model_.calibration, detector.false_alarm_rate
        ),
    )
