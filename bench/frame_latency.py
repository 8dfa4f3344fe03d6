"""Latency per frame: an ONNX export against gpuad, and single frames against a batch.

    python -m bench.frame_latency MODEL IMAGES

Every runtime starts from decoded frames in memory, and computes the score, the verdict and the
anomaly map.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

import gpuad
from bench.harness import time_call
from gpuad.io.discovery import require_images

_MAX_FRAME_COUNT = 16


def measure_latency(score_frames: Callable[[], list]) -> tuple[float, np.ndarray]:
    """Return the minimum over three calls in ms per frame, and the last call's scores."""
    latencies = []
    for _ in range(3):
        seconds, scores = time_call(score_frames)
        latencies.append(1000 * seconds / len(scores))
    return min(latencies), np.array(scores, float)


def _compile_with_openvino(onnx_path: Path) -> Any:
    sys.modules["openvino.tools.ovc"] = None  # Importing this module would send telemetry.
    import openvino

    return openvino.Core().compile_model(onnx_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def main(argv: list[str] | None = None) -> None:
    """Print each runtime's latency, and its largest relative score difference from a batch."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args(argv)
    detector = gpuad.load(arguments.model)
    paths = require_images(arguments.images)
    step = max(len(paths) // _MAX_FRAME_COUNT, 1)
    paths = paths[::step][:_MAX_FRAME_COUNT]
    frames = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    runtimes = {
        "gpuad, a batch": lambda: list(detector.inspect(frames).scores),
        "gpuad, frame by frame": lambda: [detector.inspect(frame).scores[0] for frame in frames],
    }
    with TemporaryDirectory() as directory:
        onnx_path = Path(directory, "model.onnx")
        export_seconds = time_call(partial(gpuad.export, detector, onnx_path, frames[:1])).seconds
        print(f"Export: {export_seconds:.0f} s, {onnx_path.stat().st_size / 1e6:.0f} MB")
        session = onnxruntime.InferenceSession(onnx_path)
        runtimes["ONNX Runtime"] = lambda: [
            session.run(None, {"image": frame})[0] for frame in frames
        ]
        if find_spec("openvino"):
            compiled_model = _compile_with_openvino(onnx_path)
            runtimes["OpenVINO"] = lambda: [compiled_model(frame)[0].copy() for frame in frames]
        results = {name: measure_latency(score_frames) for name, score_frames in runtimes.items()}

    batch_latency, expected_scores = results["gpuad, a batch"]
    for name, (latency, scores) in results.items():
        ratio = latency / batch_latency
        max_difference = np.abs(scores / expected_scores - 1).max()
        print(f"{name}: {latency:.1f} ms, {ratio:.2f}x; scores within {max_difference:.3%}")


if __name__ == "__main__":
    main()
