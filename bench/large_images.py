"""Recall, localization, time and memory for small synthetic blobs on large images.

    python -m bench.large_images data/real/fryum [--megapixels 12] [--set smallest_defect=16]

The category's normal images are upscaled, given sensor noise and saved as JPEG. With
`--megapixels 0` they keep their size and get no noise.
"""

import resource
import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import gpuad
from bench.harness import parse_params, time_call
from gpuad.datasets.layouts import find_categories
from gpuad.verdicts import Verdict


def read_upscaled_image(path: Path, megapixels: float, rng: np.random.Generator) -> np.ndarray:
    """Return (h, w, 3) uint8 pixels, resized and with noise unless `megapixels` is 0."""
    with Image.open(path) as image:
        if not megapixels:
            return np.asarray(image.convert("RGB"))
        scale = (1e6 * megapixels / (image.width * image.height)) ** 0.5
        size = round(scale * image.width), round(scale * image.height)
        pixels = np.asarray(image.convert("RGB").resize(size, Image.Resampling.BILINEAR))
    return pixels.clip(3, 252) - 3 + rng.integers(0, 7, (*pixels.shape[:2], 1), np.uint8)


def add_blob(
    pixels: np.ndarray, diameter: int, contrast: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of `pixels` with a disk at a random position, and the disk's (x, y) center.

    The disk is `contrast` gray levels darker than its background, or brighter if that is dark.
    """
    output = pixels.copy()
    y, x = rng.integers(0, np.subtract(pixels.shape[:2], diameter))
    offsets = np.indices((diameter, diameter)) - (diameter - 1) / 2
    mask = np.hypot(*offsets) <= diameter / 2
    window = output[y : y + diameter, x : x + diameter]
    sign = 1.0 if window.mean() < 128 else -1.0
    window[mask] = (window[mask] + sign * contrast).clip(0, 255)
    return output, np.array([x, y]) + diameter // 2


def is_inside_any_box(point: np.ndarray, defects: list[gpuad.Defect]) -> bool:
    """Return whether the (x, y) point lies in the bounding box of one of `defects`."""
    boxes = np.array([defect.box for defect in defects]).reshape(-1, 4)
    top_left = boxes[:, :2]
    bottom_right = top_left + boxes[:, 2:]
    is_inside = ((top_left <= point) & (point < bottom_right)).all(axis=1)
    return bool(is_inside.any())


def write_dataset(output_directory: Path, arguments: Namespace) -> dict[int, list[np.ndarray]]:
    """Write the subdirectories "train", "test", and one named after each blob diameter.

    Returns:
        For each diameter, the blobs' (x, y) centers in file order.
    """

    def save_image(pixels: np.ndarray, subdirectory: str, index: int) -> None:
        directory = output_directory / subdirectory
        directory.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index:04}.jpg", quality=92)

    rng = np.random.default_rng(0)
    paths = rng.permutation(find_categories(arguments.category)[0].train)
    centers: dict[int, list[np.ndarray]] = {diameter: [] for diameter in arguments.spot}
    for index, path in enumerate(paths[: arguments.train + arguments.test]):
        pixels = read_upscaled_image(path, arguments.megapixels, rng)
        if index < arguments.train:
            save_image(pixels, "train", index)
            continue
        save_image(pixels, "test", index)
        for diameter in arguments.spot:
            anomalous_pixels, center = add_blob(pixels, diameter, arguments.contrast, rng)
            centers[diameter].append(center)
            save_image(anomalous_pixels, str(diameter), index)
    return centers


def main(argv: list[str] | None = None) -> None:
    """Print the fit time, the false alarm rate, each diameter's recall, and the peak memory."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("category")
    parser.add_argument("--method", default="dino")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--megapixels", type=float, default=12)
    parser.add_argument("--spot", type=int, nargs="+", default=[16], help="diameters in pixels")
    parser.add_argument("--contrast", type=float, default=120)
    parser.add_argument("--train", type=int, default=32)
    parser.add_argument("--test", type=int, default=20)
    arguments = parser.parse_args(argv)
    params = parse_params(arguments.set)
    with TemporaryDirectory() as root:
        centers_by_diameter = write_dataset(Path(root), arguments)

        start = time.perf_counter()
        detector = gpuad.create(arguments.method, **params).fit(Path(root, "train"))
        print(f"Fit: {time.perf_counter() - start:.0f} s. {detector.describe()}")

        result = detector.inspect(Path(root, "test"), maps=False)
        false_alarm_rate = np.mean(result.verdicts == Verdict.FAIL)
        print(f"False alarms: {false_alarm_rate:.0%}, of a stated {detector.false_alarm_rate_:.1%}")

        for diameter, centers in centers_by_diameter.items():
            directory = Path(root, str(diameter))
            seconds, result = time_call(partial(detector.inspect, directory, maps=False))
            recall = np.mean(result.verdicts == Verdict.FAIL)
            localization_rate = np.mean(list(map(is_inside_any_box, centers, result.defects)))
            print(
                f"{diameter} px: {recall:.0%} caught, {localization_rate:.0%} boxed, "
                f"{seconds / len(result):.2f} s a photo"
            )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    main()
