"""The course project's CSV files: the labels in val.csv, and the sample submission."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from gpuad.datasets.tables import parse_integer, read_table
from gpuad.errors import DataError
from gpuad.io.discovery import find_child

_IS_ANOMALOUS_BY_LABEL = {1: False, -1: True}


def read_labels(path: Path, images: Sequence[Path]) -> dict[Path, bool]:
    """Read the labels in a val.csv file.

    Args:
        path: CSV file with the columns `id` (a file name, stem or number) and `label` (1 or -1).
        images: Test images that the IDs refer to.

    Returns:
        Whether each labeled image is anomalous. Unlabeled images are omitted.

    Raises:
        DataError: If any row is invalid. The message lists all such rows.
    """
    images_by_id: dict[str | int, list[Path]] = {}
    for image in images:
        for key in {_normalize_id(image.name), _normalize_id(image.stem)}:
            images_by_id.setdefault(key, []).append(image)

    _, (id_column, label_column), rows = read_table(path, ("id", "label"))
    labels: dict[Path, bool] = {}
    errors = []
    for line_number, cells in rows:
        image_id = cells[id_column]
        label = cells[label_column]
        if not label:
            continue
        matches = images_by_id.get(_normalize_id(PureWindowsPath(image_id).name), [])
        is_anomalous = _IS_ANOMALOUS_BY_LABEL.get(parse_integer(label) or 0)
        location = f"{path}, line {line_number}"
        if is_anomalous is None:
            errors.append(f"{location}: label {label!r} must be 1 (good) or -1 (faulty).")
        elif not matches:
            errors.append(
                f"{location}: {image_id!r} is missing from the test directory. Correct the row."
            )
        elif len(matches) > 1:
            names = " and ".join(match.name for match in matches)
            errors.append(f"{location}: {image_id!r} matches {names}. Use the full file name.")
        elif labels.get(matches[0], is_anomalous) != is_anomalous:
            errors.append(f"{location}: {image_id!r} is labelled both 1 and -1. Keep one row.")
        else:
            labels[matches[0]] = is_anomalous
    if errors:
        raise DataError("\n".join(errors))
    return labels


class SubmissionTemplate(NamedTuple):
    """A submission table without its scores.

    Attributes:
        header: Column names.
        rows: Cells of each row.
        score_column: Index of the score column.
        image_indices: For each row, the index of its test image.
    """

    header: list[str]
    rows: list[list[str]]
    score_column: int
    image_indices: list[int]

    def fill_scores(self, scores: Sequence[float]) -> Iterator[list[object]]:
        """Yield each row with its score. `scores` has one entry per test image."""
        for cells, image_index in zip(self.rows, self.image_indices, strict=True):
            row: list[object] = list(cells)
            row[self.score_column] = scores[image_index]
            yield row


def find_sample_submission(root: Path) -> Path | None:
    """Return the path of sample_submit.csv in `root` or its parent, or None."""
    for directory in root, root.resolve().parent:
        if path := find_child(directory, "sample_submit.csv"):
            return path
    return None


def read_submission_template(
    root: Path, images_by_category: Sequence[Sequence[Path]]
) -> SubmissionTemplate:
    """Read the sample submission, and match each of its rows to a test image.

    Args:
        root: Dataset root.
        images_by_category: Test image paths of each category. Image indices refer to the
            concatenation of these lists.

    Returns:
        The sample's columns and rows or, if there is no sample, rows with IDs that count from 0.

    Raises:
        DataError: If the sample's row count or IDs do not match the test images.
    """
    images: list[Path] = []
    sort_keys = []
    for category_index, paths in enumerate(images_by_category):
        images += paths
        sort_keys += [(category_index, _get_natural_sort_key(path)) for path in paths]
    sorted_indices = sorted(range(len(images)), key=lambda index: sort_keys[index])

    sample_path = find_sample_submission(root)
    if sample_path is None:
        rows = [[str(row_index), ""] for row_index in range(len(images))]
        return SubmissionTemplate(
            ["ID", "score"], rows, score_column=1, image_indices=sorted_indices
        )
    header, [score_column], numbered_rows = read_table(sample_path, ("score",))
    rows = [cells for _, cells in numbered_rows]
    if len(rows) != len(images):
        raise DataError(
            f"{sample_path} has {len(rows)} rows, but there are {len(images)} test images. "
            "Evaluate every category of the course's dataset, or move that file elsewhere."
        )
    id_column = _find_id_column(header, score_column)
    if id_column is None:
        return SubmissionTemplate(header, rows, score_column, sorted_indices)
    ids = [row[id_column] for row in rows]
    image_indices = _match_ids_by_name(ids, images)
    if image_indices is None:
        image_indices = _match_ids_by_rank(ids, sorted_indices)
    if image_indices is None:
        raise DataError(
            f"{sample_path}: the IDs are neither distinct integers nor the names of the test "
            "images. Correct them, or move that file elsewhere."
        )
    return SubmissionTemplate(header, rows, score_column, image_indices)


def _find_id_column(header: list[str], score_column: int) -> int | None:
    """Return the index of the column named "id", or else of the first non-score column."""
    columns = [column for column in range(len(header)) if column != score_column]
    for column in columns:
        if header[column].casefold() == "id":
            return column
    return columns[0] if columns else None


def _match_ids_by_name(ids: list[str], images: list[Path]) -> list[int] | None:
    """Return each ID's image index, or None unless the IDs name all images one-to-one.

    An ID is a file name or stem, optionally preceded by directories that disambiguate it.
    """
    indices_by_key: dict[object, list[int]] = {}
    for index, path in enumerate(images):
        directories = [part for part in path.parts[:-1] if part.lower() != "test"]
        directory_key = _normalize_id(directories[-1] if directories else "")
        for file_key in {_normalize_id(path.name), _normalize_id(path.stem)}:
            indices_by_key.setdefault(file_key, []).append(index)
            indices_by_key.setdefault((directory_key, file_key), []).append(index)

    matches = []
    for image_id in ids:
        parts = PureWindowsPath(image_id).parts
        keys = [_normalize_id(part) for part in parts if part.lower() != "test"]
        file_key = keys[-1] if keys else ""
        matches.append(indices_by_key.get(tuple(keys[-2:])) or indices_by_key.get(file_key, []))
    if sorted(matches) != [[index] for index in range(len(images))]:
        return None
    return [index for [index] in matches]


def _match_ids_by_rank(ids: list[str], sorted_indices: list[int]) -> list[int] | None:
    """Map the k-th smallest ID to `sorted_indices[k]`. Return None unless IDs are distinct numbers.

    A non-numeric prefix, as in "img_7", is ignored.
    """
    parsed_ids = [parse_integer(re.sub(r"^[^\d-]+", "", image_id)) for image_id in ids]
    numbers = [number for number in parsed_ids if number is not None]
    if len(set(numbers)) != len(ids):
        return None
    index_by_number = dict(zip(sorted(numbers), sorted_indices, strict=True))
    return [index_by_number[number] for number in numbers]


def _get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a key that sorts 2.png before 10.png."""
    tokens = re.split(r"([0-9]+)", path.as_posix())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def _normalize_id(name: str) -> str | int:
    """Return a key that ignores letter case, Unicode form and number formatting."""
    number = parse_integer(name)
    return unicodedata.normalize("NFC", name).casefold() if number is None else number
