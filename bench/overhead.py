"""Each operation's time against its lower bound: python -m bench.overhead [METHOD...]

Every method runs from Python and from the command line. A cell is seconds, and in parentheses the
ratio to the lower bound. That bound is decoding the images, plus the matrix products at NumPy's
peak FLOP/s; for `save` and `load`, it is the file I/O; and for a command, it also includes starting
Python and importing the required libraries.

The image cache is off, and networks train for 10 steps, in float32. On the large workloads,
networks skip the operations that only repeat `fit` and `many`, and at 1024 px they use 3 training
images.
"""

import logging
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import array_api_strict
import numpy as np
from PIL import Image

import gpuad
from bench.commands import run_python
from bench.harness import format_two_digits, time_call
from gpuad.datasets.layouts import Category, find_categories
from gpuad.datasets.samples import draw_part
from gpuad.io.items import decode_item
from gpuad.io.prefetch import prefetch_map
from gpuad.reporting.tables import format_table


class Workload(NamedTuple):
    """A synthetic category, and the size that the detectors run at.

    Attributes:
        train_count: The number of training images.
        test_count: The number of test images, half of them anomalous.
        image_size: The files' (width, height).
        mode: The files' Pillow mode.
        input_size: The detectors' `size` parameter.
    """

    train_count: int
    test_count: int
    image_size: tuple[int, int]
    mode: str
    input_size: int


class _Operation(NamedTuple):
    """A Python call, the equivalent command, and the call's lower bound."""

    function: Callable[[], object]
    cli_arguments: list[object]
    bound_seconds: float


WORKLOADS = {
    "5 x 64 px grey": Workload(5, 20, (64, 64), "L", 64),
    "3000 x 64 px wide": Workload(3000, 400, (80, 48), "RGB", 64),
    "12 x 1024 px wide": Workload(12, 4, (1280, 832), "RGB", 1024),
}
# A method that shares no work between candidates gets a single candidate.
_GRIDS = {
    "pca": "n_components=2,3",
    "ocsvm": "nu=0.1,0.2",
    "deep-svdd": "latent=256",
    "autoencoder": "latent=100",
    "winclip": "temperature=0.07",
}
_DEFAULT_GRID = "top_share=0.01,0.1"
_COMMAND_COLUMNS = ["method", "input", "fit", "one", "many", "evaluate", "sweep", "report"]
_PYTHON_COLUMNS = [*_COMMAND_COLUMNS, "save", "load"]


def write_category(output_directory: Path, workload: Workload) -> Category:
    """Write the workload's images as PNG files in MVTec AD's layout, and return the category."""
    rng = np.random.default_rng(0)
    for split, defect_type, image_count in (
        ("train", "good", workload.train_count),
        ("test", "good", workload.test_count // 2),
        ("test", "stain", workload.test_count // 2),
    ):
        directory = output_directory / split / defect_type
        directory.mkdir(parents=True)
        for index in range(image_count):
            pixels, _ = draw_part("flange", defect_type, workload.image_size[1], rng)
            image = Image.fromarray(pixels).resize(workload.image_size).convert(workload.mode)
            image.save(directory / f"{index}.png")
    return find_categories(output_directory)[0]


def measure_min_seconds(function: Callable[[], object]) -> float:
    """Return the minimum duration of up to three calls, stopping once they total 0.5 s."""
    durations: list[float] = []
    while len(durations) < 3 and sum(durations) < 0.5:
        durations.append(time_call(function).seconds)
    return min(durations)


@cache
def measure_peak_flops() -> float:
    """Return NumPy's floating-point operations per second on a large float32 matrix product."""
    matrix = np.ones((2000, 2000), np.float32)
    return 2 * 2000**3 / measure_min_seconds(lambda: matrix @ matrix)


def estimate_matmul_seconds(function: Callable[[], object]) -> float:
    """Return the time of `function`'s matrix products and convolutions at the peak FLOP/s.

    Only operations on the "strict" backend and in torch are counted.
    """
    from torch.utils.flop_counter import FlopCounterMode

    array_type = type(array_api_strict.zeros(1))
    original_matmul = array_type.__matmul__
    flop_counts = []

    def count_matmul(left: Any, right: Any) -> Any:
        product = original_matmul(left, right)
        flop_counts.append(2 * left.shape[-1] * product.size)
        return product

    with (
        mock.patch.object(array_type, "__matmul__", count_matmul),
        FlopCounterMode(display=False) as torch_counter,
    ):
        function()
    return (sum(flop_counts) + torch_counter.get_total_flops()) / measure_peak_flops()


@cache
def measure_startup_seconds(extra_modules: tuple[str, ...]) -> float:
    """Return the time to start Python and import NumPy, Pillow and `extra_modules`."""
    modules = ", ".join(["gc", "numpy", "PIL.Image", *extra_modules])
    return measure_min_seconds(partial(run_python, "-c", f"import {modules}; gc.freeze()"))


def _uses_network(detector: gpuad.Detector) -> bool:
    return "precision" in detector.get_params()


def _get_required_modules(detector: gpuad.Detector, subcommand: object) -> tuple[str, ...]:
    if detector.method == "ocsvm":
        return () if subcommand == "predict" else ("sklearn.svm",)
    if detector.method == "winclip":
        return ("open_clip",)
    if detector.method == "autoencoder":
        return ("torch",)
    return ("timm",) if _uses_network(detector) else ()


def _build_params(method: str, input_size: int) -> dict[str, Any]:
    supported = gpuad.create(method).get_params()
    requested = {"size": input_size, "steps": 10, "precision": "float32"}
    params = {name: value for name, value in requested.items() if name in supported}
    if method == "winclip":
        params |= {"shots": 1, "false_alarm_rate": None}
    return params


def _estimate_lower_bounds(
    detector: gpuad.Detector, train: list[Path], test: list[Path]
) -> tuple[float, float]:
    """Return the lower bounds, in seconds, of fitting on `train` and of inspecting `test`."""
    input_shape = detector.fit(train[:2]).model_.preprocessor.shape
    decode_image = partial(decode_item, shape=input_shape, grayscale=False)

    def measure_decoding_seconds(paths: list[Path]) -> float:
        return measure_min_seconds(lambda: list(prefetch_map(decode_image, paths, 64)))

    strict_detector = detector.clone_with_params(backend="strict")
    fit_seconds = measure_decoding_seconds(train)
    fit_seconds += estimate_matmul_seconds(partial(strict_detector.fit, train))
    inspect_seconds = measure_decoding_seconds(test)
    inspect_seconds += estimate_matmul_seconds(partial(strict_detector.inspect, test))
    return fit_seconds, inspect_seconds


def _build_operations(
    detector: gpuad.Detector,
    params: dict[str, Any],
    root: Path,
    train: list[Path],
    test: list[Path],
    output_directory: Path,
) -> dict[str, _Operation]:
    """Return the operations by column name. "fit" creates the model that the later ones use."""
    method = detector.method
    fit_bound, inspect_bound = _estimate_lower_bounds(detector, train, test)
    model_path = output_directory / "model"
    report_path = output_directory / "report.html"
    options = ["--method", method]
    options += [f"--set={name}={value}" for name, value in params.items()]
    grid = _GRIDS.get(method, _DEFAULT_GRID)
    grid_name, grid_values = grid.split("=")
    return {
        "fit": _Operation(
            partial(detector.fit, train),
            ["fit", root / "train", "-o", model_path, *options],
            fit_bound,
        ),
        "one": _Operation(
            partial(detector.inspect, test[0]),
            ["predict", model_path, test[0]],
            inspect_bound / len(test),
        ),
        "many": _Operation(
            partial(detector.inspect, test), ["predict", model_path, *test], inspect_bound
        ),
        "evaluate": _Operation(
            partial(gpuad.evaluate, root, method, **params),
            ["evaluate", root, *options],
            fit_bound + inspect_bound,
        ),
        "sweep": _Operation(
            partial(gpuad.sweep, root, method, {grid_name: grid_values}, **params),
            ["sweep", root, "--grid", grid, *options],
            fit_bound + inspect_bound,
        ),
        "report": _Operation(
            partial(gpuad.predict, detector, test, report=report_path),
            ["predict", model_path, *test, "--report", report_path],
            inspect_bound,
        ),
    }


def _time_save_and_load(detector: gpuad.Detector, output_directory: Path) -> list[str]:
    """Return the cells for `save` and `load`, against a synced write and a read of the bytes."""
    model_path = output_directory / "model"
    detector.save(model_path)
    content = model_path.read_bytes()

    def write_bytes() -> None:
        with (output_directory / "bytes").open("wb", buffering=0) as file:
            file.write(content)
            os.fsync(file.fileno())

    save_seconds = measure_min_seconds(partial(detector.save, model_path))
    write_seconds = measure_min_seconds(write_bytes)
    load_seconds = measure_min_seconds(partial(gpuad.load, model_path))
    read_seconds = measure_min_seconds(model_path.read_bytes)
    return [_format_cell(save_seconds, write_seconds), _format_cell(load_seconds, read_seconds)]


def _format_cell(seconds: float, bound_seconds: float) -> str:
    return f"{format_two_digits(seconds)} ({seconds / bound_seconds:.1f})"


def time_operations(
    method: str, category: Category, input_size: int, output_directory: Path
) -> tuple[list[str], list[str]]:
    """Return the table cells for the Python calls, and for the commands; "-" if skipped."""
    params = _build_params(method, input_size)
    detector = gpuad.create(method, **params, backend="cpu")
    train = category.train
    test = category.test
    skipped_operations = set()
    if method == "winclip":  # It takes 3 s per image, and always runs at 240 px.
        test = test[:2]
        skipped_operations |= {"evaluate", "sweep"}
    is_expensive = _uses_network(detector) and len(train) > 5
    if is_expensive:
        skipped_operations |= {"evaluate", "sweep", "report"}
    if is_expensive and input_size > 256:
        train = train[:3]
        test = test[:2]

    python_cells = []
    command_cells = []
    operations = _build_operations(
        detector, params, category.directory, train, test, output_directory
    )
    for name, (function, cli_arguments, bound_seconds) in operations.items():
        if name in skipped_operations:
            python_cells.append("-")
            command_cells.append("-")
            continue
        python_cells.append(_format_cell(measure_min_seconds(function), bound_seconds))
        if is_expensive:
            command_cells.append("-")
            continue
        startup_seconds = measure_startup_seconds(_get_required_modules(detector, cli_arguments[0]))
        command_seconds = measure_min_seconds(partial(run_python, "-m", "gpuad", *cli_arguments))
        command_cells.append(_format_cell(command_seconds, bound_seconds + startup_seconds))
    python_cells += _time_save_and_load(detector, output_directory)
    return python_cells, command_cells


@mock.patch.dict(os.environ, GPUAD_CACHE="off", GPUAD_BACKEND="cpu")
def main(*methods: str, workloads: dict[str, Workload] = WORKLOADS) -> None:
    """Print one table for Python and one for commands, with a row for each method and workload."""
    logging.getLogger("gpuad").setLevel(logging.ERROR)
    python_rows = []
    command_rows = []
    with TemporaryDirectory() as directory:
        categories = {
            name: write_category(Path(directory, name), workload)
            for name, workload in workloads.items()
        }
        for method in methods or gpuad.methods():
            for name, category in categories.items():
                python_cells, command_cells = time_operations(
                    method, category, workloads[name].input_size, Path(directory)
                )
                python_rows.append([method, name, *python_cells])
                command_rows.append([method, name, *command_cells])
                print(python_rows[-1], command_rows[-1], sep="\n", file=sys.stderr)
    print(f"Python\n{format_table(_PYTHON_COLUMNS, python_rows, left_aligned_count=2)}\n")
    print(f"Commands\n{format_table(_COMMAND_COLUMNS, command_rows, left_aligned_count=2)}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
