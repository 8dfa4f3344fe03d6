"""Large images in overlapping tiles, for networks whose cost grows faster than the area.

The tiles' features are merged into one map, so later stages see a whole image.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpuad.backend import Array, Backend, take_rows
from gpuad.interfaces import (
    ExecutionContext,
    FeatureExtractor,
    FeatureMap,
    FeatureMaps,
    FittedFeatureExtractor,
    register_serializable,
)

# Adjacent tiles share this many patches, so that no patch comes from a tile's border.
_OVERLAP = 2
# An image of up to this many tiles' area is not tiled.
_MAX_UNTILED_AREA = 1.8


@register_serializable("tile-axis")
@dataclass(frozen=True)
class TileAxis:
    """The tiles along one axis.

    Attributes:
        pixel_count: The image's length in pixels.
        patch_count: Its length in patches.
        tile_length: A tile's length in patches.
        starts: Each tile's first patch.
    """

    pixel_count: int
    patch_count: int
    tile_length: int
    starts: tuple[int, ...]

    @classmethod
    def from_length(cls, pixel_count: int, patch_size: int, max_tile_length: int) -> "TileAxis":
        """Return the fewest equal tiles of at most `max_tile_length` patches."""
        patch_count = max(round(pixel_count / patch_size), 1)
        tile_count = max(math.ceil((patch_count - _OVERLAP) / (max_tile_length - _OVERLAP)), 1)
        tile_length = math.ceil((patch_count + _OVERLAP * (tile_count - 1)) / tile_count)
        starts = np.linspace(0, patch_count - tile_length, tile_count).round().astype(int)
        return cls(pixel_count, patch_count, tile_length, tuple(starts.tolist()))

    @property
    def pixel_slices(self) -> list[slice]:
        """Each tile's pixels."""
        stride = self.pixel_count / self.patch_count
        length = round(self.tile_length * stride)
        starts = (min(round(start * stride), self.pixel_count - length) for start in self.starts)
        return [slice(start, start + length) for start in starts]

    def locate_patches(self, map_length: int, finest_length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each merged patch, the tile that it is most central to and its index there.

        Args:
            map_length: A tile's length in this feature map.
            finest_length: A tile's length in the finest feature map.
        """
        starts = np.round(np.array(self.starts) * finest_length / self.tile_length).astype(int)
        patches = np.arange(starts[-1] + map_length)
        tiles = np.abs(patches[:, None] - starts - (map_length - 1) / 2).argmin(axis=1)
        return tiles, (patches - starts[tiles]).clip(0, map_length - 1)


@register_serializable("tiled")
@dataclass(frozen=True)
class FittedTiledExtractor:
    """`extractor` on each tile. A map that describes whole tiles gets their maximum."""

    extractor: FittedFeatureExtractor
    y_axis: TileAxis
    x_axis: TileAxis

    def extract(self, pixels: Array, context: ExecutionContext) -> FeatureMaps:
        """Return the merged feature maps."""
        backend = context.backend
        xp = backend.xp
        image_count = pixels.shape[0]
        pixels = backend.asarray(pixels)
        crops = [
            pixels[:, rows, columns, :]
            for rows in self.y_axis.pixel_slices
            for columns in self.x_axis.pixel_slices
        ]
        tiles = xp.reshape(xp.stack(crops, axis=1), (-1, *crops[0].shape[1:]))
        features = self.extractor.extract(tiles, context)
        finest_shape = max(tuple(values.shape[1:3]) for values, _ in features.values())

        def merge(values: Array, stride: float | None) -> FeatureMap:
            if stride is None:
                by_image = xp.reshape(values, (image_count, -1, *values.shape[1:]))
                return FeatureMap(xp.max(by_image, axis=1), None)
            indices, merged_shape = _compute_merge_indices(
                self.y_axis, self.x_axis, tuple(values.shape[1:3]), finest_shape
            )
            vectors = xp.reshape(values, (image_count, -1, values.shape[3]))
            merged = xp.take(vectors, backend.upload_constant(indices), axis=1)
            return FeatureMap(xp.reshape(merged, (image_count, *merged_shape, -1)), stride)

        return {name: merge(*feature_map) for name, feature_map in features.items()}

    def describe(self) -> dict[str, object]:
        """Return the inner extractor's description, and the tile count."""
        tile_count = len(self.y_axis.starts) * len(self.x_axis.starts)
        return {**getattr(self.extractor, "describe", dict)(), "tiles": tile_count}


@lru_cache(maxsize=64)
def _compute_merge_indices(
    y_axis: TileAxis, x_axis: TileAxis, map_shape: tuple[int, ...], finest_shape: tuple[int, ...]
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return each merged patch's index among the patches of all tiles, and the merged shape."""
    tile_rows, rows = y_axis.locate_patches(map_shape[0], finest_shape[0])
    tile_columns, columns = x_axis.locate_patches(map_shape[1], finest_shape[1])
    tiles = tile_rows[:, None] * len(x_axis.starts) + tile_columns
    indices = (tiles * map_shape[0] + rows[:, None]) * map_shape[1] + columns
    return indices.ravel(), indices.shape


@dataclass(frozen=True)
class TiledExtractor(FeatureExtractor):
    """A frozen `extractor`, on tiles of at most `max_tile_length` patches a side.

    An extractor without a patch size, such as a convolutional network, is never tiled.
    """

    extractor: FeatureExtractor
    max_tile_length: int

    @property
    def trains_network(self) -> bool:
        return self.extractor.trains_network

    def fit(
        self, pixels: Array, order: np.ndarray, context: ExecutionContext
    ) -> FittedFeatureExtractor:
        patch_size = self.extractor.get_patch_size()
        height, width = pixels.shape[1:3]
        if (
            not patch_size
            or height * width <= _MAX_UNTILED_AREA * (patch_size * self.max_tile_length) ** 2
        ):
            return self.extractor.fit(pixels, order, context)
        y_axis = TileAxis.from_length(height, patch_size, self.max_tile_length)
        x_axis = TileAxis.from_length(width, patch_size, self.max_tile_length)
        tile = take_rows(pixels, order[:1])[:, y_axis.pixel_slices[0], x_axis.pixel_slices[0], :]
        extractor = self.extractor.fit(tile, np.arange(tile.shape[0]), context)
        return FittedTiledExtractor(extractor, y_axis, x_axis)

    def get_calibration_indices(self, image_count: int) -> range:
        return self.extractor.get_calibration_indices(image_count)

    def check_installed(self, backend: Backend) -> None:
        self.extractor.check_installed(backend)
