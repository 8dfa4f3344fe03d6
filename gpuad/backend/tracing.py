"""A backend that computes nothing: ndonnx records each operation in an ONNX graph."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from gpuad.backend.base import Array, Backend
from gpuad.errors import require_extra

with require_extra("export", "Exports"):
    import ndonnx
    import onnx
    import spox
    from onnxscript import optimizer
    from spox.opset.ai.onnx import v21

_operators: Any = v21


def _reduce(operator: Any, values: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """Apply ReduceMin or ReduceMax without ndonnx's selection of NaN, which an export removes.

    OpenVINO 2026.5 fuses that selection with the next nodes, and about every second compilation
    then computes them wrongly.
    """
    axes = None if axis is None else _operators.const(np.atleast_1d(axis))
    return ndonnx.asarray(operator(values.unwrap_spox(), axes, keepdims=int(keepdims)))


_OVERRIDES = {
    "min": partial(_reduce, _operators.reduce_min),
    "max": partial(_reduce, _operators.reduce_max),
}


class TracingBackend(Backend):
    """Records the scoring code for an export."""

    name = "onnx"
    xp = SimpleNamespace(**vars(ndonnx) | _OVERRIDES)
    block_bytes = 1 << 60
    is_tracing = True

    def select_top_k(self, values: Array, count: int) -> Array:
        top, _ = _operators.top_k(values.unwrap_spox(), _operators.const([count]), axis=1)
        return ndonnx.reshape(ndonnx.asarray(top), (values.shape[0], count))


def disable_matmul_guard() -> AbstractContextManager[object]:
    """Return a context in which ndonnx records `@` as one MatMul node.

    It otherwise guards each product against empty operands, which takes over half of an export's
    time. An export's shapes are fixed. If ndonnx renames the hook, the guard simply stays.
    """

    def multiply_matrices(left: Any, right: Any) -> Any:
        return type(left)(_operators.matmul(left._var, right._var))

    hook = "ndonnx._typed_array.onnx._matmul_mitigate_zero_sized"
    return mock.patch(hook, multiply_matrices, create=True)


def create_input(shape: tuple[int, ...], dtype_name: str) -> Array:
    """Return the graph's input. `dtype_name` is a NumPy name, such as "uint8"."""
    return ndonnx.argument(shape=shape, dtype=getattr(ndonnx, dtype_name))


def inline_model(model: Any, array: Array, output_shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Add an ONNX model with one input to the graph, and return its outputs."""
    outputs = spox.inline(onnx.load_from_string(model.SerializeToString()))(array.unwrap_spox())
    pairs = zip(outputs.values(), output_shapes, strict=True)
    return [ndonnx.reshape(ndonnx.asarray(output), shape) for output, shape in pairs]


def build_model(image: Array, outputs: dict[str, Array], metadata: dict[str, str]) -> bytes:
    """Return the serialized ONNX model from `image` to `outputs`."""
    # ndonnx guards against empty arrays with branches, which the fixed shapes let us fold.
    model = optimizer.optimize(ndonnx.build({"image": image}, outputs))
    onnx.helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())
