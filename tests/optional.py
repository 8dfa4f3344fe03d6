"""Skips for tests that import a missing optional package. A missing required package fails.

bench/gpu.py imports this module on machines that may lack pytest, so the top level must not.
"""

import os
from importlib.util import find_spec

from gpuad.errors import BackendError

#: Import names of the packages that only gpuad's extras install. CuPy and cuML are excluded,
#: because a backend that --backend requests must fail if it is unavailable.
OPTIONAL = (
    "build",
    "dask",
    "distributed",
    "hypothesis",
    "ndonnx",
    "onnxscript",
    "open_clip",
    "openvino",
    "pandas",
    "selenium",
    "timm",
    "torch",
    "torchvision",
)


def list_missing_packages(packages=OPTIONAL):
    """Return the import names in `packages` that are not installed."""
    return [name for name in packages if find_spec(name) is None]


# Computed before any test runs, so that a test that blocks an import cannot skip its own failure.
_MISSING_PACKAGES = list_missing_packages()


def skip_if_optional_package_missing(report, exception_info, path):
    """Change a failed `report` to skipped if a missing optional package caused it, except in CI.

    Args:
        report: pytest's test or collection report, which is modified in place.
        exception_info: pytest's `ExceptionInfo` of the failure, or None if nothing was raised.
        path: The test file, which is reported as the location of the skip.
    """
    import pytest

    if exception_info is None or os.environ.get("CI", "").lower() in ("true", "1"):
        return
    error = exception_info.value
    # pytest wraps a test module's ImportError in a CollectError.
    while isinstance(error, BackendError | pytest.Collector.CollectError):
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError) and error.name in _MISSING_PACKAGES:
        report.outcome = "skipped"
        report.longrepr = (str(path), 0, f"needs {error.name}")
