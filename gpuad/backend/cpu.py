"""The CPU backend. This is the only module that imports the fallbacks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from gpuad.backend.base import Array, Backend

if TYPE_CHECKING or not find_spec("gpuad._fallbacks"):  # A checkout that is not installed.
    import fallbacks
else:
    from gpuad import _fallbacks as fallbacks


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return fallbacks.get_core_count()


class CpuBackend(Backend):
    """NumPy, in cache-sized blocks on all cores, and libsvm."""

    name = "cpu"
    xp = np
    is_device = False
    block_bytes = 1 << 20  # A core's L2 cache.
    max_batch_size = 128
    solve_svm_from_points = staticmethod(fallbacks.solve_libsvm)

    def describe(self) -> str:
        return (
            f"{fallbacks.get_thread_count()} of {get_core_count()} cores, NumPy {np.__version__}, "
            f"scikit-learn {version('scikit-learn')}"
        )

    def upload_constant(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def get_thread_count(self) -> int:
        return fallbacks.get_thread_count()

    def map[T, R](self, function: Callable[[T], R], chunks: Sequence[T]) -> list[R]:
        return fallbacks.map_on_threads(function, chunks)

    def sum_chunks[T](self, function: Callable[[T], Array], chunks: Sequence[T]) -> Array:
        thread_count = min(fallbacks.get_thread_count(), len(chunks))
        groups = [chunks[start::thread_count] for start in range(thread_count)]
        sums = self.map(lambda group: Backend.sum_chunks(self, function, group), groups)
        return sum(sums[1:], sums[0])

    def limit_threads(self, order: int) -> AbstractContextManager[None]:
        return fallbacks.limit_threads(order)

    def compute_leading_eigh(self, matrix: Array, count: int) -> tuple[Array, Array]:
        if matrix.shape[0] < max(8 * count, 400):
            return self.eigh(matrix)
        return fallbacks.compute_leading_eigh(matrix, count)

    def compute_inverse_factor(self, matrices: Array) -> Array:
        return fallbacks.compute_inverse_factor(matrices)

    def compute_squared_norms(self, vectors: Array) -> Array:
        return np.vecdot(vectors, vectors)

    def compute_squared_column_norms(self, matrix: Array) -> Array:
        return fallbacks.compute_squared_column_norms(matrix)

    def select_top_k(self, values: Array, count: int) -> Array:
        return fallbacks.select_top_k(values, count)

    def solve_svms(self, matrices: Array, nus: np.ndarray, tol: float) -> Array:
        def solve(index: int) -> Array:
            return fallbacks.solve_libsvm_path(matrices[index], nus[index], tol)

        return np.stack(self.map(solve, range(len(matrices))))

    def select_k_center_greedy(
        self, pairwise_distances: Array, min_distances: Array, count: int
    ) -> Array:
        return fallbacks.select_k_center_greedy(pairwise_distances, min_distances, count)
