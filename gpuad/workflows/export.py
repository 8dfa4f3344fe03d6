"""Export of a model to one ONNX file, from raw frame to verdict, verified against the model."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from gpuad import __version__
from gpuad.backend import Array, Backend
from gpuad.backend.cpu import get_core_count
from gpuad.detectors.base import Detector
from gpuad.detectors.loading import load
from gpuad.errors import DataError, SolverError, UsageError
from gpuad.inference.forward import forward
from gpuad.inference.model import Model
from gpuad.interfaces import ExecutionContext, Shape
from gpuad.io.items import ImageItem, read_source_shape
from gpuad.io.sources import Images, resolve_images
from gpuad.postprocessing.result import Result
from gpuad.preprocessing.config import parse_fixed_shape
from gpuad.preprocessing.invalid_pixels import MAX_VALID_MAGNITUDE
from gpuad.quality.statistics import compute_exposure_and_sharpness
from gpuad.storage.model_files import copy_to_backend
from gpuad.storage.outputs import PathLike, check_outputs, write_atomically
from gpuad.verdicts import Verdict
from gpuad.workflows.export_frames import (
    FrameFormat,
    generate_synthetic_frames,
    infer_frame_format,
    read_frames,
)

_RELATIVE_TOLERANCE = 0.02
_MAX_VERIFICATION_IMAGES = 32


class Agreement(NamedTuple):
    """The result of verifying an exported file against its model.

    Attributes:
        shape: The `(height, width)` in pixels of the frames that the file accepts.
        images: The number of frames that were compared.
        difference: The maximum relative difference of a score or an anomaly map over those frames,
            as a fraction in [0, 0.02].
        dtype: The frames' NumPy dtype: "uint8", "uint16" or "float32".
        channels: The frames' channel count: 3 for RGB, or 1.
    """

    shape: Shape
    images: int
    difference: float
    dtype: str = "uint8"
    channels: int = 3


def export(
    model: Detector | PathLike,
    path: PathLike,
    images: Images | None = None,
    *,
    shape: Shape | str | None = None,
) -> Agreement:
    """Write an ONNX file that includes the preprocessing, the model and the threshold.

    The file's input is "image", of shape (height, width, channels), in the dtype of `images` or
    else of the training images: uint8 RGB, or uint16 or float32 with 1 or 3 channels. Its outputs
    are "score" (float32 scalar), "failed" (bool scalar) and, if the method has anomaly maps, "map"
    (float32, shape (h, w), the model's input size). It is written only if it agrees with the model
    within 2%.

    Args:
        model: A fitted detector, or the path of a model file.
        path: Path of the ONNX file to write.
        images: Images to verify the file on, in any form that `Detector.fit` accepts. At most 32,
            evenly spaced, are used. The default, None, uses synthetic frames.
        shape: The frame size in pixels, as `(height, width)` or a string such as "1080x1920". The
            default, None, is the size of the first of `images`, or else of the training images.

    Returns:
        The frame format and the measured difference from the model.

    Raises:
        UsageError: If the model is "winclip", is in int8, uses `min_area` or has no threshold; or
            if the frame size is invalid, unknown or incompatible with the model.
        DataError: If a verification image cannot be decoded or scored.
        SolverError: If a score or a map differs by more than 2%, or a verdict differs although its
            score is outside that margin. An existing file at `path` is left unchanged.
    """
    detector = model if isinstance(model, Detector) else load(model)
    _check_exportable(detector)
    items: list[ImageItem] = []
    if images is not None:
        items = list(resolve_images(images, bgr=detector.channel_order == "bgr").items)
    check_outputs((path, "ONNX file"), inputs=[model, *items])
    if len(items) > _MAX_VERIFICATION_IMAGES:
        stride = math.ceil(len(items) / _MAX_VERIFICATION_IMAGES)
        items = items[::stride]

    frame_shape = _resolve_frame_shape(detector.model_, items, shape)
    frame_format = infer_frame_format(detector.model_.preprocessor, items, frame_shape)
    if items:
        frames = read_frames(detector.model_.preprocessor, items, frame_format)
    else:
        frames = generate_synthetic_frames(detector.model_, frame_format)
    onnx_bytes = _trace_to_onnx(detector, frame_format)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(onnx_bytes)
        differences = _measure_differences(onnx_bytes, detector, frames)
        max_difference = max(differences)
        if max_difference > _RELATIVE_TOLERANCE:
            raise SolverError(
                f"The exported {detector.method} model differs from the original by "
                f"{max_difference:.1%} (tolerance {_RELATIVE_TOLERANCE:.0%}), so {path} was not "
                "written. If the model uses another precision, fit it with precision=float32."
            )
    return Agreement(
        frame_shape, len(differences), max_difference, frame_format.dtype, frame_format.channels
    )


def _check_exportable(detector: Detector) -> None:
    if detector.method == "winclip":
        raise UsageError("winclip cannot be exported. Use any other method, such as dino.")
    if detector.model_.precision == "int8":
        raise UsageError(
            "An int8 model cannot be exported, since its rounding differs between runtimes by "
            f"more than {_RELATIVE_TOLERANCE:.0%}. Fit it with precision=float32."
        )
    if detector.min_area and detector.has_maps:
        raise UsageError(
            "min_area cannot be exported, since ONNX has no connected components operator. Set "
            "min_area=0, and measure the region areas in the file's map output."
        )
    if detector.threshold_ is None:
        raise UsageError(f"This model cannot be exported. {detector.describe_threshold()}")


def _resolve_frame_shape(
    model: Model, items: list[ImageItem], requested_shape: Shape | str | None
) -> Shape:
    """Return `requested_shape`, else the first readable item's shape, else the training images'."""
    shape: Shape | None
    if requested_shape is None:
        item_shapes = filter(None, map(read_source_shape, items))
        shape = next(item_shapes, model.preprocessor.source_shape)
        if shape is None:
            raise UsageError("This model does not store a frame size. Pass images, or set shape.")
    else:
        shape = parse_fixed_shape(requested_shape)
        if shape is None:
            raise UsageError(
                f"shape must be height x width, such as 1080x1920; got {requested_shape!r}."
            )
    try:
        model.preprocessor.check_shape(shape)
    except DataError as error:
        raise UsageError(f"The frame shape is incompatible with this model: {error}.") from error
    return shape


def _trace_to_onnx(detector: Detector, frame_format: FrameFormat) -> bytes:
    """Trace the inference on one frame, and return the serialized ONNX model."""
    from gpuad.backend import tracing

    backend = tracing.TracingBackend()
    xp = backend.xp
    predictor = detector.predictor
    inference_model = replace(predictor.model, normal_samples=None, defect_samples=None)
    model: Model = copy_to_backend(inference_model, backend)

    image = tracing.create_input((*frame_format.shape, frame_format.channels), frame_format.dtype)
    context = ExecutionContext(backend, model.precision)
    with tracing.disable_matmul_guard():
        pixels, has_invalid_pixels = _trace_preprocessing(
            image[None, ...], frame_format, model, backend
        )
        scores, anomaly_maps = forward(model, pixels, detector.has_maps, context)
    scores = xp.astype(scores, xp.float32)
    exposure_and_sharpness, _, _ = compute_exposure_and_sharpness(pixels, backend)
    failures = predictor.postprocessor.find_failures(scores, exposure_and_sharpness, backend)
    if has_invalid_pixels is not None:
        failures = xp.logical_or(failures, has_invalid_pixels)

    outputs = {"score": scores[0], "failed": failures[0]}
    if anomaly_maps is not None:
        outputs["map"] = anomaly_maps[0, ...]
    metadata = {
        "method": detector.method,
        "gpuad": __version__,
        "threshold": repr(predictor.threshold),
        "map_box": json.dumps(model.preprocessor.get_transform(frame_format.shape).box),
    }
    return tracing.build_model(image, outputs, metadata)


def _trace_preprocessing(
    frames: Array, frame_format: FrameFormat, model: Model, backend: Backend
) -> tuple[Array, Array | None]:
    """Return the float32 input pixels, and whether the model rejects the frame for a NaN pixel.

    The latter is None if that cannot happen.
    """
    xp = backend.xp
    preprocessor = model.preprocessor
    if frame_format.dtype == "uint8":
        return xp.astype(preprocessor.transform_frames(frames, backend), xp.float32), None
    frames = xp.astype(frames, xp.float32)
    has_invalid_pixels = None
    if frame_format.dtype == "float32" and not preprocessor.invalid_pixels:
        # A NaN score would not exceed the threshold, and so would pass.
        is_finite = xp.abs(frames) < MAX_VALID_MAGNITUDE
        has_invalid_pixels = xp.min(xp.astype(is_finite, xp.float32), axis=(1, 2, 3)) < 1
        frames = xp.where(is_finite, frames, 0.0)
    pixels = preprocessor.transform_high_depth_frames(
        frames, frame_format.dtype, frame_format.white_level, backend
    )
    return pixels, has_invalid_pixels


def _measure_differences(
    onnx_bytes: bytes, detector: Detector, frames: Iterator[np.ndarray]
) -> list[float]:
    """Return the relative difference between the ONNX model and `detector` on each frame."""
    from gpuad.features.onnx_runtime import OnnxModel

    onnx_model = OnnxModel(onnx_bytes, {}, optimize=True)
    threshold = detector.threshold_ or 0.0
    differences = []
    for frame in frames:
        expected = detector.inspect([_to_model_input(frame, detector)])
        if error := expected.errors[0]:
            raise DataError(f"The model cannot score a verification frame: {error}")
        outputs = onnx_model.run({"image": frame}, get_core_count())
        differences.append(_compute_relative_difference(outputs, expected, threshold))
    return differences


def _to_model_input(frame: np.ndarray, detector: Detector) -> Image.Image | np.ndarray:
    """Return an RGB or gray frame in the form that `detector` scores like its source file."""
    if frame.dtype != np.uint8:
        return frame[..., ::-1] if detector.channel_order == "bgr" else frame
    image = Image.fromarray(frame)
    return image.convert("L") if detector.model_.preprocessor.channels == 1 else image


def _compute_relative_difference(
    outputs: list[np.ndarray], expected: Result, threshold: float
) -> float:
    """Return the larger of one frame's score and map differences, as a fraction.

    A NaN counts as 1.0, as does a different verdict unless the score is within the tolerance of
    `threshold`.
    """
    score, is_rejected, *anomaly_maps = outputs
    expected_score = expected.scores[0]
    score_scale = max(abs(expected_score), abs(threshold)) or 1.0
    differences = [abs(score - expected_score) / score_scale]
    if expected.maps is not None:
        map_scale = np.abs(expected.maps).max() or 1
        differences.append(np.abs(anomaly_maps[0] - expected.maps[0]).mean() / map_scale)

    is_outside_margin = abs(expected_score - threshold) > _RELATIVE_TOLERANCE * score_scale
    must_match_verdict = bool(expected.quality_errors[0]) or is_outside_margin
    if must_match_verdict and is_rejected != (expected.verdicts[0] == Verdict.FAIL):
        differences.append(1.0)
    return float(np.nan_to_num(np.max(differences), nan=1.0))
