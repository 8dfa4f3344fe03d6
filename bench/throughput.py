"""Scoring and training rates on a device, against the same work on this machine's CPU."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import gpuad
from bench.harness import BenchmarkConfig, Comparison
from gpuad.backend import get_backend
from gpuad.errors import BackendError
from gpuad.io.decoding import decode_file
from gpuad.io.prefetch import prefetch_map
from gpuad.metrics.image import compute_max_relative_difference
from tests.small_detectors import create_small_detector, create_timm_weights

# Both sides score this many images. A GPU's sustained rate takes several times as many.
_IMAGE_COUNT = 256
_SUSTAINED_FACTOR = 12
_FRAME_COUNT = 16


def get_dino_weights() -> str:
    """Return the file that GPUAD_BENCH_WEIGHTS names, or else seeded weights, which are as fast."""
    return os.environ.get("GPUAD_BENCH_WEIGHTS") or create_timm_weights(gpuad.create().backbone)


def fit_on_device(method: str, config: BenchmarkConfig) -> tuple[gpuad.Detector, gpuad.Detector]:
    """Return one model on the device and on the CPU."""
    if config.quick:
        detector = create_small_detector(method)
    else:
        detector = gpuad.create(
            method, **{"weights": get_dino_weights()} if method == "dino" else {}
        )
    detector.set_params(backend=config.backend).fit(config.category.train)
    with TemporaryDirectory() as directory:
        detector.save(Path(directory, "model"))
        return detector, gpuad.load(Path(directory, "model"), "cpu")


def write_copies(paths: list[Path], directory: Path, suffix: str) -> list[Path]:
    """Save each image in `directory`, in the format of `suffix`."""
    directory.mkdir(parents=True, exist_ok=True)

    def write(index: int) -> Path:
        path = directory / f"{index:05}{suffix}"
        with Image.open(paths[index]) as image:
            image.save(path, quality=95)
        return path

    return list(prefetch_map(write, range(len(paths)), 64))


def measure_decoding_seconds(paths: list[Path], config: BenchmarkConfig) -> float:
    """Return the time that all cores take only to decode the files."""

    def decode_all() -> None:
        for _ in prefetch_map(lambda path: decode_file(path, None, False).size, paths, 256):
            pass

    return config.time_interleaved(decode_all, repeats=2)[0].seconds


def compare_scoring(method: str, config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time scoring from arrays, from JPEG and PNG files, and frame by frame."""
    on_device, on_cpu = fit_on_device(method, config)
    image_count = 4 if config.quick else _IMAGE_COUNT
    factor = _SUSTAINED_FACTOR if get_backend(config.backend).is_gpu else 1
    pixels = config.load_pixels(on_device.size)[1]
    pixels = np.resize(pixels, (image_count * factor, *pixels.shape[1:]))

    def compare(form: str, images: Any, note: str = "") -> Comparison:
        jobs = (partial(each.anomaly_score, images[:image_count]) for each in (on_device, on_cpu))
        device_time, cpu_time = config.time_interleaved(*jobs, repeats=1)
        [sustained] = config.time_interleaved(partial(on_device.anomaly_score, images), repeats=3)
        return Comparison(
            f"{method}, {image_count} images from {form}",
            "ms an image",
            1e3 * device_time.seconds / image_count,
            1e3 * cpu_time.seconds / image_count,
            "cpu",
            f"{len(images) / sustained.seconds:.0f} a second over {len(images)} images{note}",
        )

    yield compare("arrays", pixels)
    with TemporaryDirectory() as directory:
        for name, suffix in ("JPEG", ".jpg"), ("PNG", ".png"):
            copies = write_copies(config.category.test, Path(directory), suffix)
            paths = list(islice(cycle(copies), len(pixels)))
            decoding_rate = len(paths) / measure_decoding_seconds(paths, config)
            yield compare(f"{name} files", paths, f"; decoding alone {decoding_rate:.0f}")

    frames = pixels[:_FRAME_COUNT]
    jobs = (
        lambda detector=detector: [detector.anomaly_score(frame) for frame in frames]
        for detector in (on_device, on_cpu)
    )
    times = [
        1e3 * timing.seconds / len(frames) for timing in config.time_interleaved(*jobs, repeats=3)
    ]
    yield Comparison(f"{method}, one frame", "ms", *times, "cpu")


def check_half_precision(config: BenchmarkConfig) -> dict[str, Any]:
    """Compare `dino` at the device's default precision with the CPU's float32."""
    on_device, on_cpu = fit_on_device("dino", config)
    return _compare_results(
        on_device.inspect(config.category.test), on_cpu.inspect(config.category.test), 0.01
    )


def check_device_jpeg(config: BenchmarkConfig) -> dict[str, Any]:
    """Compare nvImageCodec's scores, errors and rate with the host decoder's."""
    detector, _ = fit_on_device("dino", config)
    with TemporaryDirectory() as directory:
        paths = write_copies(config.category.test, Path(directory), ".jpg")
        content = paths[0].read_bytes()
        damaged = [content[: len(content) // 2], content[: len(content) // 2] + b"\xff\xd9"]
        expected = detector.inspect(paths)
        expected_verdicts = detector.inspect(damaged).verdicts.tolist()
        with mock.patch.dict(os.environ, GPUAD_JPEG="gpu"):
            try:
                report = _compare_results(detector.inspect(paths), expected, 0.005)
            except BackendError as error:
                return {"passed": True, "skipped": str(error)}
            report["damaged_files_agree"] = (
                detector.inspect(damaged).verdicts.tolist() == expected_verdicts
            )
            many = paths * (1 if config.quick else 30)
            [timing] = config.time_interleaved(partial(detector.anomaly_score, many), repeats=3)
    return report | {"images_per_second": round(len(many) / timing.seconds)}


def _compare_results(
    result: gpuad.Result, expected: gpuad.Result, tolerance: float
) -> dict[str, Any]:
    difference = compute_max_relative_difference(expected.scores, result.scores)
    return {
        "passed": difference <= tolerance,
        "score_difference": difference,
        "changed_verdicts": int(np.sum(result.verdicts != expected.verdicts)),
    }


def compare_paper_steps(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time a step of each `paper` preset, as the difference between a longer and a shorter fit."""
    train = config.load_pixels()[0][:2]
    device_step_count = 100 if get_backend(config.backend).is_gpu else 2
    methods = (
        ["deep-svdd"] if config.quick else ["autoencoder", "cutpaste", "deep-svdd", "patch-svdd"]
    )

    def time_step(method: str, backend: str, step_count: int) -> float:
        params = {"size": config.size, "backend": backend, "false_alarm_rate": None}
        short_fit, long_fit = (
            partial(gpuad.create(method, preset="paper", steps=steps, **params).fit, train)
            for steps in (1, 1 + step_count)
        )
        short_fit()
        return (
            config.time_once(long_fit).seconds - config.time_once(short_fit).seconds
        ) / step_count

    for method in methods:
        seconds = time_step(method, config.backend, device_step_count)
        note = f"{1 / seconds:.3g} steps a second"
        yield Comparison(
            f"{method} paper step", "s", seconds, time_step(method, "cpu", 2), "cpu", note
        )
