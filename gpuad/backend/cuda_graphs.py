"""Replaying a repeated torch computation as one CUDA graph, which saves its kernel launches."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from gpuad.progress import log

# Earlier calls upload the constants and load the kernels, which a capture cannot do.
_CALLS_BEFORE_CAPTURE = 2
# Each graph keeps its working memory.
_MAX_GRAPH_COUNT = 4
# torch allows one capture at a time in a process.
_capture_lock = threading.Lock()

type Computation = Callable[[Tensor], list[Tensor]]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    input: Tensor
    outputs: list[Tensor]
    #: Keeps the arrays that the kernels read alive.
    function: Computation


class CudaGraphCache:
    """The graphs of one model. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._call_counts = Counter[Hashable]()
        #: None where the capture has failed.
        self._graphs: dict[Hashable, _Graph | None] = {}

    def run(self, key: Hashable, function: Computation, array: Tensor) -> list[Tensor]:
        """Return `function(array)`, from a graph once that key and shape have recurred."""
        key = key, array.shape, array.dtype
        with self._lock:
            is_due = self._call_counts[key] >= _CALLS_BEFORE_CAPTURE
            if is_due and key not in self._graphs and len(self._graphs) < _MAX_GRAPH_COUNT:
                self._graphs[key] = _capture_graph(function, array)
            if graph := self._graphs.get(key):
                graph.input.copy_(array)
                graph.graph.replay()
                return [output.clone() for output in graph.outputs]
        outputs = function(array)
        with self._lock:
            self._call_counts[key] += 1
        return outputs


def _capture_graph(function: Computation, array: Tensor) -> _Graph | None:
    graph = torch.cuda.CUDAGraph()
    static_input = array.clone(memory_format=torch.contiguous_format)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    # `torch.cuda.graph` would also run the garbage collector and empty the memory pools.
    try:
        with _capture_lock, torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = function(static_input)
            finally:
                graph.capture_end()
        graph.replay()
        for output, expected in zip(outputs, function(array), strict=True):
            if not torch.allclose(output, expected, rtol=1e-3, atol=1e-3):
                raise RuntimeError("its replay differs from the direct computation")
    except (RuntimeError, MemoryError) as error:  # As when the computation waits for the device.
        log.debug("CUDA graph capture failed, so kernels are launched one by one: %s", error)
        return None
    return _Graph(graph, static_input, outputs, function)
