"""The time and the peak memory of `predict` on many image files."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import gpuad
from bench.commands import measure_process_megabytes
from bench.harness import BenchmarkConfig, Comparison
from gpuad.io.decoding import decode_file
from gpuad.io.prefetch import prefetch_map


def compare_predict(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Compare `predict`'s time with decoding alone, and its memory at two file counts."""
    category = config.category
    detector = gpuad.create("pca", backend=config.backend).fit(category.train)
    preprocessor = detector.model_.preprocessor
    paths = category.train + category.test

    def decode_image(path: Path) -> None:
        decode_file(path, preprocessor.shape, preprocessor.channels == 1)

    with TemporaryDirectory() as root:

        def run_gpuad() -> None:
            gpuad.predict(detector, paths, csv=Path(root, "out.csv"))

        timing, baseline = config.time_interleaved(
            run_gpuad, lambda: list(prefetch_map(decode_image, paths, 64))
        )
        case = f"pca predict, {len(paths)} files"
        yield Comparison(case, "s", timing.seconds, baseline.seconds, "decoding alone")

        model_path = Path(root, "model.gpuad")
        detector.save(model_path)
        small_count = 5 if config.quick else 500
        large_count = 10 * small_count
        large_megabytes = _measure_predict_megabytes(model_path, category.test, large_count)
        small_megabytes = _measure_predict_megabytes(model_path, category.test, small_count)
        case = f"pca predict memory, {large_count} files"
        yield Comparison(case, "MB", large_megabytes, small_megabytes, f"{small_count} files")


def _measure_predict_megabytes(model_path: Path, paths: list[Path], file_count: int) -> float:
    """Run `gpuad predict` on `file_count` symlinks to `paths`, created next to `model_path`."""
    directory = model_path.parent / str(file_count)
    directory.mkdir()
    for index, path in enumerate(islice(cycle(paths), file_count)):
        (directory / f"{index}{path.suffix}").symlink_to(path.absolute())
    options = ["--csv", f"{directory}.csv", "--report", f"{directory}.html"]
    return measure_process_megabytes("-m", "gpuad", "predict", model_path, directory, *options)
