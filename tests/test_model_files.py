"""Saving and loading model files, including those of released formats."""

import json
import lzma
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import gpuad
from gpuad.errors import DataError, UsageError
from gpuad.interfaces import TYPE_REGISTRY
from gpuad.storage import model_files
from tests.small_detectors import create_clip_weights
from tests.stored.__main__ import write_fixture

STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    "path",
    sorted(STORED_DIRECTORY.rglob("*.gpuad*")),
    ids=lambda path: path.relative_to(STORED_DIRECTORY).as_posix(),
)
def test_stored_model_reproduces_stored_results(path, tmp_path):
    """`python -m tests.stored METHOD` adds a fixture. Never regenerate an existing one."""
    name = path.name.partition(".")[0]
    expected = json.loads(path.with_name(f"{name}.json").read_text())
    if path.suffix == ".xz":
        (tmp_path / name).write_bytes(lzma.decompress(path.read_bytes()))
        path = tmp_path / name
    load_params = {"weights": create_clip_weights()} if name.startswith("winclip") else {}
    gpuad.load(path, **load_params).save(tmp_path / "resaved")
    result = gpuad.load(tmp_path / "resaved", **load_params).inspect(STORED_DIRECTORY / "images")
    assert_allclose(result.scores, expected["scores"], rtol=1e-3)
    assert_allclose(result.calibrated, expected["calibrated"], rtol=1e-2, atol=0.05)
    assert result.verdicts.tolist() == expected["verdicts"]


@pytest.mark.parametrize(
    ("method", "params"), [("pca", {}), ("ocsvm", {}), ("ocsvm", {"pca_kernel": "rbf"})]
)
def test_device_model_loads_on_cpu_in_new_process(parts, device, tmp_path, method, params):
    detector = gpuad.create(method, size=32, backend=device, **params).fit(parts.train)
    detector.save(tmp_path / "m")
    np.save(tmp_path / "test.npy", parts.test)
    code = (
        "import gpuad, json, numpy, sys; directory = sys.argv[1];"
        "detector = gpuad.load(directory + '/m', backend='cpu');"
        "result = detector.inspect(numpy.load(directory + '/test.npy'));"
        "print(json.dumps([result.scores.tolist(), result.verdicts.tolist()]))"
    )
    scores, verdicts = json.loads(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
    expected = detector.inspect(parts.test)
    assert_allclose(scores, expected.scores, rtol=1e-3)
    assert verdicts == expected.verdicts.tolist()


@pytest.fixture
def model_path(parts, tmp_path):
    gpuad.create("pca", size=32, n_components=2).fit(parts.train).save(tmp_path / "m.gpuad")
    return tmp_path / "m.gpuad"


def flip_bit(content):
    return content[:-100] + bytes([content[-100] ^ 1]) + content[-99:]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[: len(content) // 2], "damaged"),
        (flip_bit, "checksum"),
        (lambda content: pickle.dumps({"a": 1}), "no gpuad model"),
        (lambda content: safetensors.numpy.save({"w": np.ones(3)}), "no gpuad model"),
        (
            lambda content: content.replace(b'"format_version":"3"', b'"format_version":"9"'),
            "newer",
        ),
    ],
)
def test_corrupt_foreign_or_newer_file_raises_with_path(model_path, corrupt, message):
    model_path.write_bytes(corrupt(model_path.read_bytes()))
    with pytest.raises(DataError, match=f"m.gpuad.*{message}"):
        gpuad.load(model_path)


def test_failed_save_preserves_existing_file(model_path, monkeypatch):
    original_content = model_path.read_bytes()
    detector = gpuad.load(model_path)

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(model_files.safetensors.numpy, "save", raise_disk_full)
    with pytest.raises(DataError, match="No space left"):
        detector.save(model_path)
    assert model_path.read_bytes() == original_content
    assert list(model_path.parent.iterdir()) == [model_path]


def test_load_accepts_only_adjustable_params(model_path):
    assert gpuad.load(model_path, threshold=3.5).threshold_ == 3.5
    with pytest.raises(UsageError, match="n_components is fixed"):
        gpuad.load(model_path, n_components=1)


def test_format_1_model_rejects_new_false_alarm_rate():
    with pytest.raises(UsageError, match=r"by gpuad 0\.1.*held-out scores"):
        gpuad.load(STORED_DIRECTORY / "pca.gpuad", false_alarm_rate=0.2)


def test_unknown_kind_raises_with_kind_name(model_path, monkeypatch):
    monkeypatch.delitem(TYPE_REGISTRY, "reconstruction")
    with pytest.raises(DataError, match=r"'reconstruction'.*Upgrade gpuad"):
        gpuad.load(model_path)


def test_fixture_writer_uses_current_format_and_never_overwrites(tmp_path):
    write_fixture("taught", tmp_path)
    path = tmp_path / "taught.gpuad"
    assert model_files.read_metadata(path)["format_version"] == str(model_files.FORMAT_VERSION)
    test_stored_model_reproduces_stored_results(path, tmp_path)
    with pytest.raises(FileExistsError):
        write_fixture("taught", tmp_path)


def test_shared_array_is_stored_once(tmp_path):
    array = np.arange(4.0)
    model_files.write_model(tmp_path / "m.gpuad", {"first": array, "second": array})
    content, tensors = model_files.read_model(tmp_path / "m.gpuad")
    assert list(tensors) == ["first"]
    assert_allclose(model_files.deserialize(content, tensors, None)["second"], array)


def test_added_field_with_default_needs_no_new_format(tmp_path, monkeypatch):
    @dataclass
    class OldComponent:
        size: int

    @dataclass
    class NewComponent:
        size: int
        stride: int = 2

    monkeypatch.setitem(TYPE_REGISTRY, "component", OldComponent)
    model_files.write_model(tmp_path / "m.gpuad", {"model": OldComponent(8)})
    monkeypatch.setitem(TYPE_REGISTRY, "component", NewComponent)
    content, tensors = model_files.read_model(tmp_path / "m.gpuad")
    assert model_files.deserialize(content["model"], tensors, None) == NewComponent(8, 2)
