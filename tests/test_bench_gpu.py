"""`bench.gpu` on the stand-in, so that a rented GPU's time is not lost to a bug in the script."""

import json

from bench import gpu


def run_steps(tmp_path, *arguments):
    path = tmp_path / "results.json"
    status = gpu.main(
        ["--quick", "--size", "32", "--backend", "strict", "--json", str(path), *arguments]
    )
    return status, json.loads(path.read_text())["backends"]["strict"]


def test_every_step_runs(tmp_path):
    status, reports = run_steps(tmp_path)
    assert reports.keys() == {"device", *gpu.STEPS}
    for name in gpu.STEPS:
        assert reports[name]["passed"], reports[name]
        assert "skipped" not in reports[name]
    assert status == 0
    for name in "score-dino", "predict", "sweep", "score-patch-pca":
        assert len(reports[name]["rows"]) >= 2
        assert all(
            row["gpuad_value"] > 0 and row["baseline_value"] > 0 for row in reports[name]["rows"]
        )


def test_a_failing_step_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setitem(gpu.STEPS, "tests", gpu.Step(lambda config: 1 / 0))
    status, reports = run_steps(tmp_path, "tests", "parity")
    assert status == 1
    assert "ZeroDivisionError" in reports["tests"]["output"]
    assert reports["parity"]["passed"]


def test_no_step_starts_after_the_time_limit(tmp_path):
    _, reports = run_steps(tmp_path, "parity", "--seconds", "0")
    assert "time limit" in reports["parity"]["skipped"]
