"""Local sweeps: results, grids, the CSV checkpoint, and selection of the winner."""

import csv
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.stats import norm

import gpuad
from gpuad.datasets.layouts import find_categories
from gpuad.errors import DataError, UsageError
from gpuad.interfaces import ExecutionContext
from gpuad.metrics.image import compute_auroc, compute_auroc_interval
from gpuad.numerics import one_class_grid
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.scorers import svm
from gpuad.scorers.components import PCAConfig
from gpuad.training.candidates import score_candidates
from gpuad.workflows import sweep_prefetch, sweep_tasks
from gpuad.workflows.grid import expand_grid
from gpuad.workflows.loading import load_category
from gpuad.workflows.selection import compute_selection_mask
from gpuad.workflows.sweep_file import Experiment, open_sweep_file

GRID = {"n_components": [4, 12], "gamma": [0.001, 0.1], "nu": [0.05, 0.5]}
STORED_DIRECTORY = Path(__file__).parent / "stored" / "sweeps"


def run_sweep(root, csv_path=None, grid=GRID, **params):
    return gpuad.sweep(root, "ocsvm", grid, csv=csv_path, **{"size": 24, **params})


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def spy_on(monkeypatch, owner, name):
    """Return a list that receives the positional arguments of each call of `owner.name`."""
    calls = []
    function = getattr(owner, name)

    def record_call(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize(
    ("method", "grid"),
    [
        ("ocsvm", {"n_components": [3, 0.7, None], "gamma": [1e-4, 0.1], "nu": [0.005, 0.1, 0.5]}),
        ("ocsvm", {"whiten": [True, False], "kernel": ["rbf", "poly"], "size": [16, (8, 24)]}),
        ("ocsvm", {"pca_kernel": [None, "rbf"], "n_components": [3, 9, 0.5]}),
        ("pca", {"n_components": [1, 5, 29, 0.5], "error": ["mse", "max", "top"]}),
        ("pca", {"n_components": [2, 5], "svd_solver": ["exact", "randomized"]}),
    ],
)
def test_each_row_equals_separate_fit(parts_root, backend, method, grid):
    fixed_params = {"backend": backend.name, "false_alarm_rate": None}
    if "size" not in grid:
        fixed_params["size"] = 24
    rows = gpuad.sweep(parts_root / "board", method, grid, **fixed_params)
    assert [tuple(row[name] for name in grid) for row in rows] == list(product(*grid.values()))
    for row in rows:
        swept_values = {name: row[name] for name in grid}
        report = gpuad.evaluate(parts_root / "board", method, **fixed_params, **swept_values)
        assert row["image_auroc"] == pytest.approx(report.mean["image_auroc"], abs=1e-3)


@pytest.mark.parametrize(("method", "grid"), [("ocsvm", GRID), ("pca", {"n_components": "1:29:8"})])
def test_shared_computation_matches_separate_fit_scores(parts_root, backend, method, grid):
    train, test = load_category(find_categories(parts_root)[0], PreprocessingConfig(24))
    candidates = expand_grid(
        gpuad.create(method, size=24, backend=backend.name, keep_suspects=True), grid
    )
    specs = [candidate.build_spec() for candidate in candidates]
    batches = score_candidates(specs, train, test.pixels, 0, ExecutionContext(backend))
    scores_by_index = {index: row for batch in batches for index, row in zip(*batch, strict=True)}
    for index, candidate in enumerate(candidates):
        predictor = candidate.fit_batch(train).predictor
        expected_scores = predictor.score_batches(predictor.split(test))
        assert_allclose(scores_by_index[index], expected_scores, rtol=1e-3)


def test_mvtec_rows_equal_separate_fits(shared_data, backend):
    directory = shared_data / "mvtec" / "bottle"
    fixed_params = {"size": 64, "backend": backend.name, "false_alarm_rate": None}
    grid = {"n_components": [10, 100], "gamma": "1e-4:1e-1:3:log", "nu": [0.005, 0.05, 0.5]}
    for row in gpuad.sweep(directory, "ocsvm", grid, **fixed_params)[::2]:
        report = gpuad.evaluate(
            directory, "ocsvm", **fixed_params, **{name: row[name] for name in grid}
        )
        assert row["image_auroc"] == pytest.approx(report.mean["image_auroc"], abs=1e-3)


def test_decoding_and_decomposition_run_once_per_size(parts_root, monkeypatch, device):
    loads = spy_on(monkeypatch, sweep_prefetch, "load_category")
    decompositions = spy_on(monkeypatch, PCAConfig, "decompose")
    solves = spy_on(monkeypatch, one_class_grid, "solve_one_class")
    gpuad.sweep(parts_root / "board", "ocsvm", {**GRID, "size": [16, 24]}, backend=device)
    assert len(loads) == len(decompositions) == 2
    assert [args[1].shape for args in solves] == [(4, 2), (4, 2)]


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("nu", "0.1, 0.2,0.1", [0.1, 0.2]),
        ("nu", "0.1:0.3:3", [0.1, 0.2, 0.3]),
        ("gamma", "1e-4:1e-1:4:log", [1e-4, 1e-3, 1e-2, 1e-1]),
        ("gamma", "1:2:3", [1, 1.5, 2]),
        ("n_components", "1:4:7,0.9", [1, 2, 3, 4, 0.9]),
        ("size", "32:128:3:log,20x30", [32, 64, 128, "20x30"]),
        ("whiten", "true,False", [True, False]),
    ],
)
def test_grid_string_expands_to_values(name, text, values):
    candidates = expand_grid(gpuad.create("ocsvm"), {name: text})
    assert [getattr(candidate, name) for candidate in candidates] == values


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"gama": [1]}, "Did you mean 'gamma'"),
        ({"kernel": "rbf,ploy"}, "Did you mean 'poly'"),
        ({"kernel": "rbf,linear"}, "refuses"),
        ({"nu": [0.1, 1.5]}, "nu must be"),
        ({"nu": []}, "no values"),
        ({"nu": "0.1:0.2"}, "not a valid range"),
        ({"gamma": "0:1:3:log"}, "above 0"),
        ({"gamma": "1:2:9999999999"}, "COUNT"),
        ({"gamma": "1:2:2000", "nu": "0.1:0.9:2000"}, "4,000,000 settings"),
        ({"size": [8]}, "both fixed and in the grid"),
    ],
)
def test_invalid_grid_fails_before_any_io(tmp_path, grid, message):
    with pytest.raises(UsageError, match=message):
        run_sweep(tmp_path / "no such directory", tmp_path / "out.csv", grid)
    assert not list(tmp_path.iterdir())


def test_failed_candidate_is_recorded_and_retried(parts_root, tmp_path, monkeypatch, cli):
    def create_failing_candidate(scale_index, kernel, nu):
        if nu == 0.2:
            raise ZeroDivisionError
        return one_class_grid.SvmCandidate(scale_index, kernel, nu)

    path = tmp_path / "out.csv"
    command = "sweep", parts_root / "board", "--method", "ocsvm", "--set", "size=24", "--csv", path
    command += "--grid", "nu=0.1,0.2,0.3", "--grid", "n_components=5,500"
    with monkeypatch.context() as patch:
        patch.setattr(svm, "SvmCandidate", create_failing_candidate)
        status, stdout, _ = cli(*command)
    assert status == 1
    assert "4 of 6 rows failed" in stdout
    assert {row["nu"] for row in read_csv_rows(path) if row["image_auroc"]} == {"0.1", "0.3"}
    cli(*command)
    assert (
        sorted(row["failure"][:16] for row in read_csv_rows(path))
        == [""] * 3 + ["n_components=500"] * 3
    )


@pytest.mark.parametrize("seed", range(6))
def test_truncated_file_resumes_with_only_missing_rows(parts_root, tmp_path, monkeypatch, seed):
    path = tmp_path / "out.csv"
    expected = run_sweep(parts_root, path)
    content = path.read_bytes()
    expected_csv_rows = read_csv_rows(path)
    header_length = content.index(b"\n") + 1
    truncated = content[: np.random.default_rng(seed).integers(header_length, len(content))]
    path.write_bytes(truncated)
    solves = spy_on(monkeypatch, one_class_grid, "solve_one_class")
    assert run_sweep(parts_root, path) == expected
    solved_count = sum(len(set(nu_values)) for args in solves for nu_values in args[1])
    saved_count = truncated.count(b"\r") - 1
    assert solved_count == 16 - saved_count
    assert sorted(map(str, read_csv_rows(path))) == sorted(map(str, expected_csv_rows))


def test_file_saved_by_spreadsheet_resumes_with_moved_dataset(parts_root, tmp_path, monkeypatch):
    path = tmp_path / "out.csv"
    expected = run_sweep(parts_root, path)
    text = path.read_text().replace(",0.001,", ",1.00E-03,").replace("\n", ",note\n")
    path.write_text("\ufeffsep=,\n" + text.replace("category", " Category") + ",,,\n \n")
    monkeypatch.setattr(sweep_prefetch, "load_category", None)
    moved = shutil.copytree(parts_root, tmp_path / "moved")
    assert run_sweep(moved, path, backend="strict") == expected


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize("separator", [",", ";"])
def test_rounded_cells_do_not_duplicate_rows(parts_root, tmp_path, is_format_1, separator):
    grid = {"gamma": "1e-3:1e-1:4:log"}
    path = tmp_path / "out.csv"
    run_sweep(parts_root / "board", path, grid)
    rows = read_csv_rows(path)
    for row in rows:
        row["gamma"] = format(float(row["gamma"]), ".2E" if is_format_1 else ".2f")
        row["gamma"] = row["gamma"].replace(".", "," if separator == ";" else ".")
        if is_format_1:
            row |= {"format": "1", "fixed": row["fixed"].partition(',"(row)"')[0] + "}"}
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([rows[0], *map(dict.values, rows)])
    assert len(run_sweep(parts_root / "board", path, grid)) == len(read_csv_rows(path)) == 4


def test_format_1_file_is_read_and_locked(tmp_path):
    (tmp_path / "old.csv").write_text(
        "category,nu,image_auroc,selection_auroc,holdout_auroc,failure,method,fixed,data,format\n"
        'bottle,0.1,0.75,0.5,1.0,,ocsvm,"{""size"":""86""}",sha256:0123456789abcdef,1\n'
    )
    experiment = Experiment("ocsvm", ("nu",), {"size": "86"}, {"bottle": "sha256:0123456789abcdef"})
    with open_sweep_file(tmp_path / "old.csv", experiment) as file:
        assert file.finished_rows["bottle", "0.1"]["image_auroc"] == 0.75
        with (
            pytest.raises(DataError, match="Another sweep"),
            open_sweep_file(file.path, experiment),
        ):
            pass


@pytest.mark.parametrize(
    ("method", "grid", "params"),
    [
        ("ocsvm", {"nu": [0.1, 0.5]}, {}),
        ("patch-pca", {"scales": [1, 2]}, {}),
        ("patch-svdd", {"latent": [4]}, {"steps": 0, "pretrained": False, "width": 4}),
    ],
)
def test_released_format_1_file_resumes(tmp_path, method, grid, params):
    check_resume(STORED_DIRECTORY / f"{method}.csv", tmp_path, method, grid, params)


@pytest.mark.parametrize(
    ("method", "grid"), [("ocsvm", {"nu": [0.1, 0.5]}), ("patch-pca", {"scales": [1, 2]})]
)
def test_released_format_2_file_resumes(tmp_path, monkeypatch, method, grid):
    scoring_calls = spy_on(monkeypatch, sweep_tasks, "score_candidates")
    stored_path = STORED_DIRECTORY / "format-2" / f"{method}.csv"
    path = check_resume(stored_path, tmp_path, method, grid, {})
    assert [len(args[0]) for args in scoring_calls] == [1]
    assert read_csv_rows(path) == read_csv_rows(stored_path)


def check_resume(stored_path, tmp_path, method, grid, params):
    """Resume a copy of `stored_path` twice, without its last row unless that is the only one."""
    stored_rows = read_csv_rows(stored_path)
    kept_count = max(len(stored_rows) - 1, 1)
    path = tmp_path / stored_path.name
    path.write_text("".join(stored_path.read_text().splitlines(keepends=True)[: 1 + kept_count]))
    expected_aurocs = [float(row["image_auroc"]) for row in stored_rows]
    for _ in range(2):
        rows = gpuad.sweep(STORED_DIRECTORY / "board", method, grid, csv=path, size=16, **params)
        assert [row["image_auroc"] for row in rows] == expected_aurocs
    assert read_csv_rows(path)[:kept_count] == stored_rows[:kept_count]
    assert len(read_csv_rows(path)) == len(rows)
    return path


def test_file_of_another_sweep_is_rejected_and_unchanged(parts_root, tmp_path):
    root = shutil.copytree(parts_root, tmp_path / "parts")
    path = tmp_path / "out.csv"
    run_sweep(root, path)
    original_content = path.read_bytes()

    def assert_rejected(message, **changes):
        with pytest.raises(DataError, match=message):
            run_sweep(root, path, **changes)
        assert path.read_bytes() == original_content

    assert_rejected("size=24, where this sweep has 32", size=32)
    assert_rejected("columns", grid={"nu": [0.05]})
    assert_rejected("category flange", categories="board")
    shutil.copy(root / "board/train/good/001.png", root / "board/train/good/000.png")
    assert_rejected("images or labels of board have changed")
    original_content = b"my notes"
    path.write_bytes(original_content)
    assert_rejected("columns")


def test_winner_is_selected_on_one_half_and_measured_on_holdout(parts_root):
    rows = run_sweep(parts_root / "board")
    [category] = rows.categories
    selection_mask = compute_selection_mask(category)
    winner = rows.winner()
    assert (selection_mask.sum(), category.defective[selection_mask].sum()) == (12, 6)
    report = gpuad.evaluate(category.directory, "ocsvm", size=24, **winner.params)
    scores = report.categories["board"].scores
    assert compute_auroc(category.defective[selection_mask], scores[selection_mask]) == max(
        row["selection_auroc"] for row in rows
    )
    assert (
        compute_auroc(category.defective[~selection_mask], scores[~selection_mask]) == winner.auroc
    )
    assert winner.interval[0] < winner.auroc <= winner.interval[1]
    assert winner.optimistic_auroc == max(row["image_auroc"] for row in rows)


def test_winner_raises_if_every_candidate_failed(parts_root):
    rows = run_sweep(parts_root / "board", grid={"n_components": [500]})
    assert "(every setting failed)" in rows.summary()
    with pytest.raises(DataError, match="No setting succeeded"):
        rows.winner()


@pytest.mark.parametrize("true_auroc", [0.5, 0.8, 0.97])
def test_interval_covers_true_auroc(true_auroc):
    is_anomalous = np.arange(40) < 28
    means = np.where(is_anomalous, np.sqrt(2) * norm.ppf(true_auroc), 0)
    aurocs = compute_auroc(is_anomalous, np.random.default_rng(0).normal(size=(500, 40)) + means)
    intervals = [compute_auroc_interval(auroc, 28, 12) for auroc in aurocs]
    coverage = np.mean([lower <= true_auroc <= upper for lower, upper in intervals])
    assert 0.93 <= coverage <= 0.995


@pytest.mark.parametrize(
    "grids", [["nu=0.1,0.5"], ["whiten=true,false", "nu=0.1,0.5", "gamma=1,2"]]
)
def test_cli_writes_plot_and_escapes_category_names(parts_root, tmp_path, cli, grids):
    shutil.copytree(parts_root / "board", tmp_path / "parts" / "=$a^{$ b")
    outputs = "--csv", tmp_path / "out.csv", "--plot", tmp_path / "plot.png"
    options = [argument for grid in grids for argument in ("--grid", grid)]
    for _ in range(2):
        status, stdout, _ = cli(
            "sweep", tmp_path / "parts", "--method", "ocsvm", *options, *outputs
        )
        assert status == 0
    assert "optimistic" in stdout
    assert "gpuad fit '" in stdout
    category_cells = [row["category"] for row in read_csv_rows(tmp_path / "out.csv")]
    assert category_cells == ["'=$a^{$ b"] * 2 ** len(grids)
    assert Image.open(tmp_path / "plot.png").width > 400
