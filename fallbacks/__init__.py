"""CPU implementations of backend operations, on NumPy, SciPy and scikit-learn.

This package installs as `gpuad._fallbacks`. It never imports `gpuad`.
"""

from .linalg import (
    compute_inverse_factor,
    compute_leading_eigh,
    compute_squared_column_norms,
    select_k_center_greedy,
    select_top_k,
)
from .svm import solve_libsvm, solve_libsvm_path
from .threads import get_core_count, get_thread_count, limit_threads, map_on_threads

__all__ = [
    "compute_inverse_factor",
    "compute_leading_eigh",
    "compute_squared_column_norms",
    "get_core_count",
    "get_thread_count",
    "limit_threads",
    "map_on_threads",
    "select_k_center_greedy",
    "select_top_k",
    "solve_libsvm",
    "solve_libsvm_path",
]
