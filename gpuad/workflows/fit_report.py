"""The HTML report of a fit: the training outliers, and the other images' held-out scores."""

import numpy as np

from gpuad.detectors.base import Detector
from gpuad.io.items import ImageItem, get_source_name
from gpuad.postprocessing.result import Result
from gpuad.reporting.gallery import (
    MAX_PREVIEW_COUNT,
    MAX_THUMBNAIL_COUNT,
    GalleryImages,
    render_gallery_images,
)
from gpuad.reporting.page import write_page
from gpuad.reporting.section import Section
from gpuad.storage.outputs import PathLike
from gpuad.verdicts import Verdict

_SMALL_PREVIEW_SIZE = 128
_VERDICT_NAMES = {Verdict.PASS: "kept", Verdict.NONE: "kept", Verdict.FAIL: "set aside"}
_VERDICT_EXPLANATION = (
    "Each image is scored as if the model had not seen it; a copy of another has no score. Kept "
    "does not mean that the part is good. If those set aside are good, fit again with "
    "keep_suspects=true."
)
_THRESHOLD_HIGHLIGHT = "sets the threshold"
_THRESHOLD_EXPLANATION = (
    "The kept images with the highest scores set the threshold, and are marked below. Check each: "
    "a defective one raises the threshold, so that defects pass. Remove it, and fit again."
)


def write_fit_report(path: PathLike, detector: Detector) -> None:
    """Write the report of `detector`, which must have been fitted on files in this process."""
    result = detector.training_
    assert result is not None
    threshold_indices = _find_threshold_images(detector, result)
    notes = [_VERDICT_EXPLANATION]
    if threshold_indices:
        notes.append(_THRESHOLD_EXPLANATION)
    section = Section(
        title="Training images",
        image_names=[get_source_name(item, index) for index, item in enumerate(result.paths)],
        result=result,
        preprocessor=detector.model_.preprocessor,
        threshold=detector.threshold_,
        threshold_description=detector.describe_threshold(),
        notes=notes,
        gallery_images=_render_training_images(detector, result),
        verdict_names=_VERDICT_NAMES,
        highlights=dict.fromkeys(threshold_indices, _THRESHOLD_HIGHLIGHT),
    )
    metadata = {"model": str(detector.file_ or "not saved"), "method": detector.method}
    write_page(path, "gpuad fit", metadata, [section])


def _find_threshold_images(detector: Detector, result: Result) -> list[int]:
    """Return the indices of the kept images whose removal would lower the calibrated threshold."""
    if detector.threshold is not None or detector.threshold_ is None:
        return []
    is_kept = result.verdicts == Verdict.PASS
    reaches_threshold = result.scores >= detector.threshold_
    return np.flatnonzero(is_kept & reaches_threshold).tolist()


def _render_training_images(detector: Detector, result: Result) -> dict[int, GalleryImages]:
    """Render large previews of the outliers and the top scores, and small ones of the rest."""
    model = detector.model_
    outlier_indices = model.outlier_indices[:MAX_PREVIEW_COUNT]
    descending_indices = (-result.scores).argsort().tolist()
    large_selection: dict[int, tuple[ImageItem, np.ndarray | None]] = {
        index: (result.paths[index], None) for index in descending_indices[:MAX_PREVIEW_COUNT]
    }
    # The model was fitted on the kept images, so their anomaly maps would show nothing.
    outlier_maps = detector.inspect([result.paths[index] or "" for index in outlier_indices]).maps
    for row, index in enumerate(outlier_indices):
        anomaly_map = None if outlier_maps is None else outlier_maps[row]
        large_selection[index] = (result.paths[index], anomaly_map)
    small_selection = {
        index: (result.paths[index], None)
        for index in descending_indices[:MAX_THUMBNAIL_COUNT]
        if index not in large_selection
    }
    small_previews = render_gallery_images(model, result, small_selection, _SMALL_PREVIEW_SIZE)
    return small_previews | render_gallery_images(model, result, large_selection)
