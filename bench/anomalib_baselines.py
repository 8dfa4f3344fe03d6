"""gpuad against anomalib 2.7, which runs in the interpreter that `--anomalib PYTHON` names.

Both libraries start from decoded arrays at their own default size. gpuad's fit includes loading its
weights and calibrating its threshold, and its scoring includes the anomaly maps.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

import gpuad
from bench.commands import measure_process_megabytes, run_python
from bench.harness import BenchmarkConfig, Comparison
from gpuad.datasets.masks import read_masks
from gpuad.io.prefetch import prefetch_map
from gpuad.metrics.image import compute_auroc
from gpuad.metrics.pixel import MaskRegions, PixelMetricAccumulator, count_pixels

_WINCLIP_IMAGE_COUNT = 4
_WINCLIP_TOLERANCE = 1e-4


def run_anomalib(config: BenchmarkConfig, task: str, **inputs: Any) -> dict[str, Any]:
    """Run a task of `anomalib_worker.py` on `inputs`, and return its measurements and arrays."""
    with TemporaryDirectory() as directory:
        np.savez(Path(directory, "in.npz"), **inputs)
        stdout = run_python(
            "bench/anomalib_worker.py", task, directory, python=config.anomalib_python
        )
        measurements = json.loads(stdout.splitlines()[-1])
        return measurements | dict(np.load(Path(directory, "out.npz")))


def compare_padim(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Compare `patch-pca` with PaDiM in fit time, scoring time and peak memory."""
    return _compare_detectors(config, "padim", "patch-pca", [{}])


def compare_patchcore(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Compare `dino`, also in int8, with PatchCore in fit time, scoring time and peak memory."""
    return _compare_detectors(config, "patchcore", "dino", [{}, {"precision": "int8"}])


def _compare_detectors(
    config: BenchmarkConfig, baseline_name: str, method: str, variants: list[dict[str, str]]
) -> Iterator[Comparison]:
    train, test = config.load_pixels(256)
    baseline = run_anomalib(config, baseline_name, train=train, test=test)
    is_anomalous = config.category.defective
    for params in variants:
        detector = gpuad.create(method, backend=config.backend, **params)
        train, test = config.load_pixels(detector.size)
        detector.fit(train[:1])  # A warm-up, as anomalib has.
        fit_seconds = config.time_once(partial(detector.fit, train)).seconds
        score_seconds, result = config.time_once(partial(detector.inspect, test))

        name = " ".join([method, *params.values()])
        note = "its coreset is extrapolated" if baseline_name == "patchcore" else ""
        yield Comparison(
            f"{name} fit", "s", fit_seconds, baseline["fit_seconds"], baseline_name, note
        )

        note = f"AUROC {compute_auroc(is_anomalous, result.scores):.4f}"
        if baseline_name == "padim":
            note += f" against {compute_auroc(is_anomalous, baseline['scores']):.4f}"
        gpuad_ms = 1e3 * score_seconds / len(test)
        baseline_ms = 1e3 * baseline["seconds_per_image"]
        yield Comparison(f"{name} score", "ms", gpuad_ms, baseline_ms, baseline_name, note)

    command = ["-m", "gpuad", "evaluate", config.category.directory.absolute()]
    command += ["--method", method, "--backend", config.backend]
    megabytes = measure_process_megabytes(*command)
    yield Comparison(f"{method} peak memory", "MB", megabytes, baseline["megabytes"], baseline_name)


def compare_pixel_metrics(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time the pixel metrics on `patch-pca`'s anomaly maps, with the masks resized to match."""
    category = config.category
    detector = gpuad.create("patch-pca", backend=config.backend).fit(category.train)
    maps = detector.inspect(category.test).maps
    maps /= maps.max()  # anomalib's metrics apply a sigmoid to values above 1, which creates ties.
    masks = np.zeros(maps.shape, bool)
    for mask, regions in zip(masks, read_masks(category), strict=True):
        full_size_mask = np.zeros(regions.shape, bool)
        full_size_mask.flat[regions.pixels] = True
        mask[...] = Image.fromarray(full_size_mask).resize(mask.shape[::-1])

    def count_image_pixels(index: int) -> Any:
        return count_pixels(maps[index], MaskRegions.from_mask(masks[index]))

    def run_gpuad() -> dict[str, float]:
        accumulator = PixelMetricAccumulator()
        for counts in prefetch_map(count_image_pixels, range(len(maps)), 8):
            accumulator.add(counts)
        return accumulator.compute_metrics()

    [(seconds, metrics)] = config.time_interleaved(run_gpuad)
    baseline = run_anomalib(config, "pixel_metrics", maps=maps, masks=masks)
    note = ", ".join(
        f"{name} off by {abs(value - baseline['metrics'][name]):.0e}"
        for name, value in metrics.items()
    )
    yield Comparison("pixel metrics", "s", seconds, baseline["seconds"], "anomalib", note)


def compare_winclip(config: BenchmarkConfig) -> Iterator[Comparison]:
    """Time WinCLIP with the same weights and prototypes, on one reference and four test images.

    Raises:
        AssertionError: The window embeddings or the anomaly maps differ from anomalib's.
    """
    import torch

    from gpuad.nets.clip import load_clip

    train, test = config.load_pixels("240x240")
    images = test[:_WINCLIP_IMAGE_COUNT]
    detector = gpuad.create(
        "winclip", precision="float32", object_name=config.category.name, backend=config.backend
    )
    outputs = {}
    outputs["one_shot_maps"] = detector.fit(train[:1]).inspect(images).maps
    outputs["zero_shot_maps"] = detector.fit().inspect(images).maps
    outputs["window_embeddings"] = _extract_window_embeddings(detector, images)

    extractor = detector.model_.extractor
    with TemporaryDirectory() as directory:
        # anomalib's older open_clip resolves the pretrained tag to another location.
        weights_path = f"{directory}/clip.pt"
        torch.save(load_clip(detector.model, extractor.weights).state_dict(), weights_path)
        baseline = run_anomalib(
            config,
            "winclip",
            weights=weights_path,
            prototypes=detector.predictor.context.backend.to_numpy(extractor.prototypes),
            images=np.vstack([train[:1], images]),
        )
    errors = {name: np.abs(values - baseline[name]).max() for name, values in outputs.items()}
    if max(errors.values()) > _WINCLIP_TOLERANCE:
        raise AssertionError(
            f"WinCLIP's outputs differ from anomalib's by more than {_WINCLIP_TOLERANCE}: {errors}"
        )

    note = f"maps off by {max(errors.values()):.0e}"
    for precision, crops in ("float32", False), ("float32", True), ("auto", True):
        detector.set_params(precision=precision, crops=crops).fit()
        [timing] = config.time_interleaved(partial(detector.inspect, images), repeats=1)
        case = f"winclip score, {precision}"
        if crops:
            case += ", with crops"
        gpuad_seconds = timing.seconds / len(images)
        yield Comparison(case, "s", gpuad_seconds, baseline["seconds_per_image"], "anomalib", note)


def _extract_window_embeddings(detector: gpuad.Detector, images: np.ndarray) -> np.ndarray:
    """Return the small windows' embeddings and then the large windows', shape (n, windows, d)."""
    context = detector.predictor.context
    features = detector.model_.extractor.extract(images, context)
    embeddings = []
    for name in "small_windows", "large_windows":
        values = context.backend.to_numpy(features[name].values)
        embeddings.append(values.reshape(len(images), -1, values.shape[3]))
    return np.concatenate(embeddings, axis=1)
