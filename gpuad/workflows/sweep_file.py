"""A sweep's CSV file, which is also its checkpoint."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuad.detectors import get_detector_class
from gpuad.errors import DataError
from gpuad.reporting.tables import escape_csv_formula, format_csv
from gpuad.storage.outputs import append_to, lock_output, write_atomically
from gpuad.storage.sweep_format_1 import migrate_sweep_row
from gpuad.values import format_value, parse_value

FORMAT_VERSION = 2
METRIC_COLUMNS = ("image_auroc", "selection_auroc", "holdout_auroc")
_PROVENANCE_COLUMNS = ("method", "fixed", "data", "format")
# The entry of the `fixed` column's JSON that holds the row's key.
_ROW_KEY_ENTRY = "(row)"
_DECIMAL_COMMA_PATTERN = re.compile(r"^(-?\d+),(\d+([eE][-+]?\d+)?)$")

#: The result of one candidate on one category, by column name. See `SweepRows`.
type Row = dict[str, Any]
#: The category's name, followed by the formatted value of each swept parameter.
type RowKey = tuple[str, ...]


@dataclass(frozen=True)
class Experiment:
    """What must match for rows to be comparable, and so to share a file.

    Attributes:
        method: Name of the method.
        swept_params: Names of the grid's parameters.
        fixed_params: Formatted value of each other parameter that affects a row.
        digests: Digest of the images and labels, by category name.
        grid: Formatted values of each swept parameter. These may change between runs.
    """

    method: str
    swept_params: tuple[str, ...]
    fixed_params: dict[str, str]
    digests: dict[str, str]
    grid: Mapping[str, Collection[str]] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The header of a new file."""
        return ["category", *self.swept_params, *METRIC_COLUMNS, "failure", *_PROVENANCE_COLUMNS]

    def get_row_key(self, row: Row) -> RowKey:
        """Return the key that identifies `row` within this experiment."""
        return row["category"], *(format_value(row[name]) for name in self.swept_params)


class SweepFile:
    """A sweep's CSV file. Creating this reads the file; call `rewrite` before `append`.

    Attributes:
        finished_rows: The rows of earlier runs, by key. Failed rows are omitted, to be retried.
    """

    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path = path
        self.finished_rows: dict[RowKey, Row] = {}
        self._experiment = experiment
        self._columns = experiment.columns
        self._finished_records: list[list[str]] = []
        if path.is_file() and path.stat().st_size:
            try:
                self._read_rows()
            except DataError as error:
                raise DataError(
                    f"{path} does not belong to this sweep: {error}. The file was not modified. "
                    "Pass another csv path."
                ) from error

    def rewrite(self) -> None:
        """Atomically replace the file by its header and the finished rows of earlier runs."""
        text = format_csv([self._columns]) + format_csv(self._finished_records, as_is=True)
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(text.encode())

    def append(self, rows: Sequence[Row]) -> None:
        """Append `rows`, leaving any user-added columns empty."""
        records = [self._format_record(row) for row in rows]
        append_to(self.path, format_csv(records).encode())

    def _format_record(self, row: Row) -> list[object]:
        experiment = self._experiment
        # A spreadsheet may round a numeric cell, but leaves this JSON unchanged.
        fixed_entries = experiment.fixed_params | {_ROW_KEY_ENTRY: experiment.get_row_key(row)}
        provenance_cells = {
            "method": experiment.method,
            "fixed": json.dumps(fixed_entries, separators=(",", ":")),
            "data": experiment.digests[row["category"]],
            "format": FORMAT_VERSION,
        }
        swept_cells = {name: _format_cell(row[name]) for name in experiment.swept_params}
        cells = row | swept_cells | provenance_cells
        return [cells.get(name, "") for name in self._columns]

    def _read_rows(self) -> None:
        """Fill `finished_rows`, or raise a DataError that says why the file does not match."""
        header, *records = _read_records(self.path) or [[]]
        self._columns = self._parse_header(header)
        for line_number, raw_record in enumerate(records, start=2):
            if not any(raw_record):
                continue
            record = [_DECIMAL_COMMA_PATTERN.sub(r"\1.\2", cell) for cell in raw_record]
            try:
                row = self._parse_row(dict(zip(self._columns, record, strict=True)))
            except DataError:
                raise
            except (ValueError, AttributeError, TypeError) as error:
                raise DataError(f"line {line_number} is malformed") from error
            row_key = self._experiment.get_row_key(row)
            if not row["failure"] and row_key not in self.finished_rows:
                self.finished_rows[row_key] = row
                self._finished_records.append(record)

    def _parse_header(self, header: list[str]) -> list[str]:
        expected_columns = self._experiment.columns
        columns = [name.lower() if name.lower() in expected_columns else name for name in header]
        # A user-added column is preserved, but one that names a parameter indicates another grid.
        param_names = get_detector_class(self._experiment.method).get_param_constraints()
        has_other_params = any(name in param_names for name in set(columns) - set(expected_columns))
        if has_other_params or any(columns.count(name) != 1 for name in expected_columns):
            raise DataError(f"its columns are not {','.join(expected_columns)}")
        return columns

    def _parse_row(self, cells: dict[str, str]) -> Row:
        experiment = self._experiment
        if float(cells["format"]) > FORMAT_VERSION:
            raise DataError(f"it has format {cells['format']}, from a newer gpuad")
        if cells["method"] != experiment.method:
            raise DataError(f"it is a sweep of {cells['method']}")
        cells = migrate_sweep_row(cells, experiment.grid)
        fixed_params = json.loads(cells["fixed"])
        if row_key := fixed_params.pop(_ROW_KEY_ENTRY, None):
            cells["category"] = escape_csv_formula(row_key[0])
            cells.update(zip(experiment.swept_params, row_key[1:], strict=True))
        for name, value in fixed_params.items():
            expected_value = experiment.fixed_params.get(name)
            if value != expected_value:
                raise DataError(f"it has {name}={value}, where this sweep has {expected_value}")
        category_name = self._find_category(cells["category"])
        if cells["data"] != experiment.digests[category_name]:
            raise DataError(f"the images or labels of {category_name} have changed")
        return {
            "category": category_name,
            **{name: parse_value(cells[name]) for name in experiment.swept_params},
            **{name: float(cells[name]) if cells[name] else None for name in METRIC_COLUMNS},
            "failure": cells["failure"],
        }

    def _find_category(self, cell: str) -> str:
        for category_name in self._experiment.digests:
            if escape_csv_formula(category_name) == cell:
                return category_name
        raise DataError(f"it has the category {cell}, which is not in this sweep")


@contextmanager
def open_sweep_file(path: Path, experiment: Experiment) -> Iterator[SweepFile]:
    """Lock and read a sweep's file, which need not exist yet.

    Raises:
        DataError: Another sweep holds the lock, or the file belongs to another experiment.
    """
    with lock_output(path, "sweep") as resolved_path:
        yield SweepFile(resolved_path, experiment)


def _read_records(path: Path) -> list[list[str]]:
    """Return the stripped cells of each complete line, in any spreadsheet's CSV dialect."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    # Text after the last line break is a partial write of a killed process.
    text = text[: text.rfind("\n") + 1]
    text = re.sub(r"^sep=.\n", "", text)
    header_line = text.partition("\n")[0]
    delimiter = max(",;\t", key=header_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [[cell.strip() for cell in record] for record in reader]
    except csv.Error as error:
        raise DataError(f"it is not a CSV file ({error})") from error


def _format_cell(value: object) -> object:
    """Return `value` as text, except a negative number, which would be escaped as a formula."""
    text = format_value(value)
    return parse_value(text) if text.startswith("-") else text
