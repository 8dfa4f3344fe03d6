"""Dataset layouts in which directory names give the labels."""

from functools import partial
from pathlib import Path

from gpuad.datasets.category import GOOD, Category, CategoryReaders
from gpuad.datasets.course import read_labels
from gpuad.datasets.embedded_masks import match_masks, separate_masks
from gpuad.errors import DataError
from gpuad.io.directory_labels import NORMAL_NAMES, select_normal_files
from gpuad.io.discovery import find_child, is_ignored_name, require_images
from gpuad.io.label_names import (
    is_ambiguous_name,
    is_anomalous_name,
    is_mask_name,
    is_normal_name,
    is_qualifier_name,
)
from gpuad.progress import log

# val.csv has binary labels, so all of its anomalous images get this defect type.
_VAL_CSV_DEFECT_TYPE = "faulty"


def detect_train_test_layout(directory: Path) -> CategoryReaders:
    """Detect train/ and test/, as in MVTec AD, MVTec AD 2, MVTec LOCO and the course's dataset."""
    for split in "train", "test":
        split_directory = find_child(directory, split)
        if split_directory and split_directory.is_dir():
            return {_get_category_name(directory): partial(_read_train_test_category, directory)}
    return {}


def _read_train_test_category(directory: Path, need_training: bool) -> Category:
    train_directory = find_child(directory, "train") or directory / "train"
    # MVTec AD 2 has its labeled images in test_public.
    test_directory = (
        find_child(directory, "test") or find_child(directory, "test_public") or directory / "test"
    )
    has_training = need_training or (train_directory.is_dir() and any(train_directory.iterdir()))
    if has_training:
        _require_directory(train_directory)
    _require_directory(test_directory)
    mask_directory = find_child(directory, "ground_truth")
    if mask_directory is None:
        mask_directory = find_child(test_directory, "ground_truth")
    train = select_normal_files([train_directory]) if has_training else []
    files = [path for path in require_images(test_directory) if mask_directory not in path.parents]
    test, masks = separate_masks(files, test_directory)

    labels_path = find_child(directory, "val.csv")
    if labels_path:
        defect_types = _read_defect_types(labels_path, test)
    else:
        defect_types = [_get_defect_type(path, test_directory) for path in test]
    return Category(
        name=_get_category_name(directory),
        directory=directory,
        train_directory=_find_normal_directory(train_directory) or train_directory,
        train=train,
        test=test,
        defect_types=defect_types,
        test_directory=test_directory,
        mask_directory=mask_directory,
        table=labels_path,
        listed_masks=_match_anomalous_masks(
            test, defect_types, masks, test_directory, mask_directory
        ),
    )


def _require_directory(path: Path) -> None:
    if not path.is_dir():
        raise DataError(f"{path} is not a directory. Create it, or exclude this category.")


def _find_normal_directory(train_directory: Path) -> Path | None:
    for name in NORMAL_NAMES:
        if normal_directory := find_child(train_directory, name):
            return normal_directory
    return None


def _read_defect_types(labels_path: Path, images: list[Path]) -> list[str | None]:
    defect_types = {
        image: _VAL_CSV_DEFECT_TYPE if is_anomalous else GOOD
        for image, is_anomalous in read_labels(labels_path, images).items()
    }
    return [defect_types.get(image) for image in images]


def _get_defect_type(path: Path, directory: Path) -> str | None:
    """Return the defect type that the directories between `directory` and `path` name, if any.

    The first name that means normal or anomalous decides the class, as in "camera_1/good".
    """
    names = path.relative_to(directory).parts[:-1]
    for depth, name in enumerate(names, 1):
        _check_unambiguous(directory.joinpath(*names[:depth]))
        if is_normal_name(name):
            return GOOD
        if is_anomalous_name(name):
            break
    descriptive_names = [name for name in names if not is_qualifier_name(name)]
    return next(iter(descriptive_names or names), None)


def _check_unambiguous(directory: Path) -> None:
    if is_ambiguous_name(directory.name) and not is_mask_name(directory.name):
        raise DataError(
            f"{directory}: its name may mean good or defective images. Rename it to begin with "
            "good_, or to name the defect without the words good, ok and normal."
        )


def _match_anomalous_masks(
    images: list[Path],
    defect_types: list[str | None],
    masks: list[Path],
    directory: Path,
    mask_directory: Path | None,
) -> dict[Path, Path]:
    """Return the anomalous images' masks among `masks`, unless `mask_directory` supplies them."""
    if mask_directory:
        return {}
    anomalous_images = [
        image
        for image, defect_type in zip(images, defect_types, strict=True)
        if defect_type not in (GOOD, None)
    ]
    return match_masks(anomalous_images, masks, directory)


def detect_good_bad_layout(directory: Path) -> CategoryReaders:
    """Detect sibling directories of normal images, anomalous images and, optionally, masks."""
    names = [subdirectory.name for subdirectory in _list_subdirectories(directory)]
    if any(map(is_normal_name, names)) and any(map(is_anomalous_name, names)):
        return {_get_category_name(directory): lambda _: _read_good_bad_category(directory)}
    return {}


def _read_good_bad_category(directory: Path) -> Category:
    test: list[Path] = []
    defect_types: list[str | None] = []
    masks: list[Path] = []
    mask_directory = None
    for subdirectory in _list_subdirectories(directory):
        _check_unambiguous(subdirectory)
        if is_mask_name(subdirectory.name):
            mask_directory = subdirectory
        elif is_normal_name(subdirectory.name):
            images, _ = separate_masks(select_normal_files([subdirectory]), directory)
            test += images
            defect_types += [GOOD] * len(images)
        elif is_anomalous_name(subdirectory.name):
            images, embedded_masks = separate_masks(require_images(subdirectory), directory)
            masks += embedded_masks
            for path in images:
                test.append(path)
                defect_types.append(_get_defect_type(path, subdirectory) or subdirectory.name)
        else:
            log.warning(
                "%s is excluded, because its name means neither good nor defective.", subdirectory
            )
    return Category(
        name=_get_category_name(directory),
        directory=directory,
        train_directory=None,
        train=[],
        test=test,
        defect_types=defect_types,
        test_directory=directory,
        mask_directory=mask_directory,
        listed_masks=_match_anomalous_masks(test, defect_types, masks, directory, mask_directory),
        is_split=False,
    )


def _list_subdirectories(directory: Path) -> list[Path]:
    entries = sorted(directory.iterdir()) if directory.is_dir() else []
    return [entry for entry in entries if entry.is_dir() and not is_ignored_name(entry.name)]


def _get_category_name(directory: Path) -> str:
    return directory.resolve().name if directory.name in ("", "..") else directory.name
