"""DINOv2's computation. Layers have the names that timm gives their weights."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.numerics.maps import resample

PATCH_SIZE = 14
HEAD_DIMENSION = 64
LAYER_NORM_EPSILON = 1e-6
# ImageNet's statistics, for pixels from 0 to 255.
_PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
_PIXEL_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32) * 255

#: For each output, the blocks whose normalized tokens it averages.
type LayerGroups = Sequence[Sequence[int]]


class Operations(Protocol):
    """What a runtime supplies. `layer` is the prefix of the weights' names."""

    def apply_layer_norm(self, tokens: Any, layer: str) -> Any:
        """Return the normalized tokens."""

    def apply_attention(self, tokens: Any, layer: str) -> Any:
        """Return multi-head self-attention, where `layer` projects to queries, keys and values."""

    def apply_linear_gelu(self, tokens: Any, layer: str) -> Any:
        """Return the GELU of a linear layer."""

    def add_linear(self, residual: Any, tokens: Any, layer: str, layer_scale: str) -> Any:
        """Return `residual` plus a linear layer of `tokens` times the gains `layer_scale`."""

    def compute_mean(self, outputs: Sequence[Any]) -> Any:
        """Return the elementwise float32 mean."""


def run_transformer(operations: Operations, tokens: Any, layer_groups: LayerGroups) -> list[Any]:
    """Return an output for each group, from one pass over embedded tokens."""
    layers = {layer for group in layer_groups for layer in group}
    outputs = {}
    for layer in range(max(layers) + 1):
        block = f"model.blocks.{layer}"
        hidden = operations.apply_layer_norm(tokens, f"{block}.norm1")
        hidden = operations.apply_attention(hidden, f"{block}.attn.qkv")
        tokens = operations.add_linear(tokens, hidden, f"{block}.attn.proj", f"{block}.ls1.gamma")
        hidden = operations.apply_layer_norm(tokens, f"{block}.norm2")
        hidden = operations.apply_linear_gelu(hidden, f"{block}.mlp.fc1")
        tokens = operations.add_linear(tokens, hidden, f"{block}.mlp.fc2", f"{block}.ls2.gamma")
        if layer in layers:
            outputs[layer] = operations.apply_layer_norm(tokens, "model.norm")
    return [operations.compute_mean([outputs[layer] for layer in group]) for group in layer_groups]


class PatchEmbedding:
    """From pixels to tokens. It alone depends on the input shape, so models share the rest."""

    def __init__(self, weights: Mapping[str, np.ndarray], shape: Sequence[int]) -> None:
        kernel = weights["model.patch_embed.proj.weight"]
        positions = weights["model.pos_embed"][0]
        self._shape = tuple(shape)
        self._kernel = kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))
        self._patch_offsets = positions[1:] + weights["model.patch_embed.proj.bias"]
        self._class_token = weights["model.cls_token"] + positions[0]

    def embed(self, pixels: Array, backend: Backend) -> Array:
        """Return the float32 tokens (n, 1 + patches, width) of (n, h, w, c) pixels."""
        xp = backend.xp
        image_count = pixels.shape[0]
        row_count, column_count = (side // PATCH_SIZE for side in self._shape)
        pixels = backend.asarray(pixels, xp.float32)
        if tuple(pixels.shape[1:3]) != self._shape:
            planes = resample(
                xp.permute_dims(pixels, (0, 3, 1, 2)), self._shape, "bicubic", backend
            )
            pixels = xp.permute_dims(planes, (0, 2, 3, 1))
        pixels = pixels - backend.upload_constant(_PIXEL_MEAN)
        pixels = pixels / backend.upload_constant(_PIXEL_DEVIATION)
        patches = xp.reshape(pixels, (image_count, row_count, PATCH_SIZE, column_count, -1))
        patches = xp.reshape(xp.permute_dims(patches, (0, 1, 3, 2, 4)), (-1, len(self._kernel)))
        tokens = patches @ backend.upload_constant(self._kernel)
        tokens = xp.reshape(tokens, (image_count, *self._patch_offsets.shape))
        tokens = tokens + backend.upload_constant(self._patch_offsets)
        class_token = backend.upload_constant(self._class_token)
        class_tokens = xp.broadcast_to(class_token, (image_count, 1, tokens.shape[2]))
        return xp.concat([class_tokens, tokens], axis=1)
