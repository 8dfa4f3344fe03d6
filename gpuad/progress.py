"""Logging and progress bars. Both write to stderr and follow the "gpuad" logger's level."""

import logging
import sys
from collections.abc import Iterable

log = logging.getLogger("gpuad")


def track_progress[T](items: Iterable[T], label: str, total: int) -> Iterable[T]:
    """Wrap `items` in a progress bar if INFO logging is enabled and stderr is a terminal."""
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, leave=False, delay=0.2)
