"""DINOv2's operations in plain torch, since importing timm takes longer than most GPU jobs."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class TorchOperations:
    """`features.dinov2.architecture.Operations` on (n, tokens, width) tensors."""

    def __init__(
        self,
        weights: Mapping[str, np.ndarray],
        precision: str,
        device: torch.device,
        head_dimension: int,
        epsilon: float,
    ) -> None:
        self.dtype: torch.dtype = getattr(torch, precision)
        #: bfloat16 has too few digits for the sum of all blocks' outputs.
        self.residual_dtype = torch.float16 if precision == "float16" else torch.float32
        self._head_dimension = head_dimension
        self._epsilon = epsilon
        self._weights = {}
        for name, weight in weights.items():
            dtype = self.residual_dtype if "norm" in name or "gamma" in name else self.dtype
            tensor = torch.from_numpy(np.require(weight, requirements="W"))
            self._weights[name] = tensor.to(device).to(dtype)

    def apply_layer_norm(self, tokens: Tensor, layer: str) -> Tensor:
        tokens = tokens.to(self.residual_dtype)
        return functional.layer_norm(
            tokens, tokens.shape[2:], *self._get_pair(layer), self._epsilon
        )

    def apply_attention(self, tokens: Tensor, layer: str) -> Tensor:
        heads = self._apply_linear(tokens, layer).unflatten(2, (3, -1, self._head_dimension))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        if tokens.is_cuda or self.dtype == torch.float32:
            mixed = functional.scaled_dot_product_attention(queries, keys, values)
        else:  # On a CPU in 16 bits, plain products are three times as fast.
            mixed = (queries * self._head_dimension**-0.5 @ keys.mT).softmax(dim=-1) @ values
        return mixed.transpose(1, 2).flatten(2)

    def apply_linear_gelu(self, tokens: Tensor, layer: str) -> Tensor:
        return functional.gelu(self._apply_linear(tokens, layer))

    def add_linear(self, residual: Tensor, tokens: Tensor, layer: str, layer_scale: str) -> Tensor:
        output = self._apply_linear(tokens, layer).to(self.residual_dtype)
        return torch.addcmul(residual.to(self.residual_dtype), output, self._weights[layer_scale])

    def compute_mean(self, outputs: Sequence[Tensor]) -> Tensor:
        total = outputs[0].to(torch.float32, copy=True)
        for output in outputs[1:]:
            total += output
        return total.div_(len(outputs))

    def _apply_linear(self, tokens: Tensor, layer: str) -> Tensor:
        return functional.linear(tokens.to(self.dtype), *self._get_pair(layer))

    def _get_pair(self, layer: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]
