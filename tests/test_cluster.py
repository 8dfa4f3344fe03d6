"""Sweeps in subprocesses and on Dask workers at 127.0.0.1, including killed processes."""

import csv
import os
import signal
import subprocess
import sys
import time

import distributed
import psutil
import pytest

import gpuad
from gpuad.workflows import cluster

GRID = {"size": "16:63:48", "nu": "0.05,0.5"}


def normalize_rows(rows):
    return sorted(
        (row["category"], int(row["size"]), float(row["nu"]), float(row["image_auroc"]))
        for row in rows
    )


@pytest.fixture(scope="module")
def expected_rows(parts_root):
    return normalize_rows(gpuad.sweep(parts_root, "ocsvm", GRID))


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def start_sweep(root, path, *options, **popen_options):
    """Start the CLI, and return its process once the first rows are in the CSV file."""
    grid_options = [f"--grid={name}={values}" for name, values in GRID.items()]
    command = ["sweep", root, "--method", "ocsvm", *grid_options, "--csv", path, *options]
    process = psutil.Popen(
        [sys.executable, "-m", "gpuad", *command], stdout=subprocess.DEVNULL, **popen_options
    )
    deadline = time.monotonic() + 120
    while not (path.exists() and read_csv_rows(path)):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return process


def test_killed_worker_loses_no_rows_and_sockets_are_loopback_only(
    parts_root, tmp_path, expected_rows
):
    path = tmp_path / "out.csv"
    process = start_sweep(parts_root, path, "--workers", "2")
    process.suspend()
    children = process.children(recursive=True)
    workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    connections = [
        connection for owner in (process, *children) for connection in owner.net_connections()
    ]
    row_count_at_kill = len(read_csv_rows(path))
    workers[0].kill()
    process.resume()
    assert process.wait(120) == 0
    assert len(workers) == 2
    assert row_count_at_kill < len(expected_rows)
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
    assert normalize_rows(read_csv_rows(path)) == expected_rows


def test_ctrl_c_shows_no_traceback_and_leaves_no_worker(parts_root, tmp_path):
    process = start_sweep(
        parts_root,
        tmp_path / "out.csv",
        "--workers",
        "2",
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    children = process.children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("rows to compute\ngpuad: interrupted\n")
    assert process.returncode == 130
    assert psutil.wait_procs(children, 10)[1] == []


def test_killed_sweep_resumes(parts_root, tmp_path, expected_rows):
    path = tmp_path / "out.csv"
    process = start_sweep(parts_root, path)
    process.kill()
    process.wait()
    assert len(read_csv_rows(path)) < len(expected_rows)
    assert (
        normalize_rows(gpuad.sweep(parts_root, "ocsvm", GRID, csv=path, workers=2)) == expected_rows
    )
    assert normalize_rows(read_csv_rows(path)) == expected_rows


def test_existing_cluster_matches_local_sweep(parts_root):
    grid = {"n_components": [5, 10, 20], "nu": [0.1, 0.5]}
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_port": 0,
    }
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **loopback_options
    ) as local_cluster:
        rows = gpuad.sweep(
            parts_root / "board", "ocsvm", grid, scheduler=local_cluster.scheduler_address
        )
    assert rows == gpuad.sweep(parts_root / "board", "ocsvm", grid)


def test_workers_get_gpus_and_threads_without_changing_parent_environment(monkeypatch):
    monkeypatch.setattr(cluster, "list_gpu_ids", lambda _: ["2", "5"])
    monkeypatch.setattr(cluster, "get_core_count", lambda: 9)
    original_environment = dict(os.environ)
    with cluster.connect(3, None, None) as client:
        environments = [psutil.Process(pid).environ() for pid in client.run(os.getpid).values()]
    assert sorted(environment["CUDA_VISIBLE_DEVICES"] for environment in environments) == [
        "2",
        "2",
        "5",
    ]
    assert {environment["OMP_NUM_THREADS"] for environment in environments} == {"3"}
    assert dict(os.environ) == original_environment


def test_local_workers_do_not_get_malloc_trim_threshold(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")  # As after a LocalCluster.
    with cluster.connect(1, None, None) as client:
        [pid] = client.run(os.getpid).values()
        initial_environment = psutil.Process(pid).environ()
        [current_value] = client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values()
    assert "MALLOC_TRIM_THRESHOLD_" not in initial_environment
    assert current_value is None
