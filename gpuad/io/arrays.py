"""Arrays and tensors as images: the order of their axes and of their color channels."""

from typing import Any

import numpy as np

from gpuad.backend import Array, get_array_backend_name, get_backend, is_array
from gpuad.errors import DataError

_CHANNEL_COUNTS = 1, 3, 4


def is_pixel_array(value: Any) -> bool:
    """Return whether `value` is an array of numbers, as opposed to one of paths or objects."""
    return is_array(value) and getattr(value.dtype, "kind", "") not in ("O", "U", "S")


def is_uint8(array: Array) -> bool:
    """Return whether an array of any backend holds bytes."""
    return bool(array.dtype == _get_namespace(array).uint8)


def as_image(array: Any, bgr: bool) -> Array:
    """Return one image with its channels, if any, last and in RGB order."""
    array = _convert_tensor(array)
    if array.ndim != 3:
        return array
    if array.shape[0] in _CHANNEL_COUNTS and array.shape[2] > 4:
        array = _get_namespace(array).permute_dims(array, (1, 2, 0))
    return _to_rgb(array, bgr)


def as_batch(array: Any, bgr: bool, source_channels: int | None) -> Array:
    """Return one or more images as (n, h, w, c), in RGB order.

    Args:
        array: An array or a torch tensor.
        bgr: Whether its channels are in BGR order.
        source_channels: The channel count of a fitted model's images, 0 if the model does not know
            it, or None before a fit. Only a model or a torch tensor allows channels first.
    """
    allows_channels_first = _is_tensor(array) or source_channels is not None
    array = _convert_tensor(array)
    if array.ndim == 3 and array.shape[0] == 3 and array.shape[2] > 4 and source_channels != 1:
        if not allows_channels_first or source_channels == 0:
            raise DataError(
                f"An array of shape {tuple(array.shape)} may be one colour image or three grey "
                "ones. Give (height, width, 3) for one, or (3, height, width, 1) for three."
            )
        array = array[None, ...]
    elif array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS):
        array = array[None, ...]
    if array.ndim == 3:
        array = array[..., None]
    has_channels_first = (
        array.ndim == 4 and array.shape[1] in _CHANNEL_COUNTS and array.shape[3] > 4
    )
    if allows_channels_first and has_channels_first:
        array = _get_namespace(array).permute_dims(array, (0, 2, 3, 1))
    if array.ndim != 4 or array.shape[3] > 4 or 0 in array.shape[1:]:
        raise DataError(
            f"An array of shape {tuple(array.shape)} holds no images. Give (n, height, width) or "
            "(n, height, width, channels), with the channels last."
        )
    return _to_rgb(array, bgr)


def _is_tensor(array: Any) -> bool:
    return get_array_backend_name(array) == "torch"


def _convert_tensor(array: Any) -> Array:
    """Return a torch tensor as a NumPy array, unless it holds bytes on a GPU."""
    if not _is_tensor(array) or (array.is_cuda and is_uint8(array)):
        return array
    tensor = array.detach().cpu()
    return np.asarray(tensor.float() if tensor.is_floating_point() else tensor)


def _get_namespace(array: Array) -> Any:
    return get_backend(get_array_backend_name(array)).xp


def _to_rgb(array: Array, bgr: bool) -> Array:
    if bgr and array.shape[-1] in (3, 4):
        return _get_namespace(array).flip(array[..., :3], axis=-1)
    return array
