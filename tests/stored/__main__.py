"""Store a small model and its results for each name given, as fixtures of the current file format.

Usage: `python -m tests.stored NAME...`, where NAME is a method, "taught" or "patch-svdd-stages".
An existing fixture is never overwritten.
"""

import json
import sys
from pathlib import Path

import numpy as np

from gpuad.storage.model_files import FORMAT_VERSION
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector, create_timm_weights

STORED_DIRECTORY = Path(__file__).parent


def fit_detector(name):
    samples = create_sample_arrays()
    if name == "taught":  # This covers the serializable kinds that no default model has.
        detector = create_small_detector("patch-pca", roi=np.tri(32, k=20), smallest_defect=4)
        return detector.fit(samples.train[:12], defects=samples.test[-2:])
    if name == "patch-svdd-stages":
        weights = create_timm_weights("test_resnet")
        detector = create_small_detector(
            "patch-svdd", pretrained=True, backbone="test_resnet", weights=weights
        )
        return detector.fit(samples.train)
    return create_small_detector(name).fit(samples.train)


def write_fixture(name, output_directory):
    detector = fit_detector(name)
    result = detector.inspect(STORED_DIRECTORY / "images")
    expected = {key: getattr(result, key).tolist() for key in ("scores", "calibrated", "verdicts")}
    output_directory.mkdir(exist_ok=True)
    with (output_directory / f"{name}.json").open("x") as file:
        json.dump(expected, file, indent=1)
    detector.save(output_directory / f"{name}.gpuad")


if __name__ == "__main__":
    for fixture_name in sys.argv[1:]:
        write_fixture(fixture_name, STORED_DIRECTORY / f"format-{FORMAT_VERSION}")
