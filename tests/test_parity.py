"""The backends that `parity` selects, and what it reports about them."""

import pytest

import gpuad
from gpuad.workflows import parity
from tests.small_detectors import get_small_params


def test_default_without_gpu_is_strict_and_logs_no_outlier_warnings(monkeypatch, caplog):
    monkeypatch.setattr(parity, "has_gpu", lambda _: False)
    report = gpuad.parity(methods=["pca", "ocsvm"])
    assert report.passed
    assert {comparison.backend for comparison in report.comparisons} == {"strict"}
    assert "No GPU was used" in str(report)
    assert caplog.messages == []


def test_torch_report_states_whether_gpu_was_used(parts_root):
    has_gpu = pytest.importorskip("torch").cuda.is_available()
    report = gpuad.parity(parts_root / "board", "pca", backend="torch", size=24)
    assert report.passed
    assert [comparison.backend for comparison in report.comparisons] == ["torch"]
    assert report.to_dict()["used_gpu"] == has_gpu
    assert ("No GPU was used" in str(report)) == (not has_gpu)


@pytest.mark.parametrize("method", gpuad.methods())
def test_parity_holds_on_torch(parts_root, method):
    report = gpuad.parity(parts_root / "board", method, backend="torch", **get_small_params(method))
    assert report.passed, str(report)
