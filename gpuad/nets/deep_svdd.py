"""Deep SVDD (Ruff et al., 2018): minimize the distance of normal embeddings to a fixed center.

The trained layers have no bias, no learned shift and no bounded activation, and the center is fixed
away from 0. Each of these prevents hypersphere collapse, where every image maps to the center.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from gpuad.errors import SolverError
from gpuad.nets.augment import RandomSampler
from gpuad.nets.backbone import Backbone
from gpuad.nets.running import Net, resize_images, round_to_stride
from gpuad.nets.training import StepOutput, Trainer, TrainingResult

_MIN_CENTER_MAGNITUDE = 0.1


class DeepSVDD(Net):
    """An encoder that scores an image by its embedding's squared distance to the center.

    Args:
        shape: Image height and width in pixels.
        channels: Number of image channels.
        width: Base width of the trained layers.
        latent: Embedding dimension.
        backbone: timm model whose frozen features are the encoder's input, or None to use pixels.
        weights: Backbone weights: None for random, "" for the published ones, or a file path.
    """

    architecture = "deep-svdd"

    def __init__(
        self,
        shape: Sequence[int],
        channels: int,
        width: int,
        latent: int,
        backbone: str | None,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        self.shape = round_to_stride(shape, 32)
        self.trunk: Backbone | None = None
        layers: list[nn.Module] = []
        if backbone:
            self.trunk = (
                Backbone(backbone, [None], self.shape, weights).eval().requires_grad_(False)
            )
            backbone = self.trunk.options["name"]
            feature_count = self.compute_encoder_inputs(torch.zeros(1, channels, *shape)).numel()
            layers += [
                nn.Flatten(),
                nn.Linear(feature_count, 16 * width, bias=False),
                nn.LeakyReLU(0.1),
                nn.Linear(16 * width, latent, bias=False),
            ]
        else:
            for in_channels, out_channels in pairwise([channels, width, 2 * width, 4 * width]):
                layers += [
                    nn.Conv2d(in_channels, out_channels, 5, padding=2, bias=False),
                    nn.BatchNorm2d(out_channels, affine=False),
                    nn.LeakyReLU(0.1),
                    nn.MaxPool2d(2),
                ]
            feature_count = 4 * width * self.shape[0] * self.shape[1] // 64
            layers += [nn.Flatten(), nn.Linear(feature_count, latent, bias=False)]
        self.options = {
            "shape": shape,
            "channels": channels,
            "width": width,
            "latent": latent,
            "backbone": backbone,
        }
        self.encoder = nn.Sequential(*layers)
        self.centre: Tensor  # this spelling is a state_dict key in model files
        self.register_buffer("centre", torch.zeros(latent))

    def compute_encoder_inputs(self, pixels: Tensor) -> Tensor:
        """Return centered pixels, or the backbone's mean- and max-pooled features (n, 2, d)."""
        if self.trunk is None:
            return resize_images(pixels, self.shape) - 0.5
        [feature_map] = self.trunk(pixels)
        return torch.stack([feature_map.mean(dim=(2, 3)), feature_map.amax(dim=(2, 3))], dim=1)

    def compute_squared_distances(self, inputs: Tensor) -> Tensor:
        """Return the squared distances (n,) to the center, for `compute_encoder_inputs`' output."""
        embeddings: Tensor = self.encoder(inputs).float()
        return (embeddings - self.centre).square().sum(dim=1)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return one output: the squared distances to the center, shape (n, 1, 1, 1)."""
        squared_distances = self.compute_squared_distances(self.compute_encoder_inputs(pixels))
        return [squared_distances[:, None, None, None]]


def train(trainer: Trainer) -> TrainingResult:
    """Train `DeepSVDD`, with the center fixed at the initial mean embedding.

    Raises:
        SolverError: If the trained encoder maps all inputs to the same embedding.
    """
    images = trainer.images
    plan = trainer.plan
    _, channels, *shape = images.shape
    backbone = None if plan["weights"] is None else plan["backbone"]
    network = DeepSVDD(shape, channels, plan["width"], plan["latent"], backbone, plan["weights"])
    network.to(images.device)
    with torch.no_grad():
        inputs = torch.cat(
            [network.compute_encoder_inputs(chunk / 255) for chunk in images.split(16)]
        )
        input_chunks = inputs.tensor_split(math.ceil(len(inputs) / 64))
        center = torch.cat([network.encoder(chunk) for chunk in input_chunks]).mean(dim=0)
        network.centre = center.abs().clamp(min=_MIN_CENTER_MAGNITUDE).copysign(center)

    def compute_loss(rng: RandomSampler) -> StepOutput:
        batch = inputs[rng.sample_integers(0, len(inputs), plan["batch_size"])]
        return StepOutput(network.compute_squared_distances(batch).mean())

    def get_lr_factor(progress: float) -> float:
        return 1.0 if progress < 1 / 3 else 0.1

    optimizer = trainer.create_adam(network, plan["decay"])
    summary = trainer.fit(network.encoder, compute_loss, optimizer, get_lr_factor)
    with torch.no_grad():
        perturbed_inputs = inputs[:8].flip(1, -1) / 2
        embeddings = network.encoder(torch.cat([inputs[:8], perturbed_inputs]))
    if embeddings.std(dim=0).max() < 1e-6:
        raise SolverError(
            "deep-svdd collapsed: all images have the same embedding. "
            f"Lower learning_rate={plan['learning_rate']} or steps={plan['steps']}."
        )
    return network, summary
