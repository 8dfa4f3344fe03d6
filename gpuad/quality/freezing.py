"""Detecting a frozen camera: one that delivers the same frame again and again.

Sensor noise makes any two exposures differ, so only exact repeats count. A caller may also score
one image repeatedly on purpose, so only repeats that claim to be new captures are invalid frames.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpuad.progress import log

#: From this many identical frames in a row, the camera is frozen. A data set may repeat a few.
MIN_FROZEN_COUNT = 8
_MAX_DIRECTORY_COUNT = 64


@dataclass
class _Run:
    """Consecutive frames with the same pixels.

    Attributes:
        signature: Identifies the pixels.
        is_first: Whether no other frame came before.
        frame_count: The number of frames, including one that is given repeatedly.
        valid_captures: The first distinct captures, which are valid however often they are given.
    """

    signature: bytes
    is_first: bool
    frame_count: int = 0
    valid_captures: set[Hashable] = field(default_factory=set)


class FreezeMonitor:
    """Follows the runs of identical frames, and warns once for each. It is not thread-safe."""

    def __init__(self) -> None:
        # Cameras that take turns each write to their own directory.
        self._runs_by_directory: dict[Path | None, _Run] = {}
        self._latest_run: _Run | None = None

    def add(self, signature: bytes, path: Path | None, is_stream: bool) -> bool:
        """Add a frame, and return whether it is a new capture of a frozen camera.

        Args:
            signature: Equal for frames with the same pixels.
            path: The frame's file, or None if it is in memory.
            is_stream: Whether the frame came from an iterator.
        """
        capture: Hashable = None
        if path is not None:
            with suppress(OSError):  # The caller may have moved the file since it was read.
                file_stat = path.stat()
                capture = path, file_stat.st_mtime_ns
                # One image in several file formats is not one camera's output.
                signature += f"{path.suffix}{file_stat.st_size}".encode()
        run = self._extend_run(signature, path.parent if path else None)
        if run.frame_count == MIN_FROZEN_COUNT:
            log.warning(
                "%d frames in a row are identical%s. Unless they are repeated on purpose, the "
                "camera is frozen and those parts were not inspected. Restart it.",
                run.frame_count,
                f", up to {path}" if path else "",
            )
        # A stream that never changed may be a benchmark's, but one that stops changing has frozen.
        if path is None and is_stream and not run.is_first:
            capture = run.frame_count
        if capture is None:
            return False
        if len(run.valid_captures) < MIN_FROZEN_COUNT - 1:
            run.valid_captures.add(capture)
        return capture not in run.valid_captures

    def _extend_run(self, signature: bytes, directory: Path | None) -> _Run:
        # A camera may also create a directory for each frame.
        run = self._runs_by_directory.pop(directory, self._latest_run)
        if run is None or run.signature != signature:
            run = _Run(signature, is_first=run is None)
        run.frame_count += 1
        self._latest_run = run
        self._runs_by_directory[directory] = run
        if len(self._runs_by_directory) > _MAX_DIRECTORY_COUNT:
            del self._runs_by_directory[next(iter(self._runs_by_directory))]
        return run
