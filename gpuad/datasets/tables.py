"""A CSV reader that tolerates the formatting of spreadsheet exports."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from gpuad.errors import DataError

_DELIMITERS = ",;\t"


def read_table(
    path: Path, required_columns: Sequence[str]
) -> tuple[list[str], list[int], list[tuple[int, list[str]]]]:
    """Read a CSV file, and detect its delimiter and its header row.

    Args:
        path: UTF-8 file delimited by commas, semicolons or tabs.
        required_columns: Lowercase column names. The header is the first row that has them all.

    Returns:
        `(header, column_indices, rows)`. `column_indices` corresponds to `required_columns`.
        `rows` has `(line_number, cells)` for each non-empty row below the header, padded or
        truncated to the header's length. Line numbers start at 1.

    Raises:
        DataError: If the file cannot be parsed, or a required column is missing or duplicated.
    """
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter)
        try:
            rows = [[cell.strip() for cell in row] for row in reader]
        except csv.Error as error:
            raise DataError(f"{path} is not a CSV file ({error}). Save it as CSV UTF-8.") from error
        for header_line, header in enumerate(rows, start=1):
            column_names = [cell.casefold() for cell in header]
            if not set(required_columns) <= set(column_names):
                continue
            duplicates = [name for name in required_columns if column_names.count(name) > 1]
            if duplicates:
                raise DataError(
                    f"{path}, line {header_line}: column {duplicates[0]!r} appears twice. Keep one."
                )
            column_count = max(column for column, cell in enumerate(header) if cell) + 1
            padding = [""] * column_count
            numbered_rows = [
                (line_number, (row + padding)[:column_count])
                for line_number, row in enumerate(rows[header_line:], start=header_line + 1)
                if any(row) and row != header
            ]
            column_indices = [column_names.index(name) for name in required_columns]
            return header[:column_count], column_indices, numbered_rows
    raise DataError(
        f"{path} has no header row with {' and '.join(required_columns)}. "
        "Add one, and save the file as CSV UTF-8."
    )


def parse_integer(text: str) -> int | None:
    """Return the integer in `text`, or None if it is not an integer.

    Spreadsheets write 7 as 7.0, 7,00 or 7E+00, and may use the Unicode minus sign.
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    match = re.fullmatch(r"'?([-+]?\d{1,30})(?:[.,]0{1,2}|(?:\.0+)?[eE]\+0+)?", text)
    return int(match[1]) if match else None
