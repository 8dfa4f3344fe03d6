"""Outputs replace only their own kind of file, reach stdout intact, and leak nothing."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import gpuad
from gpuad.errors import UsageError
from gpuad.storage.file_kinds import is_of_kind
from gpuad.storage.outputs import check_outputs
from tests.optional import list_missing_packages

STORED_WATCH_DIRECTORY = Path(__file__).parent / "stored/watch"
COMMAND = [sys.executable, "-m", "gpuad"]


@pytest.fixture(scope="module")
def model_path(parts_root, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "board.gpuad"
    gpuad.create("pca", size=16).fit(parts_root / "board/train").save(path)
    return path


@pytest.fixture
def image_path(parts_root):
    return parts_root / "board/test/good/000.png"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(gpuad.__file__).parent.parent))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("option", "name", "content"),
    [
        ("csv", "README", "notes"),
        ("csv", "notes.txt", "The final score is what counts.\n"),
        ("csv", "orders.csv", "customer,amount\na,1\n"),
        ("csv", "submission.csv", "ID,score\n0,1\n"),
        ("json", "package.json", '{\n  "name": "app"\n}\n'),
        ("json", "metrics.json", '{\n  "categories": {}\n}\n'),
        ("json", "files.jsonl", '{"path": "a.png", "label": 1}\n'),
        ("report", "index.html", "<!doctype html><title>Home</title>"),
    ],
)
def test_file_of_another_kind_is_not_replaced(model_path, image_path, option, name, content):
    Path(name).write_text(content)
    with pytest.raises(UsageError, match="would be lost"):
        gpuad.predict(model_path, image_path, **{option: name})
    assert Path(name).read_text() == content


@pytest.mark.parametrize("option", ["csv", "json", "report"])
def test_earlier_output_is_replaced_whatever_its_suffix(model_path, image_path, option):
    gpuad.predict(model_path, image_path, **{option: "output.dat"})
    gpuad.predict(model_path, image_path.with_name("001.png"), **{option: "output.dat"})
    assert b"001.png" in Path("output.dat").read_bytes()


def test_only_an_exported_onnx_file_is_replaceable():
    model = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], []))
    Path("backbone.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UsageError, match="would be lost"):
        check_outputs(("backbone.onnx", "ONNX file"))
    onnx.helper.set_model_props(model, {"gpuad": gpuad.__version__})
    Path("exported").write_bytes(model.SerializeToString())
    assert is_of_kind(Path("exported"), "ONNX file")


@pytest.mark.parametrize(
    ("option", "name"), [("--submission", "verdicts.csv"), ("--json", "verdicts.jsonl")]
)
def test_evaluate_does_not_replace_a_released_watch_file(cli, parts_root, option, name):
    shutil.copy(STORED_WATCH_DIRECTORY / name, name)
    status, _, stderr = cli("evaluate", parts_root / "board", "--method=pca", option, name)
    assert status == 2
    assert "rows of a watch" in stderr


def test_watch_file_that_appears_during_predict_is_not_replaced(model_path, image_path):
    stored_path = STORED_WATCH_DIRECTORY / "verdicts.csv"
    with pytest.raises(UsageError, match="rows of a watch"):
        gpuad.predict(
            model_path,
            image_path,
            csv="a.csv",
            on_batch=lambda _: shutil.copy(stored_path, "a.csv"),
        )
    assert Path("a.csv").read_bytes() == stored_path.read_bytes()


def test_dash_writes_only_the_records_to_stdout(cli, model_path, image_path):
    _, stdout, _ = cli("predict", model_path, image_path, "--json", "-")
    record = json.loads(stdout)
    assert record["path"] == str(image_path)
    assert record["drift"] is False

    _, stdout, _ = cli("predict", model_path, image_path, "--csv", "-")
    header, row = csv.reader(stdout.splitlines())
    assert ",".join(header) == "path,score,verdict,calibrated,heat_map,error,reason,drift"
    assert (row[0], row[-1]) == (str(image_path), "False")
    assert list(Path().iterdir()) == []


def test_dash_is_stdout_for_evaluate_and_sweep(cli, parts_root):
    options = parts_root / "board", "--method=pca"
    _, stdout, _ = cli("evaluate", *options, "--set=size=8", "--json", "-")
    assert json.loads(stdout)["method"] == "pca"
    _, stdout, _ = cli("sweep", *options, "--grid=size=8,12", "--csv", "-")
    assert sorted(row["size"] for row in csv.DictReader(stdout.splitlines())) == ["12", "8"]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("options", ["--csv=- --json=-", "--heatmaps=-", "--masks=-"])
def test_unusable_dash_is_a_usage_error(cli, model_path, image_path, options):
    status, stdout, _ = cli("predict", model_path, image_path, *options.split())
    assert (status, stdout) == (2, "")
    assert list(Path().iterdir()) == []


@pytest.mark.skipif(sys.platform == "win32", reason="there is no /dev/stdout")
def test_redirected_descriptors_are_appended_to(model_path, image_path):
    for name in "out.log", "err.log":
        Path(name).write_text("earlier\n")
    Path("link").symlink_to("/dev/stderr")
    command = [*COMMAND, "predict", model_path, image_path, "--json=/dev/stdout", "--csv=link"]
    with Path("out.log").open("a") as stdout, Path("err.log").open("a") as stderr:
        subprocess.run(command, stdout=stdout, stderr=stderr, check=True)
    first_line, record_line = Path("out.log").read_text().splitlines()
    assert first_line == "earlier"
    assert json.loads(record_line)["path"] == str(image_path)
    assert Path("err.log").read_text().startswith("earlier\n")
    assert "path,score,verdict" in Path("err.log").read_text()


# Exits at the first import of ONNX Runtime, so that its telemetry cannot start if the test fails.
TELEMETRY_SCRIPT = """
import os, sys

class ImportProbe:
    def find_spec(self, name, path=None, target=None):
        if name.startswith("onnxruntime") and "_find_and_load" in sys._getframe(2).f_code.co_name:
            print("ORT_DISABLE_TELEMETRY", os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, ImportProbe())
from gpuad.cli import main
main(sys.argv[1:])
"""


def assert_telemetry_is_disabled_at_import(*arguments):
    environment = os.environ.copy()
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    command = [sys.executable, "-c", TELEMETRY_SCRIPT, *arguments, "--backend=cpu"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert process.stdout == "ORT_DISABLE_TELEMETRY 1\n", process.stderr


def test_export_disables_telemetry_before_onnx_runtime_is_imported(model_path):
    if list_missing_packages(["ndonnx"]):
        pytest.skip("export requires ndonnx")
    assert_telemetry_is_disabled_at_import("export", model_path, "-o", "part.onnx")


@pytest.mark.usefixtures("shared_data")
def test_dino_disables_telemetry_before_onnx_runtime_is_imported(parts_root):
    options = "--method=dino", "--set=size=56", "-o", "part.gpuad"
    assert_telemetry_is_disabled_at_import("fit", parts_root / "board/train", *options)
