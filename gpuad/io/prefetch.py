"""An ordered `map` on threads, with bounded read-ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from gpuad.backend.cpu import get_core_count

# Each thread holds one full-size image, and the GIL keeps more threads from helping.
_MAX_THREAD_COUNT = 16


def get_decoder_count() -> int:
    """Return the number of threads that `prefetch_map` uses."""
    return min(get_core_count(), _MAX_THREAD_COUNT)


def prefetch_map[T, R](function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """Yield `map(function, items)`, computed on threads at most `ahead` items ahead.

    With `ahead=0`, each result is computed in the caller's thread when it is requested.
    """
    if ahead == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(get_decoder_count())
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
