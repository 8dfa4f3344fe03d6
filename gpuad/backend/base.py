"""What every backend offers: a namespace, transfers, a block size and a few routines of its own."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import numpy as np

from gpuad.backend import kernel_launches
from gpuad.backend.rapids import CumlAdapter
from gpuad.batching import get_batch_slices

# An array of whichever namespace the backend uses. The array API has no static type for this.
if TYPE_CHECKING:
    type Array = Any
else:

    @runtime_checkable
    class Array(Protocol):
        """The type that arrays are checked against when a model file is loaded."""

        def __dlpack__(self): ...


#: `(key, function, array)` to `function(array)`. Equal keys promise equal functions.
type GraphRunner = Callable[[Hashable, Callable[[Array], list[Array]], Array], list[Array]]


class _ConstantCache(dict[int, tuple[np.ndarray, Any]]):
    """Uploaded arrays, by the id of their host array, which means nothing after unpickling."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Backend:
    """An array library on one device. The defaults suit a GPU: large blocks, run in sequence.

    A backend is not modified after it is created. `with_options` returns a copy.
    """

    name: str
    xp: Any
    device: Any = None
    #: The working memory that one block of a computation may take.
    block_bytes: int
    #: The most images that are scored together.
    max_batch_size = 256
    is_gpu = False
    #: Whether arrays must be uploaded, so that preprocessing is worth doing after the upload.
    is_device = True
    #: Whether it records a graph, and has no values.
    is_tracing = False
    #: Where networks run.
    torch_device = "cpu"
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)
    cuml: CumlAdapter | None = None
    #: libsvm on (points, nu, tol, **kernel), which needs no n x n matrix. Only the host has it.
    solve_svm_from_points: Callable[..., Array] | None = None
    #: Whether a step that fails may be redone another way. Only `auto` allows that.
    allow_fallback = False
    #: Whether a neighbor search can rank its candidates in float16, and whether it may.
    supports_half_precision = False
    allow_half_precision = False

    def __init__(self) -> None:
        self._constants = _ConstantCache()

    def with_options(self, **options: Any) -> Self:
        """Return a copy with those attributes replaced. It shares the uploaded constants."""
        backend = copy(self)
        vars(backend).update(options)
        return backend

    def describe(self) -> str:
        """Return the hardware and the library versions."""
        raise NotImplementedError

    # Transfers

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        """Return `array` on this device. It is cast after the upload, so pixels travel as bytes."""
        array = self.xp.asarray(array, device=self.device)
        return array if dtype is None else self.xp.astype(array, dtype, copy=False)

    def upload_constant(self, array: np.ndarray) -> Array:
        """Return a small array that never changes, which is uploaded only on the first call."""
        if id(array) not in self._constants:
            # The entry references `array`, so that its id cannot be reused.
            self._constants.setdefault(id(array), (array, self.asarray(array)))
        return self._constants[id(array)][1]

    def upload_if_small(self, array: Array) -> Array:
        """Upload a host array that fits a block. A larger one is uploaded in blocks later."""
        is_too_large = isinstance(array, np.ndarray) and array.nbytes > self.block_bytes
        return array if is_too_large else self.asarray(array)

    def allocate_host_buffer(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return an uninitialized uint8 host array, from a pool of pinned memory on a GPU."""
        return np.empty(shape, np.uint8)

    def to_numpy(self, array: Array) -> np.ndarray:
        """Return `array` on the host. This waits for the device."""
        raise NotImplementedError

    def start_download(self, arrays: Sequence[Array]) -> Callable[[], list[np.ndarray]]:
        """Queue one transfer of all `arrays`, and return a function that waits for it."""
        host_arrays = [self.to_numpy(array) for array in arrays]
        return lambda: host_arrays

    def from_torch(self, tensor: Any) -> Array:
        """Return a torch tensor as this backend's array, without a copy on the same device."""
        return self.asarray(tensor.numpy())

    def to_torch_compatible(self, array: Array) -> Any:
        """Return `array` in a form that torch takes through DLPack."""
        return np.require(self.to_numpy(self.asarray(array)), requirements=["C", "W"])

    # Scheduling

    def get_thread_count(self) -> int:
        """Return the number of blocks that `map` runs at a time."""
        return 1

    def get_chunk_slices(self, count: int, item_bytes: int, step: int = 1) -> list[slice]:
        """Split `count` items into chunks that fit `block_bytes`, in multiples of `step` items."""
        step_count = max(self.block_bytes // max(item_bytes * step, 1), 1)
        return get_batch_slices(count, step_count * step)

    def map[T, R](self, function: Callable[[T], R], chunks: Sequence[T]) -> list[R]:
        """Return `function` of each chunk, in order."""
        return [function(chunk) for chunk in chunks]

    def sum_chunks[T](self, function: Callable[[T], Array], chunks: Sequence[T]) -> Array:
        """Return the float64 sum of `function` over `chunks`, holding one term at a time."""
        total = self.xp.astype(function(chunks[0]), self.xp.float64)
        for chunk in chunks[1:]:
            total += function(chunk)
        return total

    def limit_threads(self, order: int) -> AbstractContextManager[None]:
        """Return a context for a run of products and factorizations of about that matrix order."""
        return nullcontext()

    def enforce_float32(self) -> AbstractContextManager[None]:
        """Return a context in which float32 products are not TF32, whatever the caller has set."""
        return nullcontext()

    def create_graph_runner(self) -> GraphRunner:
        """Return a runner that may replay a repeated computation as one CUDA graph."""
        return lambda key, function, array: function(array)

    def release_memory(self) -> None:
        """Return cached device memory to the driver."""

    # Routines that a library may do better than the array API

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        """Return zeros on this device."""
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """Return ascending eigenvalues, and eigenvectors in columns."""
        with self.limit_threads(matrix.shape[-1]):
            values, vectors = self.xp.linalg.eigh(matrix)
        return values, vectors

    def compute_leading_eigh(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """Return `eigh`, of which a backend may omit all but the `count` largest eigenpairs."""
        return self.eigh(matrix)

    def compute_inverse_factor(self, matrices: Array) -> Array:
        """Return F such that F F' is the inverse of each positive definite (b, n, n) matrix."""
        xp = self.xp
        lower = xp.linalg.cholesky(matrices)
        # Reading cuSOLVER's status would wait for the device. NaN scores raise in the end.
        error = xp.abs(self.compute_squared_norms(lower) / xp.linalg.diagonal(matrices) - 1)
        is_valid = xp.all(error < 1e-6, axis=1)[:, None, None]
        return xp.where(is_valid, xp.linalg.inv(lower).mT, xp.nan)

    def compute_erf(self, values: Array) -> Array:
        """Return the error function of each value."""
        raise NotImplementedError

    def compute_squared_norms(self, vectors: Array) -> Array:
        """Return squared norms along the last axis. CuPy's `vecdot` runs a product for each."""
        return self.xp.sum(vectors * vectors, axis=-1)

    def compute_squared_column_norms(self, matrix: Array) -> Array:
        """Return the squared norm of each column."""
        return self.xp.sum(matrix * matrix, axis=0)

    def select_top_k(self, values: Array, count: int) -> Array:
        """Return the `count` largest values of each row, in any order."""
        return self.xp.sort(values, axis=1)[:, -count:]

    def find_nearest_in_half_precision(self, queries: Array, memory_bank: Array) -> Array:
        """Return the index of each query's nearest entry, if `supports_half_precision`."""
        raise NotImplementedError

    def launch(self, kernel: str, block_count: int, item_count: int, *arguments: Any) -> None:
        """Run a kernel of `kernels.py`. Each block shares `item_count` items among its threads."""
        raise NotImplementedError

    def solve_svms(self, matrices: Array, nus: np.ndarray, tol: float) -> Array:
        """Return unchecked duals (g, v, n) for float64 kernel matrices (g, n, n) and nus (g, v)."""
        return kernel_launches.solve_svms(self, matrices, nus, tol)

    def select_k_center_greedy(
        self, pairwise_distances: Array, min_distances: Array, count: int
    ) -> Array:
        """Return the indices of `count` farthest points among n.

        Args:
            pairwise_distances: Float32 squared distances between the points, shape (n, n).
            min_distances: Each point's squared distance to the points selected before, shape (n,).
            count: The number of points to select.
        """
        return kernel_launches.select_k_center_greedy(
            self, pairwise_distances, min_distances, count
        )
