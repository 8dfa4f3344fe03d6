"""Detection of new image files in directories, debounced until each file stops changing."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer

from gpuad.errors import DataError
from gpuad.io.discovery import IMAGE_SUFFIXES, is_ignored_name, scan_directory
from gpuad.io.file_versions import FileState, FileVersion, VersionIndex
from gpuad.io.open_files import is_open_for_writing
from gpuad.progress import log

#: How long a file must be unchanged after a file system event.
DEBOUNCE_SECONDS = 0.15
#: How long a file must be unchanged if only a scan has detected it.
SCAN_DEBOUNCE_SECONDS = 1.0
#: How long an unreadable file is retried, because it may be partially written.
READ_TIMEOUT_SECONDS = 5.0
#: How long an unchanged file is deferred while it is open, because its writer may continue.
OPEN_FILE_TIMEOUT_SECONDS = 60.0
#: The minimum interval between scans.
SCAN_INTERVAL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.03
_CHANGE_EVENT_TYPES = "created", "modified", "moved", "closed", "deleted"
_OPEN_COUNT_DELTAS = {"opened": 1, "closed": -1, "closed_no_write": -1}


class _Event(NamedTuple):
    path: Path
    event_type: str  # One of watchdog's, or "scanned".
    state: FileState | None = None
    source_path: Path | None = None  # Where a moved file was.


@dataclass(slots=True)
class _PendingFile:
    state: FileState | None
    changed_at: float  # A time.monotonic() value.
    delay_seconds: float
    has_events: bool = False
    #: Whether a complete version was seen, which another write would destroy.
    is_complete: bool = False
    is_modified_since_close: bool = False
    #: Includes readers, because an "opened" event does not give the access mode.
    open_count: int = 0


class DirectoryWatcher(FileSystemEventHandler):
    """Reports the image files in `directories` once they have stopped changing.

    File system events give low latency. Periodic scans find the files that events miss, as on a
    network share that emits none. A version that is overwritten or deleted before it is processed
    is logged as a warning.

    Args:
        directories: Directories to watch recursively.
        indexes: The processed versions. A version is reported unless all of them have it.
    """

    def __init__(self, directories: Sequence[Path], indexes: Sequence[VersionIndex]) -> None:
        self._directories = directories
        self._indexes = indexes
        self._event_queue: SimpleQueue[_Event] = SimpleQueue()
        self._pending_files: dict[Path, _PendingFile] = {}

    @contextmanager
    def run_observer(self) -> Iterator[None]:
        """Run the observer and scanner threads for the duration of the `with` block."""
        observer = Observer()
        stop_event = threading.Event()
        scanner = threading.Thread(target=self._run_scan_loop, args=(stop_event,), daemon=True)
        observer.start()
        try:
            for directory in self._directories:
                try:
                    observer.schedule(self, str(directory), recursive=True)
                except OSError as error:
                    log.warning(
                        "%s emits no file system events (%s), so new files are detected later.",
                        directory,
                        error,
                    )
            scanner.start()
            yield
        finally:
            stop_event.set()
            observer.stop()

    def on_any_event(self, event: FileSystemEvent) -> None:
        """Enqueue an event on an image file. Watchdog calls this on the observer thread."""
        if event.is_directory:
            return
        source_path = Path(os.fsdecode(event.src_path))
        path = Path(os.fsdecode(event.dest_path)) if event.dest_path else source_path
        if not self._is_watched(path):
            return
        # The state is read now, because the file can be replaced while the event is queued.
        state = FileState.from_path(path) if event.event_type in _CHANGE_EVENT_TYPES else None
        self._event_queue.put(_Event(path, event.event_type, state, source_path))

    def _run_scan_loop(self, stop_event: threading.Event) -> None:
        interval_seconds = 0.0
        previous_errors: set[str] = set()
        while not stop_event.wait(interval_seconds):
            start_time = time.monotonic()
            errors: set[str] = set()
            for directory in self._directories:
                self._enqueue_new_files(directory, errors)
            for error in sorted(errors - previous_errors):
                log.warning("%s The watch continues.", error)
            previous_errors = errors
            scan_seconds = time.monotonic() - start_time
            interval_seconds = max(SCAN_INTERVAL_SECONDS, 20 * scan_seconds)

    def _enqueue_new_files(self, directory: Path, errors: set[str]) -> None:
        for path in _list_accessible_images(directory, errors, set()):
            if path in self._pending_files:
                continue
            state = FileState.from_path(path)
            if state is None and _is_listed(path):
                errors.add(f"{path} is not an accessible regular file, so it gets no row.")
            elif state and not self._is_recorded(path, state):
                self._event_queue.put(_Event(path, "scanned", state))

    def poll_ready_files(self, max_count: int) -> dict[Path, FileVersion]:
        """Return the versions of up to `max_count` ready files, by path, oldest first.

        If no file is ready, sleep for one poll interval and return an empty dict.
        """
        with suppress(Empty):
            while True:
                self._process_event(self._event_queue.get_nowait())
        ready_files: dict[Path, FileVersion] = {}
        now = time.monotonic()
        for path, pending in list(self._pending_files.items()):
            if len(ready_files) == max_count:
                break
            if now - pending.changed_at < pending.delay_seconds:
                continue
            state = FileState.from_path(path)
            if state is None:
                self._discard_missing_file(path)
            elif state != pending.state:
                self._update_state(path, state, min(pending.delay_seconds, SCAN_DEBOUNCE_SECONDS))
            elif not self._is_being_written(path):
                version = state.read_version(path)
                if all(index.has_content(version) for index in self._indexes):
                    del self._pending_files[path]
                else:
                    ready_files[path] = version
        if not ready_files:
            time.sleep(_POLL_INTERVAL_SECONDS)
        return ready_files

    def commit_result(self, path: Path, is_readable: bool) -> bool:
        """Record an attempt to process a file from `poll_ready_files`.

        Args:
            path: The file that was processed.
            is_readable: Whether it was decoded successfully.

        Returns:
            True if the result is final. False if the file will be retried, because it has changed
            or because it has been unreadable for less than `READ_TIMEOUT_SECONDS`.
        """
        pending = self._pending_files[path]
        pending.is_complete = is_readable
        state = FileState.from_path(path)
        if state is None and not is_readable:
            return False
        # The result of a file that was moved or deleted after it was decoded remains valid.
        if state is not None and state != pending.state:
            if is_readable and pending.state and not state.has_same_content(pending.state):
                self._report_overwrite(path)
                pending.state = state
            self._update_state(path, state, pending.delay_seconds)
            return False
        elapsed_seconds = time.monotonic() - pending.changed_at
        if not is_readable and elapsed_seconds < READ_TIMEOUT_SECONDS:
            backoff_seconds = 2 * max(pending.delay_seconds, elapsed_seconds)
            pending.delay_seconds = min(backoff_seconds, READ_TIMEOUT_SECONDS)
            return False
        del self._pending_files[path]
        return True

    def _process_event(self, event: _Event) -> None:
        path, event_type, state, source_path = event
        now = time.monotonic()
        if event_type == "scanned" and state:
            is_old = time.time() - state.ctime_ns / 1e9 > SCAN_DEBOUNCE_SECONDS
            scanned_file = _PendingFile(state, now, SCAN_DEBOUNCE_SECONDS, is_complete=is_old)
            self._pending_files.setdefault(path, scanned_file)
            return
        if source_path and source_path != path:
            self._pending_files.pop(source_path, None)
        if event_type in _CHANGE_EVENT_TYPES and event_type != "deleted":
            self._pending_files.setdefault(path, _PendingFile(state, now, DEBOUNCE_SECONDS))
        pending = self._pending_files.get(path)
        if pending is None:
            return

        pending.open_count = max(pending.open_count + _OPEN_COUNT_DELTAS.get(event_type, 0), 0)
        if event_type not in _CHANGE_EVENT_TYPES:
            return
        pending.has_events = True
        is_write_finished = event_type == "closed" and pending.is_modified_since_close
        if pending.is_complete and (is_write_finished or event_type == "moved"):
            self._report_overwrite(path)
            pending.state = state or pending.state
        if state is not None:
            self._update_state(path, state, DEBOUNCE_SECONDS)
        if event_type == "modified":
            pending.is_modified_since_close = True
        elif is_write_finished or event_type == "moved":
            pending.is_modified_since_close = False
            pending.is_complete = True

    def _update_state(self, path: Path, state: FileState, delay_seconds: float) -> None:
        """Restart the debounce of a pending file, and warn if its earlier version is lost."""
        pending = self._pending_files[path]
        previous_state = pending.state
        if previous_state and not state.has_same_content(previous_state):
            # Without events, only growth distinguishes a continued write from a new one.
            is_rewritten = not pending.has_events and state.size <= previous_state.size
            if is_rewritten or state.inode != previous_state.inode:
                self._report_overwrite(path)
        pending.state = state
        pending.changed_at = time.monotonic()
        pending.delay_seconds = delay_seconds

    def _is_being_written(self, path: Path) -> bool:
        pending = self._pending_files[path]
        if time.monotonic() - pending.changed_at >= OPEN_FILE_TIMEOUT_SECONDS:
            return False
        has_writer = is_open_for_writing(path)
        if has_writer is None:
            return pending.open_count > 0 and (
                pending.is_modified_since_close or not pending.is_complete
            )
        return has_writer

    def _is_recorded(self, path: Path, state: FileState | None) -> bool:
        if state is None:
            return False
        version = state.to_version(path)
        return all(index.has_metadata(version) for index in self._indexes)

    def _report_overwrite(self, path: Path) -> None:
        pending = self._pending_files[path]
        pending.is_complete = False
        if not self._is_recorded(path, pending.state):
            log.warning(
                "%s was overwritten before it was scored, so an image may have no row. Save each "
                "image under a new name.",
                path,
            )

    def _discard_missing_file(self, path: Path) -> None:
        state = self._pending_files.pop(path).state
        # The scan reports an entry that exists, but is not a regular file.
        if _is_listed(path) or self._is_recorded(path, state):
            return
        is_renamed = state is not None and any(
            pending.state == state for pending in self._pending_files.values()
        )
        if not is_renamed:
            log.warning("%s was deleted or moved before it was scored, so it has no row.", path)

    def _is_watched(self, path: Path) -> bool:
        """Return whether `path` is an image below a watched directory, with no ignored name."""
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            return False
        for directory in self._directories:
            if path.is_relative_to(directory):
                names = path.relative_to(directory).parts
                if not any(map(is_ignored_name, names)):
                    return True
        return False


def _is_listed(path: Path) -> bool:
    """Return whether `path` has a directory entry, or may have one that cannot be accessed."""
    try:
        path.lstat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return True


def _list_accessible_images(directory: Path, errors: set[str], visited: set[str]) -> list[Path]:
    """Return the images below `directory`, and add a message to `errors` for each failed scan."""
    real_path = os.path.realpath(directory)
    if real_path in visited:  # Symbolic links can form a cycle.
        return []
    visited.add(real_path)
    try:
        return scan_directory(directory).images
    except (DataError, OSError) as error:
        errors.add(str(error))
    # One unreadable directory fails the whole scan, so each entry is scanned separately.
    images = []
    with suppress(OSError):
        for path in sorted(directory.iterdir()):
            if is_ignored_name(path.name):
                continue
            if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir can raise PermissionError)
                images += _list_accessible_images(path, errors, visited)
            elif path.suffix.lower() in IMAGE_SUFFIXES:
                images.append(path)
    return images
