"""Directory names, CSV labels and masks mean what the user wrote."""

import numpy as np
import pytest
from PIL import Image

import gpuad
from gpuad.datasets.layouts import find_categories
from gpuad.datasets.masks import read_masks
from gpuad.errors import DataError
from gpuad.io.directory_labels import select_normal_files
from gpuad.io.label_names import is_anomalous_name, is_normal_name


def write_images(root, *relative_paths):
    for index, relative_path in enumerate(relative_paths):
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (20, 20), index).save(root / relative_path)


def write_dataset(root, *relative_paths):
    write_images(root, "train/good/0.png", "test/good/0.png", *relative_paths)


def read_labels(root):
    [category] = find_categories(root)
    names = [path.relative_to(root / "test").as_posix() for path in category.test]
    return dict(zip(names, category.defect_types, strict=True))


@pytest.mark.parametrize(
    "name",
    ["OK", "normal_test", "test_good", "ok_cam2", "bottle_OK", "no defect", "nonDefective",
     "defect-free", "flawless", "undamaged", "scratch_free", "lead_free_no_defects"],
)  # fmt: skip
def test_normal_names(name):
    assert is_normal_name(name)
    assert not is_anomalous_name(name)


@pytest.mark.parametrize(
    "name",
    ["NG", "NOK", "n.i.O.", "not_ok", "NoGood", "lead_free_defects", "stainless_bad",
     "wireless-faults", "solder_mask_defects"],
)  # fmt: skip
def test_anomalous_names(name):
    assert is_anomalous_name(name)
    assert not is_normal_name(name)


@pytest.mark.parametrize("name", ["stainless", "pass_through_hole", "no_label", "lead_free", "1"])
def test_names_of_neither_class(name):
    assert not is_normal_name(name)
    assert not is_anomalous_name(name)


def test_training_keeps_qualified_normal_directories(tmp_path):
    write_images(tmp_path, "good/0.png", "good_day2/0.png", "misc/0.png", "seamless_defects/0.png")
    assert [path.parent.name for path in select_normal_files([tmp_path])] == ["good", "good_day2"]


def test_label_comes_from_the_first_directory_that_has_one(tmp_path):
    expected = {
        "good/0.png": "good",
        "normal_test/0.png": "good",
        "cam1/ok/0.png": "good",
        "cam1/hole/0.png": "hole",
        "solder_mask/5.png": "solder_mask",
    }
    write_dataset(tmp_path, *(f"test/{name}" for name in expected))
    assert read_labels(tmp_path) == expected


def test_photos_of_a_defect_named_like_masks_stay_test_images(tmp_path):
    write_dataset(tmp_path, "test/scratch/0.png")
    noise = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint8)
    for name in "label", "scratch_label":
        (tmp_path / "test" / name).mkdir()
        Image.fromarray(noise).save(tmp_path / "test" / name / "0.png")
    assert set(read_labels(tmp_path).values()) == {"good", "label", "scratch", "scratch_label"}


def test_ambiguous_directory_is_an_error(tmp_path):
    write_dataset(tmp_path, "test/ok_button/0.png")
    with pytest.raises(DataError, match="ok_button: its name may mean good or defective"):
        find_categories(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("bad/images/7.png", "bad/masks/7.png"),
        ("bad/7.jpg", "bad/7_mask.png"),
        ("bad/7.png", "bad/gt_7.png"),
        ("bad/7.png", "bad_masks/7.png"),
        ("bad/7.png", "masks/7.png"),
        ("bad/7.png", "labels/bad/7.png"),
    ],
)
def test_masks_among_test_images_are_used_as_masks(tmp_path, image, mask):
    write_dataset(tmp_path, f"test/{image}", f"test/{mask}")
    assert read_labels(tmp_path) == {"good/0.png": "good", image: "bad"}
    [category] = find_categories(tmp_path)
    assert category.listed_masks == {tmp_path / "test" / image: tmp_path / "test" / mask}


@pytest.mark.parametrize(
    ("background", "foreground"),
    [((0, 0, 0), (255, 255, 255)), ((255, 255, 255), (0, 0, 0)), ((68, 1, 84), (253, 231, 37))],
)
def test_mask_background_is_found_when_defects_cross_the_border(tmp_path, background, foreground):
    write_dataset(tmp_path, "test/bad/0.png", "test/bad/1.png", "test/bad/2.png")
    (tmp_path / "ground_truth/bad").mkdir(parents=True)
    expected_masks = np.zeros((3, 20, 20), bool)
    expected_masks[0, :, :17] = True
    expected_masks[1, 10:, 5:9] = True
    expected_masks[2, 3:6, 3:6] = True
    for index, mask in enumerate(expected_masks):
        pixels = np.where(mask[..., None], foreground, background).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"ground_truth/bad/{index}_mask.png")
    [category] = find_categories(tmp_path)
    for regions, expected in zip(read_masks(category)[:3], expected_masks, strict=True):
        np.testing.assert_array_equal(regions.pixels, np.flatnonzero(expected))


def test_csv_cells_that_mean_no_value_are_unlabeled(tmp_path):
    write_images(tmp_path, "0.png", "1.png", "2.png")
    (tmp_path / "set.csv").write_text("path,label\n0.png,0\n1.png,1\n2.png,N/A\n")
    [category] = find_categories(tmp_path / "set.csv", may_split=False)
    assert category.defect_types == ["good", "label 1", None]


@pytest.mark.parametrize(("rate", "is_reachable"), [(0.001, False), (0.2, True)])
def test_evaluate_names_an_unreachable_rate(parts_root, caplog, rate, is_reachable):

    gpuad.evaluate(parts_root / "board", "pca", size=16, false_alarm_rate=rate)
    assert ("A rate of" in caplog.text) != is_reachable
