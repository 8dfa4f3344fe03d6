"""Choosing a backend, and moving arrays between backends. Only this package imports CuPy."""

import os
import sys
from contextlib import suppress
from ctypes import CDLL
from functools import cache
from importlib import import_module

import numpy as np
from array_api_compat import is_cupy_array

from gpuad.backend.base import Array, Backend
from gpuad.backend.recovery import iterate_oom_attempts, run_with_fallback
from gpuad.errors import BackendError, make_unknown_name_error

__all__ = [
    "Array",
    "Backend",
    "get_array_backend_name",
    "get_backend",
    "is_array",
    "iterate_oom_attempts",
    "run_with_fallback",
    "take_rows",
    "to_backend",
    "to_numpy",
]

_BACKEND_CLASSES = {
    "torch": ("pytorch", "TorchBackend"),
    "cupy": ("cuda", "CupyBackend"),
    "cuml": ("cuda_rapids", "CumlBackend"),
    "cpu": ("cpu", "CpuBackend"),
    "strict": ("strict", "StrictBackend"),
}
_INSTALL_COMMANDS = {
    "torch": 'pip install ".[deep]" in gpuad\'s directory',
    "cupy": 'pip install ".[cuda12]" or ".[cuda13]" in gpuad\'s directory',
    "cuml": 'pip install ".[cuml-cuda12]" or ".[cuml-cuda13]" in gpuad\'s directory',
}
GPU_BACKENDS = ("torch", "cupy", "cuml")
BACKEND_NAMES = ("auto", *_BACKEND_CLASSES)


def resolve_backend_name(name: str | None) -> str:
    """Return `name`, else the value of GPUAD_BACKEND, else "auto"."""
    requested = name or os.environ.get("GPUAD_BACKEND") or "auto"
    if requested not in BACKEND_NAMES:
        setting = "backend" if name else "GPUAD_BACKEND"
        raise make_unknown_name_error(setting, requested, BACKEND_NAMES)
    return requested


def get_backend(name: str | None = None, *, uses_network: bool = False) -> Backend:
    """Return a new backend. One that is named works or raises; only `auto` tries another.

    Args:
        name: A backend's name or "auto". By default, GPUAD_BACKEND or "auto".
        uses_network: Whether the job runs a neural network, for which `auto` prefers torch.
    """
    name = resolve_backend_name(name)
    if name == "auto":
        candidates = ("torch", "cupy") if uses_network else ("cupy",)
        name = next(filter(has_gpu, candidates), "cpu")
        return _create_backend(name).with_options(allow_fallback=True)
    if reason := get_unavailable_reason(name):
        raise BackendError(f"The {name} backend is not available: {reason}. Or use backend cpu.")
    return _create_backend(name)


def has_gpu(name: str) -> bool:
    """Return whether the named backend works here, and on a GPU."""
    if name == "torch" and not has_cuda_driver():  # Importing torch to ask takes seconds.
        return False
    return get_unavailable_reason(name) is None and _create_backend(name).is_gpu


@cache
def has_cuda_driver() -> bool:
    """Return whether NVIDIA's driver library loads, which takes milliseconds."""
    try:
        CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def get_unavailable_reason(name: str) -> str | None:
    """Return None if the backend passes a real operation on its device, and else the reason."""
    if name == "cuml" and (reason := get_unavailable_reason("cupy")):
        return f"it needs cupy: {reason}"  # Importing cuML takes seconds.
    try:
        _create_backend(name)
    except Exception as error:  # Drivers and CUDA libraries raise many exception types.
        if isinstance(error, ModuleNotFoundError) and error.name in _INSTALL_COMMANDS:
            return f"{error.name} is not installed ({_INSTALL_COMMANDS[error.name]})"
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def _create_backend(name: str) -> Backend:
    module, class_name = _BACKEND_CLASSES[name]
    backend: Backend = getattr(import_module(f"gpuad.backend.{module}"), class_name)()
    return backend


def get_array_backend_name(array: object) -> str:
    """Return the name of the backend that `array` belongs to, or "cpu" for any other object."""
    if isinstance(array, np.ndarray):
        return "cpu"
    if is_cupy_array(array):
        return "cupy"
    if any((cls.__module__, cls.__name__) == ("torch", "Tensor") for cls in type(array).__mro__):
        return "torch"
    return "strict" if type(array).__module__.startswith("array_api_strict") else "cpu"


def is_array(value: object) -> bool:
    """Return whether `value` is an array of any backend."""
    return isinstance(value, np.ndarray) or get_array_backend_name(value) != "cpu"


def take_rows(array: Array, indices: np.ndarray) -> Array:
    """Return the entries of `array` at `indices` along its first axis, on the array's device."""
    name = get_array_backend_name(array)
    if name == "cpu":
        return array[indices, ...]
    backend = get_backend(name)
    return backend.xp.take(array, backend.asarray(indices), axis=0)


def to_numpy(array: Array) -> np.ndarray:
    """Return an array of any backend on the host."""
    return get_backend(get_array_backend_name(array)).to_numpy(array)


def to_backend(array: Array, backend: Backend) -> Array:
    """Return an array of any backend in a form that `backend` takes: its own, or NumPy."""
    name = get_array_backend_name(array)
    if name == "cpu":
        return array
    if name == backend.name:
        return array
    source_backend = get_backend(name)
    if source_backend.xp is backend.xp:
        return array
    if source_backend.is_gpu and backend.is_gpu:
        return backend.xp.from_dlpack(source_backend.to_torch_compatible(array))
    return source_backend.to_numpy(array)


def list_gpu_ids(name: str | None) -> list[str]:
    """Return a value of CUDA_VISIBLE_DEVICES for each GPU that the named backend can use."""
    gpu_count = 0
    if resolve_backend_name(name) in ("auto", *GPU_BACKENDS):
        with suppress(ImportError, RuntimeError):  # No CuPy, or no driver.
            gpu_count = import_module("gpuad.backend.cuda").count_gpus()
        if gpu_count == 0 and has_cuda_driver():
            with suppress(ImportError):
                gpu_count = import_module("torch").cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:gpu_count] if visible else [str(i) for i in range(gpu_count)]
