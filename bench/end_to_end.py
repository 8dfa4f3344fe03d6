"""End-to-end times of fit, predict and update: python -m bench.end_to_end [METHOD...]

The images are JPEG files of synthetic parts. As in a real training directory, one in 30 is a
duplicate, one in 30 is anomalous, and one is black. A quarter of the test images are anomalous.
Each operation is timed from Python, and as a command from process start to exit. All parameters
have their defaults.
"""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import numpy as np
from PIL import Image

import gpuad
from bench.commands import run_python
from bench.harness import format_two_digits, time_call
from gpuad.datasets.samples import draw_part
from gpuad.io.prefetch import prefetch_map
from gpuad.reporting.tables import format_table


class Workload(NamedTuple):
    """The numbers of images, and their (width, height)."""

    train_count: int
    test_count: int
    image_size: tuple[int, int]


class _Operation(NamedTuple):
    """A Python call and the equivalent command. With `image_count`, times are shown per image."""

    function: Callable[[], object]
    cli_arguments: list[object]
    image_count: int | None = None


WORKLOADS = {
    "30 of 0.3 MP": Workload(30, 40, (640, 480)),
    "300 of 1 MP": Workload(300, 40, (1280, 800)),
    "3000 of 0.3 MP": Workload(3000, 400, (640, 480)),
    "30 of 12 MP": Workload(30, 12, (4000, 3000)),
}
_LABEL_COLUMNS = ["method", "good photos", "from"]
_OPERATION_COLUMNS = ["fit", "one photo", "verdicts", "regions", "heat maps", "report", "update"]


def write_dataset(output_directory: Path, workload: Workload) -> None:
    """Write the training images to the subdirectory "good", and the test images to "new"."""
    train_directory = output_directory / "good"
    test_directory = output_directory / "new"
    train_directory.mkdir(parents=True)
    test_directory.mkdir()

    def write_image(path: Path, seed: int, defect_type: str) -> None:
        render_size = min(workload.image_size[1], 384)
        pixels, _ = draw_part("flange", defect_type, render_size, np.random.default_rng(seed))
        Image.fromarray(pixels).resize(workload.image_size).save(path, quality=90)

    image_specs = []
    for index in range(workload.train_count - 1):
        is_duplicate = index % 30 == 1
        seed = index - 1 if is_duplicate else index
        defect_type = "stain" if index % 30 == 2 else "good"
        image_specs.append((train_directory / f"{index}.jpg", seed, defect_type))
    for index in range(workload.test_count):
        seed = workload.train_count + index
        defect_type = "stain" if index % 4 == 0 else "good"
        image_specs.append((test_directory / f"{index}.jpg", seed, defect_type))
    list(prefetch_map(lambda spec: write_image(*spec), image_specs, 8))
    Image.new("RGB", workload.image_size).save(train_directory / "black.jpg")


def _build_operations(method: str, directory: Path) -> list[_Operation]:
    """Return the operations in column order. The first one fits the model that the others use."""
    train_directory = directory / "good"
    test_directory = directory / "new"
    model_path = directory / f"{method}.gpuad"
    test_paths = sorted(test_directory.iterdir())
    detector = gpuad.create(method)
    operations = [
        _Operation(
            partial(detector.fit, train_directory),
            ["fit", train_directory, "-o", model_path, "--method", method],
        ),
        _Operation(
            partial(detector.inspect, test_paths[1]), ["predict", model_path, test_paths[1]]
        ),
    ]
    output_variants = [
        {},
        {
            "csv": directory / "rows.csv",
            "json": directory / "rows.json",
            "masks": directory / "masks",
        },
        {"heatmaps": directory / "heatmaps"},
        {"report": directory / "report.html"},
    ]
    for outputs in output_variants:
        function = partial(gpuad.predict, detector, test_directory, regions=False, **outputs)
        cli_arguments = ["predict", model_path, test_directory]
        cli_arguments += [f"--{name}={path}" for name, path in outputs.items()]
        operations.append(_Operation(function, cli_arguments, len(test_paths)))
    if method == "dino":
        examples = test_paths[:5]
        updated_path = directory / "updated.gpuad"
        cli_arguments = ["update", model_path, "--good", *examples, "-o", updated_path]
        operations.append(_Operation(partial(detector.update, good=examples), cli_arguments))
    return operations


def _format_duration(seconds: float, image_count: int | None) -> str:
    if image_count is None:
        return f"{format_two_digits(seconds)} s"
    return f"{format_two_digits(1000 * seconds / image_count)} ms"


def time_operations(method: str, directory: Path) -> dict[str, list[str]]:
    """Return the table cells by interface: ms per image for a directory, and otherwise seconds."""
    python_cells = []
    command_cells = []
    for function, cli_arguments, image_count in _build_operations(method, directory):
        python_seconds = time_call(function).seconds
        command_seconds = time_call(partial(run_python, "-m", "gpuad", *cli_arguments)).seconds
        python_cells.append(_format_duration(python_seconds, image_count))
        command_cells.append(_format_duration(command_seconds, image_count))
    padding = ["-"] * (len(_OPERATION_COLUMNS) - len(python_cells))
    return {"Python": python_cells + padding, "command": command_cells + padding}


@mock.patch.dict(os.environ, GPUAD_BACKEND="cpu")
def main(*methods: str, workloads: dict[str, Workload] = WORKLOADS) -> None:
    """Print a table with a row for each method, workload and interface."""
    logging.getLogger("gpuad").setLevel(logging.ERROR)
    rows = []
    for workload_name, workload in workloads.items():
        with TemporaryDirectory() as directory:
            write_dataset(Path(directory), workload)
            for method in methods or ("dino", "patch-pca"):
                for interface, cells in time_operations(method, Path(directory)).items():
                    row = [method, workload_name, interface, *cells]
                    print(*row, sep=" | ", file=sys.stderr)
                    rows.append(row)
    rows.sort(key=lambda row: row[0])
    print(
        format_table(
            _LABEL_COLUMNS + _OPERATION_COLUMNS, rows, left_aligned_count=len(_LABEL_COLUMNS)
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
