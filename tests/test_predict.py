"""End-to-end tests of the fit and predict commands, and of `gpuad.predict`."""

import csv
import os
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image

import gpuad
from gpuad.datasets.samples import draw_part


@pytest.fixture(scope="module")
def model_path(parts_root, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "board.gpuad"
    gpuad.create("pca", size=48, error="top").fit(parts_root / "board/train").save(path)
    return path


@pytest.fixture
def output_model_path(tmp_path):
    return tmp_path / "part.gpuad"


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "verdicts.csv"


@pytest.fixture
def heatmap_directory(tmp_path):
    return tmp_path / "heatmaps"


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_fit_and_predict_commands_match_the_library(cli, parts_root, output_model_path, csv_path):
    train_directory = parts_root / "board/train"
    test_directory = parts_root / "board/test"
    options = "--method", "pca", "--set", "size=48"
    status, stdout, _ = cli("fit", train_directory, "-o", output_model_path, *options)
    assert status == 0
    assert "30 good images" in stdout
    assert "reject 3.2%" in stdout

    status, stdout, _ = cli("predict", output_model_path, test_directory, "--csv", csv_path)
    rows = read_csv_rows(csv_path)
    expected = gpuad.create("pca", size=48).fit(train_directory).inspect(test_directory)
    assert status == 0
    assert list(rows[0])[:3] == ["path", "score", "verdict"]
    assert [row["path"] for row in rows] == list(map(str, expected.paths))
    assert [float(row["score"]) for row in rows] == pytest.approx(expected.scores)
    assert [row["verdict"] for row in rows] == expected.verdicts.tolist()
    assert {"pass", "fail"} <= set(stdout.split())

    _, stdout, _ = cli("predict", output_model_path, test_directory, "--threshold", "1e9")
    assert "fail" not in stdout.split()


def test_predict_continues_after_corrupt_files_and_fit_lists_them(
    cli, model_path, parts_root, tmp_path, csv_path, heatmap_directory, output_model_path
):
    directory = shutil.copytree(parts_root / "board/test/good", tmp_path / "images")
    (directory / "001.png").write_bytes((directory / "001.png").read_bytes()[:900])
    (directory / "003.png").write_bytes(b"")
    options = "--csv", csv_path, "--heatmaps", heatmap_directory
    status, _, stderr = cli("predict", model_path, directory, tmp_path / "missing.png", *options)
    rows = read_csv_rows(csv_path)
    [expected_score] = gpuad.load(model_path).anomaly_score(directory / "004.png")
    assert status == 1
    assert [index for index, row in enumerate(rows) if row["verdict"] == "error"] == [1, 3, 12]
    assert "truncated" in rows[1]["error"]
    assert "empty" in rows[3]["error"]
    assert float(rows[4]["score"]) == pytest.approx(expected_score, rel=1e-4)
    assert len(list(heatmap_directory.iterdir())) == 10
    assert "missing.png" in stderr

    status, _, stderr = cli("fit", directory, "-o", output_model_path)
    assert status == 1
    assert "001.png" in stderr
    assert "003.png" in stderr
    assert not output_model_path.exists()


def find_overlaid_pixels(heatmap_path, image):
    """Return a boolean mask of the pixels where the heat map visibly differs from `image`."""
    differences = np.abs(np.asarray(Image.open(heatmap_path), int) - np.asarray(image))
    return differences.max(axis=2) > 60


def test_heatmaps_are_upright_full_size_and_highlight_only_anomalies(
    model_path, parts_root, tmp_path, csv_path, heatmap_directory
):
    normal_image = Image.open(parts_root / "board/test/good/000.png")
    normal_image = normal_image.resize((96, 96), Image.Resampling.NEAREST)
    anomalous_image = normal_image.copy()
    anomalous_image.paste((255, 255, 255), (60, 30, 72, 42))
    normal_image = normal_image.resize((120, 96))
    anomalous_image = anomalous_image.resize((120, 96))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise to display.
    for name, image in ("a", normal_image), ("b", anomalous_image):
        (tmp_path / name / "in").mkdir(parents=True)
        rotated_image = image.transpose(Image.Transpose.ROTATE_90)
        rotated_image.save(tmp_path / name / "in/part.png", exif=exif)

    gpuad.predict(model_path, tmp_path, heatmaps=heatmap_directory, csv=csv_path)
    normal_row, anomalous_row = read_csv_rows(csv_path)
    assert find_overlaid_pixels(normal_row["heat_map"], normal_image).mean() < 0.01
    is_overlaid = find_overlaid_pixels(anomalous_row["heat_map"], anomalous_image)
    # The outline passes on all four sides of the defect, and leaves the defect itself visible.
    for side in np.s_[22:30, 82], np.s_[42:50, 82], np.s_[36, 67:75], np.s_[36, 90:98]:
        assert is_overlaid[side].any()
    assert not is_overlaid[32:40, 78:87].any()
    assert is_overlaid.mean() < 0.1  # This includes the bounding box.
    # The heat maps are now under tmp_path, and must not be read as inputs.
    assert len(gpuad.predict(model_path, tmp_path)) == 2


def test_predict_warns_that_ocsvm_has_no_heatmaps(
    cli, parts_root, output_model_path, heatmap_directory
):
    cli("fit", parts_root / "board/train", "-o", output_model_path, "--method", "ocsvm")
    status, _, stderr = cli(
        "predict", output_model_path, parts_root / "board/test", "--heatmaps", heatmap_directory
    )
    assert status == 0
    assert "no heat maps" in stderr
    assert not heatmap_directory.exists()


def test_images_of_another_category_are_reported_as_drift(cli, model_path, parts_root):
    assert "drifted" in cli("predict", model_path, parts_root / "flange/test/good")[2]
    assert "drifted" not in cli("predict", model_path, parts_root / "board/test/good")[2]


def test_special_file_names_are_escaped_in_outputs(
    cli, model_path, parts_root, tmp_path, csv_path, heatmap_directory, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    file_names = ["=1+1.png", 'a,"b"\n.png', os.fsdecode(b"caf\xe9.png"), "x" * 250 + ".png"]
    for file_name in file_names:
        shutil.copy(parts_root / "board/test/good/000.png", file_name)
    options = "--csv", csv_path.name, "--heatmaps", heatmap_directory.name, "--report", "r.html"
    assert cli("predict", model_path, *file_names, *options)[0] == 0
    assert [row["path"] for row in read_csv_rows(csv_path)][:2] == ["'=1+1.png", file_names[1]]
    assert len(list(heatmap_directory.iterdir())) == 4


def test_outputs_never_overwrite_inputs(cli, model_path, parts_root, tmp_path):
    directory = shutil.copytree(parts_root / "board/test/good", tmp_path / "images")
    image_path = directory / "000.png"
    original_model_bytes = model_path.read_bytes()
    original_image_bytes = image_path.read_bytes()
    assert cli("predict", model_path, directory, "--csv", model_path)[0] == 2
    assert cli("predict", model_path, directory, "--report", image_path)[0] == 2
    assert cli("fit", directory, "-o", image_path)[0] == 2
    assert model_path.read_bytes() == original_model_bytes
    assert image_path.read_bytes() == original_image_bytes


def test_peak_memory_does_not_scale_with_the_image_count(tmp_path):
    rng = np.random.default_rng(0)
    images = np.stack([draw_part("board", "good", 128, rng)[0] for _ in range(10)])
    detector = gpuad.create("pca").fit(images)
    image_path = tmp_path / "part.png"
    Image.fromarray(images[0]).save(image_path)
    peak_bytes = {}
    for image_count in 400, 2000:
        tracemalloc.start()
        gpuad.predict(detector, [image_path] * image_count, report=tmp_path / "report.html")
        _, peak_bytes[image_count] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes[2000] < 1.3 * peak_bytes[400]


def test_each_generator_frame_is_scored_before_the_next_is_requested(
    model_path, parts_root, tmp_path, csv_path
):
    detector = gpuad.load(model_path)
    paths = sorted(parts_root.glob("board/test/*/000.png"))
    events = []
    frame_buffer = np.empty((48, 48, 3), np.uint8)

    def generate_frames():
        """Reuse one buffer for every frame, as a camera driver does."""
        for path in paths:
            frame_buffer[...] = Image.open(path)
            events.append("requested")
            yield frame_buffer

    scores = []
    for result in detector.stream(generate_frames()):
        events.append("scored")
        scores.append(result.scores[0])
    assert events == ["requested", "scored"] * len(paths)
    assert scores == pytest.approx(detector.anomaly_score(paths), rel=1e-4)
    assert detector.anomaly_score(generate_frames()) == pytest.approx(scores, rel=1e-4)

    def record_csv_state(_):
        [temporary_path] = tmp_path.glob(".*.part")
        row_count = len(read_csv_rows(temporary_path))
        events.append((row_count, csv_path.exists()))

    events.clear()
    gpuad.predict(detector, generate_frames(), csv=csv_path, on_batch=record_csv_state)
    assert events[1::2] == [(row_count, False) for row_count in range(1, len(paths) + 1)]
    assert len(read_csv_rows(csv_path)) == len(paths)


def test_array_inputs_produce_heatmaps_and_a_report(model_path, tmp_path, heatmap_directory):
    frame, _ = draw_part("board", "chip", 48, np.random.default_rng(0))
    frames = np.stack([frame, frame])
    report_path = tmp_path / "report.html"
    gpuad.predict(model_path, frames, report=report_path)
    assert report_path.read_text().count("data:image/") == 4
    gpuad.predict(model_path, iter(frames), heatmaps=heatmap_directory)
    assert len(list(heatmap_directory.iterdir())) == 2


def test_info_describes_a_model_file(cli, parts_root, output_model_path):
    options = ["--method", "patch-pca", "--set", "size=32", "--set", "roi=4,4,40,32"]
    options += ["--defects", parts_root / "board/test/chip"]
    _, fit_stdout, _ = cli("fit", parts_root / "board/train", "-o", output_model_path, *options)
    assert "px wide" in fit_stdout
    assert "defects caught" in fit_stdout

    status, info_stdout, _ = cli("info", output_model_path)
    entries = dict(re.split(r"  +", line, maxsplit=1) for line in info_stdout.splitlines())
    assert status == 0
    assert entries["method"] == "patch-pca"
    assert entries["roi"] == "4,4,40,32"
    assert entries["photos"] == "48 wide and 48 high"
    assert entries["known defects"] == "4"
    assert entries["verdicts"] in fit_stdout
    assert cli("info", parts_root / "board/test/chip/000.png")[0] == 1
