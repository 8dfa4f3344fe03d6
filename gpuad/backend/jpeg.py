"""Decoding JPEG files on the GPU, with nvImageCodec."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from gpuad.backend.base import Array, Backend
from gpuad.errors import require_extra

with require_extra("jpeg-cuda13", "JPEG files that are decoded on the GPU"):
    from nvidia import nvimgcodec

# A decoder is not thread-safe.
_lock = threading.Lock()


@cache
def _create_decoder() -> Any:
    # Without this option, chroma is upsampled unlike libjpeg does it.
    return nvimgcodec.Decoder(options=":fancy_upsampling=1")


def decode_jpegs(contents: Sequence[bytes], backend: Backend) -> list[Array | None]:
    """Return each file's uint8 (h, w, 3) pixels on the device, or None if it cannot be decoded."""
    with _lock:
        images = _create_decoder().decode(list(contents))
    return [None if image is None else backend.xp.from_dlpack(image) for image in images]
