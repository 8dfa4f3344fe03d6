"""A convolutional autoencoder with an L2 or SSIM reconstruction error (Bergmann et al., 2019)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from gpuad.nets.augment import RandomSampler, compute_mean_image, sample_shifted_images
from gpuad.nets.running import Net, resize_images, round_to_stride
from gpuad.nets.training import (
    StepOutput,
    Trainer,
    TrainingResult,
    compute_cosine_lr_factor,
    get_constant_lr_factor,
)

_SSIM_WINDOW_SIZE = 11
_SSIM_C1 = 0.01**2
_SSIM_C2 = 0.03**2
# The encoder downsamples by 2 until the shorter side is below twice this, in pixels.
_MIN_BOTTLENECK_SIZE = 8
_MAX_SHIFT_FRACTION = 0.01
# The `shrink` option does not take the shorter side below this, in pixels.
_MIN_DOWNSCALED_SIZE = 64


class Autoencoder(Net):
    """A convolutional autoencoder of the difference from the mean training image.

    Args:
        shape: Image height and width in pixels.
        channels: Number of image channels.
        width: Number of output channels of the first convolution.
        latent: Dimension of the bottleneck.
        loss: Reconstruction error, "l2" or "ssim".
    """

    architecture = "autoencoder"

    def __init__(
        self, shape: Sequence[int], channels: int, width: int, latent: int, loss: str
    ) -> None:
        super().__init__()
        self.options = {
            "shape": shape,
            "channels": channels,
            "width": width,
            "latent": latent,
            "loss": loss,
        }
        stage_count = max((min(shape) // _MIN_BOTTLENECK_SIZE).bit_length() - 1, 1)
        self.shape = round_to_stride(shape, 2**stage_count)
        self.loss = loss
        stage_widths = [width * min(2 ** ((stage + 1) // 2), 4) for stage in range(stage_count)]
        encoder_layers: list[nn.Module] = []
        decoder_layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise([channels, *stage_widths]):
            downsample = nn.Conv2d(in_channels, out_channels, 4, 2, 1)
            upsample = nn.ConvTranspose2d(out_channels, in_channels, 4, 2, 1)
            encoder_layers += [downsample, *_build_norm_activation(out_channels)]
            decoder_layers = [*_build_norm_activation(out_channels), upsample, *decoder_layers]
        feature_shape = stage_widths[-1], self.shape[0] >> stage_count, self.shape[1] >> stage_count
        feature_count = math.prod(feature_shape)
        self.encoder = nn.Sequential(
            *encoder_layers, nn.Flatten(), nn.Linear(feature_count, latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, feature_count), nn.Unflatten(1, feature_shape), *decoder_layers
        )
        self.mean: Tensor
        self.register_buffer("mean", torch.zeros(channels, *shape))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the error map (n, 1, h, w) and the reconstruction (n, c, h, w)."""
        pixels = resize_images(pixels, self.mean.shape[1:])
        residual = self.decoder(self.encoder(resize_images(pixels - self.mean, self.shape)))
        # The residual is scaled down so that training starts from the mean image.
        reconstruction = self.mean + resize_images(residual.float(), pixels.shape[2:]) / 8
        # SSIM's variances suffer catastrophic cancellation in 16 bits.
        with torch.autocast(pixels.device.type, enabled=False):
            if self.loss == "l2":
                error = (pixels - reconstruction) ** 2
            else:
                error = 1 - compute_ssim(pixels, reconstruction)
        return [error.mean(dim=1, keepdim=True), reconstruction]


def _build_norm_activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.LeakyReLU(0.2, inplace=True)]


def compute_ssim(x: Tensor, y: Tensor) -> Tensor:
    """Compute the structural similarity of the grayscale images in a uniform 11 x 11 window.

    Args:
        x: Images in [0, 1], shape (n, c, h, w).
        y: Images to compare with `x`, in the same shape and range.

    Returns:
        The SSIM at each pixel, shape (n, 1, h, w).
    """
    x = x.mean(dim=1, keepdim=True) - 0.5
    y = y.mean(dim=1, keepdim=True) - 0.5
    terms = torch.cat([x, y, x * x + y * y, x * y], dim=1)
    y_filter = _build_box_filter_matrix(terms.shape[2], terms.device)
    x_filter = _build_box_filter_matrix(terms.shape[3], terms.device)
    mean_x, mean_y, mean_squares, mean_product = (y_filter @ terms @ x_filter.T).split(1, dim=1)
    covariance = mean_product - mean_x * mean_y
    variance_sum = mean_squares - mean_x**2 - mean_y**2
    structure = (2 * covariance + _SSIM_C2) / (variance_sum + _SSIM_C2)
    mean_x = mean_x + 0.5
    mean_y = mean_y + 0.5
    numerator: Tensor = structure * (2 * mean_x * mean_y + _SSIM_C1)
    similarity: Tensor = numerator / (mean_x**2 + mean_y**2 + _SSIM_C1)
    return similarity


def _build_box_filter_matrix(size: int, device: torch.device) -> Tensor:
    """Return a 1-D box filter as a matrix: matmul is many times faster than torch's pooling."""
    positions = torch.arange(size, device=device)
    in_window = ((positions[:, None] - positions).abs() <= _SSIM_WINDOW_SIZE // 2).float()
    return in_window / in_window.sum(dim=1, keepdim=True)


def train(trainer: Trainer) -> TrainingResult:
    """Train an `Autoencoder` on randomly shifted `trainer.images`."""
    plan = trainer.plan
    _, channels, *shape = trainer.images.shape
    downscale_factor = min(plan["shrink"], max(min(shape) // _MIN_DOWNSCALED_SIZE, 1))
    shape = [size // downscale_factor for size in shape]
    images = resize_images(trainer.images, shape)
    network = Autoencoder(shape, channels, plan["width"], plan["latent"], plan["loss"])
    network.mean = compute_mean_image(images)

    def compute_loss(rng: RandomSampler) -> StepOutput:
        batch = sample_shifted_images(images, plan["batch_size"], _MAX_SHIFT_FRACTION, rng)
        error_map, _ = network(batch)
        return StepOutput(error_map.mean())

    optimizer = trainer.create_adam(network, plan["decay"])
    schedule = compute_cosine_lr_factor if plan["preset"] == "quick" else get_constant_lr_factor
    return network, trainer.fit(network, compute_loss, optimizer, schedule)
