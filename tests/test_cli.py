"""The evaluate, parity, demo and info commands, and the package's lazy imports."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

import gpuad
from gpuad.backend.strict import StrictBackend
from gpuad.numerics import one_class
from tests.small_detectors import create_small_detector, get_small_params


@pytest.fixture
def _only_torch_has_gpu(monkeypatch):
    monkeypatch.setattr("gpuad.backend.has_gpu", lambda name: name == "torch")


def test_evaluate_prints_a_table_and_writes_json(cli, parts_root, tmp_path):
    json_path = tmp_path / "new" / "report.json"
    options = ["--method", "ocsvm", "--json", json_path]
    options += ["--set", "size=24x32", "--set", "grayscale=True", "--set", "nu=0.1"]
    status, stdout, stderr = cli("evaluate", parts_root, *options)
    actual = json.loads(json_path.read_text())
    expected = gpuad.evaluate(parts_root, "ocsvm", size=(24, 32), grayscale=True, nu=0.1)
    assert status == 0
    assert actual["mean"] == expected.mean
    assert actual["categories"]["board"]["model"]["shape"] == [24, 32, 1]
    assert actual["parameters"]["nu"] == 0.1
    assert {"read", "fit", "score"} <= actual["seconds"].keys()
    assert f"{expected.mean['image_auroc']:.4f}" in stdout
    assert f"{expected.pooled_auroc:.4f}" in stdout
    assert "board: 30 training images" in stderr


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        (["--method", "pcaa"], 2, "Did you mean 'pca'"),
        (["--method", "ocsvm", "--set", "nu=2"], 2, "nu must be"),
        (["--set", "size"], 2, "NAME=VALUE"),
        (["--set", "categories=board"], 2, "Unknown"),
        (["--backend", "gpu"], 2, "Unknown backend"),
        (["--json", "."], 1, "Choose a file path"),
    ],
)
def test_evaluate_rejects_invalid_arguments_before_reading_the_dataset(
    cli, parts_root, arguments, expected_status, expected_message
):
    status, stdout, stderr = cli("evaluate", parts_root, *arguments)
    assert status == expected_status
    assert stdout == ""
    assert expected_message in stderr
    assert "training images" not in stderr


def test_evaluate_lists_every_corrupt_image_once(cli, parts_root, tmp_path):
    root = shutil.copytree(parts_root, tmp_path / "parts")
    corrupt_paths = [
        root / "board/train/good/000.png",
        root / "board/test/good/001.png",
        root / "flange/test/chip/000.png",
    ]
    for path in corrupt_paths:
        path.write_bytes(path.read_bytes()[:500])
    status, stdout, stderr = cli("evaluate", root)
    assert status == 1
    assert stdout == ""
    assert [stderr.count(str(path)) for path in corrupt_paths] == [1, 1, 1]


@pytest.mark.usefixtures("_only_torch_has_gpu")
def test_evaluate_reports_the_backend_that_each_method_uses(parts_root):
    params = get_small_params("autoencoder")
    comparison = gpuad.evaluate(
        parts_root / "board", ["autoencoder", "pca"], backend="auto", **params
    )
    assert comparison.reports["autoencoder"].to_dict()["backend"] == "torch"
    assert comparison.reports["pca"].to_dict()["backend"] == "cpu"


def test_evaluate_reports_the_backend_that_holds_a_fitted_model(parts_root, monkeypatch):
    detector = create_small_detector("pca").fit(parts_root / "board/train")
    monkeypatch.setenv("GPUAD_BACKEND", "strict")
    assert gpuad.evaluate(parts_root / "board", model=detector).backend.name == "cpu"


@pytest.mark.usefixtures("_only_torch_has_gpu")
def test_info_lists_every_backend_and_both_auto_selections(cli):
    status, stdout, _ = cli("info", "--backend", "auto")
    assert status == 0
    _, table, selections = stdout.split("\n\n")
    first_words = {line.split()[0] for line in table.splitlines()}
    assert {"torch", "cupy", "cuml", "cpu"} <= first_words
    network_selection, other_selection = selections.split("For the other methods")
    assert "Chosen: torch" in network_selection
    assert "Chosen: cpu" in other_selection


def test_info_names_the_setting_that_selects_the_backend(cli):
    assert "cpu for all methods, because GPUAD_BACKEND" in cli("info")[1]
    assert "strict for all methods, because --backend" in cli("info", "--backend", "strict")[1]


def test_parity_passes_on_the_sample_dataset(cli, device):
    status, stdout, _ = cli("parity", "--backend", device, "--method", "pca", "--method", "ocsvm")
    assert status == 0
    assert stdout.count(" ok") == 4
    assert ("stand-in" in stdout) == (device == "strict")


def test_parity_fails_if_the_device_pca_is_incorrect(cli, parts_root, monkeypatch):
    compute_norms = StrictBackend.compute_squared_column_norms

    def compute_biased_norms(backend, matrix):
        return compute_norms(backend, matrix) + 50

    monkeypatch.setattr(StrictBackend, "compute_squared_column_norms", compute_biased_norms)
    status, stdout, _ = cli("parity", parts_root, "--backend", "strict", "--method", "pca")
    assert status == 1
    assert "FAILED" in stdout


def test_parity_fails_if_the_device_svm_is_incorrect(parts_root, monkeypatch):
    params = {"backend": "strict", "size": 32, "n_components": 5}
    assert gpuad.parity(parts_root, "ocsvm", **params).passed
    solve_svms = StrictBackend.solve_svms

    def solve_with_incorrect_nu(backend, matrices, nu_values, tol):
        return solve_svms(backend, matrices, 9 * nu_values, tol)

    monkeypatch.setattr(StrictBackend, "solve_svms", solve_with_incorrect_nu)
    # Otherwise the solver's optimality check would detect the error before parity does.
    monkeypatch.setattr(one_class, "_check_optimality", lambda *_: None)
    assert not gpuad.parity(parts_root, "ocsvm", **params).passed


def test_demo_detects_the_sample_defects_and_writes_its_outputs(cli, tmp_path):
    status, stdout, _ = cli("demo", "--out", tmp_path)
    mean_row = next(line for line in stdout.splitlines() if line.startswith("mean"))
    mean_auroc = float(mean_row.split()[1])
    assert status == 0
    assert mean_auroc > 0.9
    assert stdout.strip().endswith(str(tmp_path / "report.html"))
    assert Image.open(tmp_path / "reconstruction.png").width > 800
    assert len(list(tmp_path.glob("sample-parts/board/ground_truth/*/*_mask.png"))) == 24


@pytest.mark.parametrize(
    ("code", "extra_deferred_modules"),
    [
        ("import gpuad.cli as cli; cli.build_parser().format_help()", ["numpy", "PIL"]),
        ("import gpuad; gpuad.create('ocsvm')", ["scipy"]),
    ],
)
def test_slow_imports_are_deferred(code, extra_deferred_modules):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    imported_modules = subprocess.check_output(command, text=True).split()
    deferred_modules = {"torch", "cupy", "cuml", "sklearn", "matplotlib", *extra_deferred_modules}
    assert deferred_modules.isdisjoint(imported_modules)


def test_every_public_name_is_importable():
    assert all(getattr(gpuad, name) for name in gpuad.__all__)
    assert sorted(gpuad.__all__) == sorted(gpuad._MODULES_BY_NAME)
