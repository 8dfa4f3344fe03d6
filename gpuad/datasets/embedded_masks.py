"""Masks that are stored among the test images: in `bad/masks/`, or as `000_mask.png`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpuad.errors import DataError
from gpuad.io.decoding import decode_file
from gpuad.io.label_names import is_qualifier_name, remove_mask_words

_MIN_FLAT_FRACTION = 0.8

#: A file's directory names and stem, without those that only say "images" or "masks".
_FileKey = tuple[str, ...]


def separate_masks(files: Sequence[Path], directory: Path) -> tuple[list[Path], list[Path]]:
    """Split the image `files` under `directory` into `(images, masks)`.

    A mask is in a directory that is named only as masks are, such as `masks/`; or its path is
    another file's with a mask word added. Its pixels must agree, since `label/` and `mask/` can
    also be types of defect.
    """
    unmarked_keys = {
        _get_key(path, directory) for path in files if not _has_mask_word(path, directory)
    }
    candidates_by_directory: dict[Path, list[Path]] = {}
    for path in files:
        directory_names = path.relative_to(directory).parts[:-1]
        has_image = _has_mask_word(path, directory) and _get_key(path, directory) in unmarked_keys
        if has_image or any(map(_is_mask_directory_name, directory_names)):
            candidates_by_directory.setdefault(path.parent, []).append(path)
    masks = set()
    for candidates in candidates_by_directory.values():
        if _has_flat_colors(candidates[0]):
            masks.update(candidates)
    return [path for path in files if path not in masks], sorted(masks)


def match_masks(images: Sequence[Path], masks: Sequence[Path], directory: Path) -> dict[Path, Path]:
    """Return the mask of each of `images` that has exactly one, by image path."""
    masks_by_key: dict[_FileKey, list[Path]] = {}
    for mask in masks:
        masks_by_key.setdefault(_get_key(mask, directory), []).append(mask)
    stems = [image.stem.lower() for image in images]
    has_unique_stems = len(set(stems)) == len(stems)
    mask_by_image = {}
    for image, stem in zip(images, stems, strict=True):
        matches = masks_by_key.get(_get_key(image, directory), [])
        if not matches and has_unique_stems:
            matches = masks_by_key.get((stem,), [])  # One flat directory for all defect types.
        if len(matches) == 1:
            mask_by_image[image] = matches[0]
    return mask_by_image


def _has_flat_colors(path: Path) -> bool:
    """Return whether a few exact colors cover most of the image, unlike those of a photo."""
    try:
        pixels = decode_file(path, None, grayscale=False).pixels
    except (DataError, OSError):
        return False  # Reading it as an image reports the cause.
    colors = pixels[::4, ::4].reshape(-1, pixels.shape[2])
    _, pixel_counts = np.unique(colors, axis=0, return_counts=True)
    return bool(np.sort(pixel_counts)[-3:].sum() >= _MIN_FLAT_FRACTION * len(colors))


def _is_mask_directory_name(name: str) -> bool:
    remainder = remove_mask_words(name)
    return remainder != name.lower() and is_qualifier_name(remainder)


def _has_mask_word(path: Path, directory: Path) -> bool:
    names = path.relative_to(directory).with_suffix("").parts
    return any(remove_mask_words(name) != name.lower() for name in names)


def _get_key(path: Path, directory: Path) -> _FileKey:
    *directory_names, stem = map(
        remove_mask_words, path.relative_to(directory).with_suffix("").parts
    )
    image_directory_names = "", "image", "images", "img", "imgs", "rgb"
    return (*(name for name in directory_names if name not in image_directory_names), stem)
