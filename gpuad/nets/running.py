"""Building a network, and running it on a backend's device and arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpuad.backend import Array, Backend
from gpuad.backend.pytorch import enforce_determinism
from gpuad.batching import get_batch_slices
from gpuad.errors import BackendError, DataError, UsageError
from gpuad.nets import ARCHITECTURES
from gpuad.numerics.maps import compute_resampling_matrix
from gpuad.progress import log

# A rough size of a network's activations, which sets the batch size on a GPU.
_BYTES_PER_PIXEL = 64
_MIN_PIXEL_COUNT = 256 * 256  # Some networks enlarge small images.
_OUT_OF_MEMORY_MESSAGES = "out of memory", "can't allocate memory"


class Net(nn.Module):
    """A network that can be saved. `options` are its constructor's arguments."""

    architecture: str
    options: dict[str, Any]


def get_torch_device(backend: Backend) -> torch.device:
    """Return where networks run: the backend's GPU, or under `auto` the CPU if torch lacks CUDA."""
    if backend.torch_device != "cuda" or torch.cuda.is_available():
        return torch.device(backend.torch_device)
    problem = f"The {backend.name} backend has a GPU, but this build of torch cannot use it."
    remedy = "Install one for your CUDA driver (see pytorch.org)"
    if not backend.allow_fallback:
        raise BackendError(f"{problem} {remedy}, or use backend cpu.")
    _warn_once(f"{problem} The network runs on the CPU. {remedy}.")
    return torch.device("cpu")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@contextmanager
def seed_torch(seed: int | None) -> Iterator[None]:
    """Seed torch's initializers, and restore the caller's random state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.default_rng(seed).integers(1 << 62)))
        yield


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Raise MemoryError where torch reports a full device or host as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if not any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
            raise
        raise MemoryError(str(error).splitlines()[0]) from None


@contextmanager
def enter_inference_mode() -> Iterator[None]:
    """Turn gradients, TF32 and nondeterministic kernels off, and convert memory errors."""
    with convert_memory_errors(), torch.no_grad(), enforce_determinism():
        yield


def build_network(
    architecture: str, options: dict[str, Any], weights: dict[str, np.ndarray]
) -> Net:
    """Return the network that a model file describes. It shares the memory of `weights`."""
    try:
        module_name, class_name = ARCHITECTURES[architecture]
        with seed_torch(0):
            network: Net = getattr(import_module(f"gpuad.nets.{module_name}"), class_name)(
                **options
            )
        tensors = {
            name: torch.from_numpy(np.require(array, requirements="W"))
            for name, array in weights.items()
        }
        network.load_state_dict(tensors, assign=True)
    except (KeyError, TypeError, RuntimeError) as error:
        raise DataError(
            f"This model's {architecture} network cannot be rebuilt ({error}). Upgrade gpuad and "
            "timm, or fit again."
        ) from error
    return network


def to_tensor(array: Array, backend: Backend) -> Tensor:
    """Return an array on the networks' device, in its own dtype and if possible without a copy."""
    array = backend.to_torch_compatible(array)
    tensor = array if isinstance(array, Tensor) else torch.from_dlpack(array)  # type: ignore[attr-defined]
    return tensor.to(get_torch_device(backend))


def as_tensor(pixels: Array, backend: Backend) -> Tensor:
    """Return (n, h, w, c) pixels as an (n, c, h, w) tensor."""
    return to_tensor(pixels, backend).permute(0, 3, 1, 2)


def round_to_stride(shape: Sequence[int], stride: int, min_side: int = 1) -> tuple[int, ...]:
    """Return the nearest shape that a network with that stride accepts."""
    return tuple(max(round(side / stride) * stride, stride, min_side) for side in shape)


def resize_images(pixels: Tensor, shape: Sequence[int]) -> Tensor:
    """Resize with antialiased bicubic interpolation. uint8 stays uint8."""
    if pixels.shape[2:] == tuple(shape):
        return pixels
    if pixels.dtype == torch.uint8:  # In chunks, since a GPU resizes only floats.
        chunks = (resize_images(chunk.float(), shape) for chunk in pixels.split(16))
        return torch.cat([chunk.round().clamp(0, 255).byte() for chunk in chunks])
    if torch.onnx.is_in_onnx_export():  # Not every runtime applies Resize's antialiasing.
        row_matrix, column_matrix = (
            torch.tensor(compute_resampling_matrix(source, target, "bicubic", 1))
            for source, target in zip(pixels.shape[2:], shape, strict=True)
        )
        return row_matrix @ pixels @ column_matrix.T
    return nn.functional.interpolate(pixels, tuple(shape), mode="bicubic", antialias=True)


def normalize_images(pixels: Tensor, config: dict[str, Any]) -> Tensor:
    """Return gray or color pixels as the color input that a pretrained model expects."""
    channels = zip(
        pixels.expand(-1, 3, -1, -1).unbind(1), config["mean"], config["std"], strict=True
    )
    # Python numbers need no upload, which would wait for the device.
    normalized = [(channel - mean) / std for channel, mean, std in channels]
    return torch.stack(normalized, 3).permute(0, 3, 1, 2)


class Runner:
    """Runs a network for scoring. It takes ownership of the network, and casts its weights."""

    @convert_memory_errors()
    def __init__(self, network: nn.Module, precision: str, backend: Backend) -> None:
        self.device = get_torch_device(backend)
        if precision == "int8":
            raise UsageError("precision=int8 is for dino's own backbone. Use float32.")
        self.dtype: torch.dtype = getattr(torch, precision)
        self.network = network.eval().requires_grad_(False).to(self.device)
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                layer.to(self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
            elif hasattr(layer, "fused_attn") and self.dtype != torch.float32:
                # On a CPU in bfloat16, plain products are three times as fast as torch's attention.
                layer.fused_attn = self.device.type == "cuda"  # type: ignore[assignment]

    def __call__(self, pixels: Array, backend: Backend) -> list[Array]:
        """Return the network's outputs as float32 (n, rows, columns, d) arrays of `backend`."""
        outputs: list[Tensor] = []
        is_half = self.dtype != torch.float32
        with enter_inference_mode(), torch.autocast(self.device.type, self.dtype, is_half):
            for rows in self._get_chunk_slices(pixels.shape, backend):
                maps = self.network(as_tensor(pixels[rows, ...], backend).float() / 255)
                maps = [feature_map.permute(0, 2, 3, 1) for feature_map in maps]
                outputs = outputs or [
                    torch.empty(pixels.shape[0], *feature_map.shape[1:], device=self.device)
                    for feature_map in maps
                ]
                for output, feature_map in zip(outputs, maps, strict=True):
                    output[rows] = feature_map
        return [backend.from_torch(output) for output in outputs]

    def _get_chunk_slices(self, shape: Sequence[int], backend: Backend) -> list[slice]:
        image_count, height, width, _ = shape
        if self.device.type == "cuda":
            default_bytes = _BYTES_PER_PIXEL * max(height * width, _MIN_PIXEL_COUNT)
            image_bytes = getattr(self.network, "bytes_per_image", default_bytes)
            return backend.get_chunk_slices(image_count, image_bytes)
        # On a CPU only small images gain from a batch, and in 16 bits it would change the rounding.
        chunk_size = _MIN_PIXEL_COUNT // (height * width) if self.dtype == torch.float32 else 1
        return get_batch_slices(image_count, max(chunk_size, 1))
