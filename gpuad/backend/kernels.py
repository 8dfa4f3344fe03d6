"""GPU kernels for loops of thousands of small iterations, each loop run in a single launch.

They are written in the Python subset that `cupyx.jit` compiles to CUDA, which excludes docstrings.
`emulator.py` runs the same source without a GPU. Arrays are flattened, and the number of threads
per block is a power of two.
"""

from typing import Any

import numpy as np

MAX_THREADS_PER_BLOCK = 512
# libsvm's substitute (tau) for zero curvature, which duplicate points cause.
_MIN_CURVATURE = 1e-12
# These sentinels are finite because the generated code has no literal for infinity.
_LOWEST_VALUE = -1e300
_SELECTED_DISTANCE = -1e38


def build_kernels(jit: Any) -> dict[str, Any]:
    """Return the kernels by name, decorated by `jit`, which is `cupyx.jit` or an `Emulator`."""

    def reduce_argmax(
        best_value: Any, best_index: Any, shared_values: Any, shared_indices: Any
    ) -> Any:
        # Returns to every thread the index of the block's maximum. The lowest index wins ties.
        thread_id = int(jit.threadIdx.x)
        shared_values[thread_id] = best_value
        shared_indices[thread_id] = best_index
        jit.syncthreads()
        stride = int(jit.blockDim.x) >> 1
        while stride > 0:
            if thread_id < stride:
                peer_id = thread_id + stride
                wins_tie = (
                    shared_values[peer_id] == shared_values[thread_id]
                    and shared_indices[peer_id] < shared_indices[thread_id]
                )
                if shared_values[peer_id] > shared_values[thread_id] or wins_tie:
                    shared_values[thread_id] = shared_values[peer_id]
                    shared_indices[thread_id] = shared_indices[peer_id]
            jit.syncthreads()
            stride = stride >> 1
        argmax_index = shared_indices[0]
        jit.syncthreads()
        return argmax_index

    find_block_argmax = jit.rawkernel(mode="numpy", device=True)(reduce_argmax)

    def solve_smo(
        matrices: Any,
        diagonals: Any,
        dual_sums: Any,
        duals: Any,
        gradients: Any,
        n: Any,
        problems_per_matrix: Any,
        tol: Any,
        max_iter: Any,
    ) -> None:
        # Sequential minimal optimization. Each block minimizes a'Ka / 2 subject to 0 <= a <= 1 and
        # sum(a) = its entry of `dual_sums`. An iteration increases a[i] and decreases a[j], using
        # second-order working set selection (Fan, Chen and Lin, 2005).
        shared_values = jit.shared_memory(np.float64, MAX_THREADS_PER_BLOCK)
        shared_indices = jit.shared_memory(np.int64, MAX_THREADS_PER_BLOCK)
        thread_id = int(jit.threadIdx.x)
        thread_count = int(jit.blockDim.x)
        problem = int(jit.blockIdx.x)
        offset = problem * n
        first_row = problem // problems_per_matrix * n
        dual_sum = dual_sums[problem]
        for k in range(thread_id, n, thread_count):
            duals[offset + k] = min(max(dual_sum - k, 0.0), 1.0)
            gradient = 0.0
            for row in range(min(int(dual_sum) + 1, n)):
                gradient += min(dual_sum - row, 1.0) * matrices[(first_row + row) * n + k]
            gradients[offset + k] = gradient

        for _ in range(max_iter):
            best_value = _LOWEST_VALUE
            best_index = -1
            for k in range(thread_id, n, thread_count):
                if duals[offset + k] < 1.0 and -gradients[offset + k] > best_value:
                    best_value = -gradients[offset + k]
                    best_index = k
            i = find_block_argmax(best_value, best_index, shared_values, shared_indices)
            if i < 0:
                break
            row_i = (first_row + i) * n
            gradient_i = gradients[offset + i]
            diagonal_i = diagonals[first_row + i]

            best_value = 0.0
            best_index = -1
            for k in range(thread_id, n, thread_count):
                violation = gradients[offset + k] - gradient_i
                if violation > tol and duals[offset + k] > 0.0:
                    curvature = diagonal_i + diagonals[first_row + k] - 2.0 * matrices[row_i + k]
                    gain = violation * violation / max(curvature, _MIN_CURVATURE)
                    if gain > best_value:
                        best_value = gain
                        best_index = k
            j = find_block_argmax(best_value, best_index, shared_values, shared_indices)
            if j < 0:
                break
            row_j = (first_row + j) * n

            curvature = diagonal_i + diagonals[first_row + j] - 2.0 * matrices[row_i + j]
            max_step = 1.0 - duals[offset + i]
            step = (gradients[offset + j] - gradient_i) / max(curvature, _MIN_CURVATURE)
            step = min(step, max_step, duals[offset + j])
            jit.syncthreads()  # all threads must read entries i and j before any updates them
            for k in range(thread_id, n, thread_count):
                gradients[offset + k] += step * (matrices[row_i + k] - matrices[row_j + k])
                if k == i:
                    duals[offset + k] = 1.0 if step == max_step else duals[offset + k] + step
                if k == j:
                    duals[offset + k] -= step

    def select_k_centers(
        pairwise_distances: Any,
        min_distances: Any,
        selected_indices: Any,
        n: Any,
        selection_count: Any,
    ) -> None:
        # Greedy k-center selection in one block. An iteration selects the point with the largest
        # entry of `min_distances`, then updates that array with the distances to that point.
        shared_values = jit.shared_memory(np.float64, MAX_THREADS_PER_BLOCK)
        shared_indices = jit.shared_memory(np.int64, MAX_THREADS_PER_BLOCK)
        thread_id = int(jit.threadIdx.x)
        thread_count = int(jit.blockDim.x)
        for iteration in range(selection_count):
            best_value = _LOWEST_VALUE
            best_index = 0
            for k in range(thread_id, n, thread_count):
                if min_distances[k] > best_value:
                    best_value = float(min_distances[k])
                    best_index = k
            farthest_index = find_block_argmax(
                best_value, best_index, shared_values, shared_indices
            )
            if thread_id == 0:
                selected_indices[iteration] = farthest_index
            for k in range(thread_id, n, thread_count):
                min_distances[k] = min(min_distances[k], pairwise_distances[farthest_index * n + k])
                if k == farthest_index:
                    min_distances[k] = _SELECTED_DISTANCE

    return {
        kernel.__name__: jit.rawkernel(mode="numpy")(kernel)
        for kernel in (solve_smo, select_k_centers)
    }
