"""gpuad.watch writes exactly one row per file, also across kills and restarts."""

import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image, ImageOps
from watchdog.events import FileClosedEvent, FileCreatedEvent, FileModifiedEvent

import gpuad
from gpuad.errors import DataError, UsageError
from gpuad.io import directory_watcher
from gpuad.io.file_versions import VersionIndex

STORED_DIRECTORY = Path(__file__).parent / "stored"
# The watched directory and the files' modification time when stored/watch was written.
STORED_WATCH_DIRECTORY = b"/srv/line/photos"
STORED_MTIME = 1_790_000_000


@pytest.fixture(scope="module")
def model_path(parts_root, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "board.gpuad"
    gpuad.create("pca", size=48).fit(parts_root / "board/train").save(path)
    return path


@pytest.fixture(scope="module")
def png_bytes(parts_root):
    return (parts_root / "board/test/good/000.png").read_bytes()


@pytest.fixture(autouse=True)
def _short_timeouts(monkeypatch):
    monkeypatch.setattr(directory_watcher, "READ_TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr(directory_watcher, "SCAN_DEBOUNCE_SECONDS", 0.2)
    monkeypatch.setattr(directory_watcher, "SCAN_INTERVAL_SECONDS", 0.1)


@pytest.fixture
def directory(tmp_path):
    """The watched directory."""
    path = tmp_path / "images"
    path.mkdir()
    return path


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "rows.csv"


@pytest.fixture
def json_path(tmp_path):
    return tmp_path / "rows.jsonl"


def read_csv_rows(path):
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_json_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_rows(csv_path, min_row_count):
    wait_until(lambda: len(read_csv_rows(csv_path)) >= min_row_count)


@contextmanager
def run_watch(model_path, directory, csv_path, **options):
    stop_event = threading.Event()
    options |= {"csv": csv_path, "stop": stop_event}
    thread = threading.Thread(target=gpuad.watch, args=(model_path, directory), kwargs=options)
    thread.start()
    try:
        wait_until(csv_path.exists)
        time.sleep(0.2)
        yield
        time.sleep(0.5)  # Allow time for a duplicate row to appear.
    finally:
        stop_event.set()
        thread.join()


@pytest.mark.parametrize("has_events", [True, False], ids=["local", "network-share"])
def test_each_file_is_scored_once_after_it_is_complete(
    model_path, directory, csv_path, png_bytes, has_events, monkeypatch
):
    if not has_events:
        disable_events(monkeypatch)
    (directory / "early.png").write_bytes(png_bytes)
    output_directory = directory / "heat"
    with run_watch(
        model_path, directory, csv_path, heatmaps=output_directory, masks=output_directory
    ):
        with (directory / "slow.png").open("wb", buffering=0) as file:
            file.write(png_bytes[:500])
            time.sleep(0.6)
            file.write(png_bytes[500:])
        (directory / "day 2").mkdir()
        temporary_path = directory / 'day 2/=a,"b"\n.part'
        temporary_path.write_bytes(png_bytes)
        temporary_path.rename(temporary_path.with_suffix(".png"))
        (directory / "bad.png").write_bytes(png_bytes[:500])
        (directory / ".hidden.png").write_bytes(png_bytes)
        wait_for_rows(csv_path, 4)
    rows = read_csv_rows(csv_path)
    verdicts = sorted((os.path.relpath(row["path"], directory), row["verdict"]) for row in rows)
    assert verdicts == [
        ("bad.png", "error"),
        ('day 2/=a,"b"\n.png', "pass"),
        ("early.png", "pass"),
        ("slow.png", "pass"),
    ]
    assert len(list(output_directory.iterdir())) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux emits file close events")
def test_decodable_partial_file_is_deferred_until_it_is_closed(
    model_path, directory, csv_path, png_bytes
):
    buffer = io.BytesIO()
    Image.open(io.BytesIO(png_bytes)).save(buffer, "BMP")
    bmp_bytes = buffer.getvalue()
    with run_watch(model_path, directory, csv_path):
        with (directory / "a.bmp").open("wb", buffering=0) as file:
            file.truncate(len(bmp_bytes))
            file.write(bmp_bytes[:3000])
            time.sleep(1.5)
            file.write(bmp_bytes[3000:])
        wait_for_rows(csv_path, 1)
    assert [row["verdict"] for row in read_csv_rows(csv_path)] == ["pass"]


def test_overwritten_file_is_scored_again_and_drift_is_logged_once(
    model_path, directory, csv_path, png_bytes, parts_root, caplog
):
    flange_paths = sorted(parts_root.glob("flange/train/good/*"))
    with run_watch(model_path, directory, csv_path):
        (directory / "frame.png").write_bytes(png_bytes)
        wait_until(lambda: len(read_csv_rows(csv_path)) == 1)
        (directory / "frame.png").write_bytes(flange_paths[0].read_bytes())
        wait_until(lambda: len(read_csv_rows(csv_path)) == 2)
        for path in flange_paths:
            (directory / path.name).write_bytes(path.read_bytes())
        wait_until(lambda: "drifted" in caplog.text and len(read_csv_rows(csv_path)) == 32)
    assert [row["verdict"] for row in read_csv_rows(csv_path)[:2]] == ["pass", "fail"]
    assert caplog.text.count("drifted") == 1
    drift_flags = [row["drift"] for row in read_csv_rows(csv_path)]
    assert (drift_flags[0], drift_flags[-1]) == ("False", "True")


def restore_default_sigint_handler():
    """Undo the SIG_IGN disposition that a background job inherits."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def run_process(command, stop_signal):
    """Run `command` during the `with` block, then signal it and check that it did not crash."""
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=restore_default_sigint_handler,
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(stop_signal)
        assert b"Traceback" not in process.stderr.read()


def test_restart_after_sigkill_loses_and_duplicates_no_rows(
    model_path, directory, csv_path, json_path, png_bytes
):
    image_count = 1500
    for index in range(image_count):
        (directory / f"{index}.png").write_bytes(png_bytes)
    command = [sys.executable, "-m", "gpuad", "predict", model_path, directory, "--watch", "-q"]
    command += ["--csv", csv_path, "--json", json_path]
    for min_row_count in 100, 600:
        with run_process(command, signal.SIGKILL):
            wait_for_rows(csv_path, min_row_count)
        # Simulate writes that the kill interrupted.
        os.truncate(csv_path, csv_path.stat().st_size - 9)
        os.truncate(json_path, json_path.stat().st_size - 900)
    with run_process(command, signal.SIGINT) as process:
        wait_for_rows(csv_path, image_count)
        wait_until(lambda: json_path.read_bytes().count(b"\n") == image_count)
        with pytest.raises(DataError, match="Another watch"):
            gpuad.watch(model_path, directory, csv=csv_path)
    assert process.returncode == 0
    expected_counts = Counter(map(str, directory.iterdir()))
    for rows in read_csv_rows(csv_path), read_json_rows(json_path):
        assert Counter(row["path"] for row in rows) == expected_counts


def test_released_output_files_are_resumed_without_lost_or_duplicate_rows(
    directory, csv_path, json_path
):
    shutil.copytree(STORED_DIRECTORY / "images", directory, dirs_exist_ok=True)
    image_bytes = (directory / "00.png").read_bytes()
    (directory / "cut.png").write_bytes(image_bytes[:900])
    (directory / "new.png").write_bytes(image_bytes)
    for path in directory.iterdir():
        os.utime(path, (STORED_MTIME, STORED_MTIME))
    original_contents = {}
    for path in csv_path, json_path:
        stored_content = (STORED_DIRECTORY / f"watch/verdicts{path.suffix}").read_bytes()
        original_contents[path] = stored_content.replace(STORED_WATCH_DIRECTORY, bytes(directory))
        path.write_bytes(original_contents[path])

    model_path = STORED_DIRECTORY / "format-2/patch-pca.gpuad"
    with run_watch(model_path, directory, csv_path, json=json_path):
        wait_for_rows(csv_path, 6)
        # A duplicate row for the unreadable cut.png would appear only after this timeout.
        time.sleep(directory_watcher.READ_TIMEOUT_SECONDS)

    for path, original_content in original_contents.items():
        assert path.read_bytes().startswith(original_content)
    expected_names = ["00.png", "01.png", "12.png", "13.png", "cut.png", "new.png"]
    expected_paths = [str(directory / name) for name in expected_names]
    for rows in read_csv_rows(csv_path), read_json_rows(json_path):
        assert [row["path"] for row in rows] == expected_paths
        # new.png is a copy of 00.png.
        assert rows[-1]["verdict"] == rows[0]["verdict"]
        assert rows[-1]["stamp"] == rows[0]["stamp"]
        assert float(rows[-1]["score"]) == pytest.approx(float(rows[0]["score"]), rel=1e-3)


def test_watch_rejects_a_predict_csv_and_invalid_arguments(
    cli, model_path, directory, csv_path, png_bytes
):
    (directory / "a.png").write_bytes(png_bytes)
    cli("predict", model_path, directory, "--csv", csv_path)
    original_content = csv_path.read_bytes()
    status, _, stderr = cli("predict", model_path, directory, "--watch", "--csv", csv_path)
    assert status == 1
    assert "not as a watch wrote it" in stderr
    assert csv_path.read_bytes() == original_content
    assert cli("predict", model_path, directory / "a.png", "--watch")[0] == 2
    report_path = directory / "report.html"
    assert cli("predict", model_path, directory, "--watch", "--report", report_path)[0] == 2


def list_relative_paths(csv_path, directory):
    return [os.path.relpath(row["path"], directory) for row in read_csv_rows(csv_path)]


def encode_bmp(png_bytes, is_inverted=False):
    image = Image.open(io.BytesIO(png_bytes))
    buffer = io.BytesIO()
    (ImageOps.invert(image) if is_inverted else image).save(buffer, "BMP")
    return buffer.getvalue()


def disable_events(monkeypatch):
    monkeypatch.setattr(directory_watcher.DirectoryWatcher, "on_any_event", lambda *_: None)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a file's writers")
def test_writer_that_opened_before_the_watch_is_awaited(model_path, directory, csv_path, png_bytes):
    bmp_bytes = encode_bmp(png_bytes)
    with (directory / "a.bmp").open("wb", buffering=0) as file:
        file.truncate(len(bmp_bytes))
        file.write(bmp_bytes[:3000])
        with run_watch(model_path, directory, csv_path):
            time.sleep(1)
            file.write(bmp_bytes[3000:])
            file.close()
            wait_for_rows(csv_path, 1)
    assert [row["verdict"] for row in read_csv_rows(csv_path)] == ["pass"]


@pytest.mark.parametrize("has_leases", [True, False])
def test_reader_is_not_awaited(model_path, directory, csv_path, png_bytes, has_leases, monkeypatch):
    monkeypatch.setattr(directory_watcher, "OPEN_FILE_TIMEOUT_SECONDS", 1000)
    if not has_leases:
        monkeypatch.setattr(directory_watcher, "is_open_for_writing", lambda _: None)
    with run_watch(model_path, directory, csv_path):
        (directory / "a.png").write_bytes(png_bytes)
        with (directory / "a.png").open("rb"):
            wait_for_rows(csv_path, 1)
    assert list_relative_paths(csv_path, directory) == ["a.png"]


def test_versions_with_equal_stamps_get_their_own_rows_and_pictures(
    model_path, directory, csv_path, png_bytes, tmp_path, caplog
):
    path = directory / "latest.bmp"
    outputs = {"heatmaps": tmp_path / "pictures", "masks": tmp_path / "pictures"}

    def write_version(content):
        path.write_bytes(content)
        os.utime(path, (STORED_MTIME, STORED_MTIME))

    write_version(encode_bmp(png_bytes))
    with run_watch(model_path, directory, csv_path, **outputs):
        wait_for_rows(csv_path, 1)
        path.chmod(0o600)
    write_version(encode_bmp(png_bytes, is_inverted=True))
    with run_watch(model_path, directory, csv_path, **outputs):
        wait_for_rows(csv_path, 2)
    rows = read_csv_rows(csv_path)
    assert [row["verdict"] for row in rows] == ["pass", "fail"]
    assert rows[0]["stamp"] == rows[1]["stamp"]
    assert rows[0]["heat_map"] != rows[1]["heat_map"]
    assert len(list(outputs["masks"].iterdir())) == 4
    assert "before it was scored" not in caplog.text


@pytest.mark.parametrize("has_events", [True, False], ids=["local", "network-share"])
def test_renamed_files_get_no_second_row_but_copies_and_links_get_their_own(
    model_path, directory, csv_path, png_bytes, has_events, monkeypatch, caplog
):
    if not has_events:
        disable_events(monkeypatch)
    (directory / "lot").mkdir()
    for name in "a.png", "b.png":
        (directory / "lot" / name).write_bytes(png_bytes)
    with run_watch(model_path, directory, csv_path):
        wait_for_rows(csv_path, 2)
        (directory / "lot").rename(directory / "done")
        (directory / "done/b.png").rename(directory / "c.png")
        shutil.copy2(directory / "done/a.png", directory / "a.png")
        wait_for_rows(csv_path, 3)
    (directory / "done").rename(directory / "archive")
    (directory / "link.png").symlink_to(directory / "a.png")
    with run_watch(model_path, directory, csv_path):
        wait_for_rows(csv_path, 4)
    expected_paths = ["lot/a.png", "lot/b.png", "a.png", "link.png"]
    assert list_relative_paths(csv_path, directory) == expected_paths
    assert "before it was scored" not in caplog.text


@pytest.mark.parametrize("action", ["overwrite", "replace", "delete"])
def test_version_that_is_lost_before_scoring_is_reported(directory, png_bytes, action, caplog):
    path = directory / "latest.png"
    watcher = directory_watcher.DirectoryWatcher([directory], [VersionIndex()])

    def is_reported():
        watcher.poll_ready_files(1)
        return f"{path} was " in caplog.text

    path.write_bytes(png_bytes)
    for event_class in FileCreatedEvent, FileModifiedEvent, FileClosedEvent:
        watcher.on_any_event(event_class(str(path)))
    if action == "overwrite":
        path.write_bytes(png_bytes)
        watcher.on_any_event(FileModifiedEvent(str(path)))
        watcher.on_any_event(FileClosedEvent(str(path)))
    elif action == "replace":
        (directory / "upload").write_bytes(png_bytes)
        (directory / "upload").replace(path)
        watcher.on_any_event(FileCreatedEvent(str(path)))
    else:
        path.unlink()
    wait_until(is_reported)
    assert caplog.text.count("before it was scored") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it creates a FIFO")
def test_special_entries_and_unreadable_directories_hide_no_image(
    model_path, directory, csv_path, png_bytes, tmp_path, monkeypatch, caplog
):
    scan_entries = os.scandir

    def scan_unless_private(path):
        if os.fsdecode(path).endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return scan_entries(path)

    for subdirectory in directory / "lot/private", directory / "z", tmp_path / "batch":
        subdirectory.mkdir(parents=True)
    for name in "a.png", "lot/b.png", "z/c.png", "../batch/d.png":
        (directory / name).write_bytes(png_bytes)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_private)
        with run_watch(model_path, directory, csv_path):
            os.mkfifo(directory / "fifo.png")
            (directory / "dangling.png").symlink_to("missing")
            (directory / "loop.png").symlink_to("loop.png")
            (directory / "batch.jpg").symlink_to(tmp_path / "batch")
            wait_for_rows(csv_path, 4)
    expected_paths = ["a.png", "batch.jpg/d.png", "lot/b.png", "z/c.png"]
    assert sorted(list_relative_paths(csv_path, directory)) == expected_paths
    for name in "private:", "fifo.png is not", "dangling.png is not", "loop.png is not":
        assert caplog.text.count(name) == 1


@pytest.mark.parametrize("is_truncated", [False, True], ids=["renamed", "truncated"])
def test_rotated_csv_file_gets_a_header(model_path, directory, csv_path, png_bytes, is_truncated):
    (directory / "a.png").write_bytes(png_bytes)
    with run_watch(model_path, directory, csv_path):
        wait_for_rows(csv_path, 1)
        if is_truncated:
            os.truncate(csv_path, 0)
        else:
            csv_path.rename(csv_path.with_suffix(".1"))
        (directory / "b.png").write_bytes(png_bytes)
        wait_for_rows(csv_path, 1)
    [row] = read_csv_rows(csv_path)
    assert row["path"] == str(directory / "b.png")
    assert list(row)[-3:] == ["stamp", "drift", "fingerprint"]


def test_predict_does_not_replace_the_files_of_a_running_or_stopped_watch(
    model_path, directory, csv_path, json_path, png_bytes
):
    with run_watch(model_path, directory, csv_path, json=json_path):
        wait_until(json_path.exists)
        with pytest.raises(DataError, match="Another watch"):
            gpuad.predict(model_path, png_bytes, json=json_path)
        (directory / "a.png").write_bytes(png_bytes)
        wait_for_rows(csv_path, 1)
    for outputs in {"csv": csv_path}, {"json": json_path}:
        with pytest.raises(UsageError, match="rows of a watch"):
            gpuad.predict(model_path, png_bytes, **outputs)
    for rows in read_csv_rows(csv_path), read_json_rows(json_path):
        assert [row["path"] for row in rows] == [str(directory / "a.png")]


@pytest.mark.parametrize("option", ["csv", "json"])
@pytest.mark.parametrize("content", ["notes", '{"path": "/srv"}', "path,score\r\na,1\r\n"])
def test_watch_does_not_modify_a_foreign_file(model_path, directory, tmp_path, option, content):
    path = tmp_path / "README"
    path.write_bytes(content.encode())
    with pytest.raises(DataError, match="not as a watch wrote it"):
        gpuad.watch(model_path, directory, **{option: path})
    assert path.read_bytes() == content.encode()


def test_watch_writes_to_stdout(model_path, directory, png_bytes, capsys):
    (directory / "a.png").write_bytes(png_bytes)
    stop = threading.Event()
    gpuad.watch(model_path, directory, csv="-", stop=stop, on_batch=lambda _: stop.set())
    [row] = csv.DictReader(capsys.readouterr().out.splitlines())
    assert row["path"] == str(directory / "a.png")
    assert row["drift"] == "False"
