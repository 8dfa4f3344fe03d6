"""The `auto` backend of one command: the CPU, if it would finish before a GPU has started."""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from gpuad.backend import get_backend, has_cuda_driver, resolve_backend_name
from gpuad.storage.outputs import PathLike

# Importing CuPy or torch, creating the CUDA context and loading the first kernels.
_DEVICE_START_SECONDS = 4.0
# The order of magnitude of one core's time to score an image at the default size. Decoding is not
# counted, since it stays on the host.
_CORE_SECONDS_PER_IMAGE = {"pca": 0.002, "ocsvm": 0.002, "patch-pca": 0.03, "dino": 0.2}
_UNLISTED_METHOD_CORE_SECONDS = 0.5
# A fit with its calibration, in multiples of scoring the same images.
_FIT_COST = 4
# One setting of a sweep, in the same unit. The settings share their features and factorizations.
_SETTING_COST = 0.02


def is_selectable(params: dict[str, Any]) -> bool:
    """Return whether the backend is "auto" on a machine that may have a GPU."""
    return resolve_backend_name(params.get("backend")) == "auto" and has_cuda_driver()


def select_backend(
    params: dict[str, Any],
    methods: Sequence[str],
    paths: Sequence[PathLike],
    *,
    needs_fit: bool,
    setting_count: int = 0,
) -> dict[str, Any]:
    """Return `params`, with the backend "cpu" if the job is too small to repay a GPU's start.

    Args:
        params: The detector parameters of the command.
        methods: The names of the methods that it runs.
        paths: Its image files and directories.
        needs_fit: Whether it fits the methods.
        setting_count: The number of settings, if it is a sweep.
    """
    if not is_selectable(params) or "size" in params:
        return params
    # A method that trains a network takes minutes, however few the images.
    if needs_fit and not set(methods) <= _CORE_SECONDS_PER_IMAGE.keys():
        return params
    # A CSV file lists an unknown number of images.
    if any(Path(path).suffix.lower() == ".csv" for path in paths):
        return params
    core_seconds = sum(
        _CORE_SECONDS_PER_IMAGE.get(method, _UNLISTED_METHOD_CORE_SECONDS) for method in methods
    )
    if needs_fit:
        core_seconds *= _FIT_COST + _SETTING_COST * setting_count
    # Few jobs scale linearly with the cores.
    speedup = math.sqrt(get_backend("cpu").get_thread_count())
    max_file_count = int(_DEVICE_START_SECONDS * speedup / core_seconds)
    # Stop at the limit, so that a large directory tree is not traversed in full.
    file_count = sum(1 for _ in islice(_iterate_files(paths), max_file_count + 1))
    return params | {"backend": "cpu"} if file_count <= max_file_count else params


def _iterate_files(paths: Sequence[PathLike]) -> Iterator[PathLike]:
    for path in paths:
        if not Path(path).is_dir():
            yield path
        for _, _, file_names in os.walk(path, followlinks=True):
            yield from file_names
