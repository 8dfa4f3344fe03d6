"""Whole commands from files, on a device and on this machine's CPU. Each is a new process."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.harness import BenchmarkConfig, Comparison, time_call
from bench.sweeps import build_ocsvm_grid
from bench.throughput import fit_on_device, measure_decoding_seconds, write_copies

_CATEGORY_COUNT = 15
_PREDICTED_IMAGE_COUNT = 500


def time_command(arguments: list[object], backend: str, **environment: object) -> float:
    """Return the seconds that `gpuad ARGUMENTS` takes."""
    command = [sys.executable, "-m", "gpuad", *map(str, arguments), "--backend", backend]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return time_call(
        lambda: subprocess.run(command, env=variables, check=True, capture_output=True)
    ).seconds


def _compare_first_use(
    name: str, arguments: list[object], backend: str, directory: Path
) -> Comparison:
    """Time a command twice, starting from empty kernel caches."""
    caches = {"CUPY_CACHE_DIR": directory / "cupy", "CUDA_CACHE_PATH": directory / "cuda"}
    first, second = (
        time_command(arguments, backend, GPUAD_CACHE="off", **caches) for _ in range(2)
    )
    note = f"{first - second:.1f} s more on first use"
    return Comparison(f"{name}, first use", "s", first, second, "second use", note)


def compare_predict(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time `gpuad predict` with `dino` on JPEG files."""
    image_count = 4 if config.quick else _PREDICTED_IMAGE_COUNT
    with TemporaryDirectory() as name:
        directory = Path(name)
        fit_on_device("dino", config)[0].save(directory / "model")
        sources = [config.category.test[i % len(config.category.test)] for i in range(image_count)]
        paths = write_copies(sources, directory / "images", ".jpg")
        arguments = ["predict", directory / "model", directory / "images"]
        first_use = _compare_first_use("predict", arguments, config.backend, directory)
        yield first_use
        note = f"decoding alone {measure_decoding_seconds(paths, config):.2f} s"
        cpu_seconds = time_command(arguments, "cpu")
        yield Comparison(
            f"predict, {image_count} files", "s", first_use.baseline_value, cpu_seconds, "cpu", note
        )


def compare_sweep(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time 1,000 `ocsvm` settings on each of 15 copies of the category."""
    category = config.category
    category_count = 2 if config.quick else _CATEGORY_COUNT
    with TemporaryDirectory() as name:
        directory = Path(name)
        for index in range(category_count):
            shutil.copytree(category.directory, directory / "data" / f"copy{index}")
        arguments: list[object] = ["sweep", directory / "data", "--method", "ocsvm"]
        arguments += ["--set", f"size={config.size}"]
        for parameter, values in build_ocsvm_grid(len(category.train), config.quick).items():
            arguments += ["--grid", f"{parameter}={','.join(map(str, values))}"]
        first_use = _compare_first_use("sweep", arguments, config.backend, directory)
        yield first_use
        decoding_seconds = measure_decoding_seconds(category.files * category_count, config)
        yield Comparison(
            f"sweep, {category_count} categories from files",
            "s",
            first_use.baseline_value,
            time_command(arguments, "cpu", GPUAD_CACHE="off"),
            "cpu",
            f"decoding alone {decoding_seconds:.2f} s",
        )
        # The first run fills the image cache.
        seconds = [
            time_command(
                arguments,
                backend,
                GPUAD_CACHE=directory / "pixels",
                CUPY_CACHE_DIR=directory / "cupy",
            )
            for backend in ("cpu", config.backend, "cpu")
        ]
        yield Comparison(
            f"sweep, {category_count} categories from the image cache", "s", *seconds[1:], "cpu"
        )
