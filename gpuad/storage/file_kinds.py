"""Detection of the kind of an existing file that an output would overwrite, by its content."""

import mmap
import re
from pathlib import Path

#: The CSV or JSON Lines file of a watch, which no output replaces.
WATCH_KIND = "watch file"
#: The files that `predict` writes.
VERDICT_CSV_KIND = "CSV file of verdicts"
VERDICT_JSON_KIND = "JSON Lines file of verdicts"

_PREFIX_BYTES = 1 << 16
_MAX_SAFETENSORS_HEADER_BYTES = 1 << 24
# The protobuf encoding of the "gpuad" key in an exported model's metadata.
_ONNX_METADATA_KEY = b"\x0a\x05gpuad\x12"
# The first key that `evaluate` or `parity` writes, or an empty object.
_METRICS_PATTERN = re.compile(rb'\{\s*(?:"(?:categories|methods)": \{|"passed": |\}\s*\Z)')


def is_of_kind(path: Path, kind: str) -> bool:
    """Return whether the file at `path` is an output of `kind`. An empty file matches any kind.

    Args:
        path: An existing file.
        kind: "model", "page", "JSON file", "table", "plot", "ONNX file", `VERDICT_CSV_KIND` or
            `VERDICT_JSON_KIND`.
    """
    if path.stat().st_size == 0:
        return True
    detected_kind = detect_kind(path)
    # A "table" is any CSV file of scores, because a submission copies its sample's columns.
    return detected_kind == kind or (detected_kind, kind) == (VERDICT_CSV_KIND, "table")


def detect_kind(path: Path) -> str | None:
    """Return the output kind of a file, or None if it is not recognized. The suffix is ignored."""
    with path.open("rb") as file:
        prefix = file.read(_PREFIX_BYTES)
    # A safetensors file starts with an 8-byte header length, followed by a JSON header.
    if prefix[8:9] == b"{" and b"\0" in prefix[:8]:
        header_bytes = int.from_bytes(prefix[:8], "little")
        with path.open("rb") as file:
            header = file.read(8 + min(header_bytes, _MAX_SAFETENSORS_HEADER_BYTES))
        return "model" if b'"format":"gpuad"' in header else None
    # An ONNX file starts with the protobuf tag of its ir_version field.
    if prefix.startswith(b"\x08"):
        return "ONNX file" if _contains_marker(path, _ONNX_METADATA_KEY) else None
    if prefix.startswith((b"%PDF", b"\x89PNG", b"<?xml")):
        return "plot" if _contains_marker(path, b"Matplotlib") else None
    if re.search(rb"[\0-\x08]", prefix):  # Other binary data.
        return None
    text = prefix.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"<"):
        return "page" if _contains_marker(path, b"<footer>gpuad ") else None
    if text.startswith((b"{", b"[")):
        return _detect_json_kind(text)
    return _detect_csv_kind(text)


def _detect_json_kind(text: bytes) -> str | None:
    if _METRICS_PATTERN.match(text):
        return "JSON file"
    first_line, terminator, _ = text.partition(b"\n")
    if not (first_line.startswith(b'{"path": ') and b', "calibrated": ' in first_line):
        return None
    # In an incomplete line, the "stamp" key may be in the missing part.
    return WATCH_KIND if b', "stamp": ' in first_line or not terminator else VERDICT_JSON_KIND


def _detect_csv_kind(text: bytes) -> str | None:
    header = text.partition(b"\n")[0].lower()
    column_names = [name.strip(b'" \r') for name in re.split(rb"[,;\t]", header)]
    if b"stamp" in column_names and b"verdict" in column_names:
        return WATCH_KIND
    if b"label" in column_names or b"holdout_auroc" in column_names:  # Labels, or sweep results.
        return None
    if column_names[:3] == [b"path", b"score", b"verdict"]:
        return VERDICT_CSV_KIND
    return "table" if b"score" in column_names else None


def _contains_marker(path: Path, marker: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(marker) >= 0
