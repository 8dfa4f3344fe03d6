"""Reading the images that feedback learns from, without those whose labels contradict it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gpuad.errors import DataError, UsageError
from gpuad.io.batches import ImageBatch
from gpuad.io.label_names import is_anomalous_name, is_mask_name, is_normal_name
from gpuad.io.reading import read_all
from gpuad.io.sources import Images, ImageSource, resolve_training_images
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.progress import log

# Feedback corrects verdicts, so a given directory with such a name states the wrong one.
_VERDICT_PATTERN = re.compile(
    r"(false[ _-]?)?(reject(s|ed)?|fail(s|ed|ures?)?|pass(es|ed)?)[\d _-]*", re.IGNORECASE
)


def read_feedback_images(
    images: Images | None,
    preprocessor: PreProcessor,
    *,
    is_normal: bool,
    bgr: bool,
    source_channels: int,
) -> ImageBatch | None:
    """Return normal or anomalous `images`, except for directories with the opposite label."""
    if images is None:
        return None
    given_paths = list_given_paths(images)
    screens_as_fit = is_normal and not any(map(_is_verdict_directory, given_paths))
    source = resolve_training_images(
        images, bgr=bgr, source_channels=source_channels, normal_only=screens_as_fit
    )
    if not screens_as_fit:
        source = _exclude_opposite_labels(source, given_paths, is_normal)
    return read_all(source, preprocessor) if source.count else None


def list_given_paths(images: Images | ImageBatch | None) -> list[Path]:
    """Return the paths in `images`, without expanding directories or consuming a generator."""
    if isinstance(images, ImageBatch):
        return [image.path for image in images.images if image.path]
    entries: Iterable[object] = images if isinstance(images, list | tuple) else [images]
    return [Path(entry) for entry in entries if isinstance(entry, str | os.PathLike)]


def check_disjoint(normal: Images | ImageBatch | None, defects: Images | ImageBatch | None) -> None:
    """Raise if a path is in both `normal` and `defects`."""
    defect_paths = {path.resolve() for path in list_given_paths(defects)}
    if not defect_paths:
        return
    if common_paths := defect_paths & {path.resolve() for path in list_given_paths(normal)}:
        raise UsageError(
            f"{min(common_paths)} is given both as good and as a defect. Remove it from one."
        )


def _is_verdict_directory(path: Path) -> bool:
    return bool(_VERDICT_PATTERN.fullmatch(path.name)) and path.is_dir()


def _exclude_opposite_labels(
    source: ImageSource, given_paths: list[Path], is_normal: bool
) -> ImageSource:
    """Drop the files in directories of masks or of the other label, unless given by name."""
    given_directories = [path for path in given_paths if path.is_dir()]
    if not given_directories:
        return source
    is_opposite_name = is_anomalous_name if is_normal else is_normal_name
    kept_indices = []
    excluded_directories = set()
    for index, item in enumerate(source.items):
        if isinstance(item, Path) and item not in given_paths:
            names = _list_label_names(item, given_directories)
            if any(is_opposite_name(name) or is_mask_name(name) for name in names):
                excluded_directories.add(str(item.parent))
                continue
        kept_indices.append(index)
    if not excluded_directories:
        return source
    label = "good images" if is_normal else "defects"
    message = (
        f"By their directory names, these are not {label}: "
        f"{', '.join(sorted(excluded_directories))}. If they are, rename the directory."
    )
    if not kept_indices:
        raise DataError(message)
    log.warning("%s Using the remaining %d images.", message, len(kept_indices))
    return source.select(np.array(kept_indices))


def _list_label_names(file: Path, given_directories: list[Path]) -> list[str]:
    names: list[str] = []
    for directory in given_directories:
        if file.is_relative_to(directory):
            names += file.parent.relative_to(directory).parts
            # A shell pattern such as checked/* gives the subdirectories themselves.
            if len(given_directories) > 1 and not _is_verdict_directory(directory):
                names.append(directory.name)
    return names
