"""Sharing weights and loaded networks among the models of a process.

An entry lives as long as any model that uses it.
"""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuad.interfaces import ExecutionContext

_FINGERPRINT_VALUE_COUNT = 16


@dataclass
class _Entry:
    runner: Any


_lock = threading.RLock()
_weights = weakref.WeakValueDictionary[Hashable, np.ndarray]()
_entries = weakref.WeakValueDictionary[Hashable, _Entry]()
# By the id of each living extractor: the strong references to its entries.
_entries_by_owner: dict[int, dict[Hashable, _Entry]] = {}


def share_weights(weights: dict[str, np.ndarray]) -> None:
    """Replace each array of `weights` by an equal one that another model holds, if any does."""
    with _lock:
        for name, array in weights.items():
            key = name, array.shape, array.dtype, array.flat[:_FINGERPRINT_VALUE_COUNT].tobytes()
            known = _weights.setdefault(key, array)
            if known is not array and np.array_equal(known, array):
                weights[name] = known


def get_or_create_runner[T](
    owner: object,
    key: Hashable,
    weights: Mapping[str, np.ndarray],
    context: ExecutionContext,
    create: Callable[[], T],
) -> T:
    """Return a loaded network, calling `create` only if no living model has an equal one.

    Args:
        owner: The fitted extractor that needs it.
        key: Identifies the architecture and its options.
        weights: The arrays that it is built from, after `share_weights`. `owner` must hold them.
        context: Its device and precision.
        create: Loads the network.
    """
    backend = context.backend
    key = key, tuple(map(id, weights.values())), backend.name, backend.is_gpu, context.precision
    with _lock:
        entry = _entries.get(key)
        if entry is None:
            entry = _Entry(create())
            _entries[key] = entry
        if id(owner) not in _entries_by_owner:
            _entries_by_owner[id(owner)] = {}
            weakref.finalize(owner, _entries_by_owner.pop, id(owner))
        _entries_by_owner[id(owner)][key] = entry
    runner: T = entry.runner
    return runner


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at the moment of a fork.
    os.register_at_fork(after_in_child=_reset_lock)
