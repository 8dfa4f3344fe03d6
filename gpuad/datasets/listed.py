"""Dataset layouts in which a CSV file lists the images."""

import unicodedata
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpuad.datasets.category import GOOD, Category, CategoryReaders
from gpuad.datasets.tables import parse_integer, read_table
from gpuad.errors import DataError
from gpuad.io.label_names import is_ambiguous_name, is_normal_name
from gpuad.progress import log

_PATH_COLUMNS = "path", "image", "file", "filename", "image_path"
_SPLIT_BY_ALIAS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
}
_VISA_SPLIT_DIRECTORY = "split_csv"
_MISSING_LABELS = "", "?", "n/a", "#n/a", "na", "nan", "null", "unlabeled", "unlabelled"
_MAX_LISTED_ERRORS = 20
_MAX_LISTED_LABELS = 8


class _Row(NamedTuple):
    line_number: int
    path: str
    label: str
    split: str
    mask: str


class _Annotation(NamedTuple):
    split: str
    defect_type: str | None


def detect_csv_layout(path: Path) -> CategoryReaders:
    """Detect a CSV file with path and label columns, and optional split, mask and category ones."""
    if not path.is_file():
        return {}
    header, _, numbered_rows = read_table(path, ("label",))
    column_names = [cell.casefold() for cell in header]

    def get_column(*aliases: str) -> list[str]:
        for alias in aliases:
            if alias in column_names:
                column = column_names.index(alias)
                return [cells[column] for _, cells in numbered_rows]
        return [""] * len(numbered_rows)

    image_paths = get_column(*_PATH_COLUMNS)
    if not any(image_paths):
        raise DataError(f"{path} has no column of paths. Name it {' or '.join(_PATH_COLUMNS)}.")
    line_numbers = [line_number for line_number, _ in numbered_rows]
    labels = get_column("label")
    splits = get_column("split")
    mask_paths = get_column("mask", "mask_path")
    rows = map(_Row, line_numbers, image_paths, labels, splits, mask_paths)
    rows_by_category: dict[str, list[_Row]] = {}
    for name, row in zip(get_column("category", "object"), rows, strict=True):
        rows_by_category.setdefault(name or path.stem, []).append(row)
    return {
        name: partial(_read_category, path, name, category_rows)
        for name, category_rows in rows_by_category.items()
    }


def detect_visa_layout(directory: Path) -> CategoryReaders:
    """Detect the VisA download, or one of its categories. Both use VisA's one-class split."""
    csv_path = directory / _VISA_SPLIT_DIRECTORY / "1cls.csv"
    if csv_path.is_file():
        readers = detect_csv_layout(csv_path)
        return {name: read for name, read in readers.items() if (directory / name).is_dir()}
    if (directory / "Data").is_dir():
        category_directory = directory.resolve()
        readers = detect_visa_layout(category_directory.parent)
        return {name: read for name, read in readers.items() if name == category_directory.name}
    return {}


def _read_category(csv_path: Path, name: str, rows: list[_Row], need_training: bool) -> Category:
    directory = csv_path.parent
    if csv_path.resolve().parent.name == _VISA_SPLIT_DIRECTORY:
        directory = directory.resolve().parent
    is_split = any(row.split for row in rows)
    annotations, masks = _parse_rows(csv_path, directory, rows, is_split)

    has_test_split = any(annotation.split == "test" for annotation in annotations.values())
    test_split = "test" if has_test_split else "validation"
    train = []
    test = []
    defect_types = []
    for image, (split, defect_type) in annotations.items():
        if split == "train" and defect_type in (GOOD, None):
            train.append(image)
        elif split == test_split:
            test.append(image)
            defect_types.append(defect_type)
    if is_split and need_training and not train:
        raise DataError(
            f"{csv_path}: {name} has no good image in the train split. Check the labels."
        )
    unused_count = len(annotations) - len(train) - len(test)
    if unused_count:
        log.warning(
            "%s: %d validation or defective training images are excluded.", name, unused_count
        )
    return Category(
        name=name,
        directory=directory,
        train_directory=None,
        train=train,
        test=test,
        defect_types=defect_types,
        table=csv_path,
        listed_masks=masks,
        is_split=is_split,
    )


def _parse_rows(
    csv_path: Path, directory: Path, rows: list[_Row], is_split: bool
) -> tuple[dict[Path, _Annotation], dict[Path, Path]]:
    """Return the annotations and the mask paths, both keyed by image path."""
    defect_type_by_label = _map_labels_to_defect_types(csv_path, {row.label for row in rows})
    annotations: dict[Path, _Annotation] = {}
    masks: dict[Path, Path] = {}
    errors = []
    for row in rows:
        location = f"{csv_path}, line {row.line_number}"
        image = _find_file(directory, row.path)
        mask = _find_file(directory, row.mask)
        if not image or (row.mask and not mask):
            missing_path = row.mask if image else row.path
            errors.append(
                f"{location}: {missing_path!r} is not a file in {directory}. Correct the path; if "
                "it has non-ASCII characters, save the table as CSV UTF-8."
            )
            continue
        split = _SPLIT_BY_ALIAS.get(row.split.casefold()) if is_split else "test"
        if not split:
            errors.append(f"{location}: split {row.split!r} must be train, val or test.")
            continue
        annotation = _Annotation(split, defect_type_by_label[row.label])
        if annotations.get(image, annotation) != annotation:
            errors.append(f"{location}: {row.path!r} has another label or split in an earlier row.")
            continue
        annotations[image] = annotation
        if mask:
            masks[image] = mask
    if errors:
        lines = errors[:_MAX_LISTED_ERRORS]
        if len(errors) > _MAX_LISTED_ERRORS:
            lines.append(f"And {len(errors) - _MAX_LISTED_ERRORS} more.")
        raise DataError("\n".join(lines))
    return annotations, masks


def _map_labels_to_defect_types(csv_path: Path, labels: set[str]) -> dict[str, str | None]:
    """Return each label's defect type. Any text that does not mean normal is a defect type."""
    missing_labels = {label for label in labels if label.casefold() in _MISSING_LABELS}
    defect_types: dict[str, str | None] = dict.fromkeys(missing_labels)
    numbers = {label: parse_integer(label) for label in labels - missing_labels}
    if not numbers:
        return defect_types
    if None not in numbers.values():
        normal_label = 1 if set(numbers.values()) == {1, -1} else 0
        log.warning(
            "%s: label %d is interpreted as good, and any other as defective.",
            csv_path,
            normal_label,
        )
        for label, number in numbers.items():
            defect_types[label] = GOOD if number == normal_label else f"label {number}"
        return defect_types
    for label in numbers:
        if is_ambiguous_name(label):
            raise DataError(
                f"{csv_path}: the label {label!r} may mean good or defective. Replace it with "
                "good, or name the defect without the words good, ok and normal."
            )
        defect_types[label] = GOOD if is_normal_name(label) else label
    if GOOD not in defect_types.values():
        listing = ", ".join(sorted(numbers)[:_MAX_LISTED_LABELS])
        raise DataError(
            f"{csv_path}: none of its labels ({listing}) means good. "
            "Label the good images good, ok or normal."
        )
    return defect_types


def _find_file(directory: Path, listed_path: str) -> Path | None:
    """Resolve a path that may have another system's separators or Unicode normalization form."""
    posix_path = listed_path.replace("\\", "/")
    nfc_path = unicodedata.normalize("NFC", posix_path)
    nfd_path = unicodedata.normalize("NFD", posix_path)
    for candidate in listed_path, nfc_path, nfd_path:
        if (directory / candidate).is_file():
            return directory / candidate
    return None
