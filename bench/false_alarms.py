"""The measured against the expected false alarm rate, on random splits of normal images.

    python -m bench.false_alarms data/mvtec data/real [--only NAME...]

Scorers run on `patch-pca`'s features at 128 px. With "twice", each training image is duplicated,
and every frame gets independent noise. Categories with fewer than 200 normal images are skipped.
"""

from argparse import ArgumentParser
from itertools import product
from typing import Any

import numpy as np

import gpuad
from bench.harness import iter_categories
from gpuad.detectors.patches import SCORER
from gpuad.io.sources import ImageSource
from gpuad.io.training_images import read_training_images
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.verdicts import Verdict

_TARGET_FALSE_ALARM_RATE = 0.1
_MIN_IMAGE_COUNT = 200
_MAX_TEST_COUNT = 100
_METHODS = "pca", "ocsvm", "patch-pca"
_SCORERS = [name for name in SCORER.choices if name != "auto"]


def _create_detector(name: str, size: tuple[int, ...]) -> gpuad.Detector:
    """Return the method called `name`, or else `patch-pca` with only the scorer called `name`."""
    params: dict[str, Any] = {"size": size, "false_alarm_rate": _TARGET_FALSE_ALARM_RATE}
    if name in _METHODS:
        return gpuad.create(name, **params)
    if name in ("neighbours", "density"):
        params["bank_size"] = 3000
    return gpuad.create("patch-pca", scorer=name, blend=False, **params)


def _add_noise(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = 2 * rng.standard_normal(images.shape, np.float32)
    return (images + noise).clip(0, 255).round().astype(np.uint8)


def measure_rates(
    name: str, normal_images: np.ndarray, train_count: int, duplicate: bool, seed: int
) -> tuple[float, float]:
    """Return the measured and the expected false alarm rate on one random split.

    Args:
        name: A method, or a scorer of `patch-pca`.
        normal_images: uint8 pixels, shape (n, h, w, c).
        train_count: The number of training images. Up to 100 of the others are scored.
        duplicate: Whether each training image appears twice, and all images get noise.
        seed: The seed of the split and of the noise.
    """
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(normal_images)
    train = shuffled[:train_count]
    test = shuffled[train_count : train_count + _MAX_TEST_COUNT]
    if duplicate:
        train = _add_noise(train.repeat(2, axis=0), rng)
        test = _add_noise(test, rng)
    detector = _create_detector(name, normal_images.shape[1:3]).fit(train)
    is_rejected = detector.inspect(test, maps=False).verdicts == Verdict.FAIL
    return is_rejected.mean(), detector.false_alarm_rate_


def main(argv: list[str] | None = None) -> None:
    """Print a Markdown table with a row for each method and scorer."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+")
    parser.add_argument("--only", nargs="+", default=[*_METHODS, *_SCORERS])
    parser.add_argument("--splits", type=int, default=2)
    arguments = parser.parse_args(argv)
    datasets = [
        read_training_images(ImageSource.from_items(category.train), PreprocessingConfig(128))
        for category in iter_categories(arguments.roots)
        if len(category.train) >= _MIN_IMAGE_COUNT
    ]
    print("| | 30 images | 30, twice | 150 images | 150, twice |\n|---|---|---|---|---|")
    for name in arguments.only:
        cells = []
        for train_count, duplicate in product((30, 150), (False, True)):
            trials = [
                measure_rates(name, dataset.pixels, train_count, duplicate, seed)
                for dataset in datasets
                for seed in range(arguments.splits)
            ]
            measured_rate, expected_rate = np.mean(trials, axis=0)
            cells.append(f"{measured_rate:.1%} of {expected_rate:.1%}")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
