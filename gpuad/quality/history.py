"""The checks that need a sequence of frames: drift, and a frozen camera."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuad.quality.drift import MIN_IMAGE_COUNT, DriftMonitor
from gpuad.quality.freezing import FreezeMonitor
from gpuad.quality.model import ImageQualityModel
from gpuad.quality.statistics import ImageStatistics


class SequenceFlags(NamedTuple):
    """For each of n frames: whether it was taken during a drift, and whether it is frozen."""

    drift: np.ndarray
    frozen: np.ndarray


class FrameHistory:
    """One sequence of frames. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forget all frames."""
        with self._lock:
            self._drift_monitor = DriftMonitor()
            self._freeze_monitor = FreezeMonitor()

    def add(
        self,
        quality: ImageQualityModel,
        statistics: ImageStatistics,
        paths: Sequence[Path | None],
        is_stream: bool = False,
    ) -> SequenceFlags:
        """Add n frames, and warn if a drift or a freeze begins.

        Args:
            quality: The training images' reference.
            statistics: The frames' statistics, on the host.
            paths: Each frame's file, or None if it is in memory.
            is_stream: Whether the frames came from an iterator.
        """
        # A thumbnail sums every pixel exactly, so the noise of a new exposure changes it.
        signatures = [
            thumbnail.tobytes() + differences.tobytes()
            for thumbnail, differences in zip(
                statistics.thumbnails, statistics.red_blue_differences, strict=True
            )
        ]
        with self._lock:
            frozen = [
                self._freeze_monitor.add(signature, path, is_stream)
                for signature, path in zip(signatures, paths, strict=True)
            ]
            drift = self._drift_monitor.add(quality, statistics)
        return SequenceFlags(drift, np.array(frozen, bool))


class CallHistory:
    """The frames of one call, whose verdicts do not depend on any other call.

    While the call has too few frames to show a drift, they also count in `shared_history`, so that
    a caller who passes one frame at a time gets the drift flags and the warnings too.
    """

    def __init__(self, shared_history: FrameHistory) -> None:
        self._shared_history = shared_history
        self._history = FrameHistory()
        self._frame_count = 0

    def add(
        self,
        quality: ImageQualityModel,
        statistics: ImageStatistics,
        paths: Sequence[Path | None],
        is_stream: bool = False,
    ) -> SequenceFlags:
        """Add n frames, as `FrameHistory.add` does."""
        flags = self._history.add(quality, statistics, paths, is_stream)
        self._frame_count += len(paths)
        if self._frame_count >= MIN_IMAGE_COUNT:
            self._shared_history.reset()
            return flags
        return flags._replace(drift=self._shared_history.add(quality, statistics, paths).drift)
