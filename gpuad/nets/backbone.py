"""timm models as patch features."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuad.errors import BackendError, UsageError, make_unknown_name_error
from gpuad.hub import describe_load_error, find_cached_checkpoint
from gpuad.nets.running import Net, normalize_images, resize_images, round_to_stride, seed_torch


def create_timm(name: str, weights: str | None, **options: Any) -> Any:
    """`weights` is None for random ones, "" for the published ones, or a file."""
    if not timm.is_model(name):
        similar = timm.list_models(f"{name[:6]}*")[:40] or ["resnet18", "wide_resnet50_2"]
        raise make_unknown_name_error("timm model", name, similar)
    if weights is None:
        return timm.create_model(name, **options)
    if weights and not Path(weights).is_file():
        raise UsageError(f"weights: {weights} is not a file. Check the path.")
    path = weights or _find_cached_weights(name)
    try:
        overlay = {"file": path, "custom_load": False} if path else None
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # the hub's client and the loaders raise many kinds
        cause = describe_load_error(error, is_download=not path)
        raise BackendError(
            f"The weights of {name} could not be loaded ({cause}). With a network, run: "
            f"hf download timm/{name} model.safetensors. Without one, copy that file here and "
            "set weights=FILE."
        ) from error


def _find_cached_weights(name: str) -> str | None:
    """Return the published weights' path in the hub's cache. timm would send a request first."""
    try:
        config: Any = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # `create_model` reports an unknown tag.
        return None
    if config is None or not config.hf_hub_id or config.custom_load == "hf":
        return None
    return find_cached_checkpoint(config.hf_hub_id, config.hf_hub_filename or "pytorch_model.bin")


def get_tagged_model_name(model: Any) -> str:
    """Return a timm model's name with its weights' tag, since timm's default tag may change."""
    config = model.pretrained_cfg
    return ".".join(filter(None, [config["architecture"], config.get("tag")]))


@cache
def _create_meta_model(name: str) -> Any:
    """Return the model without storage for its weights, to read its structure."""
    with torch.device("meta"):
        return create_timm(name, None)


def get_patch_size(name: str) -> int | None:
    """Return a vision transformer's patch size in pixels, or None for any other timm model."""
    model = _create_meta_model(name)
    is_transformer = hasattr(model, "pos_embed") and hasattr(model, "blocks")
    return int(model.patch_embed.patch_size[0]) if is_transformer else None


class Encoder(nn.Module):
    """A convolutional network's stages of stride 8 and 16 if `dense`, and else its last stage."""

    def __init__(self, backbone: str, dense: bool, weights: str | None) -> None:
        super().__init__()
        self.model = create_timm(backbone, weights, num_classes=0)
        feature_info = self.model.feature_info
        self.stages = _get_middle_stages(self.model) if dense else [len(feature_info) - 1]
        self.model.prune_intermediate_layers(self.stages)
        self.out_channels = sum(feature_info[index]["num_chs"] for index in self.stages)

    def extract_feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """Return each stage's output."""
        feature_maps: list[Tensor] = self.model.forward_intermediates(
            normalize_images(pixels, self.model.pretrained_cfg),
            self.stages,
            stop_early=True,
            intermediates_only=True,
        )
        return feature_maps

    def extract_patch_features(self, pixels: Tensor) -> Tensor:
        """Return the stages' outputs, concatenated at the finest one's resolution."""
        fine, *coarse = (output.float() for output in self.extract_feature_maps(pixels))
        upsampled = [
            functional.interpolate(each, fine.shape[2:], mode="bilinear") for each in coarse
        ]
        return torch.cat([fine, *upsampled], dim=1)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the stages' global averages, concatenated."""
        outputs = self.extract_feature_maps(pixels)
        return torch.cat([output.float().mean(dim=(2, 3)) for output in outputs], dim=1)


class Backbone(Net):
    """A timm model up to its last requested layer, with an output for each group of layers.

    A transformer's layers are averaged. A convolutional network's are smoothed and concatenated,
    as in PatchCore.
    """

    architecture = "backbone"

    def __init__(
        self,
        name: str,
        layer_groups: Sequence[Sequence[int] | None],
        shape: Sequence[int],
        weights: str | None = None,
    ) -> None:
        super().__init__()
        meta_model = _create_meta_model(name)
        if not hasattr(meta_model, "prune_intermediate_layers"):
            raise UsageError(f"timm gives no inner features of {name}. Choose another backbone.")
        patch_size = get_patch_size(name)
        self.is_transformer = patch_size is not None
        if patch_size:
            shape = round_to_stride(shape, patch_size)
            model_options = {"img_size": tuple(shape)}
            depth = len(meta_model.blocks)
            default_layers = sorted({depth * twelfths // 12 for twelfths in (7, 8, 9)})
        else:
            model_options = {}
            depth = len(meta_model.feature_info)
            default_layers = _get_middle_stages(meta_model)
        self.shape = shape[0], shape[1]
        self.layer_groups = tuple(tuple(sorted(group or default_layers)) for group in layer_groups)
        self.layers = sorted({layer for group in self.layer_groups for layer in group})
        if not self.layers or self.layers[-1] >= depth:
            raise UsageError(f"layers must be from 0 to {depth - 1} for {name}; got {self.layers}.")
        self.model = create_timm(name, weights, **model_options)
        self.model.prune_intermediate_layers(self.layers)
        self.options = {
            "name": get_tagged_model_name(self.model),
            "layer_groups": self.layer_groups,
            "shape": self.shape,
        }

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return a feature map for each layer group."""
        outputs = self.model.forward_intermediates(
            normalize_images(resize_images(pixels, self.shape), self.model.pretrained_cfg),
            self.layers,
            norm=self.is_transformer,
            stop_early=True,
            intermediates_only=True,
        )
        by_layer = dict(zip(self.layers, outputs, strict=True))
        return [self._merge([by_layer[layer] for layer in group]) for group in self.layer_groups]

    def _merge(self, outputs: list[Tensor]) -> Tensor:
        if self.is_transformer:
            return torch.stack(outputs).float().mean(dim=0)
        finest_shape = outputs[0].shape[2:]
        pooled = [functional.avg_pool2d(output.float(), 3, 1, 1) for output in outputs]
        upsampled = [functional.interpolate(each, finest_shape, mode="bilinear") for each in pooled]
        return torch.cat(upsampled, dim=1)


def create_pretrained_backbone(
    name: str,
    layer_groups: Sequence[Sequence[int] | None],
    shape: Sequence[int],
    weights: str | None,
) -> Backbone:
    """Return a backbone with the weights of a file, or else the published ones."""
    with seed_torch(0):
        return Backbone(name, layer_groups, shape, weights or "")


def _get_middle_stages(model: Any) -> list[int]:
    return [
        index for index, stage in enumerate(model.feature_info) if stage["reduction"] in (8, 16)
    ]
