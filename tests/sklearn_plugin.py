"""A pytest plugin that runs scikit-learn's own tests on gpuad's estimators: `make test-estimators`.

A failure is tolerated only if both the test's name and its error match an entry below.
"""

import inspect
import re
from functools import wraps
from typing import NamedTuple
from unittest.mock import patch

import pytest
from sklearn import decomposition, svm

import gpuad

decomposition.PCA = gpuad.PCA
decomposition.KernelPCA = gpuad.KernelPCA
svm.OneClassSVM = gpuad.OneClassSVM

_ESTIMATOR_NAME_PATTERN = re.compile(r"PCA|OneClassSVM")


class Difference(NamedTuple):
    """A difference from scikit-learn, the error that it causes, and the tests that it affects."""

    reason: str
    error_pattern: str
    test_names: list[str]


# What the "Estimators" section of docs/api.md lists, and message wording.
_DOCUMENTED_DIFFERENCES = [
    Difference(
        "n_components='mle' is unsupported",
        r"n_components must be .*; got 'mle'",
        [
            "test_fit_mle_too_few_samples",
            "test_mle_redundant_data",
            "test_mle_simple_case",
            "test_n_components_mle",
            "test_n_components_mle_error",
            "test_pca_dim",
        ],
    ),
    Difference("copy is unsupported", r"unexpected keyword argument 'copy'", ["test_whitening"]),
    Difference(
        "the randomized solver's options are unsupported",
        r"unexpected keyword argument '(iterated_power|n_oversamples)'",
        ["test_pca_randomized_svd_n_oversamples", "test_pca_solver_equivalence"],
    ),
    Difference(
        "remove_zero_eig is unsupported",
        r"unexpected keyword argument 'remove_zero_eig'",
        ["test_leave_zero_eig", "test_remove_zero_eig"],
    ),
    Difference(
        "callable kernels are unsupported",
        r"^UsageError: kernel must be .*; got <function",
        ["test_kernel_pca"],
    ),
    Difference(
        "sparse input is unsupported",
        r"Sparse data was passed for X",
        [
            "test_kernel_pca_sparse",
            "test_pca_sparse",
            "test_pca_sparse_fit_transform",
            "test_sparse_pca_auto_arpack_singular_values_consistency",
            "test_sparse_pca_solver_error",
        ],
    ),
    Difference(
        "asymmetric precomputed kernels are unsupported",
        r"A precomputed kernel must be square and symmetric",
        ["test_kernel_pca_invalid_parameters", "test_kernel_pca_precomputed_non_symmetric"],
    ),
    Difference(
        "the error message differs from scikit-learn's",
        r"Actual message: .n_components(=3 must be at most| must be .*; got 0)",
        ["test_pca_validation"],
    ),
    Difference(
        "n_components=0 is rejected",
        r"^UsageError: n_components must be .*; got 0",
        ["test_pca_score3"],
    ),
    Difference(
        "svd_solver='randomized' rejects n_components=None",
        r"^UsageError: svd_solver='randomized'",
        ["test_n_components_none"],
    ),
    Difference(
        "svd_solver='arpack' accepts n_components=min(n_samples, n_features)",
        r"DID NOT RAISE",
        ["test_pca_validation[arpack-2-"],
    ),
    Difference(
        "scikit-learn's private _fit_svd_solver is not set",
        r"no attribute '_fit_svd_solver'",
        ["test_pca_svd_solver_auto"],
    ),
    Difference(
        "KernelPCA sets negative eigenvalues to 0 instead of raising",
        r"DID NOT RAISE",
        ["test_precomputed_kernel_not_psd"],
    ),
    Difference("n_iter_ is not set", r"no attribute 'n_iter_'", ["test_n_iter_libsvm"]),
    Difference("coef_ is a writable copy", r"DID NOT RAISE", ["test_immutable_coef_property"]),
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Ignore `power_iteration_normalizer`, which one test module passes to PCA at import time."""
    original_init = gpuad.PCA.__init__

    @wraps(original_init)
    def init_without_normalizer(*args, power_iteration_normalizer=None, **kwargs):
        original_init(*args, **kwargs)

    with patch.object(gpuad.PCA, "__init__", init_without_normalizer):
        return (yield)


def pytest_collection_modifyitems(items):
    """Keep only the tests whose source or name mentions one of the replaced estimators."""
    items[:] = [
        item
        for item in items
        if _ESTIMATOR_NAME_PATTERN.search(inspect.getsource(item.function) + item.name)
    ]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Report a failure that a listed difference explains as skipped."""
    report = yield
    if not report.failed or call.excinfo is None:
        return report
    error_text = f"{call.excinfo.typename}: {call.excinfo.value}"
    if reason := _find_reason(item, error_text):
        report.outcome = "skipped"
        report.longrepr = (item.path.name, 0, reason)
    return report


def _find_reason(item, error_text):
    for difference in _DOCUMENTED_DIFFERENCES:
        is_listed = any(_has_name(item, name) for name in difference.test_names)
        if is_listed and re.search(difference.error_pattern, error_text):
            return difference.reason
    return None


def _has_name(item, name):
    """Match a test function's name, or a prefix of a parametrized name, such as "test_x[a-"."""
    if "[" in name:
        return item.name.startswith(name)
    return item.originalname == name
