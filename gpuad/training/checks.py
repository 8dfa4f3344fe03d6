"""Refusing a fit that cannot succeed, before the work."""

from gpuad.backend import Backend
from gpuad.errors import DataError
from gpuad.interfaces import ModelSpec
from gpuad.io.sources import ImageSource
from gpuad.io.training_images import estimate_pixels
from gpuad.memory import check_available_memory
from gpuad.preprocessing.config import PreprocessingConfig


def describe_fit(method: str, shape: tuple[int, ...]) -> str:
    """Return the subject of an error message about a fit on (n, h, w, c) pixels."""
    return f"Fitting {method} on {shape[0]} images of {shape[1]} x {shape[2]}"


def check_memory(
    method: str, spec: ModelSpec, source: ImageSource, config: PreprocessingConfig, backend: Backend
) -> None:
    """Raise if the host's memory cannot hold the fit, judging by the first image."""
    estimate = estimate_pixels(source, config)
    if estimate is None:
        return
    shape, pixel_bytes = estimate
    required_bytes = 0.0
    if not backend.is_gpu:
        required_bytes += sum(
            branch.scorer.estimate_working_bytes(shape) for branch in spec.branches
        )
        required_bytes += spec.extractor.estimate_working_bytes(shape) if spec.extractor else 0
    remedy = "Set a smaller size."
    if source.array is None and not spec.supports_lazy_pixels:
        required_bytes += pixel_bytes
        remedy = "Set a smaller size or grayscale=true, or give fewer images."
    check_available_memory(describe_fit(method, shape), required_bytes, remedy)


def check_data(spec: ModelSpec, shape: tuple[int, ...]) -> None:
    """Raise if training pixels of shape (n, h, w, c) cannot support `spec`."""
    if shape[0] < spec.min_image_count:
        raise DataError(
            f"This method needs {spec.min_image_count} or more good images; got {shape[0]}. "
            "Give photos of good parts."
        )
    for branch in spec.branches:
        branch.scorer.check_shape(shape)
