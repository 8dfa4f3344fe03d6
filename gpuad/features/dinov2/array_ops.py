"""DINOv2's operations in the array API, in float32. CuPy runs them where torch is absent."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.features.dinov2.architecture import HEAD_DIMENSION, LAYER_NORM_EPSILON


class ArrayOperations:
    """`Operations` on (n, tokens, width) arrays of a backend."""

    def __init__(self, weights: Mapping[str, np.ndarray], backend: Backend) -> None:
        self._backend = backend
        self._weights = {name: backend.asarray(weight) for name, weight in weights.items()}

    def apply_layer_norm(self, tokens: Array, layer: str) -> Array:
        xp = self._backend.xp
        centered = tokens - xp.mean(tokens, axis=-1, keepdims=True)
        variance = xp.mean(centered * centered, axis=-1, keepdims=True)
        centered /= xp.sqrt(variance + LAYER_NORM_EPSILON)
        centered *= self._weights[f"{layer}.weight"]
        centered += self._weights[f"{layer}.bias"]
        return centered

    def apply_attention(self, tokens: Array, layer: str) -> Array:
        xp = self._backend.xp
        heads = xp.reshape(
            self._apply_linear(tokens, layer), (*tokens.shape[:2], 3, -1, HEAD_DIMENSION)
        )
        heads = xp.permute_dims(heads, (2, 0, 3, 1, 4))
        logits = (heads[0, ...] * HEAD_DIMENSION**-0.5) @ heads[1, ...].mT
        logits -= xp.max(logits, axis=-1, keepdims=True)
        weights = xp.exp(logits)
        # Dividing after the product touches far fewer values.
        mixed = (weights @ heads[2, ...]) / xp.sum(weights, axis=-1, keepdims=True)
        return xp.reshape(xp.permute_dims(mixed, (0, 2, 1, 3)), tokens.shape)

    def apply_linear_gelu(self, tokens: Array, layer: str) -> Array:
        hidden = self._apply_linear(tokens, layer)
        gates = self._backend.compute_erf(hidden * 0.5**0.5)
        gates += 1
        gates *= hidden
        gates *= 0.5
        return gates

    def add_linear(self, residual: Array, tokens: Array, layer: str, layer_scale: str) -> Array:
        output = self._apply_linear(tokens, layer)
        output *= self._weights[layer_scale]
        output += residual
        return output

    def compute_mean(self, outputs: Sequence[Array]) -> Array:
        return sum(outputs[1:], outputs[0]) / len(outputs)

    def _apply_linear(self, tokens: Array, layer: str) -> Array:
        xp = self._backend.xp
        output = xp.reshape(tokens, (-1, tokens.shape[2])) @ self._weights[f"{layer}.weight"].T
        output += self._weights[f"{layer}.bias"]
        return xp.reshape(output, (*tokens.shape[:2], -1))
