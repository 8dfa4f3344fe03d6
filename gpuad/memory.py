"""Estimates of available host memory, so that an operation that cannot fit fails early."""

import sys
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

from gpuad.errors import OutOfMemoryError

# A container's memory limit under cgroup v2 and v1.
_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Allocations up to this size are assumed to fit.
_MAX_UNCHECKED_BYTES = 50 << 20


def get_available_bytes() -> int:
    """Return how many more bytes this process can allocate.

    It is the available RAM plus free swap, capped on Linux by the resource and cgroup limits.
    """
    process = psutil.Process()
    usage = process.memory_info()
    # psutil warns about memory statistics that some containers do not expose.
    with warnings.catch_warnings(action="ignore"):
        available_bytes = psutil.virtual_memory().available + psutil.swap_memory().free
    if sys.platform == "linux":
        usage_by_resource = {psutil.RLIMIT_AS: usage.vms, psutil.RLIMIT_DATA: usage.data}
        for resource, used_bytes in usage_by_resource.items():
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                available_bytes = min(available_bytes, soft_limit - used_bytes)
        for limit_file in _CGROUP_LIMIT_FILES:
            with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                cgroup_limit = int(Path(limit_file).read_text())
                available_bytes = min(available_bytes, cgroup_limit - usage.rss)
    return max(int(available_bytes), 0)


def check_available_memory(operation: str, required_bytes: float, remedy: str) -> None:
    """Check that an allocation fits in host memory.

    Args:
        operation: Description of the operation, as the subject of the error message.
        required_bytes: Estimated size of the allocation.
        remedy: Sentence that tells the user how to reduce it.

    Raises:
        OutOfMemoryError: `required_bytes` exceeds `get_available_bytes()`.
    """
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    available_bytes = get_available_bytes()
    if required_bytes > available_bytes:
        raise OutOfMemoryError(
            f"{operation} needs about {required_bytes / 1e9:.2g} GB of memory, and "
            f"{available_bytes / 1e9:.2g} GB is available. {remedy}"
        )
