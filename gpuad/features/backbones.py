"""Frozen, pretrained backbones: DINOv2-S, which gpuad runs itself, and any timm model."""

from dataclasses import dataclass

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.features.dinov2 import architecture, weights
from gpuad.features.dinov2.backbone import Dinov2Backbone
from gpuad.features.network import Network, check_torch
from gpuad.interfaces import ExecutionContext, FeatureExtractor

#: The backbones that need no torch, and their patch sizes. timm is asked about any other.
BUILT_IN_PATCH_SIZES = {
    weights.MODEL_NAME: architecture.PATCH_SIZE,
    weights.MODEL_NAME.partition(".")[0]: architecture.PATCH_SIZE,
}


@dataclass(frozen=True)
class BackboneExtractor(FeatureExtractor):
    """One pass of a backbone, which gives one or more feature maps.

    For several input scales, put several in a `FeatureUnion`. They share their weights.

    Attributes:
        backbone: A timm model name.
        layers: Each feature map's name, and its blocks or stages; None for the default ones.
        weights_path: A local file in place of the published weights.
        scale: The network's input size, relative to the model's.
    """

    backbone: str
    layers: tuple[tuple[str, tuple[int, ...] | None], ...]
    weights_path: str | None = None
    scale: float = 1.0

    @property
    def needs_timm(self) -> bool:
        """Whether only timm can load this backbone or its weights file."""
        is_safetensors = self.weights_path is None or str(self.weights_path).endswith(
            ".safetensors"
        )
        return not (is_safetensors and self.backbone in BUILT_IN_PATCH_SIZES)

    def check_installed(self, backend: Backend) -> None:
        if self.needs_timm:
            check_torch(backend)

    def get_patch_size(self) -> int | None:
        if self.backbone in BUILT_IN_PATCH_SIZES:
            return BUILT_IN_PATCH_SIZES[self.backbone]
        from gpuad.nets.backbone import get_patch_size

        return get_patch_size(self.backbone)

    def fit(
        self, pixels: Array, order: np.ndarray, context: ExecutionContext
    ) -> Network | Dinov2Backbone:
        """Load the weights for this input shape. Nothing is learned."""
        names = tuple(name for name, _ in self.layers)
        shape = [max(round(side * self.scale), 1) for side in pixels.shape[1:3]]
        if self.needs_timm:
            from gpuad.nets.backbone import create_pretrained_backbone

            requested = [layers for _, layers in self.layers]
            module = create_pretrained_backbone(self.backbone, requested, shape, self.weights_path)
            if self.backbone not in BUILT_IN_PATCH_SIZES:
                return Network.from_module(module, names, {}, context)
            tensors = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
            return Dinov2Backbone(names, module.layer_groups, module.shape, tensors)

        layer_groups = tuple(layers or weights.DEFAULT_LAYERS for _, layers in self.layers)
        row_count, column_count = (max(round(side / architecture.PATCH_SIZE), 1) for side in shape)
        used_layers = sorted({layer for group in layer_groups for layer in group})
        return Dinov2Backbone(
            names,
            layer_groups,
            (row_count * architecture.PATCH_SIZE, column_count * architecture.PATCH_SIZE),
            weights.read_weights(self.weights_path, used_layers, (row_count, column_count)),
        )
