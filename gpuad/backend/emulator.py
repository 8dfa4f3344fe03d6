"""A pure-Python implementation of the subset of `cupyx.jit` that gpuad's kernels use."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuad.backend.kernels import build_kernels


class Emulator:
    """Runs one block at a time on `thread_count` Python threads. Names follow `cupyx.jit`."""

    def __init__(self, thread_count: int) -> None:
        self.blockDim = SimpleNamespace(x=thread_count)
        self.blockIdx = SimpleNamespace(x=0)
        self.threadIdx = threading.local()
        self._barrier = threading.Barrier(thread_count)
        self.syncthreads = self._barrier.wait if thread_count > 1 else lambda: None
        self._shared_arrays: dict[type, memoryview] = {}

    def rawkernel(self, **_: object) -> Callable[[Any], Any]:
        """Return a decorator that leaves the function uncompiled."""
        return lambda function: function

    def shared_memory(self, dtype: type, size: int) -> memoryview:
        """Return the block's shared array of `dtype`. There is only one array per dtype."""
        return self._shared_arrays.setdefault(dtype, np.zeros(size, dtype).data)

    def launch(self, name: str, block_count: int, arguments: Sequence[Any]) -> None:
        """Run the kernel `name`, which writes its outputs to the NumPy arrays in `arguments`."""
        kernel = build_kernels(self)[name]
        # Indexing a memoryview returns Python scalars, which are several times faster than NumPy's.
        kernel_arguments = [
            argument.data if isinstance(argument, np.ndarray) else argument
            for argument in arguments
        ]

        def run_thread(thread_id: int) -> None:
            self.threadIdx.x = thread_id
            try:
                kernel(*kernel_arguments)
            except BaseException:
                self._barrier.abort()  # otherwise the other threads deadlock at the barrier
                raise

        with ThreadPoolExecutor(self.blockDim.x) as pool:
            for block_id in range(block_count):
                self.blockIdx.x = block_id
                list(pool.map(run_thread, range(self.blockDim.x)))
