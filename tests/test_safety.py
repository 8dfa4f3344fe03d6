"""Outputs never overwrite unrelated files, and anomalous images are excluded from training."""

import shutil

import pytest
from PIL import Image

import gpuad
from gpuad.errors import DataError, UsageError
from gpuad.io.sources import resolve_training_images


@pytest.fixture(scope="module")
def existing_files_directory(parts_root, tmp_path_factory):
    """A directory with one file of each kind, written by gpuad or by a user."""
    directory = tmp_path_factory.mktemp("kinds")
    board = parts_root / "board"
    detector = gpuad.create("pca", size=16).fit(board / "train")
    detector.save(directory / "model.gpuad")
    gpuad.predict(
        detector,
        board / "test/chip",
        csv=directory / "verdicts.csv",
        report=directory / "report.html",
    )
    gpuad.sweep(
        board, "pca", {"size": [8]}, csv=directory / "sweep.csv", plot=directory / "plot.png"
    )
    for name in "image.png", "image.jpg", "image.pgm":
        Image.open(board / "test/good/000.png").convert("L").save(directory / name)
    (directory / "val.csv").write_text("ID,label\n1,1\n")
    (directory / "metrics.json").write_text("{}")
    (directory / "script.py").write_text("print(1)\n")
    return directory


@pytest.mark.parametrize(
    ("command", "replaceable_name"),
    [
        ("fit {board}/train --method=pca --set=size=8 -o", "model.gpuad"),
        ("predict {model} {board}/test/chip --csv", "verdicts.csv"),
        ("predict {model} {board}/test/chip --report", "report.html"),
        ("evaluate {board} --method=pca --set=size=8 --json", "metrics.json"),
        ("evaluate {board} --method=pca --set=size=8 --submission", "verdicts.csv"),
        ("parity {board} --method=pca --set=size=8 --json", "metrics.json"),
        ("sweep {board} --method=pca --grid=size=8 --plot", "plot.png"),
        ("sweep {board} --method=pca --grid=size=8 --csv", "sweep.csv"),
    ],
)
def test_output_overwrites_only_a_file_of_the_same_kind(
    cli, existing_files_directory, parts_root, tmp_path, command, replaceable_name
):
    model_path = existing_files_directory / "model.gpuad"
    arguments = command.format(board=parts_root / "board", model=model_path).split()
    for original in existing_files_directory.iterdir():
        target = tmp_path / original.name
        shutil.copy(original, target)
        status, _, _ = cli(*arguments, target)
        if target.name == replaceable_name:
            assert status == 0, target.name
        else:
            assert status != 0, target.name
            assert target.read_bytes() == original.read_bytes(), target.name


def test_save_does_not_overwrite_an_image(existing_files_directory):
    detector = gpuad.load(existing_files_directory / "model.gpuad")
    with pytest.raises(UsageError, match="would be lost"):
        detector.save(existing_files_directory / "image.jpg")


def test_sweep_rejects_a_repeated_method_option(cli, parts_root):
    method_options = "--method", "pca", "--method", "ocsvm"
    status, _, stderr = cli("sweep", parts_root, "--grid", "size=8", *method_options)
    assert status == 2
    assert "takes one value" in stderr


@pytest.mark.parametrize(
    ("included_names", "excluded_names"),
    [
        (["train/good"], ["train/dent", "test/good", "test/hole", "ground_truth/hole"]),
        (["OK"], ["NG", "bent"]),
        (
            [".", "day1", "no_defect", "defect-free", "badge"],
            ["Bad parts", "day2/not_ok", "line_NG"],
        ),
        (["a/good", "b/good"], ["a/other", "b/rejects", "test"]),
    ],
)
def test_training_uses_only_normal_directories(tmp_path, caplog, included_names, excluded_names):
    for name in included_names + excluded_names:
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "0.png").touch()
    expected_paths = {tmp_path / name / "0.png" for name in included_names}
    assert set(resolve_training_images(tmp_path, normal_only=True).items) == expected_paths
    assert f"Training on the remaining {len(included_names)}" in caplog.text


def test_paths_from_shell_globs_are_filtered_by_directory_name(parts_root, tmp_path):
    normal_directory = shutil.copytree(parts_root / "board/train/good", tmp_path / "good")
    anomalous_directory = shutil.copytree(parts_root / "board/test/chip", tmp_path / "bad")
    expected_paths = sorted(normal_directory.iterdir())
    for paths in [anomalous_directory, normal_directory], sorted(tmp_path.glob("*/*.png")):
        assert resolve_training_images(paths, normal_only=True).items == expected_paths
    with pytest.raises(DataError, match=r"may be defective.*bad \(4\)"):
        gpuad.create("pca").fit(anomalous_directory)
