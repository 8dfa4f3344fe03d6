"""Seeded textures, noise and masks that several test modules use."""

import numpy as np
from scipy import ndimage

from tests.sample_images import create_sample_arrays


def _generate_smooth_noise(image_count, shape, seed):
    noise = np.random.default_rng(seed).normal(size=(image_count, *shape, 1))
    return ndimage.gaussian_filter(noise, (0, 1, 1, 0))


def create_gray_textures(image_count, shape=(120, 200), seed=0):
    """Return gray random textures as RGB images, shape (image_count, *shape, 3)."""
    textures = 130 + 30 * _generate_smooth_noise(image_count, shape, seed)
    return textures.astype(np.uint8).repeat(3, axis=3)


def create_textured_parts(image_count, seed=0):
    """Return aligned normal parts, each with a unique texture, shape (image_count, 64, 64, 3)."""
    images = create_sample_arrays(size=64, train=image_count, test=0, seed=seed).train
    textures = 25 * _generate_smooth_noise(image_count, (64, 64), seed)
    return (images + textures).clip(0, 255).astype(np.uint8)


def add_sensor_noise(images, seed=1):
    """Return `images` as uint8, plus Gaussian noise with a standard deviation of 2 gray levels."""
    noise = np.random.default_rng(seed).normal(0, 2, images.shape)
    return (images + noise).clip(0, 255).round().astype(np.uint8)


def create_disk_mask(shape=(64, 64)):
    """Return a boolean mask of a disk with a radius of 22 pixels, centered at x=36, y=30."""
    rows, columns = np.indices(shape)
    return np.hypot(rows - 30, columns - 36) < 22
