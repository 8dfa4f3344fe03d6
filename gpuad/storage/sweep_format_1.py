"""The migration of sweep CSV files from format 1.

Format 1 was written with other parameter defaults, and its rows hold the swept values only in
cells that a spreadsheet may round.
"""

import json
from collections.abc import Collection, Mapping
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from gpuad.errors import DataError
from gpuad.storage.format_1 import FORMAT_1_DEFAULTS, migrate_format_1_params
from gpuad.values import format_value, parse_value

# Every row of a later format contains this.
_FORMAT_2_MARKER = "(row)"
# A cell with fewer significant digits may be an exact value that is not in the grid.
_MIN_SIGNIFICANT_DIGITS = 3


def get_resume_defaults(path: Path, method: str) -> dict[str, Any]:
    """Return the parameter defaults that the sweep in `path` began with, where they differ now."""
    return dict(FORMAT_1_DEFAULTS.get(method, {})) if _is_format_1(path) else {}


def migrate_sweep_row(cells: dict[str, str], grid: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Return a row's cells as the current format interprets them.

    Args:
        cells: The text of a row of any format, by column name.
        grid: The formatted values of each swept parameter.

    Raises:
        DataError: A rounded cell cannot be matched to one grid value.
    """
    if float(cells["format"]) > 1:
        return cells
    stored_params = {name: parse_value(text) for name, text in json.loads(cells["fixed"]).items()}
    params = migrate_format_1_params(cells["method"], stored_params)
    fixed_params = {name: format_value(params[name]) for name in params if name not in cells}
    swept_cells = {name: _restore_grid_value(name, cells[name], grid[name]) for name in grid}
    return cells | swept_cells | {"fixed": json.dumps(fixed_params)}


def _is_format_1(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = list(islice(file, 2))
    if len(lines) < 2:
        return False
    header, first_row = lines
    return "holdout_auroc" in header.lower() and _FORMAT_2_MARKER not in first_row


def _restore_grid_value(name: str, cell: str, grid_values: Collection[str]) -> str:
    """Return the grid value that a spreadsheet rounded to `cell`, or `cell` if there is none."""
    cell_value = parse_value(cell)
    if not isinstance(cell_value, float) or format_value(cell_value) in grid_values:
        return cell
    decimal = Decimal(cell).as_tuple()
    max_rounding_error = 0.5001 * 10.0 ** int(decimal.exponent)
    float_values = (text for text in grid_values if isinstance(parse_value(text), float))
    matches = [text for text in float_values if abs(float(text) - cell_value) <= max_rounding_error]
    if not matches:
        return cell
    if len(matches) > 1 or len(decimal.digits) < _MIN_SIGNIFICANT_DIGITS:
        raise DataError(f"its {name}={cell} may be a rounded {' or '.join(matches[:3])}")
    return matches[0]
