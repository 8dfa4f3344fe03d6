"""Discovery of the dataset categories under a path. The first matching layout is used."""

from collections.abc import Sequence
from pathlib import Path

from gpuad.datasets import directories, listed
from gpuad.datasets.category import GOOD, Category, CategoryReaders, LayoutDetector
from gpuad.datasets.splitting import split_category
from gpuad.errors import DataError, make_unknown_name_error
from gpuad.io.discovery import is_ignored_name
from gpuad.progress import log
from gpuad.storage.outputs import PathLike

__all__ = ["GOOD", "Category", "find_categories"]

_LAYOUT_DETECTORS: tuple[LayoutDetector, ...] = (
    listed.detect_csv_layout,
    directories.detect_train_test_layout,
    listed.detect_visa_layout,
    directories.detect_good_bad_layout,
)
_MAX_LISTED_ENTRIES = 12
_MAX_LISTED_NESTED_ENTRIES = 4


def find_categories(
    root: PathLike,
    names: str | Sequence[str] | None = None,
    *,
    need_labels: bool = True,
    need_training: bool = True,
    may_split: bool = True,
) -> list[Category]:
    """Find and read the dataset categories under `root`.

    Args:
        root: A CSV file, the directory of one category, or a directory of categories.
        names: Names of the categories to read. None reads all of them.
        need_labels: Whether test labels that leave AUROC undefined are an error, not a warning.
        need_training: Whether missing training images are an error.
        may_split: Whether a category with no train/test split gets a seeded one, which assigns
            most of its normal images to training.

    Returns:
        The categories, in the dataset's order.

    Raises:
        DataError: If `root` is missing, matches no layout, or lacks required images or labels.
        UsageError: If `names` contains an unknown category.
    """
    root = Path(root)
    if not root.exists():
        raise DataError(f"{root} is not a directory or a CSV file. Check the path.")
    readers = _detect_layout(root)
    if not readers:
        for entry in _list_entries(root):
            if entry.is_dir():
                readers |= _detect_layout(entry)
    if not readers:
        raise DataError(_describe_unknown_layout(root))

    if isinstance(names, str):
        names = [names]
    requested_names = names or list(readers)
    for name in requested_names:
        if name not in readers:
            raise make_unknown_name_error("category", name, readers)
    categories = [read(need_training) for name, read in readers.items() if name in requested_names]
    if may_split:
        categories = [
            category if category.is_split else split_category(category) for category in categories
        ]

    label_errors = []
    for category in categories:
        log.info("%s", category.describe())
        if error := category.get_auroc_error():
            label_errors.append(error)
    if label_errors:
        message = "\n".join(label_errors)
        if need_labels:
            raise DataError(message)
        log.warning("%s", message)
    return categories


def _detect_layout(path: Path) -> CategoryReaders:
    for detect in _LAYOUT_DETECTORS:
        if readers := detect(path):
            return readers
    return {}


def _list_entries(directory: Path) -> list[Path]:
    entries = sorted(directory.iterdir()) if directory.is_dir() else []
    return [entry for entry in entries if not is_ignored_name(entry.name)]


def _format_entries(directory: Path, max_count: int) -> str:
    entries = _list_entries(directory)
    if not entries:
        return "no entries"
    names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries[:max_count]]
    listing = ", ".join(names)
    if len(entries) > max_count:
        listing += f" and {len(entries) - max_count} more"
    return listing


def _describe_unknown_layout(root: Path) -> str:
    listing = _format_entries(root, _MAX_LISTED_ENTRIES)
    lines = [f"{root} matches no dataset layout. It has {listing}."]
    subdirectories = [entry for entry in _list_entries(root) if entry.is_dir()]
    for subdirectory in subdirectories[:_MAX_LISTED_ENTRIES]:
        listing = _format_entries(subdirectory, _MAX_LISTED_NESTED_ENTRIES)
        lines.append(f"  {subdirectory.name}/ has {listing}")
    lines.append(
        "Pass a directory with train/ and test/, or with good/ and bad/; a directory of such "
        "directories; or a CSV file with the columns path and label."
    )
    return "\n".join(lines)
