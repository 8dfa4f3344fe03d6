"""Downloaded and CSV-listed datasets, multi-method evaluation, and scikit-learn model selection."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score

import gpuad
from gpuad.datasets.layouts import find_categories
from gpuad.errors import DataError, UsageError
from gpuad.io import shared_decodes
from tests.synthetic_images import add_sensor_noise, create_textured_parts


def compute_mean_metrics(root, **options):
    return gpuad.evaluate(root, "pca", size=32, **options).mean


@pytest.fixture
def board(parts_root, tmp_path):
    """The directory of a writable copy of the "board" category."""
    return shutil.copytree(parts_root / "board", tmp_path / "dataset/board")


def list_samples(board):
    """Return (split, defect type, image path, mask path), with paths relative to the dataset."""
    samples = []
    for path in sorted(board.glob("t*/*/*.png")):
        split, defect_type = path.parts[-3:-1]
        mask_path = ""
        if defect_type != "good":
            mask_path = f"board/ground_truth/{defect_type}/{path.stem}_mask.png"
        samples.append((split, defect_type, path.relative_to(board.parent).as_posix(), mask_path))
    return samples


def test_visa_layout_gives_the_same_metrics(board):
    expected = compute_mean_metrics(board)
    lines = ["object,split,label,image,mask"]
    for split, defect_type, image_path, mask_path in list_samples(board):
        label = "normal" if defect_type == "good" else "anomaly"
        lines.append(f"board,{split},{label},{image_path},{mask_path}")
    lines.append("candle,train,normal,candle/Data/0.JPG,")
    csv_path = board.parent / "split_csv/1cls.csv"
    csv_path.parent.mkdir()
    csv_path.write_text("\n".join(lines).replace("board/", "board/Data/"))
    data_directory = board.rename(board.with_name("Data"))
    board.mkdir()
    shutil.move(data_directory, board)
    assert compute_mean_metrics(board.parent) == expected
    assert compute_mean_metrics(board) == expected
    assert compute_mean_metrics(csv_path, categories="board") == expected


def test_mvtec_loco_and_ad_2_layouts_give_the_same_metrics(board):
    expected = compute_mean_metrics(board)
    shutil.copytree(board / "train", board / "validation")
    # LOCO has a directory of masks for each image.
    for mask_path in list(board.glob("ground_truth/*/*")):
        mask_directory = mask_path.with_name(mask_path.name[:3])
        mask_directory.mkdir()
        mask_path.rename(mask_directory / "000.png")
    assert compute_mean_metrics(board) == expected
    shutil.copytree(board / "test/chip", board / "test_private")
    (board / "test").rename(board / "test_public")
    (board / "ground_truth").rename(board / "test_public/ground_truth")
    assert compute_mean_metrics(board.parent) == expected


@pytest.mark.parametrize(
    ("delimiter", "preamble", "normal_label", "anomalous_label"),
    [(",", "", "OK", "NG"), (";", "\ufeffsep=;\r\n", "0", "1.0"), ("\t", "", "1", "-1")],
)
def test_spreadsheet_csv_gives_the_same_metrics(
    board, delimiter, preamble, normal_label, anomalous_label
):
    expected = compute_mean_metrics(board)
    rows = [["Note", " Path", "LABEL", "Split", "Mask"]]
    for split, defect_type, image_path, mask_path in list_samples(board):
        label = normal_label if defect_type == "good" else anomalous_label
        rows.append(["", image_path.replace("/", "\\"), label, split.title(), mask_path])
    duplicate_row = rows[-1]
    empty_row = [""] * 5
    rows += [duplicate_row, empty_row]
    board.rename(board.with_name(unicodedata.normalize("NFD", "bóard")))
    text = "\r\n".join(map(delimiter.join, rows)).replace("board", "bóard")
    csv_path = board.parent / "list.csv"
    csv_path.write_bytes((preamble + text).encode())
    assert compute_mean_metrics(csv_path) == expected


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ("path,label\nboard/none.png,good", "line 2: 'board/none.png' is not a file"),
        ("path,label\n{image},TRUE\n{image},FALSE", "none of its labels"),
        ("path,label\n{image},good\n{image},bad", "line 3: .* another label"),
        ("path,label,split\n{image},good,holdout", "must be train, val or test"),
        ("path,label,split\n{image},1,train", "no good image in the train split"),
        ("photo,label\n{image},good", "no column of paths"),
    ],
)
def test_invalid_csv_raises_with_the_cause(board, template, expected_message):
    csv_path = board.parent / "list.csv"
    csv_path.write_text(template.format(image="board/test/good/000.png"))
    with pytest.raises(DataError, match=expected_message):
        find_categories(csv_path)


def test_good_bad_layout_keeps_near_duplicates_in_the_same_split(board, tmp_path, caplog):
    root = tmp_path / "line"
    normal_directory = root / "OK"
    normal_directory.mkdir(parents=True)
    for index, image in enumerate(add_sensor_noise(create_textured_parts(20).repeat(2, axis=0))):
        part_id, shot_index = divmod(index, 2)
        Image.fromarray(image).save(normal_directory / f"{part_id}-{shot_index}.png")
    shutil.copytree(board / "test/chip", root / "NG")
    shutil.copytree(board / "ground_truth/chip", root / "masks")

    def get_part_ids(paths):
        return {path.stem.split("-")[0] for path in paths if path.parent == normal_directory}

    [category] = find_categories(root)
    train_ids = get_part_ids(category.train)
    test_ids = get_part_ids(category.test)
    assert len(train_ids) == 15
    assert len(test_ids) == 5
    assert train_ids.isdisjoint(test_ids)
    assert category.defective.sum() == 4
    assert "30 good images to training and 10 to testing" in caplog.text
    assert find_categories(root) == [category]
    assert compute_mean_metrics(root)["pixel_auroc"] > 0.5


def test_unknown_layout_error_lists_the_directory_contents(board):
    expected_message = r"(?s)It has chip/, scratch/, stain/\..*chip/ has 000_mask"
    with pytest.raises(DataError, match=expected_message):
        find_categories(board / "ground_truth")


def test_multiple_methods_share_one_table_and_one_decode(cli, parts_root, tmp_path, monkeypatch):
    decode_file = shared_decodes.decode_file
    decoded_paths = []

    def record_decode(path, *args, **kwargs):
        decoded_paths.append(path)
        return decode_file(path, *args, **kwargs)

    monkeypatch.setattr(shared_decodes, "decode_file", record_decode)
    monkeypatch.setitem(gpuad.PatchPCADetector.__init__.__kwdefaults__, "size", 40)
    json_path = tmp_path / "metrics.json"
    command = "evaluate", parts_root, "--method", "patch-pca", "--method", "ocsvm"
    status, stdout, _ = cli(*command, "--set", "nu=0.2", "--json", json_path)
    assert status == 0
    assert sorted(decoded_paths) == sorted(parts_root.glob("*/t*/*/*.png"))
    assert stdout.splitlines()[2].split()[:2] == ["board", "ocsvm"]
    results = json.loads(json_path.read_text())["methods"]
    assert results["ocsvm"]["mean"] == gpuad.evaluate(parts_root, "ocsvm", nu=0.2).mean
    assert results["patch-pca"]["mean"] == gpuad.evaluate(parts_root, "patch-pca").mean
    assert cli(*command, "--set", "nuu=0.2")[0] == 2


def test_saved_model_is_evaluated_without_refitting(cli, board, tmp_path):
    expected = compute_mean_metrics(board, false_alarm_rate=0.3)
    model_path = tmp_path / "model"
    gpuad.create("pca", size=32).fit(board / "train").save(model_path)
    shutil.rmtree(board / "train")
    json_path = tmp_path / "metrics.json"
    options = "--model", model_path, "--set", "false_alarm_rate=0.3", "--json", json_path
    assert cli("evaluate", board, *options, "--report", tmp_path / "report.html")[0] == 0
    assert json.loads(json_path.read_text())["mean"] == pytest.approx(expected)
    assert cli("evaluate", board, "--model", model_path, "--set", "size=64")[0] == 2


@pytest.mark.parametrize(("normal_label", "anomalous_label"), [(0, 1), (1, -1), (False, True)])
def test_detector_supports_grid_search(parts, normal_label, anomalous_label):
    images = np.concatenate([parts.train, parts.test])
    is_anomalous = np.append(np.zeros(len(parts.train), bool), parts.defective)
    y = np.where(is_anomalous, anomalous_label, normal_label)
    detector = gpuad.create("pca", size=32)
    search = GridSearchCV(detector, {"n_components": [1, 5]}, cv=3, error_score="raise")
    search.fit(images, y)

    detector.set_params(**search.best_params_)
    expected_aurocs = []
    for train_indices, test_indices in StratifiedKFold(3).split(images, y):
        normal_indices = train_indices[~is_anomalous[train_indices]]
        scores = detector.fit(images[normal_indices]).anomaly_score(images[test_indices])
        expected_aurocs.append(roc_auc_score(is_anomalous[test_indices], scores))
    assert search.best_score_ == pytest.approx(np.mean(expected_aurocs))
    aurocs = cross_val_score(detector, images, y, cv=3, scoring="roc_auc")
    assert aurocs == pytest.approx(expected_aurocs)
    assert np.mean(search.predict(images) == y) > 0.85
    with pytest.raises(UsageError, match="defects="):
        detector.fit(images, "photos/bad")
