"""Core and thread counts, and a thread pool that runs array chunks with one BLAS thread each.

NumPy's element-wise operations are single-threaded. Assigning cache-sized chunks to threads
parallelizes them as well as the matrix products, which BLAS threading alone would not.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# For smaller matrices BLAS threads give no speedup, and then busy-wait on cores that the next
# operation needs.
_MIN_THREADED_MATRIX_ORDER = 400


@dataclass
class _BlasLimitState:
    """The process-wide BLAS thread limit, which one thread at a time may set and restore.

    Attributes:
        lock: Held while the limit is set.
        owner_id: Identifier of the thread that holds `lock`.
        owner_thread_count: The thread count before the limit, which the owner's pools still use.
        limiter: The threadpoolctl object that restores the previous limit.
    """

    lock: threading.Lock = field(default_factory=threading.Lock)
    owner_id: int | None = None
    owner_thread_count: int = 1
    limiter: Any = None


_blas_limit = _BlasLimitState()


@cache
def get_core_count() -> int:
    """Return the number of cores that this process may use, at least 1. The result is cached.

    It is the smaller of the CPU affinity mask's size and the cgroup CPU quota, rounded up.
    """
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    return min([core_count, *_read_cgroup_core_limits()])


def _read_cgroup_core_limits() -> Iterator[int]:
    """Yield the CPU quota, in cores, of this process's cgroup and of each ancestor that has one."""
    try:
        memberships = os.fsdecode(_CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines()
    except OSError:  # not Linux, or /proc is not mounted
        return
    for membership in memberships:
        _, _, controllers_and_path = membership.partition(":")
        controllers, _, cgroup_path = controllers_and_path.partition(":")
        if not controllers:
            mount_directory = _CGROUP_ROOT
            read_quota = _read_cgroup_v2_quota
        elif "cpu" in controllers.split(","):
            mount_directory = _CGROUP_ROOT / "cpu"
            read_quota = _read_cgroup_v1_quota
        else:
            continue
        # In a container the path may be the host's, and the container's cgroup the mount's root.
        relative_path = Path(cgroup_path.lstrip("/"))
        for directory in (relative_path, *relative_path.parents):
            with suppress(OSError, ValueError):  # no such file, or a v2 quota of "max"
                quota, period = read_quota(mount_directory / directory)
                if quota > 0 and period > 0:  # an unlimited v1 quota is -1
                    yield math.ceil(quota / period)


def _read_cgroup_v2_quota(directory: Path) -> tuple[int, int]:
    """Return `(quota, period)` in microseconds."""
    quota, period = (directory / "cpu.max").read_text().split()
    return int(quota), int(period)


def _read_cgroup_v1_quota(directory: Path) -> tuple[int, int]:
    """Return `(quota, period)` in microseconds."""
    quota = (directory / "cpu.cfs_quota_us").read_text()
    period = (directory / "cpu.cfs_period_us").read_text()
    return int(quota), int(period)


@cache
def _get_blas_controller() -> Any:
    import numpy  # noqa: F401  (threadpoolctl finds only the libraries that are already loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def get_thread_count() -> int:
    """Return the number of threads for array work, from 1 to `get_core_count()`.

    It follows BLAS's thread count. If threadpoolctl recognizes no BLAS, as with Apple's Accelerate,
    it follows OMP_NUM_THREADS and VECLIB_MAXIMUM_THREADS. While another thread limits BLAS to one
    thread it is 1, so that thread pools do not nest.
    """
    if _blas_limit.owner_id == threading.get_ident():
        return _blas_limit.owner_thread_count
    if _blas_limit.lock.locked():
        return 1
    return _get_configured_thread_count()


def _get_configured_thread_count() -> int:
    libraries = _get_blas_controller().lib_controllers
    if libraries:
        blas_thread_count: int = max(library.num_threads for library in libraries)
        return min(blas_thread_count, get_core_count())
    return min([get_core_count(), *_read_environment_thread_limits()])


def _read_environment_thread_limits() -> Iterator[int]:
    for variable in _THREAD_LIMIT_VARIABLES:
        # OpenMP accepts a list, with one count for each nesting level.
        value = os.environ.get(variable, "").split(",")[0].strip()
        if value.isdecimal() and int(value) > 0:
            yield int(value)


@contextmanager
def _limit_blas_to_one_thread() -> Iterator[None]:
    state = _blas_limit  # a fork inside the block replaces the global
    if not state.lock.acquire(blocking=False):
        yield
        return
    try:
        state.owner_thread_count = _get_configured_thread_count()
        state.owner_id = threading.get_ident()
        state.limiter = _get_blas_controller().limit(limits=1)
        with state.limiter:
            yield
    finally:
        state.limiter = None
        state.owner_id = None
        state.lock.release()


def _reset_after_fork() -> None:
    """Release the BLAS limit in a forked child, where the thread that set it may not exist."""
    global _blas_limit
    inherited_limiter = _blas_limit.limiter
    _blas_limit = _BlasLimitState()
    if inherited_limiter is not None:
        inherited_limiter.restore_original_limits()
    get_core_count.cache_clear()  # a worker process may set its own affinity


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_reset_after_fork)


def limit_threads(matrix_order: int) -> AbstractContextManager[None]:
    """Return a context that limits BLAS to one thread if `matrix_order` is too small for more."""
    if matrix_order < _MIN_THREADED_MATRIX_ORDER:
        return _limit_blas_to_one_thread()
    return nullcontext()


def map_on_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `[function(item) for item in items]`, computed on a thread pool.

    A nested call runs serially on its worker thread.
    """
    thread_count = min(get_thread_count(), len(items))
    if thread_count < 2:
        return [function(item) for item in items]
    with _limit_blas_to_one_thread(), ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))
