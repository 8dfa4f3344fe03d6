"""DINOv2's operations as nodes of an ONNX graph, for ONNX Runtime and for exports."""

import runpy
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuad.features.dinov2.architecture import HEAD_DIMENSION, LAYER_NORM_EPSILON

INPUT_NAME = "tokens"
_CONTRIB_DOMAIN = "com.microsoft"
# Sums of 8-bit products saturate on x86 without VNNI. With 7-bit weights every CPU agrees.
_MAX_QUANTIZED_WEIGHT = 63
# In int8, the first block's MLP alone would cause half of the error.
_UNQUANTIZED_PREFIX = "model.blocks.0.mlp."

# Only ONNX's protobuf classes, since importing its package takes longer than scoring an image.
_proto = SimpleNamespace(
    **runpy.run_path(str(distribution("onnx").locate_file("onnx/onnx_ml_pb2.py")))
)
_TENSOR_TYPES = {"float32": "FLOAT", "int8": "INT8", "int64": "INT64"}
_ATTRIBUTE_TYPES = {int: ("INT", "i"), float: ("FLOAT", "f"), list: ("INTS", "ints")}


class OnnxOperations:
    """`Operations` on the names of (tokens, width) values.

    Args:
        weights: The transformer's weights.
        quantized: Whether linear layers run in int8.
        export_token_count: For an export, the tokens in an image. The graph then takes several
            images and uses only standard operators. If None, it takes one image of any size.
    """

    def __init__(
        self,
        weights: Mapping[str, np.ndarray],
        quantized: bool = False,
        export_token_count: int | None = None,
    ) -> None:
        self._weights = weights
        self._width = len(weights["model.norm.weight"])
        self._quantized = quantized
        self._token_count = export_token_count
        self._is_export = export_token_count is not None
        self._nodes: list[Any] = []
        self._names = (f"v{index}" for index in count())
        self._constants: dict[str, np.ndarray] = {}

    def apply_layer_norm(self, tokens: str, layer: str) -> str:
        pair = self._get_pair(layer)
        return self._add_node("LayerNormalization", tokens, *pair, epsilon=LAYER_NORM_EPSILON)

    def apply_attention(self, tokens: str, layer: str) -> str:
        weight, bias = self._get_pair(layer)
        projections = [
            self._add_linear_node(tokens, *pair, self._quantized)
            for pair in zip(np.split(weight, 3), np.split(bias, 3), strict=True)
        ]
        head_count = self._width // HEAD_DIMENSION
        if self._token_count is None:
            inputs = [self._reshape(projection, 1, -1, self._width) for projection in projections]
            mixed = self._add_node(
                "MultiHeadAttention", *inputs, num_heads=head_count, domain=_CONTRIB_DOMAIN
            )
            return self._reshape(mixed, -1, self._width)
        queries, keys, values = (
            self._reshape(projection, -1, self._token_count, head_count, HEAD_DIMENSION)
            for projection in projections
        )
        queries = self._add_node("Transpose", queries, perm=[0, 2, 1, 3])
        keys = self._add_node("Transpose", keys, perm=[0, 2, 3, 1])
        values = self._add_node("Transpose", values, perm=[0, 2, 1, 3])
        queries = self._add_node("Mul", queries, np.array([HEAD_DIMENSION**-0.5], np.float32))
        attention = self._add_node("Softmax", self._add_node("MatMul", queries, keys), axis=-1)
        mixed = self._add_node("MatMul", attention, values)
        return self._reshape(self._add_node("Transpose", mixed, perm=[0, 2, 1, 3]), -1, self._width)

    def apply_linear_gelu(self, tokens: str, layer: str) -> str:
        domain = "" if self._is_export else _CONTRIB_DOMAIN
        return self._add_node("Gelu", self._apply_linear(tokens, layer), domain=domain)

    def add_linear(self, residual: str, tokens: str, layer: str, layer_scale: str) -> str:
        scaled = self._add_node(
            "Mul", self._apply_linear(tokens, layer), self._weights[layer_scale]
        )
        return self._add_node("Add", residual, scaled)

    def compute_mean(self, outputs: Sequence[str]) -> str:
        total = self._add_node("Sum", *outputs)
        return self._add_node("Mul", total, np.array([1 / len(outputs)], np.float32))

    def get_external_constants(self) -> dict[str, np.ndarray]:
        """Return the constants that `build_model` leaves out, which saves two copies of them."""
        if self._is_export:
            return {}
        # Shapes stay inside, since planning the graph needs them.
        return {name: array for name, array in self._constants.items() if array.dtype != np.int64}

    def build_model(self, outputs: Sequence[str]) -> Any:
        """Return the ModelProto from `INPUT_NAME` to `outputs`."""
        model = _proto.ModelProto(ir_version=10)
        model.opset_import.add(version=21 if self._is_export else 17)
        if not self._is_export:
            model.opset_import.add(domain=_CONTRIB_DOMAIN, version=1)
        graph = model.graph
        graph.name = "dinov2"
        graph.node.extend(self._nodes)
        for value in graph.input.add(name=INPUT_NAME), *(graph.output.add(name=n) for n in outputs):
            value.type.tensor_type.elem_type = _proto.TensorProto.FLOAT
            value.type.tensor_type.shape.dim.extend(2 * [_proto.TensorShapeProto.Dimension()])
        external = self.get_external_constants()
        for name, array in self._constants.items():
            data_type = getattr(_proto.TensorProto, _TENSOR_TYPES[array.dtype.name])
            tensor = graph.initializer.add(name=name, data_type=data_type, dims=array.shape)
            if name in external:
                tensor.data_location = _proto.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="memory")
            else:
                tensor.raw_data = array.tobytes()
        return model

    def _apply_linear(self, tokens: str, layer: str) -> str:
        quantized = self._quantized and not layer.startswith(_UNQUANTIZED_PREFIX)
        return self._add_linear_node(tokens, *self._get_pair(layer), quantized)

    def _add_linear_node(
        self, tokens: str, weight: np.ndarray, bias: np.ndarray, quantized: bool
    ) -> str:
        if not quantized:
            return self._add_node("Gemm", tokens, weight, bias, transB=1)
        scales = np.maximum(np.abs(weight).max(axis=1), 1e-12) / np.float32(_MAX_QUANTIZED_WEIGHT)
        integers = np.rint(weight.T / scales).astype(np.int8)
        return self._add_node(
            "DynamicQuantizeMatMul", tokens, integers, scales, "", bias, domain=_CONTRIB_DOMAIN
        )

    def _reshape(self, tokens: str, *shape: int) -> str:
        return self._add_node("Reshape", tokens, np.array(shape, np.int64))

    def _get_pair(self, layer: str) -> tuple[np.ndarray, np.ndarray]:
        return self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]

    def _add_node(
        self, operator: str, *inputs: str | np.ndarray, domain: str = "", **attributes: Any
    ) -> str:
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        output = next(self._names)
        node = _proto.NodeProto(op_type=operator, domain=domain, input=input_names, output=[output])
        for name, value in attributes.items():
            attribute_type, field = _ATTRIBUTE_TYPES[type(value)]
            node.attribute.add(name=name, type=attribute_type, **{field: value})
        self._nodes.append(node)
        return output

    def _add_constant(self, array: np.ndarray) -> str:
        name = next(self._names)
        self._constants[name] = np.ascontiguousarray(array)
        return name
