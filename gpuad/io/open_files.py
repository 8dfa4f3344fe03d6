"""Asking Linux whether any process has a file open for writing."""

import os
import signal
import sys
from functools import cache
from pathlib import Path

# These refuse a lease unless the server has granted one, whether or not there is a writer.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb")


def is_open_for_writing(path: Path) -> bool | None:
    """Return whether `path` has a writer, or None if the operating system does not tell.

    Linux grants a read lease only on a file that has no writer. It requires that the caller owns
    the file or has the CAP_LEASE capability.
    """
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        if _is_network_device(os.fstat(descriptor).st_dev):
            return None
        # A writer that opens the file during the lease signals this process. The default signal,
        # SIGIO, would terminate it, whereas SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False


@cache
def _is_network_device(device: int) -> bool:
    device_number = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        if mount_fields.split()[2] == device_number:
            return file_system_fields.startswith(_NETWORK_FILE_SYSTEMS)
    return False
