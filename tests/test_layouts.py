"""The MVTec AD and course layouts, val.csv, and submission files."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import gpuad
from gpuad.datasets.course import read_labels
from gpuad.datasets.layouts import find_categories
from gpuad.errors import DataError, UsageError

VAL_CSV = "ID,label\n0,-1\n7,-1\n8,1\n9,1\n"
EXPECTED_DEFECT_TYPES = ["faulty", *[None] * 6, "faulty", "good", "good"]


@pytest.fixture
def course_root(parts_root, tmp_path):
    """The sample dataset in the course's layout: test images 0-7 are anomalous, 8-9 normal."""
    root = tmp_path / "data"
    for name in "board", "flange":
        directory = root / name
        shutil.copytree(parts_root / name / "train" / "good", directory / "train")
        (directory / "test").mkdir()
        source_directory = parts_root / name / "test"
        anomalous_paths = sorted(source_directory.glob("s*/*"))
        normal_paths = sorted(source_directory.glob("good/*"))[:2]
        for index, path in enumerate(anomalous_paths + normal_paths):
            shutil.copy(path, directory / "test" / f"{index:03}.png")
        (directory / "val.csv").write_text(VAL_CSV)
    return root


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def test_mvtec_layout_is_read(parts_root):
    board, flange = find_categories(parts_root)
    assert board.describe() == "board: 30 training images; 24 test images (12 good, 12 defective)"
    assert find_categories(parts_root / "flange") == [flange]
    assert find_categories(parts_root, "flange") == [flange]
    with pytest.raises(UsageError, match="Did you mean 'board'"):
        find_categories(parts_root, ["bord"])


@pytest.mark.parametrize(
    "text",
    [
        VAL_CSV,
        "\ufeff" + VAL_CSV.replace("\n", "\r\n"),
        VAL_CSV.replace("\n", "\r"),
        "sep=;\n" + VAL_CSV.replace(",", ";"),
        VAL_CSV.replace(",", "\t"),
        "Labels, week 3;;\n;;\n Id ;LABEL;note\n0;-1,0;a, b\n;;\n7;-1\n\n8;1\n9;+1\n3;;unsure\n",
        ",label,id\n0,-1.0,000.png\n1,\N{MINUS SIGN}1,test/007.PNG\n2,1,008\n3,1,9.0\n4,1,9\n",
        '"ID","label"\n"0","-1"\n"7","-1"\n"8","1"\n"9","1"',
    ],
)
def test_val_csv_labels_do_not_depend_on_the_csv_dialect(course_root, text):
    (course_root / "board" / "val.csv").write_bytes(text.encode())
    [category] = find_categories(course_root, "board")
    assert category.defect_types == EXPECTED_DEFECT_TYPES


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (VAL_CSV + "77,1\n", "line 6: '77' is missing"),
        (VAL_CSV + "3,0\n", "line 6: label '0' must be 1"),
        (VAL_CSV + "7,1\n", "labelled both"),
        ("ID,label\n8,1\n9,1\n", r"all of one class \(good\)"),
        ("ID,label\n", "no test image has a label"),
        ("name,value\n1,1\n", "no header row"),
    ],
)
def test_invalid_val_csv_raises_with_its_category_and_cause(course_root, text, expected_message):
    (course_root / "board" / "val.csv").write_text(text)
    with pytest.raises(DataError, match=f"board.*{expected_message}"):
        find_categories(course_root)


def test_training_split_excludes_anomalous_directories(parts_root, tmp_path):
    directory = shutil.copytree(parts_root / "board", tmp_path / "board")
    shutil.copytree(directory / "test" / "chip", directory / "train" / "bad")
    [category] = find_categories(directory)
    assert len(category.train) == 30


def test_submission_uses_the_course_row_order_and_score_sign(course_root, tmp_path, cli):
    submission_path = tmp_path / "submission.csv"
    sample_path = tmp_path / "sample_submit.csv"
    expected_ids = [str(number) for number in range(1, 21)]
    sample_path.write_text("index,score\n" + "".join(f"{row_id},0\n" for row_id in expected_ids))
    options = "--method", "pca", "--set", "size=48", "--submission", submission_path
    assert cli("evaluate", course_root, *options)[0] == 0

    header, *rows = read_rows(submission_path)
    assert header == ["index", "score"]
    assert [row[0] for row in rows] == expected_ids
    normality_scores = np.array([float(row[1]) for row in rows])
    report = gpuad.evaluate(course_root, "pca", size=48)
    scores_by_category = np.split(normality_scores, 2)
    for scores, result in zip(scores_by_category, report.categories.values(), strict=True):
        assert list(np.argsort(-scores)) == list(np.argsort(result.scores))
    labeled_indices = [0, 7, 8, 9, 10, 17, 18, 19]
    expected_auroc = roc_auc_score([-1, -1, 1, 1] * 2, normality_scores[labeled_indices])
    assert report.pooled_auroc == pytest.approx(expected_auroc)

    with pytest.raises(DataError, match="20 rows, but there are 10"):
        gpuad.evaluate(course_root, "pca", categories="board", submission=submission_path)
    assert read_rows(submission_path) == [header, *rows]


def test_submission_does_not_require_labels(course_root, tmp_path):
    (course_root / "board" / "val.csv").unlink()
    submission_path = tmp_path / "submission.csv"
    report = gpuad.evaluate(course_root, "pca", size=16, submission=submission_path)
    assert report.to_dict()["categories"]["board"]["image_auroc"] is None
    assert len(read_rows(submission_path)) == 21


@pytest.mark.parametrize(
    ("sample_text", "expected_anomaly_id"),
    [
        ("score,ID\n" + "".join(f"0,{n}\n" for n in range(12)), "10"),
        ("ID,score\n" + "".join(f"{n},0\n" for n in range(12, 0, -1)), "11"),
        (
            "note;id;Score\n" + "".join(f"x;{n}.png;0\n" for n in sorted(range(12), key=str)),
            "10.png",
        ),
    ],
)
def test_submission_uses_natural_file_order_and_the_sample_columns(
    parts, tmp_path, sample_text, expected_anomaly_id
):
    images = {f"train/{index}.png": image for index, image in enumerate(parts.train)}
    images |= {f"test/{index}.png": parts.test[index] for index in range(12)}
    images["test/10.png"] = parts.test[10] // 2  # The only anomaly.
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / name)
    sample_path = tmp_path / "sample_submit.csv"
    sample_path.write_text(sample_text)
    submission_path = tmp_path / "submission.csv"
    gpuad.evaluate(tmp_path, "pca", size=32, submission=submission_path)

    header, *rows = read_rows(submission_path)
    assert header == sample_text.partition("\n")[0].replace(";", ",").split(",")
    column_names = [name.lower() for name in header]
    least_normal_row = min(rows, key=lambda row: float(row[column_names.index("score")]))
    assert least_normal_row[column_names.index("id")] == expected_anomaly_id
    with pytest.raises(UsageError, match="is an input"):
        gpuad.evaluate(tmp_path, "pca", size=32, submission=sample_path)


def test_label_matches_a_file_name_in_another_unicode_form(tmp_path):
    labels_path = tmp_path / "val.csv"
    labels_path.write_text("ID,label\ncaf\u00e9.png,-1\n", encoding="utf-8")
    image_path = tmp_path / "cafe\u0301.png"
    assert read_labels(labels_path, [image_path]) == {image_path: True}
