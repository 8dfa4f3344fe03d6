"""Recovering from a full device, and from a routine that fails."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from gpuad.backend.base import Backend
from gpuad.errors import BackendError, GpuadError, OutOfMemoryError
from gpuad.progress import log

_MIN_BLOCK_BYTES = 1 << 16


def iterate_oom_attempts(
    description: str, backend: Backend
) -> Iterator[AbstractContextManager[Backend]]:
    """Yield attempts at a job, each with smaller blocks, until one does not run out of memory.

    The job is the body of `with attempt as backend:`, and must compute on that backend.

    Args:
        description: The subject of the error message, such as "Scoring these images".
        backend: The backend of the first attempt.
    """
    while True:
        causes: list[str] = []
        yield _catch_memory_errors(backend, causes)
        if not causes:
            return
        # Outside the handler, so that the traceback no longer references the job's arrays.
        backend.release_memory()
        if backend.block_bytes <= _MIN_BLOCK_BYTES:
            raise OutOfMemoryError(
                f"{description} does not fit in the memory of the {backend.name} backend, even in "
                f"small blocks ({causes[0]}). Use a smaller size, fewer images or fewer components."
            )
        backend = backend.with_options(block_bytes=backend.block_bytes // 8)


@contextmanager
def _catch_memory_errors(backend: Backend, causes: list[str]) -> Iterator[Backend]:
    try:
        with backend.enforce_float32():
            yield backend
    except OutOfMemoryError:
        raise
    except backend.memory_errors as error:
        causes.append(str(error))


def run_with_fallback[R](
    description: str, preferred: Callable[[], R], fallback: Callable[[], R], backend: Backend
) -> R:
    """Return `preferred()`, a device routine. Under `auto`, `fallback` redoes one that fails."""
    if not backend.is_device:
        return preferred()
    try:
        return preferred()
    except backend.memory_errors:
        raise
    except Exception as error:  # Compilers and cuML raise many exception types.
        if backend.allow_fallback:
            log.warning("%s failed (%s). Redoing that step in a slower way.", description, error)
        elif isinstance(error, GpuadError):
            raise
        else:
            raise BackendError(f"{description} failed: {error} Use the auto backend.") from error
    return fallback()
