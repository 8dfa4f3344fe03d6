"""Core counts, thread counts and the BLAS thread limit."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from threadpoolctl import ThreadpoolController

from fallbacks import get_core_count, get_thread_count, limit_threads, map_on_threads, threads

AFFINITY_CORE_COUNT = 8


@pytest.fixture(autouse=True)
def cgroup_root(tmp_path, monkeypatch):
    """Simulate a machine with 8 cores, an empty cgroup file system and no thread variables."""
    affinity = set(range(AFFINITY_CORE_COUNT))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: affinity, raising=False)
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("VECLIB_MAXIMUM_THREADS", raising=False)
    get_core_count.cache_clear()
    yield tmp_path
    get_core_count.cache_clear()


@pytest.fixture
def unknown_blas(monkeypatch):
    """Simulate a BLAS that threadpoolctl does not recognize, such as Accelerate."""
    empty_controller = ThreadpoolController().select(user_api=[])
    monkeypatch.setattr(threads, "_get_blas_controller", lambda: empty_controller)


def write_files(root, contents_by_path):
    for relative_path, contents in contents_by_path.items():
        path = root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents + "\n")


def make_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "quota_files", "expected"),
    [
        pytest.param("0::/", {}, 8, id="no-quota-file"),
        pytest.param("0::/", {"cpu.max": "max 100000"}, 8, id="v2-unlimited"),
        pytest.param("0::/", {"cpu.max": "100000 50000"}, 2, id="v2"),
        pytest.param("0::/", {"cpu.max": "250000 100000"}, 3, id="v2-rounds-up"),
        pytest.param("0::/", {"cpu.max": "1000 100000"}, 1, id="v2-below-one-core"),
        pytest.param("0::/", {"cpu.max": "6400000 100000"}, 8, id="v2-above-affinity"),
        pytest.param("0::/", {"cpu.max": "invalid"}, 8, id="v2-malformed"),
        pytest.param("0::/", {"cpu.max": "100000 0"}, 8, id="v2-zero-period"),
        pytest.param("0::/a/b", {"a/b/cpu.max": "300000 100000"}, 3, id="v2-nested"),
        pytest.param(
            "0::/a/b",
            {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"},
            2,
            id="v2-ancestor",
        ),
        pytest.param("1:cpu:/", make_v1_files("cpu", "-1"), 8, id="v1-unlimited"),
        pytest.param("2:cpu,cpuacct:/a\n0::/", make_v1_files("cpu/a", "300000"), 3, id="v1"),
        pytest.param("1:cpu:/docker/a", make_v1_files("cpu", "200000"), 2, id="v1-host-path"),
        pytest.param("2:cpuset:/a\n1:cpu:/", make_v1_files("cpu/a", "100000"), 8, id="v1-cpuset"),
    ],
)
def test_core_count_respects_the_cgroup_quota(cgroup_root, membership, quota_files, expected):
    write_files(cgroup_root, {"membership": membership, **quota_files})
    assert get_core_count() == expected


@pytest.mark.parametrize(("cpu_count", "expected"), [(10, 10), (None, 1)])
def test_core_count_without_affinity_or_cgroups(monkeypatch, cpu_count, expected):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: cpu_count)
    assert get_core_count() == expected


def test_core_count_is_cached(cgroup_root):
    assert get_core_count() == AFFINITY_CORE_COUNT
    write_files(cgroup_root, {"membership": "0::/", "cpu.max": "100000 100000"})
    assert get_core_count() == AFFINITY_CORE_COUNT


@pytest.mark.parametrize(("blas_thread_count", "expected"), [(3, 3), (64, AFFINITY_CORE_COUNT)])
def test_thread_count_follows_blas_up_to_the_core_count(monkeypatch, blas_thread_count, expected):
    controller = SimpleNamespace(lib_controllers=[SimpleNamespace(num_threads=blas_thread_count)])
    monkeypatch.setattr(threads, "_get_blas_controller", lambda: controller)
    assert get_thread_count() == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "3"}, 3),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "64"}, 8),
        ({"VECLIB_MAXIMUM_THREADS": "2"}, 2),
        ({"OMP_NUM_THREADS": "3", "VECLIB_MAXIMUM_THREADS": "5"}, 3),
        ({"OMP_NUM_THREADS": "0", "VECLIB_MAXIMUM_THREADS": "invalid"}, 8),
    ],
)
def test_thread_count_with_unknown_blas(unknown_blas, monkeypatch, environment, expected):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    assert get_thread_count() == expected


def test_thread_pools_do_not_nest_with_unknown_blas(unknown_blas):
    def get_thread_ids(_):
        nested_ids = map_on_threads(lambda _: threading.get_ident(), range(4))
        return threading.get_ident(), set(nested_ids)

    for worker_id, nested_ids in map_on_threads(get_thread_ids, range(4)):
        assert worker_id != threading.get_ident()
        assert nested_ids == {worker_id}
    assert get_thread_count() == AFFINITY_CORE_COUNT


def test_the_thread_that_limits_blas_keeps_its_thread_count(unknown_blas):
    with limit_threads(10):
        assert get_thread_count() == AFFINITY_CORE_COUNT


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and a BLAS with a thread limit")
def test_forked_child_releases_a_limit_set_by_another_thread():
    # A new interpreter, since forking pytest's multithreaded process is unsafe.
    script = """
        import os, threading
        from fallbacks import threads

        os.sched_getaffinity = lambda pid: {0, 1}
        threads._read_cgroup_core_limits = list
        threads._get_blas_controller().limit(limits=2)
        limit_is_set = threading.Event()

        def hold_limit():
            with threads.limit_threads(10):
                limit_is_set.set()
                threading.Event().wait()

        threading.Thread(target=hold_limit, daemon=True).start()
        limit_is_set.wait()
        if os.fork() == 0:
            print("child", threads.get_thread_count(), flush=True)
            os._exit(0)
        os.wait()
        print("parent", threads.get_thread_count())
    """
    output = subprocess.check_output(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=Path(__file__).parents[1],
        text=True,
        timeout=60,
    )
    assert output.splitlines() == ["child 2", "parent 1"]
