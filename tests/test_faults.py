"""Signals, full disks and memory limits, in real subprocesses."""

import signal
import subprocess
import sys

import pytest

import gpuad
from gpuad import memory
from gpuad.errors import OutOfMemoryError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")


def run_cli_process(setup_code, *arguments):
    """Run `setup_code` and then the CLI in a subprocess, which must print no traceback."""
    code = f"import os, resource, signal; {setup_code}; from gpuad.cli import run; run()"
    command = [sys.executable, "-B", "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in process.stderr
    return process


@pytest.fixture
def output_path(tmp_path):
    """The only entry of its directory."""
    return tmp_path / "outputs" / "output"


def read_file_version(path):
    """The inode and the time tell a file from an identical replacement."""
    return path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns


@pytest.fixture(params=["model", "csv", "report", "json"])
def write_command(request, cli, parts_root, tmp_path, output_path):
    """The arguments of a command that overwrites its earlier output at `output_path`."""
    board = parts_root / "board"
    method_options = "--method", "pca", "--set", "size=32"
    model_path = tmp_path / "model"
    gpuad.create("pca", size=32).fit(board / "train").save(model_path)
    commands = {
        "model": ("fit", board / "train", *method_options, "-o", output_path),
        "csv": ("predict", model_path, board / "test", "--csv", output_path),
        "report": ("predict", model_path, board / "test", "--report", output_path),
        "json": ("evaluate", board, *method_options, "--json", output_path),
    }
    assert cli(*commands[request.param])[0] == 0
    return commands[request.param]


def test_full_disk_preserves_the_existing_output(write_command, output_path):
    previous_version = read_file_version(output_path)
    limit_file_size = "resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))"
    process = run_cli_process(limit_file_size, *write_command)
    assert process.returncode == 1
    assert f"Cannot write {output_path}" in process.stderr
    assert list(output_path.parent.iterdir()) == [output_path]
    assert read_file_version(output_path) == previous_version


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_during_write_preserves_the_existing_output(
    write_command, output_path, signal_number
):
    previous_version = read_file_version(output_path)
    raise_signal_on_fsync = (
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"os.fsync = lambda _: signal.raise_signal({int(signal_number)})"
    )
    process = run_cli_process(raise_signal_on_fsync, *write_command)
    is_sigkill = signal_number == signal.SIGKILL
    assert process.returncode == (-9 if is_sigkill else 130)
    assert read_file_version(output_path) == previous_version
    stale_names = [path.name for path in output_path.parent.iterdir() if path != output_path]
    if stale_names:
        assert is_sigkill
        assert all(name.endswith(".part") for name in stale_names)
        assert run_cli_process("pass", *write_command).returncode == 0
        assert list(output_path.parent.iterdir()) == [output_path]


def test_fit_that_exceeds_the_memory_limit_is_rejected(parts_root, tmp_path):
    limit_memory = "resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))"
    command = "fit", parts_root / "board" / "train", "-o", tmp_path / "model", "--method", "pca"
    process = run_cli_process(limit_memory, *command, "--set", "size=8000")
    assert process.returncode == 1
    assert "needs about 32 GB" in process.stderr
    assert "smaller size" in process.stderr
    assert run_cli_process(limit_memory, *command).returncode == 0


def test_out_of_memory_candidate_does_not_abort_a_sweep(parts_root, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 10**8)
    small_row, large_row = gpuad.sweep(parts_root / "board", "pca", {"size": [32, 4000]})
    assert small_row["failure"] == ""
    assert large_row["failure"].startswith("Fitting")
    with pytest.raises(OutOfMemoryError, match="patch-pca on 30 images of 4000 x 4000"):
        gpuad.evaluate(parts_root, "patch-pca", size=4000)
