"""Rendering of anomaly maps and defect boxes over their source images."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from gpuad.inference.model import Model
from gpuad.interfaces import Shape
from gpuad.postprocessing.regions import Defect
from gpuad.reporting.contrast import convert_for_display
from gpuad.verdicts import Verdict

_YELLOW_INDEX = 70
_RED_INDEX = 253
_PASS_CONTOUR_INDEX = 254
_FAIL_CONTOUR_INDEX = 255
# RGBA by palette index. The fill is faint, so that the defect under it stays visible.
_COLOR_STOPS = {
    0: (255, 235, 0, 0),
    _YELLOW_INDEX: (255, 220, 0, 44),
    _RED_INDEX: (235, 0, 20, 28),
    _PASS_CONTOUR_INDEX: (255, 235, 0, 255),
    _FAIL_CONTOUR_INDEX: (235, 0, 20, 255),
}
_PALETTE = np.stack(
    [
        np.interp(range(256), list(_COLOR_STOPS), channel)
        for channel in zip(*_COLOR_STOPS.values(), strict=True)
    ],
    axis=1,
).astype(np.uint8)


def to_rgb_image(pixels: np.ndarray, model: Model) -> Image.Image:
    """Convert decoded pixels, shape (h, w, 1 or 3), to 8-bit RGB for display."""
    pixels = convert_for_display(pixels, model.preprocessor)
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0]).convert("RGB")


def render_heat_map(
    anomaly_map: np.ndarray, shape: Shape, model: Model, verdict: str
) -> Image.Image:
    """Render `anomaly_map` as a palette image to lay over a source image of `shape`.

    It has a faint fill, and an opaque contour around each anomalous area. The color range is
    the calibrated one. Without calibration, it runs from the map's median to its maximum.
    """
    low, high = model.calibration.map_range or (np.median(anomaly_map), anomaly_map.max())
    values = ((anomaly_map - low) * (255 / (high - low or 1))).astype(np.float32)
    values = model.preprocessor.get_transform(shape).project_to_source(values)
    # Red on an image that passed would be misleading.
    has_passed = verdict == Verdict.PASS
    palette_indices = values.clip(0, _YELLOW_INDEX if has_passed else _RED_INDEX).astype(np.uint8)
    is_anomalous = palette_indices >= _YELLOW_INDEX
    if is_anomalous.any():
        from scipy import ndimage

        # The gap keeps the contour off a thin defect, such as a scratch.
        line_width = _get_line_width(shape)
        is_inside = ndimage.maximum_filter(is_anomalous, size=4 * line_width + 1)
        is_dilated = ndimage.maximum_filter(is_inside, size=2 * line_width + 1)
        contour_index = _PASS_CONTOUR_INDEX if has_passed else _FAIL_CONTOUR_INDEX
        palette_indices[is_dilated & ~is_inside] = contour_index
    heat_map = Image.fromarray(palette_indices)
    heat_map.putpalette(_PALETTE.tobytes(), "RGBA")
    return heat_map


def overlay_heat_map(
    image: Image.Image, anomaly_map: np.ndarray, model: Model, verdict: str
) -> Image.Image:
    """Return a copy of `image` with the heat map alpha-blended over it."""
    shape = (image.height, image.width)
    heat_map = render_heat_map(anomaly_map, shape, model, verdict).convert("RGBA")
    blended = image.copy()
    blended.paste(heat_map, mask=heat_map)
    return blended


def draw_defect_boxes(
    image: Image.Image, defects: Sequence[Defect], source_shape: Shape
) -> Image.Image:
    """Return a copy of `image` with a bounding box around each defect.

    The boxes are in pixels of `source_shape`, and are scaled to `image`, which may be smaller.
    """
    annotated = image.copy()
    draw = ImageDraw.Draw(annotated)
    line_width = _get_line_width((image.height, image.width))
    strokes = (("black", 3 * line_width, 3 * line_width), ("white", 2 * line_width, line_width))
    scale = np.tile(np.divide(image.size, source_shape[::-1]), 2)
    for defect in defects:
        x, y, width, height = defect.box
        corners = np.array([x, y, x + width, y + height]) * scale
        for color, padding, stroke_width in strokes:
            padded_corners = (corners + padding * np.array([-1, -1, 1, 1])).round().tolist()
            draw.rectangle(padded_corners, outline=color, width=stroke_width)
    return annotated


def _get_line_width(shape: Shape) -> int:
    return max(round(math.sqrt(math.prod(shape)) / 300), 1)
