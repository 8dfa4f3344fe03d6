"""`gpuad predict --watch`: recovery from three kills, memory, and latency from file to CSV row.

python -m bench.watch MODEL IMAGE [--files 10000]
"""

import csv
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

_LATENCY_SAMPLE_COUNT = 30
# Progress, as fractions of `--files`, at which the process is killed, or only measured.
_KILL_FRACTIONS = 0.05, 0.1, 0.15
_MEMORY_SAMPLE_FRACTIONS = 0.25, 0.5, 0.75, 1


def wait_for_rows(csv_path: Path, row_count: int, poll_seconds: float) -> None:
    """Block until the file has its header and at least `row_count` rows."""
    while csv_path.read_bytes().count(b"\n") <= row_count:
        time.sleep(poll_seconds)


def print_memory_at_row(process: subprocess.Popen, csv_path: Path, row_count: int) -> None:
    """Wait for `row_count` rows, and print the resident memory of `process`."""
    wait_for_rows(csv_path, row_count, poll_seconds=0.2)
    megabytes = psutil.Process(process.pid).memory_info().rss / 1e6
    print(f"{row_count} rows: {megabytes:.0f} MB")


def main(argv: list[str] | None = None) -> None:
    """Watch a directory of copies of one image, and print the row count, memory and latency."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image", type=Path)
    parser.add_argument("--files", type=int, default=10_000)
    arguments = parser.parse_args(argv)
    file_count = arguments.files
    with TemporaryDirectory() as root:
        input_directory = Path(root, "images")
        input_directory.mkdir()
        csv_path = Path(root, "rows.csv")
        csv_path.touch()
        command = [sys.executable, "-m", "gpuad", "predict", arguments.model, input_directory]
        command += ["--watch", "-q", "--csv", csv_path]

        def add_image(index: int) -> None:
            shutil.copyfile(arguments.image, input_directory / f"{index}{arguments.image.suffix}")

        for index in range(file_count):
            add_image(index)
        for fraction in _KILL_FRACTIONS:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            print_memory_at_row(process, csv_path, round(fraction * file_count))
            process.kill()
            process.wait()

        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        for fraction in _MEMORY_SAMPLE_FRACTIONS:
            print_memory_at_row(process, csv_path, round(fraction * file_count))
        latencies = []
        for index in range(file_count, file_count + _LATENCY_SAMPLE_COUNT):
            add_image(index)
            start = time.perf_counter()
            wait_for_rows(csv_path, index + 1, poll_seconds=0.01)
            latencies.append(time.perf_counter() - start)
        process.terminate()
        exit_status = process.wait()
        with csv_path.open() as file:
            paths = [row["path"] for row in csv.DictReader(file)]
    print(f"{len(paths)} rows for {len(set(paths))} files; exit status {exit_status}")
    print(
        f"Latency from file to row: median {np.median(latencies):.2f} s, max {max(latencies):.2f} s"
    )


if __name__ == "__main__":
    main()
