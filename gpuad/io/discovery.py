"""Discovery of the image files in a directory."""

import os
from pathlib import Path
from typing import NamedTuple

from gpuad.errors import DataError
from gpuad.progress import log

IMAGE_SUFFIXES = frozenset(
    """.apng .avif .bmp .dib .gif .j2c .j2k .jfif .jp2 .jpc .jpe .jpeg .jpf .jpg .jpx .mpo .pbm .pcx
    .pfm .pgm .png .pnm .ppm .qoi .ras .sgi .tga .tif .tiff .webp""".split()  # noqa: SIM905
)
# Image formats that gpuad cannot decode. Such files are listed, so that each reports an error.
_UNSUPPORTED_SUFFIXES = frozenset(
    """.3fr .arw .cr2 .cr3 .crw .dcm .dng .exr .fits .hdr .heic .heif .hif .iiq .jxl .jxr .nef .nrw
    .orf .pef .psd .raf .raw .rw2 .rwl .sr2 .srw .x3f""".split()  # noqa: SIM905
)
# The suffixes of gpuad's output images, which are never treated as inputs.
HEAT_MAP_SUFFIX = ".heat.png"
MASK_SUFFIX = ".defects.png"
_SYSTEM_NAMES = frozenset({"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"})
_MAX_LISTED_NAMES = 5


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is hidden (.DS_Store, ._a.png), system metadata or a gpuad output."""
    return (
        name.startswith(".")
        or name in _SYSTEM_NAMES
        or name.endswith((HEAT_MAP_SUFFIX, MASK_SUFFIX))
    )


class DirectoryScan(NamedTuple):
    """The result of `scan_directory`.

    Attributes:
        images: Image files, sorted by path.
        skipped_names: Sorted names of non-image files, and of raw files that accompany an image.
        ignored_count: Number of files and directories for which `is_ignored_name` is true.
    """

    images: list[Path]
    skipped_names: list[str]
    ignored_count: int


def scan_directory(directory: Path) -> DirectoryScan:
    """Classify the files under `directory`, recursively and following symbolic links.

    Raises:
        DataError: If `directory` is not a directory, or any directory in it is unreadable.
    """
    if not directory.is_dir():
        raise DataError(f"{directory} is not a directory. Check the path.")
    files: list[Path] = []
    visited_directories: set[str] = set()
    ignored_count = 0
    walk = os.walk(directory, onerror=_handle_walk_error, followlinks=True)
    for parent, directory_names, file_names in walk:
        real_path = os.path.realpath(parent)
        if real_path in visited_directories:  # Symbolic links can form a cycle.
            directory_names.clear()
            continue
        visited_directories.add(real_path)
        ignored_count += sum(map(is_ignored_name, directory_names + file_names))
        directory_names[:] = sorted(name for name in directory_names if not is_ignored_name(name))
        files += [Path(parent, name) for name in file_names if not is_ignored_name(name)]
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    other_files = [path for path in files if path.suffix.lower() not in IMAGE_SUFFIXES]
    # Cameras save a raw file next to each JPEG, so only unpaired ones count as images.
    unsupported = [path for path in other_files if path.suffix.lower() in _UNSUPPORTED_SUFFIXES]
    image_stems = {path.with_suffix("") for path in images} if unsupported else set()
    unpaired = {path for path in unsupported if path.with_suffix("") not in image_stems}
    skipped_names = sorted(path.name for path in other_files if path not in unpaired)
    images = sorted([*images, *unpaired], key=lambda path: path.parts)
    return DirectoryScan(images, skipped_names, ignored_count)


def find_images(directory: Path) -> list[Path]:
    """Return every image under `directory`, sorted by path, and log the skipped files."""
    images, skipped_names, ignored_count = scan_directory(directory)
    if skipped_names:
        listing = ", ".join(skipped_names[:_MAX_LISTED_NAMES])
        if len(skipped_names) > _MAX_LISTED_NAMES:
            listing += ", ..."
        log.warning(
            "%s: passed over %d files that are not images, or are raw copies of images: %s",
            directory,
            len(skipped_names),
            listing,
        )
    if ignored_count:
        log.info(
            "%s: passed over %d hidden or system entries and heat maps.", directory, ignored_count
        )
    return images


def require_images(directory: Path) -> list[Path]:
    """Return `find_images(directory)`, or raise DataError if it is empty."""
    images = find_images(directory)
    if not images:
        suffixes = " ".join(sorted(IMAGE_SUFFIXES))
        raise DataError(f"{directory} contains no images. Supported extensions: {suffixes}.")
    return images


def _handle_walk_error(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):  # A concurrently deleted directory is empty.
        raise DataError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")


def find_child(directory: Path, name: str) -> Path | None:
    """Return the entry of `directory` that matches the lowercase `name` in any case, or None."""
    if (directory / name).exists():
        return directory / name
    entries = sorted(directory.iterdir()) if directory.is_dir() else []
    return next((entry for entry in entries if entry.name.lower() == name), None)
