"""Running subprocesses, and timing `gpuad evaluate` against a Pillow and scikit-learn script."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from bench.harness import BenchmarkConfig, Comparison

REPOSITORY_ROOT = Path(__file__).parents[1]


def run_python(*arguments: object, python: str = sys.executable, **environment: str) -> str:
    """Run a Python process in the repository root, and return its stdout.

    Args:
        *arguments: The interpreter's arguments, each converted with `str`.
        python: The interpreter's path.
        **environment: Environment variables to add or override.

    Raises:
        RuntimeError: The exit status is not 0.
    """
    command = [python, *map(str, arguments)]
    process = subprocess.run(
        command, cwd=REPOSITORY_ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(
            f"{command} failed with exit status {process.returncode}:\n{process.stderr}"
        )
    return process.stdout


def measure_process_megabytes(*arguments: object, python: str = sys.executable) -> float:
    """Return the peak resident memory of a Python process that runs with `arguments`."""
    # A child's ru_maxrss starts at its parent's size, so a small intermediate process spawns it.
    launcher_code = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    max_rss = int(run_python("-c", launcher_code, python, *arguments))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return max_rss * bytes_per_unit / 1e6


def compare_evaluate(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time `gpuad evaluate` from start to exit, with a cold and with a warm image cache."""
    methods = ["pca"] if config.quick else ["pca", "ocsvm"]
    for method in methods:
        yield from _compare_evaluate_method(method, config)


def _compare_evaluate_method(method: str, config: BenchmarkConfig) -> Iterator[Comparison]:
    directory = config.category.directory.absolute()
    command = ["-m", "gpuad", "evaluate", directory]
    command += ["--method", method, "--backend", config.backend]
    # The baseline script computes no pixel metrics either.
    command += ["--no-pixel-metrics", "--set", "size=86x86", "--set", "grayscale=true"]
    with TemporaryDirectory() as cache_root:
        cold, warm, baseline = config.time_interleaved(
            lambda: run_python(*command, GPUAD_CACHE=mkdtemp(dir=cache_root)),
            partial(run_python, *command, GPUAD_CACHE=cache_root),
            partial(run_python, "bench/sklearn_evaluate.py", directory, method),
            repeats=3,
        )
    for label, timing in ("first run", cold), ("second run", warm):
        case = f"evaluate {method}, {label}"
        yield Comparison(case, "s", timing.seconds, baseline.seconds, "plain script")
