"""A report's images as data URLs: previews of the top-ranked ones, and thumbnails of the rest."""

import base64
import heapq
import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gpuad.backend import to_numpy
from gpuad.errors import DataError
from gpuad.inference.model import Model
from gpuad.interfaces import Shape
from gpuad.io.batches import ImageBatch
from gpuad.io.items import ImageItem, decode_item, read_samples, replace_invalid_pixels
from gpuad.io.prefetch import prefetch_map
from gpuad.postprocessing.result import Result
from gpuad.preprocessing.config import compute_input_shape
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.reporting.contrast import convert_for_display, stretch_contrast
from gpuad.reporting.heat_maps import render_heat_map, to_rgb_image
from gpuad.verdicts import Verdict

#: The maximum number of images that get a preview and a heat map.
MAX_PREVIEW_COUNT = 100
#: The maximum number of images that get at least a thumbnail.
MAX_THUMBNAIL_COUNT = 5000
# Each is the side, in pixels, of a square with the maximum area.
_PREVIEW_SIZE = 640
_HEAT_MAP_SIZE = 320
_THUMBNAIL_SIZE = 64

#: One image's data URLs: a "thumbnail", or a "photo" (the preview) and an optional "heat_map".
GalleryImages = dict[str, str]


def render_gallery_images(
    model: Model,
    result: Result,
    selection: Mapping[int, tuple[ImageItem, np.ndarray | None]],
    preview_size: int = _PREVIEW_SIZE,
) -> dict[int, GalleryImages]:
    """Render a preview and a heat map of each selected image.

    Args:
        model: The model that produced `result`.
        result: The result of all images.
        selection: For an index into `result`, the image and its anomaly map or None.
        preview_size: The side, in pixels, of a square with a preview's maximum area.

    Returns:
        The data URLs for each index in `selection`; an empty dict for an unreadable image.
    """

    def render_preview(index: int) -> GalleryImages:
        item, anomaly_map = selection[index]
        shape = result.sizes[index] or model.preprocessor.source_shape or model.preprocessor.shape
        try:
            pixels = _read_preview(item, _limit_shape(shape, preview_size), model.preprocessor)
        except DataError:  # the file was deleted after it was scored
            return {}
        urls = {"photo": _encode_data_url(to_rgb_image(pixels, model), "jpeg", quality=75)}
        if anomaly_map is not None:
            map_shape = _limit_shape(shape, _HEAT_MAP_SIZE)
            # The slider changes verdicts, so the page itself recolors a passing image's map.
            heat_map = render_heat_map(anomaly_map, map_shape, model, Verdict.FAIL)
            urls["heat_map"] = _encode_data_url(heat_map, "png")
        return urls

    previews = prefetch_map(render_preview, list(selection), ahead=8)
    return dict(zip(selection, previews, strict=True))


def render_thumbnail(pixels: np.ndarray) -> GalleryImages:
    """Render a thumbnail of one preprocessed image, shape (h, w, c), from 0 to 255."""
    shape = _limit_shape(pixels.shape, _THUMBNAIL_SIZE)
    resized = decode_item(stretch_contrast(pixels), shape, grayscale=False).pixels
    image = Image.fromarray(resized.squeeze(axis=2) if pixels.shape[2] == 1 else resized)
    return {"thumbnail": _encode_data_url(image, "jpeg", quality=60, optimize=True)}


class _HeapEntry(NamedTuple):
    #: (score, -index). It is unique, so comparisons never reach the other fields.
    priority: tuple[float, int]
    image_index: int
    item: ImageItem
    anomaly_map: np.ndarray | None


class Gallery:
    """Accumulates batches in bounded memory, retaining only what the report displays."""

    def __init__(self) -> None:
        self._preview_heap: list[_HeapEntry] = []
        self._thumbnails: dict[int, GalleryImages] = {}

    def add(self, batch: ImageBatch, result: Result, start_index: int) -> None:
        """Add a batch and its result. `start_index` is its first image's index in the run."""
        rows = [row for row, error in enumerate(result.errors) if not error]
        quality_errors = result.quality_errors
        for row, pixels in zip(rows, to_numpy(batch.pixels), strict=True):
            index = start_index + row
            if index < MAX_THUMBNAIL_COUNT:
                self._thumbnails[index] = render_thumbnail(pixels)
            score = math.inf if quality_errors[row] else float(result.scores[row])
            priority = (score, -index)
            if len(self._preview_heap) == MAX_PREVIEW_COUNT:
                if priority < self._preview_heap[0].priority:
                    continue
                heapq.heappop(self._preview_heap)
            item = batch.images[row].item
            if item is None:
                item = pixels.copy()
            shape = result.sizes[row]
            if shape and not isinstance(item, Path):
                # An in-memory image may be very large, so retain only a downscaled copy.
                preview_shape = _limit_shape(shape, _PREVIEW_SIZE)
                item = _read_preview(item, preview_shape, batch.preprocessor).copy()
            anomaly_map = None if result.maps is None else result.maps[row].copy()
            heapq.heappush(self._preview_heap, _HeapEntry(priority, index, item, anomaly_map))

    def render_images(self, model: Model, result: Result) -> dict[int, GalleryImages]:
        """Return the data URLs by index into `result`, the concatenation of all batches."""
        selection = {
            entry.image_index: (entry.item, entry.anomaly_map) for entry in self._preview_heap
        }
        previews = render_gallery_images(model, result, selection)
        return self._thumbnails | {index: urls for index, urls in previews.items() if urls}


def _read_preview(item: ImageItem, shape: Shape, preprocessor: PreProcessor) -> np.ndarray:
    """Return `item` as uint8 pixels of shape (*shape, 1 or 3)."""
    if list(preprocessor.intensity.white_levels) != ["uint8"]:
        # A resize before the conversion would mix unmeasured pixels into their neighbors.
        samples = read_samples(replace_invalid_pixels(item, preprocessor.invalid_pixels))
        item = convert_for_display(samples, preprocessor)
    return convert_for_display(decode_item(item, shape, grayscale=False).pixels, preprocessor)


def _limit_shape(shape: tuple[int, ...], size: int) -> Shape:
    """Scale (height, width) down to about `size`**2 pixels, preserving the aspect ratio."""
    height, width = shape[:2]
    if height * width <= size**2:
        return height, width
    return compute_input_shape(size, width / height)


def _encode_data_url(image: Image.Image, image_format: str, **save_options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, format=image_format, **save_options)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
