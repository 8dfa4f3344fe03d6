"""An in-memory cache that decodes each file once for several methods' input formats."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from gpuad.interfaces import Shape
from gpuad.io.decoding import DecodedImage, decode_array, decode_file
from gpuad.memory import get_available_bytes

#: `(shape, grayscale)`.
InputFormat = tuple[Shape, bool]


class SharedDecodes:
    """Caches each decoded file in all `input_formats`.

    It uses up to a quarter of the available memory. Further files are decoded on every use.
    """

    def __init__(self, input_formats: Collection[InputFormat]) -> None:
        self._input_formats = input_formats
        self._available_bytes = get_available_bytes() // 4
        self._images_by_path: dict[Path, dict[InputFormat, DecodedImage]] = {}

    def decode(self, path: Path, shape: Shape, grayscale: bool) -> DecodedImage:
        """Return the image resized to `shape` (height, width), from the cache if possible."""
        if path not in self._images_by_path and self._available_bytes > 0:
            self._cache_file(path)
        cached = self._images_by_path.get(path, {}).get((shape, grayscale))
        return cached or decode_file(path, shape, grayscale)

    def _cache_file(self, path: Path) -> None:
        full_image = decode_file(path, None, grayscale=False).pixels
        images = {
            (shape, grayscale): decode_array(full_image, shape, grayscale)
            for shape, grayscale in self._input_formats
        }
        self._images_by_path[path] = images
        self._available_bytes -= sum(image.pixels.nbytes for image in images.values())


shared_decodes = ContextVar[SharedDecodes | None]("shared_decodes", default=None)


@contextmanager
def share_decodes(input_formats: Collection[InputFormat]) -> Iterator[None]:
    """Make image reads within the `with` block use one `SharedDecodes` for `input_formats`."""
    token = shared_decodes.set(SharedDecodes(input_formats))
    try:
        yield
    finally:
        shared_decodes.reset(token)
