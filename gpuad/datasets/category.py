"""One category of a dataset, in a form that is independent of the on-disk layout."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpuad.io.prefetch import prefetch_map

#: The defect type of a normal image.
GOOD = "good"


@dataclass(frozen=True)
class Category:
    """The image paths and labels of one dataset category.

    Attributes:
        name: Category name, such as "bottle".
        directory: Root directory of the category.
        train_directory: Directory of the training images, or None if the layout has none.
        train: Paths of the normal training images.
        test: Paths of the test images.
        defect_types: For each test image: `GOOD`, a defect type, or None if it is unlabeled.
        test_directory: Directory of the test images, or None if a CSV file lists them.
        mask_directory: Directory of the masks, whose structure mirrors `test_directory`.
        table: The CSV file that holds the labels, if there is one.
        listed_masks: Mask path by image path, if `table` lists them or they are among the images.
        is_split: Whether there is a train/test split. If False, all images are in `test`.
    """

    name: str
    directory: Path
    train_directory: Path | None
    train: list[Path]
    test: list[Path]
    defect_types: list[str | None]
    test_directory: Path | None = None
    mask_directory: Path | None = None
    table: Path | None = None
    listed_masks: dict[Path, Path] = field(default_factory=dict)
    is_split: bool = True

    @property
    def labelled(self) -> np.ndarray:
        """Whether each test image has a label: bool, shape (test_count,)."""
        return np.array([defect_type is not None for defect_type in self.defect_types], dtype=bool)

    @property
    def defective(self) -> np.ndarray:
        """Whether each labeled test image is anomalous: bool, shape (labeled_count,)."""
        labels = [defect_type for defect_type in self.defect_types if defect_type is not None]
        return np.array([label != GOOD for label in labels], dtype=bool)

    @property
    def files(self) -> list[Path]:
        """The images and the CSV file, which no output may overwrite."""
        paths = self.train + self.test
        if self.table:
            paths.append(self.table)
        return paths

    def compute_digest(self) -> str:
        """Hash the image contents and the labels. The digest does not depend on `directory`."""
        digest = hashlib.sha256(json.dumps([len(self.train), self.defect_types]).encode())
        for file_digest in prefetch_map(_compute_file_digest, self.train + self.test, ahead=256):
            digest.update(file_digest)
        return f"sha256:{digest.hexdigest()[:16]}"

    def describe(self) -> str:
        """Return a one-line summary of the image counts."""
        is_anomalous = self.defective
        class_counts = f"{np.sum(~is_anomalous)} good, {np.sum(is_anomalous)} defective"
        unlabeled_count = np.sum(~self.labelled)
        if unlabeled_count:
            class_counts += f", {unlabeled_count} unlabelled"
        return (
            f"{self.name}: {len(self.train)} training images; {len(self.test)} test images "
            f"({class_counts})"
        )

    def get_auroc_error(self) -> str | None:
        """Return the reason why AUROC is undefined for these labels, or None if it is defined."""
        is_anomalous = self.defective
        if len(is_anomalous) == 0:
            return (
                f"{self.directory}: no test image has a label. Move the images into test/good and "
                "test/<defect>, or add a val.csv."
            )
        if is_anomalous.all() or not is_anomalous.any():
            class_name = "defective" if is_anomalous.all() else "good"
            return (
                f"{self.directory}: the labelled test images are all of one class ({class_name}). "
                "AUROC requires both good and defective images, as in test/good and test/<defect>."
            )
        return None


#: Maps each category name to a function that reads the category, given `need_training`.
CategoryReaders = dict[str, Callable[[bool], Category]]
#: Returns the readers for a path, or an empty dict if the path has a different layout.
LayoutDetector = Callable[[Path], CategoryReaders]


def _compute_file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
