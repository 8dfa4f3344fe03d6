"""A local sweep decodes the next category while it starts the device or solves the current one."""

import shutil
import signal
import threading
from concurrent.futures import CancelledError
from contextvars import ContextVar

import pytest

import gpuad
from gpuad.datasets.layouts import Category, find_categories
from gpuad.errors import BackendError, ImageError
from gpuad.preprocessing.config import PreprocessingConfig
from gpuad.workflows import sweep_prefetch, sweep_tasks
from gpuad.workflows.loading import load_category

# This only bounds a test that would otherwise deadlock.
TIMEOUT_SECONDS = 60


def run_sweep(root, **options):
    return gpuad.sweep(root, "pca", {"n_components": [2]}, size=16, **options)


def wrap_function(monkeypatch, owner, name, before=None, after=None):
    """Call `before` and `after` with the first argument of each call of `owner.name`."""
    function = getattr(owner, name)

    def call_with_hooks(first_argument, *args, **kwargs):
        if before:
            before(first_argument)
        try:
            return function(first_argument, *args, **kwargs)
        finally:
            if after:
                after(first_argument)

    monkeypatch.setattr(owner, name, call_with_hooks)


@pytest.fixture
def root(parts_root, tmp_path):
    """A dataset with the categories a, b and c."""
    for name in "abc":
        shutil.copytree(parts_root / "board", tmp_path / "dataset" / name)
    return tmp_path / "dataset"


@pytest.fixture
def load_finished(monkeypatch):
    """An event for each category name, which is set when its `load_category` returns or raises."""
    events = {name: threading.Event() for name in "abc"}
    wrap_function(
        monkeypatch,
        sweep_prefetch,
        "load_category",
        after=lambda category: events[category.name].set(),
    )
    return events


def test_exactly_one_category_is_decoded_ahead(root, monkeypatch, load_finished):
    started_names = []
    started_names_by_task = {}
    next_names = {"a": "b", "b": "c", "c": "c"}

    def wait_for_next_category(task):
        assert load_finished[next_names[task.category.name]].wait(TIMEOUT_SECONDS)
        started_names_by_task[task.category.name] = "".join(started_names)

    wrap_function(
        monkeypatch,
        sweep_prefetch,
        "load_category",
        before=lambda category: started_names.append(category.name),
    )
    wrap_function(monkeypatch, sweep_tasks, "compute_candidate_rows", before=wait_for_next_category)
    assert [row["failure"] for row in run_sweep(root)] == ["", "", ""]
    assert started_names_by_task == {"a": "ab", "b": "abc", "c": "abc"}


@pytest.mark.parametrize("backend_name", ["auto", "cpu", "torch"])
def test_device_starts_while_first_category_decodes(root, monkeypatch, backend_name):
    if backend_name == "torch":
        pytest.importorskip("torch")
    load_started = threading.Event()
    device_started = threading.Event()

    def wait_for_device(_):
        load_started.set()
        assert device_started.wait(TIMEOUT_SECONDS)

    def wait_for_load(_):
        assert load_started.wait(TIMEOUT_SECONDS)
        device_started.set()

    wrap_function(monkeypatch, sweep_prefetch, "load_category", before=wait_for_device)
    wrap_function(monkeypatch, gpuad.Detector, "check_installed", before=wait_for_load)
    assert [row["failure"] for row in run_sweep(root, backend=backend_name)] == ["", "", ""]


def test_missing_named_backend_fails_before_dataset_is_read(root, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuad.workflows.sweep.list_gpu_ids", lambda _: [])
    monkeypatch.setattr("gpuad.backend.get_unavailable_reason", lambda _: "no driver")
    monkeypatch.setattr(Category, "compute_digest", None)
    with pytest.raises(BackendError, match="cupy backend is not available"):
        run_sweep(root, backend="cupy", csv=tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [root]


def test_failed_device_start_writes_no_file(root, tmp_path, monkeypatch):
    def raise_backend_error(_):
        raise BackendError("no driver")

    monkeypatch.setattr(gpuad.Detector, "check_installed", raise_backend_error)
    with pytest.raises(BackendError, match="no driver"):
        run_sweep(root, csv=tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [root]


def test_error_in_next_category_is_raised_after_current_rows_are_saved(
    root, tmp_path, monkeypatch, load_finished
):
    def wait_for_failed_load(_):
        assert load_finished["b"].wait(TIMEOUT_SECONDS)

    (root / "b/train/good/005.png").write_bytes(b"not an image")
    wrap_function(monkeypatch, sweep_tasks, "compute_candidate_rows", before=wait_for_failed_load)
    with pytest.raises(ImageError, match=r"005\.png"):
        run_sweep(root, csv=tmp_path / "out.csv")
    _, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert [line.partition(",")[0] for line in lines] == ["a"]


def test_ctrl_c_cancels_decoding_without_waiting_for_it(root, monkeypatch):
    load_started = threading.Event()
    sweep_returned = threading.Event()
    observed = {}

    def block_load(category, config, cancel_event):
        observed["thread"] = threading.current_thread()
        load_started.set()
        observed["sweep_returned"] = sweep_returned.wait(TIMEOUT_SECONDS)
        observed["is_cancelled"] = cancel_event.is_set()

    def interrupt_wait(*_, **__):
        assert load_started.wait(TIMEOUT_SECONDS)
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(sweep_prefetch, "load_category", block_load)
    monkeypatch.setattr(sweep_prefetch, "wait", interrupt_wait)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(root)
    sweep_returned.set()
    observed["thread"].join(TIMEOUT_SECONDS)
    assert observed["thread"].daemon
    assert observed["sweep_returned"]
    assert observed["is_cancelled"]


def test_cancel_event_stops_decoding(parts_root):
    cancel_event = threading.Event()
    cancel_event.set()
    category = find_categories(parts_root)[0]
    with pytest.raises(CancelledError):
        load_category(category, PreprocessingConfig(16), cancel_event=cancel_event)


def test_background_thread_uses_callers_context_and_image_cache(root, tmp_path, monkeypatch):
    variable = ContextVar("variable", default="unset")
    variable.set("set")
    values = []
    monkeypatch.setenv("GPUAD_CACHE", str(tmp_path / "cache"))
    wrap_function(
        monkeypatch, sweep_prefetch, "load_category", before=lambda _: values.append(variable.get())
    )
    run_sweep(root)
    assert values == ["set"] * 3
    assert list((tmp_path / "cache").iterdir())


def test_large_categories_are_not_prefetched(root, monkeypatch):
    expected_rows = run_sweep(root)
    threads = []
    monkeypatch.setattr(sweep_prefetch, "get_available_bytes", lambda: 1000)
    wrap_function(
        monkeypatch,
        sweep_prefetch,
        "load_category",
        before=lambda _: threads.append(threading.current_thread()),
    )
    assert run_sweep(root) == expected_rows
    assert threads == [threading.current_thread()] * 3
