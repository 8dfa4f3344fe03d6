"""What the device path would cost a GPU, counted on the stand-in."""

import threading
from collections import Counter
from functools import wraps
from types import FunctionType

import array_api_strict as xp
import numpy as np

from gpuad.backend.strict import StrictBackend

ARRAY = type(xp.zeros(1))
# The host must read a result to go on: a value, a shape that depends on the data, or a status.
# array-api-compat's `clip` indexes by boolean masks. CuPy's `cholesky` and `inv` read no status.
WAITS = {
    "to_numpy",
    "start_download",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "clip",
    "nonzero",
    "repeat",
}
WAITS |= {f"unique_{kind}" for kind in ("all", "counts", "inverse", "values")}
WAITS |= {"eigh", "eigvalsh", "qr", "svd", "svdvals"}
NO_ARRAYS = {"finfo", "iinfo", "isdtype", "result_type", "can_cast", "get_array_api_strict_flags"}
NO_ARRAYS |= {"__array_namespace__", "__array_namespace_info__", "__repr__", "__new__"}


def classify_call(name, arguments):
    if name in ("__getitem__", "__setitem__"):
        keys = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
        if any(isinstance(key, ARRAY) and key.dtype == xp.bool for key in keys):
            return "waits"
    if name == "asarray" and isinstance(arguments[0], np.ndarray):
        return "uploads"
    return "waits" if name in WAITS else None


def count_traffic(monkeypatch):
    """Counts "operations", views included; "waits"; "uploads", and their "uploaded bytes"."""
    counts = Counter()
    state = threading.local()

    def instrument(owner, name):
        original = getattr(owner, name)

        @wraps(original)
        def count_call(*arguments, **options):
            if getattr(state, "is_inside", False):
                return original(*arguments, **options)
            state.is_inside = True
            try:
                kind = classify_call(name, arguments)
                counts.update(filter(None, ["operations", kind, name == "launch" and "launches"]))
                counts["uploaded bytes"] += arguments[0].nbytes if kind == "uploads" else 0
                return original(*arguments, **options)
            finally:
                state.is_inside = False

        monkeypatch.setattr(owner, name, count_call)

    for owner in xp, xp.linalg, ARRAY:
        for name, member in list(vars(owner).items()):
            is_private = name.startswith("_") and not name.endswith("__")
            if isinstance(member, FunctionType) and not is_private and name not in NO_ARRAYS:
                instrument(owner, name)
    instrument(StrictBackend, "to_numpy")
    instrument(StrictBackend, "start_download")
    instrument(StrictBackend, "launch")
    return counts
