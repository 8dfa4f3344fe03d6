"""Patch SVDD on the frozen middle stages of a pretrained backbone, which trains in minutes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuad.errors import UsageError
from gpuad.nets.augment import RandomSampler
from gpuad.nets.backbone import Encoder, get_tagged_model_name
from gpuad.nets.patch_svdd import (
    MIN_IMAGE_SIZE,
    SMALL_PATCH_SIZE,
    build_large_patch_encoder,
    embed_large_patches,
    train_patch_encoders,
)
from gpuad.nets.running import Net, resize_images, round_to_stride
from gpuad.nets.training import Trainer, TrainingResult

_FEATURE_STRIDE = 8
_MAX_CACHED_ELEMENTS = 1 << 25
# Scales the small-patch encoder's input, and thus its effective learning rate. At the full rate, it
# would lose the pretrained features' information.
_INPUT_SCALE = 0.1
# Initial scale of the embeddings, which keeps tanh nearly linear.
_INITIAL_EMBEDDING_SCALE = 0.15


class PatchSVDDOnStages(Net):
    """Patch SVDD whose small-patch encoder is a projection of frozen backbone features.

    Args:
        shape: Image height and width in pixels.
        latent: Embedding dimension.
        backbone: timm model with stages of stride 8 and 16.
        weights: Backbone weights: None for random, "" for the published ones, or a file path.
    """

    architecture = "patch-svdd-stages"

    def __init__(
        self, shape: Sequence[int], latent: int, backbone: str, weights: str | None = None
    ) -> None:
        super().__init__()
        self.shape = round_to_stride(shape, 16, MIN_IMAGE_SIZE)
        self.trunk = Encoder(backbone, True, weights).eval().requires_grad_(False)
        self.small = nn.Conv2d(self.trunk.out_channels, latent, 1, bias=False)
        self.large = build_large_patch_encoder(latent)
        self.options = {
            "shape": shape,
            "latent": latent,
            "backbone": get_tagged_model_name(self.trunk.model),
        }
        self.centre: Tensor  # this spelling is a state_dict key in model files
        self.register_buffer("centre", torch.zeros(self.trunk.out_channels, 1, 1))

    def extract_patch_features(self, pixels: Tensor) -> Tensor:
        """Pool each 32 px patch's 4 x 4 backbone features, with more weight on the central ones."""
        feature_map = self.trunk.extract_patch_features(resize_images(pixels, self.shape))
        return functional.avg_pool2d(functional.avg_pool2d(feature_map, 3, 1), 2, 1)

    def project_features(self, patch_features: Tensor) -> Tensor:
        """Project (n, d, rows, columns) patch features to (n, latent, rows, columns) embeddings."""
        return torch.tanh(self.small(_INPUT_SCALE * (patch_features - self.centre)))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the feature maps of 32 px patches at stride 8 and 64 px patches at stride 16."""
        small_map = self.project_features(self.extract_patch_features(pixels))
        return [small_map, embed_large_patches(self.large, small_map[:, :, ::2, ::2])]

    @torch.no_grad()
    def initialize_from_pca(self, features: Tensor) -> None:
        """Set the projection to the half-whitened principal components of `features` (m, d)."""
        self.centre = features.mean(dim=0)[:, None, None]
        variances, eigenvectors = torch.linalg.eigh(torch.cov(features.T.double()))
        component_count = min(self.small.out_channels, len(eigenvectors))
        min_variance = 1e-6 * float(variances[-1]) + 1e-12
        variances = variances[-component_count:].clamp(min=min_variance)
        components = eigenvectors[:, -component_count:] / (variances * variances.mean()) ** 0.25
        weight_scale = _INITIAL_EMBEDDING_SCALE / _INPUT_SCALE
        self.small.weight[:component_count, :, 0, 0] = components.T * weight_scale


def train(trainer: Trainer) -> TrainingResult:
    """Train `PatchSVDDOnStages` on the cached features of as many images as fit in the cache.

    Raises:
        UsageError: If the backbone's feature map does not have stride 8.
    """
    plan = trainer.plan
    images = trainer.images
    network = PatchSVDDOnStages(images.shape[2:], plan["latent"], plan["backbone"], plan["weights"])
    network.to(images.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    map_shape = [size // _FEATURE_STRIDE for size in network.shape]
    elements_per_image = math.prod(map_shape) * network.trunk.out_channels
    max_image_count = max(_MAX_CACHED_ELEMENTS // elements_per_image, 1)
    image_chunks = images[:max_image_count].split(2)
    features = torch.cat([network.extract_patch_features(chunk / 255) for chunk in image_chunks])
    if list(features.shape[2:]) != [size - 3 for size in map_shape]:
        raise UsageError(
            f"patch-svdd needs a network like resnet18, with a stage of stride {_FEATURE_STRIDE}; "
            f"got backbone={plan['backbone']}."
        )
    flat_features = features.permute(0, 2, 3, 1).flatten(0, 2)
    subsample_step = len(flat_features) // 20_000 + 1
    network.initialize_from_pca(flat_features[::subsample_step])
    small_patch_size = SMALL_PATCH_SIZE // _FEATURE_STRIDE
    quadrant_offsets = torch.tensor([0, small_patch_size], device=images.device)

    def embed_patches(
        patch_size: int, positions: Sequence[Tensor], *_: bool | RandomSampler
    ) -> Tensor:
        image_indices, top, left = (indices[:, None, None] for indices in positions)
        is_large = patch_size > small_patch_size
        if is_large:
            top = top + quadrant_offsets[:, None]
            left = left + quadrant_offsets
        patch_features = features[image_indices, :, top, left].permute(0, 3, 1, 2)
        embeddings = network.project_features(patch_features)
        if is_large:
            embeddings = network.large(embeddings)
        return embeddings.flatten(1).float()

    grid_shape = len(features), *map_shape
    summary = train_patch_encoders(network, embed_patches, grid_shape, _FEATURE_STRIDE, trainer)
    return network, summary
