"""ONNX Runtime sessions on the CPU. This is the only module that imports it."""

import ctypes
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

onnxruntime.disable_telemetry_events()

_models = weakref.WeakSet["OnnxModel"]()


class OnnxModel:
    """A serialized model, with a session for each thread count. It is thread-safe.

    Args:
        content: The serialized ModelProto.
        external_constants: The values of its external initializers.
        optimize: Whether ONNX Runtime rewrites the graph, which takes time.
    """

    def __init__(
        self, content: bytes, external_constants: Mapping[str, np.ndarray], optimize: bool
    ) -> None:
        self._content = content
        self._optimize = optimize
        # These must outlive the sessions.
        self._constants = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(array)
            for name, array in external_constants.items()
        }
        self._lock = threading.Lock()
        self._sessions: dict[int, Any] = {}
        _models.add(self)

    def run(self, inputs: Mapping[str, np.ndarray], thread_count: int) -> list[np.ndarray]:
        """Return all outputs."""
        with self._lock:
            if thread_count not in self._sessions:
                self._sessions[thread_count] = self._create_session(thread_count)
        outputs: list[np.ndarray] = self._sessions[thread_count].run(None, inputs)
        return outputs

    def abandon_sessions(self) -> None:
        """In a forked child, leak the sessions: freeing one would join threads that are gone."""
        for session in self._sessions.values():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        self._sessions = {}
        self._lock = threading.Lock()

    def _create_session(self, thread_count: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        if not self._optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # NumPy needs the cores next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._constants:
            options.add_external_initializers(list(self._constants), list(self._constants.values()))
        return onnxruntime.InferenceSession(self._content, options, ["CPUExecutionProvider"])


def _abandon_all_sessions() -> None:
    for model in _models:
        model.abandon_sessions()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all_sessions)
