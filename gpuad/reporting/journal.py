"""The append-only CSV or JSON Lines output of `watch`, which also indexes the processed files."""

import csv
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpuad.errors import DataError
from gpuad.io.file_versions import FileVersion, VersionIndex
from gpuad.progress import log
from gpuad.reporting.records import WATCH_COLUMNS, Record, as_json_lines, as_rows
from gpuad.reporting.tables import format_csv
from gpuad.storage.outputs import append_to

# Every watch's header starts with these. Columns are only ever added after them.
_REQUIRED_COLUMNS = WATCH_COLUMNS[: WATCH_COLUMNS.index("stamp") + 1]
_JSON_PREFIX = b'{"path": "'
_MAX_ROW_BYTES = 1 << 20


class Journal:
    """Appends records to a file, and indexes the file versions that they describe.

    A CSV file keeps the columns of its header. If the file is rotated, a new one is started.

    Args:
        path: The file to create or resume. A partially written last row is truncated.
        is_csv: Whether the format is CSV; otherwise it is JSON Lines.

    Attributes:
        index: The versions that have a record.

    Raises:
        DataError: If `path` exists and is not a journal in that format.
    """

    def __init__(self, path: Path, is_csv: bool) -> None:
        self.path = path
        self._is_csv = is_csv
        columns = self._read_columns()
        valid_length = self._find_valid_length()
        try:
            self.index = VersionIndex(self._iter_versions(valid_length))
        except (ValueError, LookupError, TypeError, csv.Error) as error:
            raise self._make_foreign_file_error() from error
        with path.open("ab") as file:
            file.truncate(valid_length)
        append_to(path, b"", self._format_header(WATCH_COLUMNS))
        self._has_content = is_csv or valid_length > 0
        missing_columns = [name for name in WATCH_COLUMNS if name not in columns]
        if missing_columns:
            log.warning(
                "%s keeps its columns, which lack %s. A new CSV file has them.",
                path,
                " and ".join(missing_columns),
            )

    def append(self, records: Sequence[Record]) -> None:
        """Append the `records` that are not in the file yet.

        Some can be present if the process was killed between the writes to two journals.
        """
        new_records = []
        for record in records:
            version = get_version(record)
            if not self.index.has_content(version):
                self.index.add(version)
                new_records.append(record)
        if not new_records:
            return
        if self._has_content and not self._read_first_line():
            log.warning(
                "%s was moved or emptied, so a new file is started. A restarted watch will score "
                "the earlier images again, unless they are removed from the directory.",
                self.path,
            )
        columns = self._read_columns()
        if self._is_csv:
            text = format_csv(as_rows(new_records, columns))
        else:
            text = as_json_lines(new_records)
        append_to(self.path, text.encode(), self._format_header(columns))
        self._has_content = True

    def _format_header(self, columns: Sequence[str]) -> bytes:
        return format_csv([columns]).encode() if self._is_csv else b""

    def _read_first_line(self) -> bytes:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return file.readline(_MAX_ROW_BYTES)
        return b""

    def _read_columns(self) -> Sequence[str]:
        """Return the columns to write, or raise DataError if a watch did not start the file."""
        first_line = self._read_first_line()
        if not self._is_csv:
            if not _is_start_of_json_journal(first_line):
                raise self._make_foreign_file_error()
            return WATCH_COLUMNS
        if self._format_header(WATCH_COLUMNS).startswith(first_line):
            return WATCH_COLUMNS
        columns = tuple(first_line.decode(errors="replace").removesuffix("\r\n").split(","))
        has_required_columns = columns[: len(_REQUIRED_COLUMNS)] == _REQUIRED_COLUMNS
        if not (has_required_columns and first_line.endswith(b"\r\n")):
            raise self._make_foreign_file_error()
        return columns

    def _make_foreign_file_error(self) -> DataError:
        return DataError(
            f"{self.path} is not as a watch wrote it, so it cannot be resumed. The file was not "
            "modified. Specify another output file."
        )

    def _find_valid_length(self) -> int:
        """Return the byte offset after the last complete row. The rest is an interrupted write."""
        if not self.path.exists():
            return 0
        terminator = b"\r\n" if self._is_csv else b"\n"
        with self.path.open("rb") as file:
            file_size = file.seek(0, os.SEEK_END)
            tail_offset = file.seek(max(file_size - _MAX_ROW_BYTES, 0))
            complete_rows, last_terminator, _ = file.read().rpartition(terminator)
        return tail_offset + len(complete_rows) + len(last_terminator)

    def _iter_versions(self, byte_count: int) -> Iterator[FileVersion]:
        """Yield the version of each row in the first `byte_count` bytes."""
        if not byte_count:
            return
        lines = self._iter_lines(byte_count)
        rows = csv.DictReader(lines) if self._is_csv else map(json.loads, lines)
        yield from map(get_version, rows)

    def _iter_lines(self, byte_count: int) -> Iterator[str]:
        with self.path.open("rb") as file:
            while file.tell() < byte_count:
                yield file.readline().decode()


def get_version(record: Record) -> FileVersion:
    """Return the file version that a watch's record describes."""
    return FileVersion.from_row(record["path"], record["stamp"], record.get("fingerprint"))


def _is_start_of_json_journal(first_line: bytes) -> bool:
    if not _JSON_PREFIX.startswith(first_line[: len(_JSON_PREFIX)]):
        return False
    try:
        return "stamp" in json.loads(first_line)
    except ValueError:
        return not first_line.endswith(b"\n")  # An interrupted write.
