"""The disk cache of decoded images."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import gpuad
from gpuad.io import cache
from gpuad.io.sources import resolve_images
from gpuad.io.training_images import read_training_images
from gpuad.preprocessing.config import PreprocessingConfig

PRINT_PIXEL_SUMS_SCRIPT = """
import sys

from gpuad.io.sources import resolve_images
from gpuad.io.training_images import read_training_images
from gpuad.preprocessing.config import PreprocessingConfig

source = resolve_images(sys.argv[1:])
batches = (read_training_images(source, PreprocessingConfig(32)) for _ in range(10))
print({int(batch.pixels.sum()) for batch in batches})
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    directory = tmp_path / "cache"
    monkeypatch.setenv("GPUAD_CACHE", str(directory))
    monkeypatch.setenv("GPUAD_CACHE_ALWAYS", "1")
    return directory


@pytest.fixture
def image_paths(tmp_path, parts):
    paths = [tmp_path / f"{index}.bmp" for index in range(30)]
    for path, image in zip(paths, parts.train, strict=False):
        Image.fromarray(image).save(path)
    return paths


@pytest.fixture
def decode_calls(monkeypatch):
    """The arguments of each `decode_file` call that the cache makes."""
    calls = []
    decode_file = cache.decode_file

    def record_decode(*args):
        calls.append(args)
        return decode_file(*args)

    monkeypatch.setattr(cache, "decode_file", record_decode)
    return calls


def read_pixels(paths, size=(32, 32), grayscale=False):
    return read_training_images(resolve_images(paths), PreprocessingConfig(size, grayscale)).pixels


def test_second_read_hits_the_cache(cache_directory, image_paths, parts, decode_calls):
    read_pixels(image_paths)
    assert_array_equal(read_pixels(image_paths), parts.train[:30])
    assert len(decode_calls) == 30
    assert read_pixels(image_paths, (16, 64), grayscale=True).shape == (30, 16, 64, 1)
    for path in cache_directory, *cache_directory.iterdir():
        assert path.stat().st_mode & 0o077 == 0


def test_content_change_with_the_same_size_and_mtime_is_detected(
    cache_directory, image_paths, parts
):
    read_pixels(image_paths)
    path = image_paths[0]
    original_stat = path.stat()
    Image.fromarray(parts.test[0]).save(path)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert path.stat().st_size == original_stat.st_size
    assert_array_equal(read_pixels(image_paths)[0], parts.test[0])


def test_corrupt_entries_are_rewritten(cache_directory, image_paths, parts, decode_calls):
    read_pixels(image_paths)
    empty_entry, truncated_entry, zeroed_entry, replaced_entry, intact_entry, *_ = (
        cache_directory.iterdir()
    )
    empty_entry.write_bytes(b"")
    truncated_entry.write_bytes(truncated_entry.read_bytes()[:-9])
    zeroed_entry.write_bytes(zeroed_entry.read_bytes()[:-9] + bytes(9))
    replaced_entry.write_bytes(intact_entry.read_bytes())
    for _ in range(2):
        assert_array_equal(read_pixels(image_paths), parts.train[:30])
    assert len(decode_calls) == 34


def test_size_limit_is_enforced_and_other_files_are_preserved(
    cache_directory, image_paths, monkeypatch, cli
):
    cache_directory.mkdir()
    (cache_directory / "notes.txt").write_text("user data")
    monkeypatch.setenv("GPUAD_CACHE_MB", "0.04")
    read_pixels(image_paths)
    total_bytes = sum(path.stat().st_size for path in cache_directory.iterdir())
    assert 20_000 < total_bytes <= 40_000
    _, stdout, _ = cli("cache", "clear")
    assert "0 images" in stdout
    assert [path.name for path in cache_directory.iterdir()] == ["notes.txt"]


def test_only_datasets_are_cached_by_default(cache_directory, image_paths, parts_root, monkeypatch):
    monkeypatch.delenv("GPUAD_CACHE_ALWAYS")
    detector = gpuad.create("pca", size=16).fit(image_paths)
    gpuad.predict(detector, image_paths, report=cache_directory.parent / "report.html")
    assert not cache_directory.exists()
    gpuad.evaluate(parts_root / "board", "pca", size=16)
    detector.inspect(image_paths)
    assert len(list(cache_directory.iterdir())) == 30 + 24


def test_cache_can_be_disabled(image_paths, monkeypatch, tmp_path, decode_calls):
    monkeypatch.setenv("GPUAD_CACHE", "off")
    monkeypatch.setenv("GPUAD_CACHE_ALWAYS", "1")
    monkeypatch.chdir(tmp_path)
    read_pixels(image_paths)
    assert not decode_calls
    assert not Path("off").exists()


@pytest.mark.parametrize("failure", ["disk-full", "not-a-directory"])
def test_write_failure_only_disables_the_cache(
    cache_directory, image_paths, parts, monkeypatch, failure
):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if failure == "disk-full":
        monkeypatch.setattr(Path, "replace", raise_disk_full)
    else:
        cache_directory.write_text("a regular file")
    assert_array_equal(read_pixels(image_paths), parts.train[:30])
    assert not list(cache_directory.glob("*"))


def test_concurrent_processes_read_correct_pixels_during_eviction(
    cache_directory, image_paths, parts, monkeypatch
):
    monkeypatch.setenv("GPUAD_CACHE_MB", "0.05")
    command = [sys.executable, "-c", PRINT_PIXEL_SUMS_SCRIPT, *image_paths]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    outputs = [process.communicate()[0].strip() for process in processes]
    expected_output = str({int(np.sum(parts.train[:30]))})
    assert outputs == [expected_output] * 3
