"""A stand-in for a GPU: array-api-strict's second device.

Like CuPy, it refuses implicit conversion to NumPy and arrays from another device. It runs the
device path's logic on any machine, slowly, and says nothing about speed or drivers.
"""

from typing import Any

import array_api_strict
import numpy as np

from gpuad.backend.base import Array, Backend
from gpuad.backend.emulator import Emulator

_HOST = array_api_strict.Device("CPU_DEVICE")


class StrictBackend(Backend):
    """The device path, on the CPU."""

    name = "strict"
    xp = array_api_strict
    device = array_api_strict.Device("device1")
    block_bytes = 1 << 27
    #: Python threads in a kernel's block. More than one tests its barriers, and is far slower.
    block_threads = 1

    def describe(self) -> str:
        return f"stand-in for a GPU, on the CPU: array-api-strict {array_api_strict.__version__}"

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.from_dlpack(array.to_device(_HOST))

    def compute_erf(self, values: Array) -> Array:
        from scipy.special import erf

        return self.xp.asarray(erf(np.from_dlpack(values.to_device(_HOST)))).to_device(self.device)

    def launch(self, kernel: str, block_count: int, item_count: int, *arguments: Any) -> None:
        """Run the kernel on host copies, and write back the arrays that it has changed."""
        copies: list[Any] = [
            argument if np.isscalar(argument) else self.to_numpy(argument).copy()
            for argument in arguments
        ]
        Emulator(self.block_threads).launch(kernel, block_count, copies)
        for argument, result in zip(arguments, copies, strict=True):
            if np.isscalar(argument):
                continue
            if not np.array_equal(self.to_numpy(argument), result, equal_nan=True):
                argument[...] = self.asarray(result)
