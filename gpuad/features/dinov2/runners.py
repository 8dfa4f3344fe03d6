"""Running DINOv2's transformer in the library that suits a backend and a precision."""

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.errors import require_extra
from gpuad.features.dinov2.architecture import (
    HEAD_DIMENSION,
    LAYER_NORM_EPSILON,
    LayerGroups,
    run_transformer,
)
from gpuad.features.dinov2.array_ops import ArrayOperations
from gpuad.progress import log

type Weights = Mapping[str, np.ndarray]
#: From tokens (n, length, width), a backend and a thread count to an output for each layer group.
type TransformerRunner = Callable[[Array, Backend, int], list[Array]]


def create_runner(
    weights: Weights, layer_groups: LayerGroups, precision: str, backend: Backend
) -> TransformerRunner:
    """Return ONNX Runtime's runner on a CPU, torch's where that helps, and else the backend's."""
    if backend.is_tracing:
        return _create_tracing_runner(weights, layer_groups)
    if precision == "int8" or (precision == "float32" and not backend.is_device):
        if backend.is_gpu:
            log.warning("The network runs on the CPU, since precision=int8 is for CPUs.")
        return _create_onnx_runner(weights, layer_groups, precision == "int8")
    if _should_use_torch(precision, backend):
        return _create_torch_runner(weights, layer_groups, precision, backend)
    operations = ArrayOperations(weights, backend)
    return lambda tokens, *_: run_transformer(operations, tokens, layer_groups)


def _should_use_torch(precision: str, backend: Backend) -> bool:
    if backend.name == "torch":
        return True
    if backend.is_gpu:  # Its attention kernels are several times as fast as CuPy's products.
        return bool(find_spec("torch") and import_module("torch").cuda.is_available())
    return precision != "float32"


def _create_onnx_runner(
    weights: Weights, layer_groups: LayerGroups, quantized: bool
) -> TransformerRunner:
    from gpuad.features.dinov2.onnx_ops import INPUT_NAME, OnnxOperations
    from gpuad.features.onnx_runtime import OnnxModel

    operations = OnnxOperations(weights, quantized)
    graph = operations.build_model(run_transformer(operations, INPUT_NAME, layer_groups))
    model = OnnxModel(
        graph.SerializeToString(), operations.get_external_constants(), optimize=False
    )

    def run(tokens: Array, backend: Backend, thread_count: int) -> list[Array]:
        # One image at a time, or they would share int8's scales.
        outputs = [
            model.run({INPUT_NAME: image}, thread_count) for image in backend.to_numpy(tokens)
        ]
        return [backend.asarray(np.stack(group)) for group in zip(*outputs, strict=True)]

    return run


def _create_tracing_runner(weights: Weights, layer_groups: LayerGroups) -> TransformerRunner:
    from gpuad.backend.tracing import inline_model
    from gpuad.features.dinov2.onnx_ops import INPUT_NAME, OnnxOperations

    def run(tokens: Array, backend: Backend, thread_count: int) -> list[Array]:
        operations = OnnxOperations(weights, export_token_count=tokens.shape[1])
        graph = operations.build_model(run_transformer(operations, INPUT_NAME, layer_groups))
        rows = backend.xp.reshape(tokens, (-1, tokens.shape[2]))
        return inline_model(graph, rows, [tokens.shape] * len(layer_groups))

    return run


def _create_torch_runner(
    weights: Weights, layer_groups: LayerGroups, precision: str, backend: Backend
) -> TransformerRunner:
    with require_extra("deep", f"Networks in {precision}"):
        from gpuad.nets.running import enter_inference_mode, get_torch_device, to_tensor
        from gpuad.nets.transformer_ops import TorchOperations

    device = get_torch_device(backend)
    with enter_inference_mode():
        operations = TorchOperations(weights, precision, device, HEAD_DIMENSION, LAYER_NORM_EPSILON)

    def run(tokens: Array, backend: Backend, thread_count: int) -> list[Array]:
        with enter_inference_mode():
            outputs = run_transformer(operations, to_tensor(tokens, backend), layer_groups)
        return [backend.from_torch(output) for output in outputs]

    return run
