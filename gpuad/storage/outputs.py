"""Safe file output: a failure leaves no partial file and destroys no existing one."""

import os
import platform
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from gpuad.errors import DataError, UsageError
from gpuad.storage.file_kinds import WATCH_KIND, detect_kind, is_of_kind
from gpuad.storage.streams import STDOUT_PATH, is_stdout, is_stream, open_stream, write_and_flush

PathLike = str | os.PathLike[str]

#: Skips the kind check, for a file whose name gpuad chooses or whose writer checks its content.
ANY_KIND = ""
_HOST_ID = f"{zlib.crc32(platform.node().encode()):08x}"


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the `with` block succeeds.

    If `path` is a stream, such as `-` for stdout, the content is copied to it instead.

    Raises:
        DataError: If `path` is a directory or cannot be written.
    """
    if is_stream(path):
        with tempfile.TemporaryDirectory(prefix="gpuad-") as directory:
            temporary_path = Path(directory, "output")
            yield temporary_path
            with open_stream(path) as write:
                write(temporary_path.read_bytes())
        return
    target = Path(path).resolve()  # Write to a symbolic link's target, and keep the link.
    with _create_temporary_file(target) as temporary_path:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


@contextmanager
def open_output(path: PathLike) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that writes bytes: to a stream at once, or to a file atomically on exit."""
    if is_stream(path):
        with open_stream(path) as write:
            yield write
        return
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        yield partial(write_and_flush, file)


def check_outputs(*outputs: tuple[PathLike | None, str], inputs: Iterable[object] = ()) -> None:
    """Validate output paths before any computation starts.

    An output may overwrite only a file of the same kind, and never an input or a watch's file.

    Args:
        *outputs: `(path, kind)` pairs, where `kind` is `ANY_KIND` or a kind that `is_of_kind`
            accepts. Pairs whose path is None or a stream are skipped.
        inputs: The operation's inputs. Items that are not paths are skipped.

    Raises:
        UsageError: If an output would overwrite an input or a file of a different kind, or if
            two outputs are stdout.
        DataError: If two outputs have the same path, or an output is locked or not writable.
    """
    if sum(is_stdout(path) for path, _ in outputs if path) > 1:
        raise UsageError("Two outputs are stdout, and would be mixed. Write one of them to a file.")
    files = [(Path(path), kind) for path, kind in outputs if path and not is_stream(path)]
    check_not_inputs([path for path, _ in files], inputs)
    targets = [path.resolve() for path, _ in files]
    for (_, kind), target in zip(files, targets, strict=True):
        if targets.count(target) > 1:
            raise DataError(f"{target} is the path of two outputs. Use a separate file for each.")
        if target.is_file() and kind != ANY_KIND:
            _check_replaceable(target, kind)
        _remove_stale_temporary_files(target.parent)
        with _create_temporary_file(target):  # This raises if the directory is not writable.
            pass


def _check_replaceable(path: Path, kind: str) -> None:
    if not is_of_kind(path, kind):
        description = f"is not an earlier output of the same kind ({kind})"
        if detect_kind(path) == WATCH_KIND:
            description = "holds the rows of a watch"
        raise UsageError(
            f"{path} exists and {description}, so its contents would be lost. Choose another "
            "output path, or delete that file first."
        )
    # A watch's file can be empty, and then only its lock identifies it.
    if _get_lock_path(path).exists():
        with lock_output(path, "watch or sweep"):
            pass


def check_not_inputs(outputs: Iterable[PathLike | None], inputs: Iterable[object]) -> None:
    """Raise UsageError if any of `outputs` is the same file as a path in `inputs`."""
    existing_outputs = [
        Path(path) for path in outputs if path and path != STDOUT_PATH and Path(path).is_file()
    ]
    if not existing_outputs:
        return
    for source in inputs:
        if not isinstance(source, str | Path):
            continue
        with suppress(OSError):  # A missing input reports its own error when it is read.
            if any(output.samefile(source) for output in existing_outputs):
                raise UsageError(
                    f"{source} is an input, and would be overwritten. Choose another output path."
                )


def append_to(path: Path, content: bytes, header: bytes = b"") -> None:
    """Append `content` to `path`, after `header` if the file is empty, and sync it to disk.

    Raises:
        DataError: If the file cannot be written.
    """
    if is_stdout(path):
        with open_stream(path) as write:
            write(content)
        return
    try:
        with path.open("ab") as file:
            if file.tell() == 0:
                file.write(header)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror}. Free disk space or close the file in other "
            "programs, then run the same command to resume."
        ) from error


@contextmanager
def lock_output(path: PathLike, writer: str) -> Iterator[Path]:
    """Lock an append-only output file, because concurrent writers would duplicate its rows.

    Args:
        path: The output file.
        writer: Name of the operation, for error messages: "watch" or "sweep".

    Yields:
        The resolved `path`, or `-` for stdout, which needs no lock.

    Raises:
        DataError: If `path` is not a regular file, is not writable, or is already locked.
    """
    from filelock import FileLock, Timeout

    if is_stdout(path):
        yield Path(STDOUT_PATH)
        return
    if is_stream(path) or (Path(path).exists() and not Path(path).is_file()):
        raise DataError(
            f"Cannot write {writer} results to {path}: it is not a regular file. Choose a file."
        )
    check_outputs((path, ANY_KIND))
    path = Path(path).resolve()
    lock = FileLock(_get_lock_path(path), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise DataError(
            f"Another {writer} is writing {path}. Wait for it to exit, or choose another file."
        ) from None
    try:
        yield path
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _remove_stale_temporary_files(directory: Path) -> None:
    """Remove the temporary files whose names contain this host's ID and a terminated PID."""
    with suppress(OSError):
        for temporary_path in directory.glob(f".gpuad-{_HOST_ID}-*.part"):
            pid = temporary_path.name.split("-")[2]
            if pid.isdigit() and not psutil.pid_exists(int(pid)):
                temporary_path.unlink(missing_ok=True)


def _get_lock_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


@contextmanager
def _create_temporary_file(target: Path) -> Iterator[Path]:
    """Yield an empty file in the directory of `target`, and delete it afterwards."""
    if target.is_dir():
        raise DataError(f"Cannot write {target}: it is a folder. Choose a file path.")
    temporary_name = f".gpuad-{_HOST_ID}-{os.getpid()}-{secrets.token_hex(4)}.part"
    temporary_path = target.with_name(temporary_name)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
        try:
            yield temporary_path
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(
            f"Cannot write {target}: {error.strerror or error}. Free disk space or choose another "
            "path."
        ) from error
