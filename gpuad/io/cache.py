"""A disk cache of decoded, resized images.

Entries are keyed by a digest of the file's contents, so they cannot become stale. They are written
by atomic rename, so processes can share the directory. Any cache failure only costs a decode.
"""

import hashlib
import os
import secrets
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path

import imagecodecs
import numpy as np
import PIL
import platformdirs

from gpuad import __version__, param_validation
from gpuad.interfaces import Shape
from gpuad.io.decoding import DECODER_VERSION, DecodedImage, decode_file
from gpuad.values import parse_value

_ENTRY_SUFFIX = ".gpuad-pixels"
_DEFAULT_LIMIT_MEGABYTES = 2000
# A larger file bypasses the cache, so that one above the pixel limit is rejected without a read.
_MAX_FILE_BYTES = 128 << 20
_CHECKSUM = struct.Struct("<I")
_HEADER = struct.Struct("<IIc")  # Original height, original width, dtype character.
_DISABLED_VALUES = ("off", "0", "false", "none", "no")
_is_enabled = ContextVar("is_enabled", default=False)


class PixelCache:
    """A least-recently-used cache of decoded images in `directory`, of at most `limit_bytes`."""

    def __init__(self, directory: Path, limit_bytes: int) -> None:
        self.directory = directory
        self.limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._available_bytes = 0  # What may be written before the directory is measured again.
        self._is_writable = True

    def decode(self, path: Path, shape: Shape, grayscale: bool) -> DecodedImage:
        """Return the image resized to `shape` (height, width). On a miss, decode and store it."""
        if path.stat().st_size > _MAX_FILE_BYTES:
            return decode_file(path, shape, grayscale)
        content = path.read_bytes()
        digest = hashlib.sha256(content)
        versions = __version__, DECODER_VERSION, PIL.__version__, imagecodecs.__version__
        digest.update(repr((shape, bool(grayscale), versions)).encode())
        entry_path = self.directory / (digest.hexdigest()[:40] + _ENTRY_SUFFIX)
        cached = _read_entry(entry_path, shape)
        if cached is not None:
            return cached
        decoded = decode_file(content, shape, grayscale)
        if self._is_writable:
            self._write_entry(entry_path, decoded)
        return decoded

    def list_entries(self) -> list[tuple[float, int, str]]:
        """Return `(last_used_time, size_bytes, path)` for each entry. Other files are ignored."""
        entries = []
        with suppress(OSError), os.scandir(self.directory) as listing:
            for entry in listing:
                with suppress(OSError):
                    if entry.name.endswith(_ENTRY_SUFFIX):
                        entry_stat = entry.stat()
                        entries.append((entry_stat.st_mtime, entry_stat.st_size, entry.path))
        return entries

    def shrink_to(self, max_bytes: int) -> int:
        """Evict least recently used entries down to `max_bytes`, and return the remaining bytes."""
        entries = sorted(self.list_entries())
        total_bytes = sum(size_bytes for _, size_bytes, _ in entries)
        for _, size_bytes, path in entries:
            if max_bytes and total_bytes <= max_bytes:
                break
            Path(path).unlink(missing_ok=True)
            total_bytes -= size_bytes
        return total_bytes

    def _write_entry(self, entry_path: Path, decoded: DecodedImage) -> None:
        pixels = decoded.pixels
        body = _HEADER.pack(*decoded.size, pixels.dtype.char.encode()) + pixels.tobytes()
        content = _CHECKSUM.pack(_compute_checksum(entry_path, body)) + body
        # Other processes write too, so the directory is measured again after this many bytes.
        quota_bytes = self.limit_bytes // 8
        if len(content) > quota_bytes:
            return
        temporary_path = self.directory / (secrets.token_hex(8) + _ENTRY_SUFFIX)
        try:
            with self._lock:
                if len(content) > self._available_bytes:
                    self.shrink_to(self.limit_bytes - quota_bytes)
                    self._available_bytes = quota_bytes
                    self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._available_bytes -= len(content)
                # The write holds the lock, or shrink_to could miss another thread's entry.
                # Permissions are owner-only, because the images may be confidential.
                open_private = partial(os.open, mode=0o600)
                with open(temporary_path, "xb", buffering=0, opener=open_private) as file:
                    file.write(content)
                temporary_path.replace(entry_path)
        except OSError as error:
            # FileNotFoundError means a concurrent deletion, so later writes can still succeed.
            self._is_writable = isinstance(error, FileNotFoundError)
            self._available_bytes = 0
            with suppress(OSError):
                temporary_path.unlink()


def _compute_checksum(entry_path: Path, body: bytes | memoryview) -> int:
    return zlib.crc32(body, zlib.crc32(entry_path.name.encode()))


def _read_entry(entry_path: Path, shape: Shape) -> DecodedImage | None:
    """Return the cached image, or None if the entry is missing or corrupt."""
    try:
        content = memoryview(entry_path.read_bytes())
        [stored_checksum] = _CHECKSUM.unpack_from(content)
    except (OSError, struct.error):
        return None
    body = content[_CHECKSUM.size :]
    if stored_checksum != _compute_checksum(entry_path, body):
        return None
    with suppress(OSError):
        os.utime(entry_path)
    height, width, dtype = _HEADER.unpack_from(body)
    pixels = np.frombuffer(body[_HEADER.size :], dtype.decode()).reshape(*shape, -1)
    return DecodedImage(np.require(pixels, requirements="A"), (height, width))


@contextmanager
def enable_cache() -> Iterator[None]:
    """Enable the cache within the `with` block.

    This is for datasets, which are read repeatedly. By default, other images leave no copy on disk.
    """
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def get_read_cache() -> PixelCache | None:
    """Return the configured cache if `enable_cache` or GPUAD_CACHE_ALWAYS enables it, else None."""
    always_setting = os.environ.get("GPUAD_CACHE_ALWAYS", "").lower()
    is_always_enabled = always_setting not in ("", *_DISABLED_VALUES)
    return get_configured_cache() if is_always_enabled or _is_enabled.get() else None


def get_configured_cache() -> PixelCache | None:
    """Return the cache that GPUAD_CACHE and GPUAD_CACHE_MB configure, or None if it is disabled."""
    directory_setting = os.environ.get("GPUAD_CACHE", "")
    limit_setting = os.environ.get("GPUAD_CACHE_MB", "")
    return _get_or_create_cache(directory_setting, limit_setting)


@cache
def _get_or_create_cache(directory_setting: str, limit_setting: str) -> PixelCache | None:
    if directory_setting.lower() in _DISABLED_VALUES:
        return None
    limit_megabytes = parse_value(limit_setting) if limit_setting else _DEFAULT_LIMIT_MEGABYTES
    param_validation.POSITIVE.check("GPUAD_CACHE_MB", limit_megabytes)
    if directory_setting:
        directory = Path(directory_setting).expanduser().absolute()
    else:
        directory = platformdirs.user_cache_path("gpuad")
    return PixelCache(directory, int(float(str(limit_megabytes)) * 1e6))
