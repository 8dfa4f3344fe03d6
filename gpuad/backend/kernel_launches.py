"""The arguments and result buffers of the kernels in `kernels.py`."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from gpuad.backend.base import Array, Backend

# A step takes microseconds, and a typical problem under 1,000. The limit keeps a GPU from hanging.
_MAX_SVM_STEPS = 300_000


def solve_svms(backend: "Backend", matrices: "Array", nus: np.ndarray, tol: float) -> "Array":
    """Run `Backend.solve_svms` as one launch, with a block for each problem."""
    xp = backend.xp
    matrix_count, point_count, _ = matrices.shape
    duals = backend.zeros(nus.size * point_count, xp.float64)
    gradients = backend.zeros(nus.size * point_count, xp.float64)
    backend.launch(
        "solve_smo",
        nus.size,
        point_count,
        xp.reshape(matrices, (-1,)),
        xp.reshape(xp.linalg.diagonal(matrices), (-1,)),
        backend.asarray(point_count * nus.reshape(-1)),
        duals,
        gradients,
        point_count,
        nus.shape[1],
        float(tol),
        max(_MAX_SVM_STEPS, 100 * point_count),
    )
    return xp.reshape(duals, (matrix_count, -1, point_count))


def select_k_center_greedy(
    backend: "Backend", pairwise_distances: "Array", min_distances: "Array", count: int
) -> "Array":
    """Run `Backend.select_k_center_greedy` as one launch of one block."""
    xp = backend.xp
    point_count = min_distances.shape[0]
    selected = backend.zeros(count, xp.int64)
    backend.launch(
        "select_k_centers",
        1,
        point_count,
        xp.reshape(pairwise_distances, (-1,)),
        xp.asarray(min_distances, copy=True),
        selected,
        point_count,
        count,
    )
    return selected
