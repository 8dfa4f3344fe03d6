"""Overriding a library's process-wide setting while any thread needs that."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SettingGuard:
    """The first thread to enter applies `override`, and the last to leave restores the setting."""

    def __init__(self, override: Callable[[], AbstractContextManager[None]]) -> None:
        self._override = override
        self._lock = threading.Lock()
        self._holder_count = 0
        self._stack = ExitStack()

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Return a context in which the override applies."""
        with self._lock:
            if self._holder_count == 0:
                self._stack.enter_context(self._override())
            self._holder_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._holder_count -= 1
                if self._holder_count == 0:
                    self._stack.close()
