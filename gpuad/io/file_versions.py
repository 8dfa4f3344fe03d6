"""The identity of one version of a file, and a compact index of the versions that were scored."""

import hashlib
import stat
import threading
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from gpuad.values import escape_undecodable

# Reading a larger file would stall the watch. It is identified by its metadata alone.
_MAX_DIGESTED_BYTES = 1 << 30
_DIGEST_LENGTH = 16
_MAX_RECENT_KEY_COUNT = 4096


class FileVersion(NamedTuple):
    """One version of a file, as a row of a watch stores it.

    Attributes:
        path: The absolute path, as text.
        stamp: The size and modification time. Resuming compares it, so its format must not change.
        file_id: The inode number, which a rename preserves. It is "" for a link, because each name
            of a linked file gets its own row, and on a file system without inode numbers.
        ctime: The status change time in nanoseconds, which a writer cannot preserve.
        digest: A digest of the content, or "" if it was not read.
    """

    path: str
    stamp: str
    file_id: str = ""
    ctime: str = ""
    digest: str = ""

    @classmethod
    def from_row(cls, path: str, stamp: str, fingerprint: str | None) -> Self:
        """Parse a row's cells. The rows of version 0.2 have no `fingerprint`."""
        return cls(path, stamp, *fingerprint.split(":")) if fingerprint else cls(path, stamp)

    @property
    def fingerprint(self) -> str:
        """The text of the `fingerprint` column."""
        return f"{self.file_id}:{self.ctime}:{self.digest}"


@dataclass(frozen=True, slots=True)
class FileState:
    """The metadata of a regular file at one moment."""

    inode: int
    size: int
    mtime: float
    ctime_ns: int
    is_link: bool

    @classmethod
    def from_path(cls, path: Path) -> Self | None:
        """Return the state of `path`, or None if it is not an accessible regular file."""
        try:
            status = path.lstat()
            is_symlink = stat.S_ISLNK(status.st_mode)
            if is_symlink:
                status = path.stat()
        except OSError:
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        is_link = is_symlink or status.st_nlink > 1
        return cls(status.st_ino, status.st_size, status.st_mtime, status.st_ctime_ns, is_link)

    @property
    def stamp(self) -> str:
        """The size and modification time, as text."""
        try:
            modified_at = datetime.fromtimestamp(self.mtime, UTC).isoformat()
        except (OSError, ValueError, OverflowError):
            modified_at = str(self.mtime)
        return f"{self.size} bytes at {modified_at}"

    def has_same_content(self, other: Self) -> bool:
        """Return whether the states differ at most by a change of permissions, owner or links."""
        return replace(other, ctime_ns=self.ctime_ns, is_link=self.is_link) == self

    def to_version(self, path: Path) -> FileVersion:
        """Return the version at `path`, without reading the file."""
        file_id = str(self.inode) if self.inode and not self.is_link else ""
        return FileVersion(str(path), self.stamp, file_id, str(self.ctime_ns))

    def read_version(self, path: Path) -> FileVersion:
        """Return the version at `path`, with its digest if the file is readable."""
        digest = ""
        if self.size <= _MAX_DIGESTED_BYTES:
            with suppress(OSError), path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
        return self.to_version(path)._replace(digest=digest)


class VersionIndex:
    """A thread-safe set of file versions, with 24 bytes of memory for each.

    Two versions are the same if their stamps and contents are equal, and so are either their paths
    or, after a rename, their inodes.
    """

    def __init__(self, versions: Iterable[FileVersion] = ()) -> None:
        keys = array("Q")
        for version in versions:
            keys.extend(_compute_keys(version))
        self._sorted_keys = np.sort(np.asarray(keys, np.uint64))
        self._recent_keys: set[int] = set()
        self._lock = threading.Lock()

    def add(self, version: FileVersion) -> None:
        """Add a version."""
        self._add_keys(_compute_keys(version))

    def has_metadata(self, version: FileVersion) -> bool:
        """Return whether the metadata alone shows that `version` was added. False is not final."""
        metadata_key = _compute_metadata_key(version)
        if self._has_key(metadata_key):
            return True
        if not self._has_key(_compute_legacy_key(version)):
            return False
        self._add_keys([metadata_key])  # This key remains valid if a parent is renamed.
        return True

    def has_content(self, version: FileVersion) -> bool:
        """Return whether `version`, from `FileState.read_version`, was added."""
        keys = [*_compute_content_keys(version), _compute_legacy_key(version)]
        if not any(map(self._has_key, keys)):
            return False
        self.add(version)  # Later scans then need not read the file again.
        return True

    def _has_key(self, key: int) -> bool:
        with self._lock:
            if key in self._recent_keys:
                return True
            index = int(self._sorted_keys.searchsorted(np.uint64(key)))
            return index < len(self._sorted_keys) and int(self._sorted_keys[index]) == key

    def _add_keys(self, keys: Iterable[int]) -> None:
        new_keys = [key for key in keys if not self._has_key(key)]
        with self._lock:
            self._recent_keys.update(new_keys)
            if len(self._recent_keys) > _MAX_RECENT_KEY_COUNT:
                recent_keys = np.fromiter(self._recent_keys, np.uint64)
                self._sorted_keys = np.sort(
                    np.append(self._sorted_keys, recent_keys), kind="stable"
                )
                self._recent_keys.clear()


def _compute_keys(version: FileVersion) -> list[int]:
    if not version.ctime:
        return [_compute_legacy_key(version)]
    return [_compute_metadata_key(version), *_compute_content_keys(version)]


def _compute_legacy_key(version: FileVersion) -> int:
    return _hash_fields("legacy", version.path, version.stamp)


def _compute_metadata_key(version: FileVersion) -> int:
    name = Path(version.path).name if version.file_id else version.path
    return _hash_fields("metadata", name, version.file_id, version.stamp, version.ctime)


def _compute_content_keys(version: FileVersion) -> list[int]:
    keys = [_hash_fields("path", version.path, version.stamp, version.digest)]
    if version.file_id:
        keys.append(_hash_fields("inode", version.file_id, version.stamp, version.digest))
    return keys


def _hash_fields(*fields: str) -> int:
    # A row holds the escaped form of a path with undecodable bytes.
    text = escape_undecodable("\0".join(fields))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
