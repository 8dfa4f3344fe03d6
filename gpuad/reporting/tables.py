"""Text tables, and CSV and JSON files."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuad.storage.outputs import PathLike, open_output, write_atomically
from gpuad.values import escape_undecodable

Rows = Iterable[Sequence[object]]

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], left_aligned_count: int = 1
) -> str:
    """Format a text table with aligned columns.

    Args:
        header: The column titles.
        rows: The cells. A row shorter than `header` is padded with empty cells.
        left_aligned_count: The number of leading columns that are left-aligned.
    """
    table = [list(header)]
    for row in rows:
        padding = [""] * (len(header) - len(row))
        table.append([*row, *padding])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [
            cell.ljust(widths[column])
            if column < left_aligned_count
            else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append("  ".join(cells).rstrip())
    return escape_undecodable("\n".join(lines))


def format_fraction(value: float | None) -> str:
    """Format `value` with 4 decimals, or None as "-"."""
    return "-" if value is None else f"{value:.4f}"


def escape_csv_formula(text: str) -> str:
    """Return `text` as valid UTF-8 that a spreadsheet does not evaluate as a formula."""
    text = escape_undecodable(text)
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_PREFIXES) else text


def format_csv(rows: Rows, as_is: bool = False) -> str:
    """Format `rows` as CSV. Strings are escaped, unless `as_is` says that they already are."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [escape_csv_formula(cell) if isinstance(cell, str) and not as_is else cell for cell in row]
        for row in rows
    )
    return buffer.getvalue()


@contextmanager
def open_csv_writer(path: PathLike, header: Sequence[str]) -> Iterator[Callable[[Rows], None]]:
    """Write `header`, and yield a function that appends rows. See `open_output`."""
    with open_output(path) as write:

        def write_rows(rows: Rows) -> None:
            write(format_csv(rows).encode())

        write_rows([header])
        yield write_rows


def to_json_value(value: Any) -> Any:
    """Convert the NumPy scalars, paths and tuples in `value` to JSON types, recursively."""
    return json.loads(json.dumps(value, default=_convert_unserializable))


def _convert_unserializable(value: object) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)


def write_json(path: PathLike, content: Any) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
