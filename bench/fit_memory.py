"""The peak memory of `gpuad fit` on 10 and 100 times as many images as a typical category has."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from PIL import Image

from bench.commands import measure_process_megabytes
from bench.harness import BenchmarkConfig, Comparison
from gpuad.io.prefetch import prefetch_map


class _Workload(NamedTuple):
    method: str
    image_count: int
    size: int
    max_megabytes: int


_WORKLOADS = [
    _Workload("pca", 3000, 256, 2000),
    _Workload("pca", 20_000, 128, 4000),
    _Workload("ocsvm", 20_000, 128, 4000),
    _Workload("patch-pca", 300, 256, 2000),
    _Workload("patch-pca", 3000, 256, 2000),
    _Workload("patch-pca", 300, 1024, 4000),
]
_QUICK_WORKLOADS = [_Workload("pca", 30, 32, 2000)]


def measure_fit_memory(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Compare each workload's peak memory with its limit, on augmented training images."""
    normal_images, _ = config.load_pixels()
    workloads = _QUICK_WORKLOADS if config.quick else _WORKLOADS
    max_image_count = max(workload.image_count for workload in workloads)
    with TemporaryDirectory() as root:
        write_image = partial(_write_augmented_image, normal_images, Path(root))
        paths = list(prefetch_map(write_image, range(max_image_count), 64))
        for method, image_count, size, max_megabytes in workloads:
            directory = Path(root, f"{method}-{image_count}-{size}")
            directory.mkdir()
            for path in paths[:image_count]:
                (directory / path.name).hardlink_to(path)
            model_path = directory / "model"
            command = ["-m", "gpuad", "fit", directory, "-o", model_path, "--method", method]
            command += ["--set", f"size={size}", "--backend", config.backend]
            seconds, megabytes = config.time_once(partial(measure_process_megabytes, *command))
            case = f"{method} fit, {image_count} images of {size} px"
            note = f"{seconds:.1f} s; the model is {model_path.stat().st_size / 1e6:.0f} MB"
            yield Comparison(case, "MB", megabytes, max_megabytes, "allowed", note)


def _write_augmented_image(images: np.ndarray, output_directory: Path, index: int) -> Path:
    """Write one of `images` with a random shift and gain, seeded by `index`."""
    rng = np.random.default_rng(index)
    shifted = np.roll(images[index % len(images)], rng.integers(-4, 5, 2), (0, 1))
    pixels = (shifted * rng.uniform(0.8, 1)).astype(np.uint8)
    path = output_directory / f"{index}.jpg"
    Image.fromarray(pixels).save(path, quality=90)
    return path
