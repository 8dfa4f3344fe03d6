"""Ground-truth masks: `ground_truth/<defect>/<name>_mask.png` for `test/<defect>/<name>.png`."""

import math
import unicodedata
from collections import Counter
from contextlib import suppress
from functools import reduce
from pathlib import Path

import numpy as np

from gpuad.datasets.layouts import GOOD, Category
from gpuad.errors import DataError
from gpuad.io.batches import raise_image_errors
from gpuad.io.decoding import decode_file, read_alpha_channel, read_image_shape
from gpuad.io.discovery import find_images
from gpuad.io.prefetch import prefetch_map
from gpuad.metrics.pixel import MaskRegions
from gpuad.progress import log

# The maximum absolute log ratio of an image's aspect ratio to its mask's.
_MAX_ASPECT_LOG_RATIO = 0.05
# A lossless mask with at most this many distinct nonzero values is a class label map.
_MAX_CLASS_COUNT = 16
# A fraction of the mask's maximum value. JPEG ringing stays below it.
_NOISE_FRACTION = 0.2
_BACKGROUND_SAMPLE_COUNT = 8
# Black is the conventional background, so it need not cover most of the masks' borders.
_MIN_BLACK_BORDER_FRACTION = 0.25
_LOSSY_SUFFIXES = ".jpg", ".jpeg", ".webp"


def list_mask_files(category: Category) -> list[Path]:
    """Return the paths of all masks of `category`."""
    directory = category.mask_directory
    if directory and directory.is_dir():
        return find_images(directory)
    return list(category.listed_masks.values())


def read_masks(category: Category) -> list[MaskRegions | None] | None:
    """Read the ground-truth masks of the test images of `category`.

    Returns:
        For each test image, its anomalous regions (empty for a normal image), or None if the image
        is unlabeled. None in place of the list if the category has no masks.

    Raises:
        ImageError: If any mask is missing, corrupt, or differs from its image in aspect ratio.
            The message names all such masks.
    """
    mask_paths = list_mask_files(category)
    if not mask_paths:
        return None
    paths_by_file_key: dict[str, list[Path]] = {}
    paths_by_directory_key: dict[str, list[Path]] = {}
    if category.mask_directory:
        for path in mask_paths:
            key = _get_path_key(path, category.mask_directory)
            directory_key = key.rpartition("/")[0]
            paths_by_file_key.setdefault(key.removesuffix("_mask"), []).append(path)
            paths_by_directory_key.setdefault(directory_key.removesuffix("_mask"), []).append(path)

    background = _estimate_background(mask_paths)

    def read_regions(image: Path) -> MaskRegions | str:
        """Return the anomalous regions of `image`, or an error message."""
        if category.listed_masks:
            if image not in category.listed_masks:
                return f"{image}: it has no mask. Add one, or disable pixel metrics."
            return _merge_masks([category.listed_masks[image]], image, background)
        assert category.test_directory
        key = _get_path_key(image, category.test_directory)
        has_match = key in paths_by_file_key or key in paths_by_directory_key
        if not has_match and category.test_directory == category.directory:
            # In the good/bad layout, mask paths may omit the leading "bad/".
            key = key.partition("/")[2]
        matches = paths_by_file_key.get(key, [])
        if len(matches) == 1:
            return _merge_masks(matches, image, background)
        if not matches and key in paths_by_directory_key:
            return _merge_masks(paths_by_directory_key[key], image, background)
        return (
            f"{image}: it requires one mask, ground_truth/{key}_mask.png, or a directory of masks, "
            f"and has {len(matches)}. Correct that, or disable pixel metrics."
        )

    samples = list(zip(category.test, category.defect_types, strict=True))
    anomalous_images = [image for image, defect_type in samples if defect_type not in (GOOD, None)]
    results = prefetch_map(read_regions, anomalous_images, ahead=64)
    masks: dict[Path, MaskRegions] = {}
    errors = []
    for image, result in zip(anomalous_images, results, strict=True):
        if isinstance(result, str):
            errors.append(result)
        else:
            masks[image] = result
    raise_image_errors(errors)
    if not masks:
        return None
    [(most_common_shape, _)] = Counter(mask.shape for mask in masks.values()).most_common(1)
    empty_mask = MaskRegions(most_common_shape)
    return [
        None if defect_type is None else masks.get(image, empty_mask)
        for image, defect_type in samples
    ]


def _merge_masks(mask_paths: list[Path], image: Path, background: np.ndarray) -> MaskRegions | str:
    """Return the regions of the union of the masks of `image`, or an error message."""
    union = np.zeros((), bool)
    for path in mask_paths:
        try:
            mask = _read_mask(path, image, background)
        except (DataError, OSError) as error:
            return f"{path}: {error}."
        if union.ndim and union.shape != mask.shape:
            return f"{path}: its shape is {mask.shape}, but its image has a mask of {union.shape}."
        union = union | mask
    if not union.any():
        log.warning("%s is empty, although its image is labelled defective.", mask_paths[0])
    return MaskRegions.from_mask(union)


def _get_path_key(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, without its suffix, in lowercase NFC."""
    relative_path = path.relative_to(directory).with_suffix("").as_posix()
    return unicodedata.normalize("NFC", relative_path).lower()


def _read_mask(mask_path: Path, image: Path, background: np.ndarray) -> np.ndarray:
    """Read and binarize a mask: bool, shape (height, width)."""
    foreground = _read_foreground(mask_path, background)
    if image_shape := read_image_shape(image):
        image_height, image_width = image_shape
        mask_height, mask_width = foreground.shape
        aspect_log_ratio = math.log(image_height / image_width * mask_width / mask_height)
        if abs(aspect_log_ratio) > _MAX_ASPECT_LOG_RATIO:
            raise DataError(
                f"it is {mask_height} x {mask_width}, which is not the aspect ratio of its image, "
                f"{image_height} x {image_width}. Recreate the mask"
            )
    max_value = foreground.max()
    is_lossy = mask_path.suffix.lower() in _LOSSY_SUFFIXES
    if max_value == 0 or (not is_lossy and _count_nonzero_values(foreground) <= _MAX_CLASS_COUNT):
        return np.asarray(foreground > 0)
    from scipy import ndimage

    # To exclude anti-aliasing and ringing, a pixel must exceed half of its 5 x 5 local maximum.
    exceeds_half_maximum = foreground > ndimage.maximum_filter(foreground, 5) / 2
    return np.asarray(exceeds_half_maximum & (foreground > _NOISE_FRACTION * max_value))


def _count_nonzero_values(foreground: np.ndarray) -> int:
    """Return the number of distinct positive values."""
    nonzero_rows = foreground[foreground.any(axis=1)]
    return len(np.unique(nonzero_rows[nonzero_rows > 0]))


def _get_border(pixels: np.ndarray) -> np.ndarray:
    """Return the outermost pixels as RGB: float32, shape (pixel_count, 3)."""
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return np.broadcast_to(border.astype(np.float32), (len(border), 3))


def _get_color_fraction(border: np.ndarray, color: np.ndarray) -> float:
    """Return the fraction of `border` that has `color`, within the noise of lossy compression."""
    return float(np.mean(np.abs(border - color).max(axis=1) <= 0.05 * border.max()))


def _estimate_background(mask_paths: list[Path]) -> np.ndarray:
    """Return the background color that the masks share, shape (3,).

    One mask cannot show it, since a defect may cover much of its border.
    """
    black = np.zeros(3, np.float32)
    borders = []
    for path in mask_paths[:: math.ceil(len(mask_paths) / _BACKGROUND_SAMPLE_COUNT)]:
        with suppress(DataError, OSError):  # `_merge_masks` reports every unreadable mask.
            pixels = decode_file(path, None, grayscale=False).pixels
            if (pixels != pixels[0, 0]).any():
                borders.append(_get_border(pixels))
    if not borders:
        return black
    border = np.concatenate(borders)
    if _get_color_fraction(border, black) >= _MIN_BLACK_BORDER_FRACTION:
        return black
    return np.asarray(np.median(border, axis=0))


def _read_foreground(mask_path: Path, background: np.ndarray) -> np.ndarray:
    """Return each pixel's distance from the background, shape (height, width).

    The background is transparency, or else the color `background`. A mask whose border lacks that
    color has its own.
    """
    pixels = decode_file(mask_path, None, grayscale=False).pixels
    alpha = read_alpha_channel(mask_path)
    if alpha is not None and alpha.min() < alpha.max():
        return alpha
    border = _get_border(pixels)
    # A uniform mask in another color marks the entire image.
    if _get_color_fraction(border, background) == 0 and (pixels != pixels[0, 0]).any():
        background = np.median(border, axis=0)
    if background.any():
        pixels = np.abs(pixels - background)
    return np.asarray(reduce(np.maximum, np.moveaxis(pixels, 2, 0)))
