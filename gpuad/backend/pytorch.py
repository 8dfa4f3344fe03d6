"""The torch backend: CUDA if torch has a GPU, and else torch's CPU device."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as torch_namespace

from gpuad.backend.base import Array, Backend, GraphRunner
from gpuad.backend.cpu import CpuBackend
from gpuad.backend.cuda_graphs import CudaGraphCache
from gpuad.backend.setting_guard import SettingGuard
from gpuad.backend.transfers import unpack_arrays

# Smaller arrays are not worth a stream of their own.
_MIN_OVERLAPPED_UPLOAD_BYTES = 4 << 20
# float16 products run at full speed when the inner dimension is a multiple of this.
_PRODUCT_ALIGNMENT = 8
_SEARCH_BLOCK_BYTES = 256 << 20


def _get_maximum(first: Array, second: Array) -> Array:
    if isinstance(second, int | float):
        return first.clamp(min=second)
    return torch_namespace.maximum(first, second)


def _get_minimum(first: Array, second: Array) -> Array:
    if isinstance(second, int | float):
        return first.clamp(max=second)
    return torch_namespace.minimum(first, second)


def _take(array: Array, indices: Array, axis: int = 0) -> Array:
    return array.index_select(axis, indices)


# array-api-compat uploads each Python scalar, which waits for the device and breaks a CUDA graph.
# Its `take` also spends three kernels on negative indices, which gpuad never passes.
_OVERRIDES = {"maximum": _get_maximum, "minimum": _get_minimum, "take": _take}


@contextmanager
def _override_settings() -> Iterator[None]:
    backends: Any = torch.backends
    products = (
        backends.cudnn.conv,
        backends.cuda.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
    )
    settings: list[tuple[Any, str, Any]] = [
        *((product, "fp32_precision", "ieee") for product in products),
        (backends.cudnn, "deterministic", True),
        (backends.cudnn, "benchmark", False),
    ]
    with ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


#: A context in which torch's float32 is IEEE float32, and cuDNN sums in a fixed order.
enforce_determinism = SettingGuard(_override_settings).hold


class TorchBackend(Backend):
    """Needs no kernel compilation, and replays repeated batches as CUDA graphs."""

    name = "torch"
    xp = SimpleNamespace(**vars(torch_namespace) | _OVERRIDES)
    memory_errors = (MemoryError, torch.OutOfMemoryError)

    def __init__(self, probe: bool = True) -> None:
        super().__init__()
        self.is_gpu = _is_cuda_available()
        self.supports_half_precision = self.is_gpu
        self.torch_device = "cuda" if self.is_gpu else "cpu"
        self.device = torch.device(self.torch_device)
        self.block_bytes = 1 << 30 if self.is_gpu else 1 << 25
        if probe and self.is_gpu:
            _probe_device()

    def describe(self) -> str:
        if not self.is_gpu:
            return f"no GPU: torch {torch.__version__} on its CPU device"
        properties = torch.cuda.get_device_properties(self.device)
        gibibytes = properties.total_memory / 2**30
        return f"{properties.name}, {gibibytes:.0f} GiB, torch {torch.__version__}"

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        if not isinstance(array, torch.Tensor):
            array = self._upload(np.asarray(array))
        return array.to(self.device, dtype)

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        if min(array.strides, default=0) < 0 or not array.flags.writeable:  # torch takes neither.
            array = array.copy()
        tensor = torch.from_numpy(array)
        if not self.is_gpu or array.nbytes < _MIN_OVERLAPPED_UPLOAD_BYTES:
            return tensor.to(self.device)
        # On the compute stream, the copy would wait for the previous batch.
        with torch.cuda.stream(_get_upload_stream(torch.cuda.current_device())):
            tensor = tensor.to(self.device)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def allocate_host_buffer(self, shape: tuple[int, ...]) -> np.ndarray:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self.is_gpu).numpy()

    def to_numpy(self, array: Array) -> np.ndarray:
        host_array: np.ndarray = array.numpy(force=True)
        return host_array

    def start_download(self, arrays: Sequence[Array]) -> Callable[[], list[np.ndarray]]:
        layouts = [
            (tuple(array.shape), np.dtype(str(array.dtype).removeprefix("torch.")))
            for array in arrays
        ]
        packed = torch.cat([_view_as_bytes(array) for array in arrays])
        buffer = packed.to("cpu", non_blocking=True)  # Into pooled, pinned memory.
        event = torch.cuda.current_stream().record_event() if self.is_gpu else None

        def wait() -> list[np.ndarray]:
            if event is not None:
                event.synchronize()
            return unpack_arrays(buffer.numpy(), layouts)

        return wait

    def from_torch(self, tensor: Any) -> Array:
        return tensor.to(self.device)

    def to_torch_compatible(self, array: Array) -> Any:
        return self.asarray(array)

    def enforce_float32(self) -> AbstractContextManager[None]:
        return enforce_determinism()

    def create_graph_runner(self) -> GraphRunner:
        if self.is_gpu:
            return CudaGraphCache().run
        return super().create_graph_runner()

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def compute_inverse_factor(self, matrices: Array) -> Array:
        # Unlike `cholesky` and `inv`, these do not wait for a status. NaN scores raise in the end.
        lower, status = torch.linalg.cholesky_ex(matrices)
        identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=self.device)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        return torch.where(status[:, None, None] == 0, inverse.mT, torch.nan)

    def compute_squared_norms(self, vectors: Array) -> Array:
        if not self.is_gpu:
            return super().compute_squared_norms(vectors)
        return torch.linalg.vector_norm(vectors, dim=-1).square()  # No temporary of the full size.

    def select_top_k(self, values: Array, count: int) -> Array:
        return values.topk(count, dim=1, sorted=False).values

    def find_nearest_in_half_precision(self, queries: Array, memory_bank: Array) -> Array:
        """Return the index of each query's nearest entry, up to float16 rounding.

        One product gives q.b - |b|^2 / 2, since the norms ride along as two extra dimensions: their
        float16 value and its remainder.
        """
        # Scaled so that no product can overflow.
        scale = torch.linalg.vector_norm(memory_bank, dim=1).max().clamp(min=1e-20).reciprocal()
        entries = memory_bank * (16 * scale)
        offsets = -0.5 * entries.square().sum(dim=1, keepdim=True)
        rounded = offsets.half()
        padding = -(entries.shape[1] + 2) % _PRODUCT_ALIGNMENT
        entries = torch.cat([entries.half(), rounded, (offsets - rounded).half()], dim=1)
        entries = torch.nn.functional.pad(entries, (0, padding))
        queries = (queries * (16 * scale)).clamp_(-200, 200).half()
        queries = torch.nn.functional.pad(queries, (0, 2 + padding), value=1)
        row_count = max(min(self.block_bytes, _SEARCH_BLOCK_BYTES) // (2 * len(entries)), 1)
        return torch.cat([(rows @ entries.T).argmax(dim=1) for rows in queries.split(row_count)])

    # These two are loops of thousands of tiny steps, which the host runs faster than launches.

    def solve_svms(self, matrices: Array, nus: np.ndarray, tol: float) -> Array:
        return self.asarray(CpuBackend().solve_svms(self.to_numpy(matrices), nus, tol))

    def select_k_center_greedy(
        self, pairwise_distances: Array, min_distances: Array, count: int
    ) -> Array:
        distances = pairwise_distances.to("cpu", non_blocking=True)  # The next copy waits for it.
        host_min_distances = self.to_numpy(min_distances)
        indices = CpuBackend().select_k_center_greedy(distances.numpy(), host_min_distances, count)
        return self.asarray(indices)


_is_cuda_available = cache(torch.cuda.is_available)


def _view_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1:  # Also with one element, which counts as contiguous at any stride.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


@cache
def _get_upload_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@cache
def _probe_device() -> None:
    """Raise unless an upload, a product and a download work, so that `auto` can choose another."""
    backend = TorchBackend(probe=False)
    buffer = backend.allocate_host_buffer((_MIN_OVERLAPPED_UPLOAD_BYTES // 8, 8))
    buffer[:] = np.arange(8)
    rows = backend.asarray(buffer)[-2:].float()
    product, norms = backend.start_download([rows @ rows.T, backend.compute_squared_norms(rows)])()
    if not (np.allclose(product, 140) and np.allclose(norms, 140)):
        raise RuntimeError("a test computation on its GPU gave a wrong result")
