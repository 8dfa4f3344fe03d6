"""Which JPEG files the GPU may decode, and the check of its decoder against the host's."""

import io
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from gpuad import param_validation
from gpuad.backend import Array, Backend
from gpuad.io.decoding import decode_file
from gpuad.io.items import ImageItem
from gpuad.progress import log

_SETTING = param_validation.make_choice_constraint("cpu", "gpu")
_SUFFIXES = ".jpg", ".jpeg"
_END_OF_IMAGE = b"\xff\xd9"
# In gray levels. Decoders round their inverse DCT differently.
_MAX_MEAN_DIFFERENCE = 0.5


def is_device_decoding_enabled(backend: Backend) -> bool:
    """Return whether GPUAD_JPEG=gpu is set and applies to this backend."""
    setting = os.environ.get("GPUAD_JPEG") or "cpu"
    _SETTING.check("GPUAD_JPEG", setting)
    return setting == "gpu" and backend.is_gpu


def read_plain_jpeg(item: ImageItem, frame_shape: tuple[int, int, int]) -> bytes | None:
    """Return the content of a complete, upright color JPEG of that shape, or else None."""
    try:
        if isinstance(item, Path) and item.suffix.lower() in _SUFFIXES:
            item = item.read_bytes()
        if not isinstance(item, bytes) or not item.endswith(_END_OF_IMAGE):
            return None
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(item))
        is_upright = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # The host's decoder names the cause.
        return None
    is_match = image.mode == "RGB" and (image.height, image.width, 3) == frame_shape
    return item if is_match and is_upright else None


class DeviceJpegDecoder:
    """Decodes on the GPU until that fails, or its first image differs from the host's."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._decode = import_module("gpuad.backend.jpeg").decode_jpegs
        self._is_verified = False
        self.is_usable = True

    def decode(self, contents: Sequence[bytes]) -> list[Array | None]:
        """Return each file's pixels on the device, or None where the host must decode it."""
        try:
            if self.is_usable:
                frames: list[Array | None] = self._decode(contents, self._backend)
                self._verify(contents, frames)
                return frames
        except Exception as error:  # CUDA libraries raise many exception types.
            log.warning("Decoding JPEG on the GPU failed (%s), so the CPU decodes.", error)
            self.is_usable = False
        return [None] * len(contents)

    def _verify(self, contents: Sequence[bytes], frames: Sequence[Array | None]) -> None:
        if self._is_verified or frames[0] is None:
            return
        expected = decode_file(contents[0], None, grayscale=False).pixels.astype(np.float32)
        difference = np.abs(self._backend.to_numpy(frames[0]) - expected).mean()
        if difference > _MAX_MEAN_DIFFERENCE:
            raise ArithmeticError(f"its pixels differ by {difference:.2f} gray levels on average")
        self._is_verified = True
