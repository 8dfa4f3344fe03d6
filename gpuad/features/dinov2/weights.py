"""Loading of the pinned DINOv2-S weights without torch, under timm's state_dict keys."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from gpuad.errors import BackendError, UsageError
from gpuad.hub import describe_load_error
from gpuad.progress import log

MODEL_NAME = "vit_small_patch14_dinov2.lvd142m"
DEFAULT_LAYERS = (7, 8, 9)
_BLOCK_COUNT = 12
_EMBEDDING_DIMENSION = 384
_NUMPY_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}

_HUB_FILE = {
    "repo_id": f"timm/{MODEL_NAME}",
    "filename": "model.safetensors",
    "revision": "4610ca143709d58a633b6397a74412c2c3842454",
}
_EXPECTED_SHA256 = "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"
_CONNECT_TIMEOUT_SECONDS = 10


def read_weights(
    path: str | None, layers: Sequence[int], grid_shape: Sequence[int]
) -> dict[str, np.ndarray]:
    """Read the weights that are needed to compute `layers`.

    Args:
        path: A safetensors file, or None to use the Hugging Face cache, downloading if needed.
        layers: Transformer block indices, ascending. Later blocks are omitted.
        grid_shape: The (rows, columns) of patches to resize the position embedding to.

    Returns:
        float32 arrays by state_dict key, with the prefix "model.".

    Raises:
        UsageError: If a layer is out of range, or `path` is not a file of these weights.
        BackendError: If the download fails, or the cached file has the wrong checksum.
    """
    last_layer = layers[-1]
    if last_layer >= _BLOCK_COUNT:
        raise UsageError(
            f"layers must be from 0 to {_BLOCK_COUNT - 1} for {MODEL_NAME}; got {layers}."
        )
    if path and not Path(path).is_file():
        raise UsageError(f"weights: {path} is not a file. Check the path.")
    try:
        tensors = _load_tensors(path or _download_weights())
        class_embedding, patch_embeddings = np.split(
            tensors["pos_embed"][0].astype(np.float32), [1]
        )
        if tensors[f"blocks.{last_layer}.ls2.gamma"].shape != (_EMBEDDING_DIMENSION,):
            raise ValueError(f"its embedding dimension is not {_EMBEDDING_DIMENSION}")
        grid_size = round(len(patch_embeddings) ** 0.5)
        channels = patch_embeddings.T.reshape(_EMBEDDING_DIMENSION, grid_size, grid_size)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UsageError(
            f"weights: {path} does not hold {MODEL_NAME} ({error}). Use model.safetensors from "
            f"huggingface.co/timm/{MODEL_NAME}."
        ) from error
    resized_channels = np.stack([_resize_channel(channel, grid_shape) for channel in channels])
    resized_embeddings = resized_channels.reshape(_EMBEDDING_DIMENSION, -1).T
    block_prefixes = [f"blocks.{index}." for index in range(last_layer + 1)]
    prefixes = ("cls_token", "patch_embed.", "norm.", *block_prefixes)
    weights = {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
    weights["pos_embed"] = np.vstack([class_embedding, resized_embeddings])[None]
    return {
        f"model.{name}": tensor.astype(np.float32, copy=False) for name, tensor in weights.items()
    }


def _load_tensors(path: str) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (TypeError, AttributeError):  # NumPy lacks a dtype, such as bfloat16.
        entries = safetensors.deserialize(Path(path).read_bytes())  # type: ignore[no-untyped-call]
    return {name: _convert_tensor(**entry) for name, entry in entries}


def _convert_tensor(dtype: str, shape: Sequence[int], data: bytes) -> np.ndarray:
    """Return a floating-point safetensors entry as an array."""
    if dtype == "BF16":  # The upper 16 bits of a float32.
        bits = np.frombuffer(data, "<u2").astype(np.uint32) << 16
        return bits.view(np.float32).reshape(shape)
    if dtype not in _NUMPY_DTYPES:
        raise ValueError(f"its dtype {dtype} is not BF16, {', '.join(_NUMPY_DTYPES)}")
    return np.frombuffer(data, _NUMPY_DTYPES[dtype]).reshape(shape)


def _resize_channel(channel: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize with Pillow's bicubic filter, which matches torch's antialiased bicubic."""
    height, width = shape
    return np.asarray(Image.fromarray(channel).resize((width, height), Image.Resampling.BICUBIC))


def _download_weights() -> str:
    """Return the verified file's path in the Hugging Face cache, downloading on a cache miss."""
    import huggingface_hub as hub

    try:
        path = hub.try_to_load_from_cache(**_HUB_FILE)
        if not isinstance(path, str):
            _check_reachable(hub.constants.ENDPOINT)
            log.warning(
                "Downloading DINOv2-S, 88 MB, from %s. This happens once.", hub.constants.ENDPOINT
            )
            path = hub.hf_hub_download(**_HUB_FILE)  # type: ignore[call-overload]
    except Exception as error:  # huggingface_hub raises many exception types
        cause = describe_load_error(error, is_download=True)
        raise BackendError(
            f"The weights of {MODEL_NAME} could not be downloaded from {hub.constants.ENDPOINT} "
            f"({cause}). Copy "
            f"model.safetensors from huggingface.co/timm/{MODEL_NAME} to this machine and set "
            "weights=FILE, or use --method patch-pca, which needs no download."
        ) from error
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != _EXPECTED_SHA256:
        raise BackendError(
            f"{Path(path).resolve()} is damaged (SHA-256 mismatch). Delete it, and run again."
        )
    return str(path)


def _check_reachable(url: str) -> None:
    """Raise the client's error, or `TimeoutError`, unless `url` responds within the timeout.

    huggingface_hub retries for minutes. The request runs on a daemon thread, because a DNS
    lookup has no timeout.
    """
    from huggingface_hub import get_session

    response: Future[object] = Future()

    def send_request() -> None:
        try:
            response.set_result(
                get_session().head(url, timeout=_CONNECT_TIMEOUT_SECONDS, follow_redirects=False)
            )
        except Exception as error:  # The calling thread raises it.
            response.set_exception(error)

    threading.Thread(target=send_request, daemon=True).start()
    if not wait([response], _CONNECT_TIMEOUT_SECONDS).done:
        raise TimeoutError(f"no response within {_CONNECT_TIMEOUT_SECONDS} seconds")
    response.result()
