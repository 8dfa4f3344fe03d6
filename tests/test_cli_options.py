"""Options that every command shares: repetition, the choice of backend, and --profile."""

import os
import re
import time

import pytest

from gpuad.cli.backend_selection import select_backend
from gpuad.cli.profiling import print_profile
from gpuad.io.prefetch import prefetch_map


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["fit", "good", "-o", "a", "-o", "b"], "--output takes one value, but got a and b"),
        (["predict", "model", "new", "--csv", "a", "--csv", "b"], "--csv takes one value"),
        (["evaluate", "root", "--model", "a", "--model", "b"], "--model takes one value"),
        (["fit", "-o", "a", "--set", "size=8", "--set", "size=9"], "size takes one value"),
        (["predict", "m", "new", "--threshold", "1", "--set", "threshold=2"], "both 2 and 1"),
    ],
)
def test_conflicting_repetition_is_a_usage_error(cli, arguments, expected_message):
    status, _, stderr = cli(*arguments)
    assert status == 2
    assert expected_message in stderr


@pytest.mark.parametrize(
    ("method", "options", "is_cpu"),
    [
        ("pca", {"needs_fit": True}, True),
        ("pca", {"needs_fit": True, "setting_count": 100_000}, False),
        ("dino", {"needs_fit": True}, False),
        ("cutpaste", {"needs_fit": True}, False),
        ("patch-pca", {"needs_fit": False}, True),
    ],
)
def test_auto_weighs_the_job_against_the_device_start(
    monkeypatch, tmp_path, method, options, is_cpu
):
    monkeypatch.setattr("gpuad.cli.backend_selection.has_cuda_driver", lambda: True)
    for index in range(100):
        (tmp_path / f"{index}.png").touch()
    params = select_backend({"backend": "auto"}, [method], [tmp_path], **options)
    assert params == {"backend": "cpu" if is_cpu else "auto"}
    assert select_backend({"backend": "cupy"}, [method], [tmp_path], **options) == {
        "backend": "cupy"
    }


def test_profile_names_the_stages_of_a_command(cli, parts_root, tmp_path):
    options = ["--method", "patch-pca", "--set", "size=64", "--profile"]
    status, stdout, stderr = cli("fit", parts_root / "board/train", "-o", tmp_path / "m", *options)
    assert status == 0
    assert "Profile" not in stdout
    assert re.search(r"\n  fit and score +\d+\.\d\d s +\d+%", stderr)


@pytest.mark.skipif(os.name != "posix", reason="The stand-in for nvidia-smi is a shell script.")
def test_profile_reports_waits_and_the_idle_fraction(monkeypatch, tmp_path, capsys):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\nprintf '0, 100\\n1, [N/A]\\n0, 50\\n'\n: > \"$0.done\"\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with print_profile():
        list(prefetch_map(wait_for_file, [tmp_path / "nvidia-smi.done"] * 2, ahead=2))
    stderr = capsys.readouterr().err
    assert "read and decode" in stderr
    assert re.findall(r"GPU (\d) was idle for .* \((\d+)%\)", stderr) == [("0", "25")]


def wait_for_file(path):
    time.sleep(0.1)
    while not path.exists():
        time.sleep(0.01)
