"""Heat map and mask files for each inspected image, at the source image's resolution."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from PIL import Image

from gpuad.detectors.base import Detector
from gpuad.errors import UsageError
from gpuad.inference.model import Model
from gpuad.io.batches import ImageBatch
from gpuad.io.discovery import HEAT_MAP_SUFFIX, MASK_SUFFIX
from gpuad.io.prefetch import prefetch_map
from gpuad.postprocessing.regions import render_defect_mask
from gpuad.postprocessing.result import Result
from gpuad.progress import log
from gpuad.reporting.heat_maps import draw_defect_boxes, overlay_heat_map, to_rgb_image
from gpuad.storage.outputs import ANY_KIND, PathLike, write_atomically
from gpuad.storage.streams import is_stream

# File systems limit a file name to 255 bytes, and a name has two such components.
_MAX_NAME_COMPONENT_BYTES = 100


def format_no_maps_message(method: str) -> str:
    """Return the message for a `method` that produces no anomaly maps."""
    return (
        f"{method} computes only image-level scores, and has no heat maps or regions. "
        "Fit dino for those."
    )


@dataclass(frozen=True)
class ImageFileWriter:
    """Writes heat maps and masks as PNG files.

    Attributes:
        model: The model that produces the results.
        heatmaps: The output directory for heat maps, or None to write none.
        masks: The output directory for masks, or None to write none.
    """

    model: Model
    heatmaps: PathLike | None
    masks: PathLike | None

    @classmethod
    def from_detector(
        cls, detector: Detector, heatmaps: PathLike | None, masks: PathLike | None
    ) -> Self:
        """Create a writer. If `detector` has no anomaly maps, warn and disable both outputs."""
        for directory in heatmaps, masks:
            if directory and is_stream(directory):
                raise UsageError(
                    f"Cannot write heat maps or masks to {directory}. Pass a directory."
                )
        if (heatmaps or masks) and not detector.has_maps:
            log.warning("%s", format_no_maps_message(detector.method))
            return cls(detector.model_, None, None)
        return cls(detector.model_, heatmaps, masks)

    @property
    def outputs(self) -> list[tuple[PathLike, str]]:
        """An example path in each output directory, as arguments for `check_outputs`."""
        targets = ((self.heatmaps, HEAT_MAP_SUFFIX), (self.masks, MASK_SUFFIX))
        return [
            (Path(directory, _make_file_name(None, 0, suffix)), ANY_KIND)
            for directory, suffix in targets
            if directory
        ]

    def write(
        self,
        batch: ImageBatch,
        result: Result,
        start_index: int,
        versions: Mapping[int, str] | None = None,
    ) -> list[dict[str, str]]:
        """Write the files of one batch.

        Args:
            batch: The images. Heat maps require their `original` pixels.
            result: The batch's result. Heat maps require its `maps`.
            start_index: The index of the batch's first image in the run.
            versions: The rows to write, each with a text that identifies the version of its file,
                so that each version gets its own name. The default, None, writes every row.

        Returns:
            For each image, the paths that were written, under "heat_map" and "mask".
        """

        def save_png(image: Image.Image, directory: PathLike, row: int, suffix: str) -> str:
            version = versions[row] if versions else ""
            name = _make_file_name(result.paths[row], start_index + row, suffix, version)
            path = Path(directory, name)
            with write_atomically(path) as temporary_path:
                image.save(temporary_path, format="PNG", compress_level=1)
            return str(path)

        def write_row(row: int) -> dict[str, str]:
            paths: dict[str, str] = {}
            if versions is not None and row not in versions:
                return paths
            shape = result.sizes[row]
            defects = result.defects[row]
            if self.heatmaps and shape and result.maps is not None:
                original = batch.images[row].original
                assert original is not None
                image = to_rgb_image(original, self.model)
                image = overlay_heat_map(image, result.maps[row], self.model, result.verdicts[row])
                image = draw_defect_boxes(image, defects, shape)
                paths["heat_map"] = save_png(image, self.heatmaps, row, HEAT_MAP_SUFFIX)
            if self.masks and shape:
                mask = Image.fromarray(render_defect_mask(defects, shape)).convert("L")
                paths["mask"] = save_png(mask, self.masks, row, MASK_SUFFIX)
            return paths

        prefetch_count = len(result) if self.heatmaps or self.masks else 0
        return list(prefetch_map(write_row, range(len(result)), prefetch_count))


def _make_file_name(source_path: Path | None, index: int, suffix: str, version: str = "") -> str:
    """Name an output file. A digest of the absolute path prevents collisions, also across runs."""
    if source_path is None:
        return f"image-{index}{suffix}"
    path = Path(os.path.abspath(source_path))  # noqa: PTH100  (resolve() would follow symlinks)
    digest = hashlib.sha256(os.fsencode(path) + version.encode()).hexdigest()[:10]
    return f"{_truncate_name(path.stem)}-{_truncate_name(path.parent.name)}-{digest}{suffix}"


def _truncate_name(name: str) -> str:
    return os.fsencode(name)[:_MAX_NAME_COMPONENT_BYTES].decode(errors="ignore")
