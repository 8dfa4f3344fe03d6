"""The CuPy backend."""

import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np
from array_api_compat import cupy as cupy_namespace
from cupy._core import _routines_linalg

from gpuad.backend import kernels
from gpuad.backend.base import Array, Backend
from gpuad.backend.setting_guard import SettingGuard
from gpuad.backend.transfers import unpack_arrays


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Counter CUPY_TF32=1, for which CuPy has no public switch."""
    compute_type = _routines_linalg.get_compute_type(np.float32)
    _routines_linalg.set_compute_type(np.float32, _routines_linalg.COMPUTE_TYPE_DEFAULT)
    try:
        yield
    finally:
        _routines_linalg.set_compute_type(np.float32, compute_type)


_tf32_guard = SettingGuard(_disable_tf32)


class CupyBackend(Backend):
    """CuPy on the current CUDA device."""

    name = "cupy"
    xp = cupy_namespace
    block_bytes = 1 << 30
    is_gpu = True
    torch_device = "cuda"
    memory_errors = (MemoryError, cupy.cuda.memory.OutOfMemoryError)

    def __init__(self, probe: bool = True) -> None:
        super().__init__()
        if probe:
            _probe_device()

    def describe(self) -> str:
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        gibibytes = properties["totalGlobalMem"] / 2**30
        return f"{properties['name'].decode()}, {gibibytes:.0f} GiB, CuPy {cupy.__version__}"

    def allocate_host_buffer(self, shape: tuple[int, ...]) -> np.ndarray:
        buffer: np.ndarray = cupyx.empty_pinned(shape, np.uint8)
        return buffer

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(cupy.asnumpy(array))

    def start_download(self, arrays: Sequence[Array]) -> Callable[[], list[np.ndarray]]:
        layouts = [(array.shape, array.dtype) for array in arrays]
        packed = cupy.concatenate(
            [cupy.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        )
        buffer = self.allocate_host_buffer(packed.shape)
        packed.get(out=buffer, blocking=False)
        event = cupy.cuda.get_current_stream().record()

        def wait() -> list[np.ndarray]:
            event.synchronize()
            return unpack_arrays(buffer, layouts)

        return wait

    def from_torch(self, tensor: Any) -> Array:
        return cupy.from_dlpack(tensor) if tensor.is_cuda else super().from_torch(tensor)

    def to_torch_compatible(self, array: Array) -> Any:
        return cupy.ascontiguousarray(self.asarray(array))

    def enforce_float32(self) -> AbstractContextManager[None]:
        return _tf32_guard.hold()

    def release_memory(self) -> None:
        """Empty CuPy's and torch's pools, since each keeps its cached blocks from the other."""
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        with cupyx.errstate(linalg="raise"):  # CuPy is otherwise silent when cuSOLVER fails.
            return super().eigh(matrix)

    def compute_erf(self, values: Array) -> Array:
        from cupyx.scipy.special import erf

        return erf(values)

    def launch(self, kernel: str, block_count: int, item_count: int, *arguments: Any) -> None:
        # A few items for each thread, since every step ends in a reduction over the threads.
        thread_count = min(
            max(1 << (item_count // 4).bit_length(), 32), kernels.MAX_THREADS_PER_BLOCK
        )
        _build_kernels()[kernel]((block_count,), (thread_count,), arguments)


def count_gpus() -> int:
    """Return the number of visible GPUs. This opens no context, so it takes no device memory."""
    return int(cupy.cuda.runtime.getDeviceCount())


@cache
def _build_kernels() -> dict[str, Any]:
    from cupyx import jit

    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # "Experimental"
        return kernels.build_kernels(jit)


@cache
def _probe_device() -> None:
    """Run the compiler, cuBLAS and cuSOLVER, since CuPy imports even without a driver."""
    backend = CupyBackend(probe=False)
    matrix = cupy.asarray(np.eye(2) + 1)
    [values] = backend.start_download([cupy.linalg.eigh(matrix @ matrix + matrix)[0]])()
    if not np.allclose(values, [2, 12]):
        raise RuntimeError("a test computation on its GPU gave a wrong result")
