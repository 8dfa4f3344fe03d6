"""Synthetic benign marks: changes to a part's appearance that are not defects."""

import numpy as np
from PIL import Image, ImageDraw

MARK_TYPES = "dot", "tick", "label"


def add_benign_mark(image: Image.Image, mark_type: str, rng: np.random.Generator) -> Image.Image:
    """Return a copy of `image` with one mark: in grayscale if `image` is, and otherwise in RGB.

    Args:
        image: The image to draw on.
        mark_type: "dot" (ink) or "tick" (pen), at a random position near the center; or "label",
            at a nearly fixed position.
        rng: The source of the mark's position and scale.
    """
    output = image.convert("RGB")
    draw = ImageDraw.Draw(output)
    size = np.array(image.size)
    unit_length = np.sqrt(image.width * image.height) / 100 * rng.uniform(0.85, 1.15)
    if mark_type == "label":
        top_left = size * 0.4 + unit_length * rng.uniform(-1, 1, 2)
        bottom_right = top_left + unit_length * np.array([12, 6])
        draw.rectangle([*top_left, *bottom_right], fill=(235, 230, 120))
        draw.text(tuple(top_left + unit_length), "QC 7", fill="black", font_size=4 * unit_length)
    elif mark_type == "dot":
        center = size * rng.uniform(0.3, 0.7, 2)
        radius = 2.5 * unit_length
        draw.ellipse([*(center - radius), *(center + radius)], fill=(30, 70, 200))
    else:
        center = size * rng.uniform(0.3, 0.7, 2)
        vertices = center + unit_length * np.array([[-3, 0], [0, 3], [5, -4]])
        draw.line(vertices.ravel().tolist(), fill=(20, 160, 60), width=max(round(unit_length), 1))
    return output.convert("L") if image.mode in ("L", "1") else output
