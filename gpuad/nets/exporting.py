"""A network as a piece of a traced ONNX graph."""

import logging
import warnings

import torch
from torch import nn

from gpuad.backend import Array, Backend
from gpuad.backend.tracing import inline_model
from gpuad.errors import UsageError

_OPSET = 21


def trace_network(network: nn.Module, pixels: Array, backend: Backend) -> list[Array]:
    """What a `Runner` gives."""
    xp, network = backend.xp, network.eval().requires_grad_(False)
    planes = xp.permute_dims(xp.astype(pixels, xp.float32), (0, 3, 1, 2)) / 255
    example = torch.zeros(planes.shape)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(network, (example,), opset_version=_OPSET, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__).splitlines()[0]
        raise UsageError(
            f"This {network.architecture} network cannot be exported: {cause}"
        ) from error
    assert program
    graph = program.model_proto
    for node in graph.graph.node:  # These hold stack traces, with local paths.
        node.ClearField("metadata_props")
    shapes = [tuple(output.shape) for output in network(example)]
    outputs = inline_model(graph, planes, shapes)
    return [xp.permute_dims(output, (0, 2, 3, 1)) for output in outputs]
