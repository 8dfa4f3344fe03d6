"""A human-readable summary of a model file."""

from pathlib import Path

from gpuad.detectors.base import Detector
from gpuad.detectors.loading import load
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.storage.model_files import read_metadata
from gpuad.storage.outputs import PathLike
from gpuad.values import format_value

# The backend is not saved, and the ROI has a separate entry.
_OMITTED_PARAMS = "backend", "roi"


def describe_model_file(path: PathLike) -> dict[str, str]:
    """Return the entries that `gpuad info MODEL` prints, by label, omitting any that is empty."""
    detector = load(path, "cpu")
    model = detector.model_
    description = detector.describe()
    params = detector.get_params()
    source_shape = model.preprocessor.source_shape
    min_defect_width = description.get("smallest_defect_seen")
    exemplar_count = 0
    if model.feedback is not None and model.feedback.normal_exemplars is not None:
        exemplar_count = len(model.feedback.normal_exemplars)

    entries = {
        "file": _describe_file(path),
        "method": detector.method,
        "photos": f"{source_shape[1]} wide and {source_shape[0]} high" if source_shape else None,
        "roi": _describe_roi(model.preprocessor),
        "working size": "{} x {} x {}".format(*description["shape"]),
        "tiles": description.get("tiles"),
        "smallest defect": f"about {min_defect_width:.0f} px wide" if min_defect_width else None,
        "scorer": description.get("scorer"),
        "precision": model.precision if "precision" in params else None,
        "verdicts": detector.describe_threshold(),
        "set aside": len(model.outlier_indices),
        "known defects": len(model.defect_scores),
        "harmless marks": f"{exemplar_count} patches" if exemplar_count else None,
        "update": _describe_update_support(detector),
        "parameters": " ".join(
            f"{name}={format_value(value)}"
            for name, value in params.items()
            if name not in _OMITTED_PARAMS and value is not None
        ),
    }
    return {label: str(value) for label, value in entries.items() if value}


def _describe_file(path: PathLike) -> str:
    metadata = read_metadata(path)
    megabytes = Path(path).stat().st_size / 1e6
    return (
        f"{megabytes:.1f} MB, format {metadata['format_version']}, "
        f"written by gpuad {metadata['written_by']}"
    )


def _describe_roi(preprocessor: PreProcessor) -> str | None:
    roi = preprocessor.roi
    if roi is None:
        return None
    box = ",".join(map(str, roi.box))
    return f"a mask in {box}" if roi.packed_mask else box


def _describe_update_support(detector: Detector) -> str:
    if error := detector.get_update_error(with_good=False):
        return error
    if detector.get_update_error(with_good=True):
        return "takes defects"
    return "takes good images and defects"
