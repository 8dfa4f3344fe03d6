"""Batched random crops and augmentations on the device.

Tensors have shape (n, c, h, w). `images` are in [0, 255] and `pixels` are floats in [0, 1].
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_LUMA_WEIGHTS = 0.299, 0.587, 0.114
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


class RandomSampler:
    """Samples random tensors on `device`. `host_rng` is for choices that affect control flow."""

    def __init__(self, host_rng: np.random.Generator, device: torch.device) -> None:
        self.host_rng = host_rng
        self.device = device
        seed = int(host_rng.integers(1 << 62))
        self._generator = torch.Generator(device).manual_seed(seed)

    def sample_uniform(self, low: float | Tensor, high: float | Tensor, *shape: int) -> Tensor:
        """Sample floats uniformly from [`low`, `high`)."""
        return low + (high - low) * torch.rand(shape, generator=self._generator, device=self.device)

    def sample_integers(self, low: int, high: int, count: int) -> Tensor:
        """Sample `count` integers uniformly from [`low`, `high`)."""
        return torch.randint(low, high, (count,), generator=self._generator, device=self.device)

    def sample_normal(self, *shape: int) -> Tensor:
        """Sample floats from the standard normal distribution."""
        return torch.randn(shape, generator=self._generator, device=self.device)


def compute_mean_image(images: Tensor) -> Tensor:
    """Return the (c, h, w) mean in [0, 1], without a float copy of all `images` at once."""
    chunk_sums = [chunk.float().sum(dim=0) for chunk in images.split(64)]
    return torch.stack(chunk_sums).sum(dim=0).contiguous() / (255 * len(images))


def extract_crops(
    images: Tensor, image_indices: Tensor, top: Tensor, left: Tensor, shape: Sequence[int]
) -> Tensor:
    """Extract crops at the specified positions.

    Args:
        images: Source images in [0, 255], shape (n, c, h, w).
        image_indices: Source image of each crop, shape (m,).
        top: First row of each crop, shape (m,).
        left: First column of each crop, shape (m,).
        shape: Crop height and width in pixels.

    Returns:
        Crops in [0, 1], shape (m, c, *shape).
    """
    windows = images.unfold(2, shape[0], 1).unfold(3, shape[1], 1)
    crops = windows[image_indices, :, top, left] / 255
    return crops.contiguous(memory_format=torch.channels_last)


def sample_crops(images: Tensor, count: int, shape: Sequence[int], rng: RandomSampler) -> Tensor:
    """Return `count` random crops in [0, 1], with height and width `shape`."""
    image_count, _, height, width = images.shape
    top = rng.sample_integers(0, height - shape[0] + 1, count)
    left = rng.sample_integers(0, width - shape[1] + 1, count)
    image_indices = rng.sample_integers(0, image_count, count)
    return extract_crops(images, image_indices, top, left, shape)


def sample_shifted_images(
    images: Tensor, count: int, max_shift_fraction: float, rng: RandomSampler
) -> Tensor:
    """Return `count` random full images in [0, 1], translated with replicate padding.

    The translation is at most `max_shift_fraction` of the height and of the width.
    """
    image_count, _, height, width = images.shape
    batch = images[rng.sample_integers(0, image_count, count)].float()
    pad_y = round(max_shift_fraction * height)
    pad_x = round(max_shift_fraction * width)
    batch = functional.pad(batch, (pad_x, pad_x, pad_y, pad_y), mode="replicate")
    top = rng.sample_integers(0, 2 * pad_y + 1, count)
    left = rng.sample_integers(0, 2 * pad_x + 1, count)
    return extract_crops(batch, torch.arange(count, device=rng.device), top, left, (height, width))


def apply_color_jitter(pixels: Tensor, strength: float, rng: RandomSampler) -> Tensor:
    """Change brightness, contrast, saturation and hue by up to `strength`, in random order."""
    # Grayscale images have only brightness and contrast.
    transform_count = 4 if pixels.shape[1] == 3 else 2
    for transform in rng.host_rng.permutation(transform_count):
        delta = rng.sample_uniform(-strength, strength, len(pixels), 1, 1, 1)
        if transform == _BRIGHTNESS:
            pixels = pixels * (1 + delta)
        elif transform == _CONTRAST:
            mean_gray = _to_grayscale(pixels).mean(dim=(2, 3), keepdim=True)
            pixels = pixels + delta * (pixels - mean_gray)
        elif transform == _SATURATION:
            pixels = pixels + delta * (pixels - _to_grayscale(pixels))
        elif transform == _HUE:
            pixels = _rotate_hue(pixels, 2 * math.pi * delta)
    return pixels.clamp(0, 1)


def _rotate_hue(pixels: Tensor, angle: Tensor) -> Tensor:
    """Rotate RGB vectors by `angle` radians about the gray axis, with Rodrigues' formula."""
    gray = pixels.mean(dim=1, keepdim=True)
    cross_product = (pixels.roll(1, 1) - pixels.roll(-1, 1)) / math.sqrt(3)
    return gray + (pixels - gray) * angle.cos() + cross_product * angle.sin()


def _to_grayscale(pixels: Tensor) -> Tensor:
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = torch.split(pixels, 1, dim=1)
    return _LUMA_WEIGHTS[0] * red + _LUMA_WEIGHTS[1] * green + _LUMA_WEIGHTS[2] * blue


def apply_cutpaste(pixels: Tensor, variant: str, rng: RandomSampler) -> Tensor:
    """Add one synthetic CutPaste anomaly (Li et al., 2021) to each image.

    Args:
        pixels: Images in [0, 1], shape (n, c, h, w).
        variant: "patch" and "scar" paste a region of the same image. "cutout" fills the patch
            shape with gray, and "plain-scar" fills the scar shape with a random color.
        rng: Source of the regions' sizes, positions and colors.

    Returns:
        The augmented images, in the same shape and range.
    """
    count, channels, height, width = pixels.shape
    sample_shape = count, 1, 1
    if variant in ("patch", "cutout"):
        area = rng.sample_uniform(0.02, 0.15, *sample_shape) * height * width
        aspect_ratio = rng.sample_uniform(math.log(0.3), math.log(3.3), *sample_shape).exp()
        box_height = (area / aspect_ratio).sqrt()
        box_width = (area * aspect_ratio).sqrt()
        angle = torch.zeros_like(area)
    else:
        box_height = rng.sample_uniform(10, 25, *sample_shape)
        box_width = rng.sample_uniform(2, 16, *sample_shape)
        angle = rng.sample_uniform(-math.pi / 4, math.pi / 4, *sample_shape)
    box_height = box_height.round().clamp(1, height)
    box_width = box_width.round().clamp(1, width)

    def sample_center(box_size: Tensor, image_size: int) -> Tensor:
        start = rng.sample_uniform(0, image_size - box_size + 1, *sample_shape).floor()
        return start + box_size / 2

    # Pixel centers relative to the box's center, and then in the box's rotated frame.
    y = torch.arange(height, device=rng.device)[:, None] + 0.5 - sample_center(box_height, height)
    x = torch.arange(width, device=rng.device) + 0.5 - sample_center(box_width, width)
    box_y = y * angle.cos() - x * angle.sin()
    box_x = x * angle.cos() + y * angle.sin()
    mask = (box_y.abs() < box_height / 2) & (box_x.abs() < box_width / 2)
    if variant == "cutout":
        fill = torch.full_like(pixels, 0.5)
    elif variant == "plain-scar":
        fill = rng.sample_uniform(0, 1, count, channels, 1, 1)
    else:
        source_x = (box_x + sample_center(box_width, width)) / width
        source_y = (box_y + sample_center(box_height, height)) / height
        grid = 2 * torch.stack([source_x, source_y], dim=3) - 1
        fill = functional.grid_sample(pixels, grid, "nearest", "border", align_corners=False)
        fill = apply_color_jitter(fill, 0.1, rng)
    return torch.where(mask[:, None], fill, pixels)
