"""Seeded synthetic images of parts, with defects and masks, in the MVTec AD layout."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from gpuad.storage.outputs import write_atomically

_DEFECT_COLORS = {"scratch": (236, 236, 230), "stain": (74, 48, 28), "chip": (24, 26, 32)}
DEFECTS = tuple(_DEFECT_COLORS)


def _make_coordinate_grid(size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return (x, y) in [-1, 1], with a random offset that simulates play in a fixture."""
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    x = axis[None, :] + rng.normal(0, 0.008)
    y = axis[:, None] + rng.normal(0, 0.008)
    return x, y


def _make_soft_mask(signed_distance: np.ndarray) -> np.ndarray:
    """Return an anti-aliased mask of where `signed_distance` is negative, with a channel axis."""
    mask: np.ndarray = np.clip(0.5 - signed_distance * 40, 0, 1)[..., None]
    return mask


def _draw_flange(size: int, rng: np.random.Generator) -> np.ndarray:
    x, y = _make_coordinate_grid(size, rng)
    radius = np.hypot(x, y)
    mask = _make_soft_mask(radius - 0.86) * _make_soft_mask(0.22 - radius)
    hole_angles = np.arange(6) * np.pi / 3 + rng.normal(0, 0.01)
    for angle in hole_angles:
        hole_distance = np.hypot(x - 0.72 * np.cos(angle), y - 0.72 * np.sin(angle))
        mask *= _make_soft_mask(0.07 - hole_distance)
    highlight = 0.1 * np.cos(2 * np.arctan2(y, x) + rng.normal(0, 0.3))
    shading = 1 + highlight + 0.03 * np.sin(60 * radius)
    image: np.ndarray = mask * shading[..., None] * (158, 164, 172) + (1 - mask) * (30, 34, 42)
    return image


def _draw_board(size: int, rng: np.random.Generator) -> np.ndarray:
    x, y = _make_coordinate_grid(size, rng)
    image = np.full((size, size, 3), (34.0, 112.0, 66.0))
    pin_area_distance = np.maximum(abs(x) - 0.68, abs(y) - 0.72)
    pins = _make_soft_mask(np.maximum(pin_area_distance, 0.03 * np.cos(28 * x)))
    body = _make_soft_mask(np.maximum(abs(x) - 0.76, abs(y) - 0.5))
    dot = _make_soft_mask(np.hypot(x + 0.62, y + 0.36) - 0.05)
    for mask, color in ((pins, (206, 184, 112)), (body, (112, 116, 128)), (dot, (200, 200, 205))):
        image += mask * (color - image)
    return image


_PART_RENDERERS: dict[str, Callable[[int, np.random.Generator], np.ndarray]] = {
    "board": _draw_board,
    "flange": _draw_flange,
}


def _draw_defect_mask(defect_type: str, size: int, rng: np.random.Generator) -> Image.Image:
    polar_angle, orientation = rng.uniform(0, 2 * np.pi, 2)
    offset = rng.uniform(0.17, 0.22) * np.array([np.cos(polar_angle), np.sin(polar_angle)])
    center = (0.5 + offset) * size
    mask = Image.new("L", (size, size))
    draw = ImageDraw.Draw(mask)
    if defect_type == "scratch":
        direction = np.array([np.cos(orientation), np.sin(orientation)])
        half_extent = rng.uniform(0.05, 0.09) * size * direction
        start = center - half_extent
        end = center + half_extent
        draw.line([*start, *end], fill=255, width=max(size // 64, 1))
    elif defect_type == "stain":
        radii = rng.uniform(0.025, 0.05, 2) * size
        draw.ellipse([*(center - radii), *(center + radii)], fill=255)
    else:
        radius = max(rng.uniform(0.03, 0.05) * size, 2)
        draw.regular_polygon((*center, radius), 3, rotation=np.degrees(orientation), fill=255)
    return mask


def draw_part(
    part: str, defect_type: str, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Render one synthetic image and its ground-truth mask.

    Args:
        part: "board" or "flange".
        defect_type: "good", or one of `DEFECTS`.
        size: Side length in pixels.
        rng: Source of the pose, the defect and the noise.

    Returns:
        `(image, mask)`: uint8 arrays of shape (size, size, 3) and (size, size).
    """
    image = _PART_RENDERERS[part](size, rng)
    mask = Image.new("L", (size, size))
    if defect_type in _DEFECT_COLORS:
        mask = _draw_defect_mask(defect_type, size, rng)
        alpha = np.asarray(mask.filter(ImageFilter.GaussianBlur(size / 400)))[..., None] / 255
        opacity = rng.uniform(0.55, 0.9)
        image += opacity * alpha * (_DEFECT_COLORS[defect_type] - image)
    gain = rng.normal(1, 0.02)
    noise = 3 * rng.standard_normal(image.shape, np.float32)
    image = image * gain + noise
    return image.clip(0, 255).round().astype(np.uint8), np.asarray(mask)


def write_samples(root: Path, *, size: int = 192, train: int = 120, test: int = 8) -> None:
    """Write a synthetic dataset with the categories "board" and "flange".

    Args:
        root: Output directory.
        size: Side length of each image, in pixels.
        train: Number of normal training images per category.
        test: Number of test images per defect type. The test split is half normal.
    """
    subsets = [("train", "good", train), ("test", "good", test * len(DEFECTS))]
    subsets += [("test", defect_type, test) for defect_type in DEFECTS]
    for seed, part in enumerate(_PART_RENDERERS):
        rng = np.random.default_rng(seed)
        for split, defect_type, image_count in subsets:
            image_directory = root / part / split / defect_type
            mask_directory = root / part / "ground_truth" / defect_type
            for index in range(image_count):
                image, mask = draw_part(part, defect_type, size, rng)
                _save_png(image, image_directory / f"{index:03}.png")
                if defect_type != "good":
                    _save_png(mask, mask_directory / f"{index:03}_mask.png")


def _save_png(pixels: np.ndarray, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, format="PNG", compress_level=1)
