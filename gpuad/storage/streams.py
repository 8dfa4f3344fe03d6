"""Outputs that are streams and not files: `-`, file descriptors, FIFOs and character devices."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]

STDOUT_PATH = "-"
_STDOUT_DESCRIPTOR = 1
_DESCRIPTORS_BY_PATH = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_DESCRIPTOR_PATTERN = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")
_MAX_SYMLINK_DEPTH = 40
_reserved_stdout = ContextVar[IO[str] | None]("reserved_stdout", default=None)


def is_stdout(path: PathLike) -> bool:
    """Return whether `path` is `-`, /dev/stdout or another name of that descriptor."""
    return _find_descriptor(path) == _STDOUT_DESCRIPTOR


def is_stream(path: PathLike) -> bool:
    """Return whether `path` must be written to in place, and never replaced."""
    if _find_descriptor(path) is not None:
        return True
    return Path(path).is_char_device() or Path(path).is_fifo()


@contextmanager
def reserve_stdout() -> Iterator[None]:
    """Redirect `print` to stderr, so that stdout receives only the output that names it."""
    token = _reserved_stdout.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _reserved_stdout.reset(token)


@contextmanager
def open_stream(path: PathLike) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that writes bytes to the stream `path`, and flushes them."""
    descriptor = _find_descriptor(path)
    if descriptor == _STDOUT_DESCRIPTOR:
        yield _write_stdout
        return
    # Reopening a descriptor by its path would truncate the file that it is redirected to.
    with (
        Path(path).open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as file
    ):
        yield partial(write_and_flush, file)


def write_and_flush(file: IO[Any], content: bytes | str) -> None:
    """Write `content`, and pass it to the operating system at once."""
    file.write(content)
    file.flush()


def _write_stdout(content: bytes) -> None:
    stdout = _reserved_stdout.get() or sys.stdout
    stdout.flush()
    if hasattr(stdout, "buffer"):
        write_and_flush(stdout.buffer, content)
    else:  # A notebook's stdout accepts only text.
        write_and_flush(stdout, content.decode())


def _find_descriptor(path: PathLike) -> int | None:
    """Return the file descriptor that `path` names, also through symbolic links, or None."""
    if os.fspath(path) == STDOUT_PATH:
        return _STDOUT_DESCRIPTOR
    # Path.resolve() would follow the last link too, to the file behind the descriptor.
    link = Path(path).absolute()
    for _ in range(_MAX_SYMLINK_DEPTH):
        name = os.path.normpath(link)
        if name in _DESCRIPTORS_BY_PATH:
            return _DESCRIPTORS_BY_PATH[name]
        if match := _DESCRIPTOR_PATTERN.fullmatch(name):
            return int(match[1])
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return None
