"""One record per inspected image, serialized as a CSV row or a line of JSON."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from gpuad.io.items import get_source_name
from gpuad.postprocessing.result import Result
from gpuad.reporting.tables import open_csv_writer
from gpuad.storage.outputs import PathLike, open_output
from gpuad.values import escape_undecodable

# Programs read columns by position, so a new column goes at the end of both tuples.
_SHARED_COLUMNS = ("path", "score", "verdict", "calibrated", "heat_map", "error", "reason")
COLUMNS = (*_SHARED_COLUMNS, "drift")
WATCH_COLUMNS = (*_SHARED_COLUMNS, "stamp", "drift", "fingerprint")

Record = dict[str, Any]


def build_record(result: Result, row: int, start_index: int) -> Record:
    """Build the record of `row` in a batch whose first image has `start_index` in the run."""
    name = get_source_name(result.paths[row], start_index + row)
    error = result.errors[row]
    return {
        "path": name,
        "score": None if error else float(result.scores[row]),
        "verdict": str(result.verdicts[row]),
        "calibrated": None if error else float(result.calibrated[row]),
        "error": error.removeprefix(f"{name}: ") or None,
        "reason": result.reasons[row] or None,
        "defects": [
            {"box": list(defect.box), "area": defect.area, "score": defect.score}
            for defect in result.defects[row]
        ],
        "drift": bool(result.drift[row]),
    }


def as_rows(records: Iterable[Record], columns: Sequence[str]) -> list[list[object]]:
    """Return each record's values in the order of `columns`, with None for a missing key."""
    return [[record.get(column) for column in columns] for record in records]


def as_json_lines(records: Iterable[Record]) -> str:
    """Serialize `records` as JSON Lines, escaping undecodable bytes in their strings."""
    lines = []
    for record in records:
        escaped_record = {
            key: escape_undecodable(value) if isinstance(value, str) else value
            for key, value in record.items()
        }
        lines.append(json.dumps(escaped_record) + "\n")
    return "".join(lines)


@contextmanager
def open_record_writer(
    csv_path: PathLike | None, json_path: PathLike | None, columns: Sequence[str]
) -> Iterator[Callable[[Sequence[Record]], None]]:
    """Yield a function that writes records to whichever of the two paths are set."""
    with ExitStack() as stack:
        write_csv_rows = None
        if csv_path:
            write_csv_rows = stack.enter_context(open_csv_writer(csv_path, columns))
        write_json_bytes = None
        if json_path:
            write_json_bytes = stack.enter_context(open_output(json_path))

        def write_records(records: Sequence[Record]) -> None:
            if write_csv_rows:
                write_csv_rows(as_rows(records, columns))
            if write_json_bytes:
                write_json_bytes(as_json_lines(records).encode())

        yield write_records
