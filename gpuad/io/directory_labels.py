"""Selection of the normal images among files, by their directory names."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gpuad.errors import DataError
from gpuad.io.discovery import require_images
from gpuad.io.label_names import (
    is_anomalous_name,
    is_mask_name,
    is_normal_name,
    is_only_anomalous_or_mask_name,
    is_test_split_name,
    split_words,
)
from gpuad.progress import log

NORMAL_NAMES = "good", "ok", "normal"
_NORMAL_DIRECTORY_PATTERN = re.compile(
    r"(goods?|ok|normal|pass|passed|io)( (parts|images|photos|samples))?"
)
_MAX_LISTED_DIRECTORIES = 8


def _is_anomalous_or_mask_name(name: str) -> bool:
    return is_anomalous_name(name) or is_mask_name(name)


def select_normal_files(paths: Sequence[Path]) -> list[Path]:
    """Expand `paths` to image files, and exclude those whose directories may contain anomalies.

    Args:
        paths: Image files and directories.

    Returns:
        The remaining image files. Exclusions are logged as a warning.

    Raises:
        DataError: If a directory contains no images, or all images are excluded.
    """
    # Path.resolve would replace the name of a symbolic link with that of its target.
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    common_depth = 0
    if len({path.anchor for path in absolute_paths}) == 1:
        common_depth = len(Path(os.path.commonpath(absolute_paths)).parts)
    has_train_directory = any(path.name.lower() == "train" for path in absolute_paths)
    selected_files: list[Path] = []
    excluded_counts: Counter[str] = Counter()
    for path, absolute_path in zip(paths, absolute_paths, strict=True):
        is_directory = path.is_dir()
        files = require_images(path) if is_directory else [path]
        names = _get_label_names(absolute_path, common_depth, is_directory)
        is_test_split = has_train_directory and any(map(is_test_split_name, names))
        if is_test_split or any(map(_is_anomalous_or_mask_name, names)):
            directory = path if is_directory else path.parent
            excluded_counts[str(directory)] += len(files)
        elif is_directory:
            selected_files += _select_in_directory(path, files, excluded_counts)
        else:
            selected_files += files
    if excluded_counts:
        listing = _format_excluded_counts(excluded_counts)
        if not selected_files:
            raise DataError(
                f"All images may be defective, according to their directory names: {listing}. "
                "Pass images of good parts, or rename the directory."
            )
        log.warning(
            "Excluded images that may be defective: %s. Training on the remaining %d.",
            listing,
            len(selected_files),
        )
    return selected_files


def _get_label_names(absolute_path: Path, common_depth: int, is_directory: bool) -> Sequence[str]:
    """Return the directory names that label a path: those below the inputs' common ancestor."""
    if not is_directory:
        return absolute_path.parts[common_depth:-1]
    if names := absolute_path.parts[common_depth:]:
        return names
    # A single directory was chosen deliberately, so only a full match of its name excludes it.
    if is_only_anomalous_or_mask_name(absolute_path.name):
        return [absolute_path.name]
    return []


def _format_excluded_counts(excluded_counts: Counter[str]) -> str:
    items = [f"{directory} ({file_count})" for directory, file_count in excluded_counts.items()]
    listing = ", ".join(items[:_MAX_LISTED_DIRECTORIES])
    if len(items) > _MAX_LISTED_DIRECTORIES:
        listing += f" and {len(items) - _MAX_LISTED_DIRECTORIES} more"
    return listing


def _select_in_directory(
    directory: Path, files: list[Path], excluded_counts: Counter[str]
) -> list[Path]:
    """Select the normal `files` under `directory`, and add the others to `excluded_counts`."""
    # The key "" groups the files that are directly in `directory`.
    files_by_subdirectory: dict[str, list[Path]] = {}
    for file in files:
        relative_parts = file.parts[len(directory.parts) :]
        name = relative_parts[0] if len(relative_parts) > 1 else ""
        files_by_subdirectory.setdefault(name, []).append(file)
    selected_names = _select_normal_names(list(files_by_subdirectory))
    selected_files: list[Path] = []
    for name, group_files in files_by_subdirectory.items():
        if name not in selected_names:
            excluded_counts[str(directory / name)] += len(group_files)
        elif name:
            selected_files += _select_in_directory(directory / name, group_files, excluded_counts)
        else:
            selected_files += group_files
    return sorted(selected_files, key=lambda path: path.parts)


def _select_normal_names(names: list[str]) -> list[str]:
    """Select among sibling directories. A training or normal directory excludes all others."""
    train_names = [name for name in names if split_words(name) in ("train", "training")]
    if train_names:
        return train_names
    if any(_NORMAL_DIRECTORY_PATTERN.fullmatch(split_words(name)) for name in names):
        return [name for name in names if is_normal_name(name)]
    return [
        name for name in names if not (_is_anomalous_or_mask_name(name) or is_test_split_name(name))
    ]
