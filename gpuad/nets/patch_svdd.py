"""Patch SVDD (Yi and Yoon, 2020).

Its loss pulls the embeddings of adjacent patches together, and predicts the relative position of
two patches from their embeddings.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuad.errors import UsageError
from gpuad.nets.augment import RandomSampler, compute_mean_image, extract_crops
from gpuad.nets.backbone import create_timm, get_tagged_model_name
from gpuad.nets.running import Net, normalize_images, resize_images, round_to_stride
from gpuad.nets.training import (
    StepOutput,
    Trainer,
    TrainingResult,
    compute_cosine_lr_factor,
    get_constant_lr_factor,
)

SMALL_PATCH_SIZE = 32
MIN_IMAGE_SIZE = 128
_PATCH_SIZES = SMALL_PATCH_SIZE, 2 * SMALL_PATCH_SIZE
_LARGE_PATCH_STRIDE = 16
_NOISE_STD = 0.02

#: (patch_size, (image_indices, top, left), add_noise, rng) -> embeddings of shape (m, latent).
PatchEmbedder = Callable[[int, Sequence[Tensor], bool, RandomSampler], Tensor]


class _ResNetStem(nn.Module):
    """A ResNet's frozen first layers without padding: a 27 px receptive field at stride 4."""

    def __init__(self, backbone: str, weights: str | None) -> None:
        super().__init__()
        model = create_timm(backbone, weights).eval().requires_grad_(False)
        first_stage = getattr(model, "layer1", [None])
        has_basic_block = type(first_stage[0]).__name__ == "BasicBlock"
        if not (has_basic_block and isinstance(model.conv1, nn.Conv2d)):
            raise UsageError(f"patch-svdd needs a ResNet like resnet18; got backbone={backbone}.")
        block = model.layer1[0]
        self.name = get_tagged_model_name(model)
        self.config = model.pretrained_cfg
        self.first = nn.Sequential(model.conv1, model.bn1, nn.ReLU(True), nn.MaxPool2d(3, 2))
        self.block = nn.Sequential(block.conv1, block.bn1, nn.ReLU(True), block.conv2, block.bn2)
        self.out_channels = block.conv2.out_channels
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.padding = (0, 0)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the feature map of `pixels`, which are in [-0.5, 0.5]."""
        features = self.first(normalize_images(pixels + 0.5, self.config))
        return functional.relu(self.block(features) + features[:, :, 2:-2, 2:-2])


class PatchSVDD(Net):
    """A hierarchical encoder of 32 px and 64 px patches.

    Args:
        shape: Image height and width in pixels.
        channels: Number of image channels.
        width: Base width of the small-patch encoder.
        latent: Embedding dimension.
        stride: Stride in pixels of the 32 px patches.
        backbone: timm ResNet whose first layers replace most of the small-patch encoder, or None.
            With a backbone, no mean image is subtracted.
        weights: Backbone weights: None for random, "" for the published ones, or a file path.
    """

    architecture = "patch-svdd"

    def __init__(
        self,
        shape: Sequence[int],
        channels: int,
        width: int,
        latent: int,
        stride: int,
        backbone: str | None,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        self.shape = round_to_stride(shape, _LARGE_PATCH_STRIDE, MIN_IMAGE_SIZE)
        self.stride = stride
        layers: list[nn.Module] = []
        if backbone:
            stem = _ResNetStem(backbone, weights)
            backbone = stem.name
            self.encoder_stride = 4
            layers += [
                stem,
                nn.Conv2d(stem.out_channels, 8 * width, 2),
                nn.LeakyReLU(0.1, True),
                nn.Conv2d(8 * width, latent, 1),
            ]
        else:
            self.encoder_stride = 2
            widths = [channels, *(width * factor for factor in (1, 2, 4, 4, 2, 1, 1)), latent]
            for in_channels, out_channels in pairwise(widths):
                conv_stride = 1 if layers else self.encoder_stride
                layers.append(nn.Conv2d(in_channels, out_channels, 3, conv_stride))
                layers.append(nn.LeakyReLU(0.1, True))
            # torch's default initialization would attenuate the signal to the rounding error.
            for layer in layers:
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight, 0.1)
            layers.pop()  # tanh replaces the last activation
        self.small = nn.Sequential(*layers, nn.Tanh())
        self.large = build_large_patch_encoder(latent)
        self.options = {
            "shape": shape,
            "channels": channels,
            "width": width,
            "latent": latent,
            "stride": stride,
            "backbone": backbone,
        }
        self.mean: Tensor
        self.register_buffer("mean", torch.full((channels, *self.shape), 0.5))

    def embed_patches(self, patches: Tensor) -> Tensor:
        """Embed mean-subtracted `patches`, (m, c, 32, 32) or (m, c, 64, 64), as (m, latent)."""
        size = SMALL_PATCH_SIZE
        if patches.shape[2] == size:
            embeddings: Tensor = self.small(patches)
        else:
            quadrants = patches.unfold(2, size, size).unfold(3, size, size)
            embeddings = self.small(quadrants.permute(0, 2, 3, 1, 4, 5).flatten(0, 2))
            embeddings = self.large(embeddings.reshape(len(patches), 2, 2, -1).permute(0, 3, 1, 2))
        return embeddings.flatten(1).float()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the feature maps of 32 px patches at `stride` and 64 px patches at stride 16."""
        # Without padding, one pass embeds every small patch at `encoder_stride`.
        dense_map = self.small(resize_images(pixels, self.shape) - self.mean)
        small_step = self.stride // self.encoder_stride
        large_step = _LARGE_PATCH_STRIDE // self.encoder_stride
        small_map = dense_map[:, :, ::small_step, ::small_step]
        large_map = embed_large_patches(self.large, dense_map[:, :, ::large_step, ::large_step])
        return [small_map, large_map]


def build_large_patch_encoder(latent: int) -> nn.Sequential:
    """Build the encoder of a 64 px patch. Its input is the 2 x 2 embeddings of the quadrants."""
    return nn.Sequential(
        nn.Conv2d(latent, 128, 2), nn.LeakyReLU(0.1), nn.Conv2d(128, latent, 1), nn.Tanh()
    )


def embed_large_patches(encoder: nn.Sequential, small_map: Tensor) -> Tensor:
    """Map the feature map of 32 px patches to that of 64 px patches, both at stride 16."""
    input_conv = encoder[0]
    assert isinstance(input_conv, nn.Conv2d)
    hidden = functional.conv2d(small_map, input_conv.weight, input_conv.bias, dilation=2)
    large_map: Tensor = encoder[1:](hidden)
    return large_map


def _build_position_classifier(latent: int) -> nn.Module:
    # In the paper, too, the output layer is effectively frozen.
    output_layer = nn.Linear(128, 8, bias=False).requires_grad_(False)
    output_layer.weight.copy_(functional.normalize(output_layer.weight))
    return nn.Sequential(
        nn.Linear(latent, 128),
        nn.LeakyReLU(0.1),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.1),
        output_layer,
    )


def train(trainer: Trainer) -> TrainingResult:
    """Train `PatchSVDD` on random patches of `trainer.images`."""
    plan = trainer.plan
    _, channels, *shape = trainer.images.shape
    backbone = None if plan["weights"] is None else plan["backbone"]
    network = PatchSVDD(
        shape, channels, plan["width"], plan["latent"], plan["stride"], backbone, plan["weights"]
    )
    images = resize_images(trainer.images, network.shape)
    if not backbone:
        network.mean = compute_mean_image(images)
    mean_image = 255 * network.mean[None].to(images.device)

    def embed_patches(
        patch_size: int, positions: Sequence[Tensor], add_noise: bool, rng: RandomSampler
    ) -> Tensor:
        image_indices, top, left = positions
        patch_shape = patch_size, patch_size
        patches = extract_crops(images, image_indices, top, left, patch_shape)
        patches -= extract_crops(
            mean_image, torch.zeros_like(image_indices), top, left, patch_shape
        )
        if add_noise:
            color_shifts = rng.sample_normal(len(patches), channels, 1, 1)
            patches += _NOISE_STD * (color_shifts + rng.sample_normal(*patches.shape))
        return network.embed_patches(patches)

    grid_shape = len(images), *network.shape
    return network, train_patch_encoders(network, embed_patches, grid_shape, 1, trainer)


def train_patch_encoders(
    network: Net,
    embed_patches: PatchEmbedder,
    grid_shape: Sequence[int],
    grid_stride: int,
    trainer: Trainer,
) -> dict[str, float]:
    """Minimize the SVDD loss and the position classification loss at both patch sizes.

    Args:
        network: Module that holds the parameters that `embed_patches` uses.
        embed_patches: Embeds patches whose size and positions are in grid units.
        grid_shape: (image_count, rows, columns) of the grid from which positions are sampled.
        grid_stride: Pixels per grid unit.
        trainer: Hyperparameters and training loop.

    Returns:
        The summary from `Trainer.fit`.
    """
    plan = trainer.plan
    batch_size = plan["batch_size"]
    classifiers = nn.ModuleList([_build_position_classifier(plan["latent"]) for _ in _PATCH_SIZES])

    def sample_pair_differences(
        patch_size: int, offset_y: Tensor, offset_x: Tensor, add_noise: bool, rng: RandomSampler
    ) -> Tensor:
        """Return the embeddings of random patches minus those of the patches at the offsets."""
        positions = [rng.sample_integers(0, grid_shape[0], batch_size).repeat(2)]
        for grid_size, offset in zip(grid_shape[1:], (offset_y, offset_x), strict=True):
            max_start = grid_size - patch_size
            start = rng.sample_integers(0, max_start + 1, batch_size)
            positions.append(torch.cat([start, (start + offset).clamp(0, max_start)]))
        anchors, neighbors = embed_patches(patch_size, positions, add_noise, rng).chunk(2)
        return anchors - neighbors

    def compute_loss(rng: RandomSampler) -> StepOutput:
        losses = []
        is_correct = []
        for size_in_pixels, classifier in zip(_PATCH_SIZES, classifiers, strict=True):
            patch_size = size_in_pixels // grid_stride
            max_jitter = max(patch_size // SMALL_PATCH_SIZE, 1)
            _, offset_y, offset_x = _sample_neighbor_offsets(max_jitter, batch_size, rng)
            differences = sample_pair_differences(patch_size, offset_y, offset_x, False, rng)
            svdd_loss = differences.norm(dim=1).mean()

            labels, sign_y, sign_x = _sample_neighbor_offsets(1, batch_size, rng)
            min_distance = 3 * patch_size // 4
            offset_y = sign_y * rng.sample_integers(min_distance, patch_size, batch_size)
            offset_x = sign_x * rng.sample_integers(min_distance, patch_size, batch_size)
            logits = classifier(sample_pair_differences(patch_size, offset_y, offset_x, True, rng))
            losses += [functional.cross_entropy(logits, labels), plan["closeness"] * svdd_loss]
            is_correct.append(logits.argmax(dim=1) == labels)
        return StepOutput(torch.stack(losses).sum(), torch.cat(is_correct).float().mean())

    modules = nn.ModuleList([network, classifiers])
    schedule = compute_cosine_lr_factor if plan["preset"] == "quick" else get_constant_lr_factor
    return trainer.fit(modules, compute_loss, trainer.create_adam(modules), schedule)


def _sample_neighbor_offsets(
    radius: int, count: int, rng: RandomSampler
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample offsets within `radius`, except (0, 0), as (class labels, y offsets, x offsets)."""
    window_size = 2 * radius + 1
    center_index = window_size**2 // 2
    labels = rng.sample_integers(0, window_size**2 - 1, count)
    flat_indices = labels + (labels >= center_index)
    return labels, flat_indices // window_size - radius, flat_indices % window_size - radius
