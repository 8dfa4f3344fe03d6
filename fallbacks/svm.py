"""The One-Class SVM's dual problem, solved by scikit-learn's libsvm."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_ONE_CLASS_SVM_TYPE = 2
_KERNEL_CACHE_MEGABYTES = 200


def solve_libsvm(
    data: NDArray[Any],
    nu: float,
    tol: float,
    bounds: NDArray[Any] | None = None,
    **kernel_params: Any,
) -> NDArray[np.float64]:
    """Solve one dual problem.

    Args:
        data: Samples, shape (n, d), or the (n, n) kernel matrix with `kernel="precomputed"`.
        nu: The One-Class SVM's `nu`, in (0, 1).
        tol: libsvm's absolute stopping tolerance.
        bounds: Positive float64 upper bound on each dual coefficient, shape (n,). None means 1.
        **kernel_params: `kernel`, `gamma`, `degree` and `coef0`, as in scikit-learn.

    Returns:
        Dual coefficients between 0 and `bounds` that sum to `nu * sum(bounds)`, shape (n,).
    """
    # `OneClassSVM` wraps this private module in input validation that holds the GIL and takes five
    # times as long as a sweep's solves. tests/test_estimators.py checks that the two agree.
    # The import is deferred because it takes longer than most fits.
    from sklearn.svm import _libsvm

    _libsvm.set_verbosity_wrap(0)
    support_indices, _, _, support_coefficients, *_ = _libsvm.fit(
        np.require(data, np.float64, ["C", "W"]),
        np.ones(len(data)),
        svm_type=_ONE_CLASS_SVM_TYPE,
        nu=nu,
        tol=tol,
        sample_weight=np.empty(0) if bounds is None else bounds,
        cache_size=_KERNEL_CACHE_MEGABYTES,
        **kernel_params,
    )
    dual_coef = np.zeros(len(data))
    dual_coef[support_indices] = support_coefficients[0]
    return dual_coef


def solve_libsvm_path(
    kernel_matrix: NDArray[Any], nu_values: NDArray[Any], tol: float
) -> NDArray[Any]:
    """Solve the dual problem of one kernel matrix for several values of `nu`.

    Args:
        kernel_matrix: Shape (n, n).
        nu_values: Values of `nu` in any order, shape (v,).
        tol: libsvm's absolute stopping tolerance.

    Returns:
        Dual coefficients, shape (v, n).
    """
    dual_coef_by_nu: dict[float, NDArray[Any]] = {}
    # Once no coefficient is at its upper bound, the solution for a smaller nu is a scaled copy.
    unbounded_nu = None
    for nu in sorted(set(nu_values.tolist()), reverse=True):
        if unbounded_nu is not None:
            dual_coef_by_nu[nu] = dual_coef_by_nu[unbounded_nu] * (nu / unbounded_nu)
            continue
        dual_coef_by_nu[nu] = solve_libsvm(kernel_matrix, nu, tol, kernel="precomputed")
        if dual_coef_by_nu[nu].max() < 1:
            unbounded_nu = nu
    return np.stack([dual_coef_by_nu[nu] for nu in nu_values.tolist()])
