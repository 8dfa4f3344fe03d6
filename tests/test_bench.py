"""The benchmarks' logic, on minimal workloads. Nothing here asserts a timing."""

import json
import re

import numpy as np
import pytest

import gpuad
from bench import __main__ as bench
from bench import accuracy, end_to_end, fits, overhead
from bench.runner import CASES
from tests import reference


def split_table(text):
    """Return the cells of each line of a text table."""
    return [re.split(" {2,}", line.strip()) for line in text.splitlines()]


@pytest.mark.parametrize("case", CASES)
def test_case_prints_every_row_that_it_writes_to_json(case, tmp_path, capsys):
    json_path = tmp_path / "out.json"
    bench.main([case, "--quick", "--size", "32", "--json", str(json_path)])
    rows = json.loads(json_path.read_text())["rows"]
    assert rows
    printed_rows = split_table(capsys.readouterr().out)[-len(rows) :]
    for row, printed_row in zip(rows, printed_rows, strict=True):
        expected = [
            row["case"],
            row["baseline_name"],
            f"{row['gpuad_value']:.4g} {row['unit']}",
            f"{row['baseline_value']:.4g} {row['unit']}",
            f"{row['ratio']:.3g}x",
        ]
        if row["note"]:
            expected.append(row["note"])
        assert printed_row == expected
        assert row["ratio"] == pytest.approx(row["baseline_value"] / row["gpuad_value"])


def test_sklearn_pca_baseline_matches_reference_scores(parts):
    expected = reference.compute_pca_scores(parts.train, parts.test, 3)
    actual = fits.score_with_sklearn_pca(parts.train, parts.test, 3)
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_overhead_table_has_a_time_and_a_ratio_for_every_operation(capsys):
    overhead.main("pca", workloads={"tiny": overhead.Workload(4, 2, (16, 16), "L", 16)})
    rows = [row[2:] for row in split_table(capsys.readouterr().out) if "tiny" in row]
    assert [len(row) for row in rows] == [8, 6]
    for row in rows:
        for cell in row:
            seconds, ratio = re.fullmatch(r"(\S+) \((\S+)\)", cell).groups()
            assert float(seconds) > 0
            assert float(ratio) > 0


def test_end_to_end_table_has_a_time_for_every_operation(capsys):
    end_to_end.main("pca", workloads={"tiny": end_to_end.Workload(12, 4, (40, 32))})
    rows = split_table(capsys.readouterr().out)[-2:]
    assert [row[2] for row in rows] == ["Python", "command"]
    assert all(float(cell.split()[0]) > 0 for row in rows for cell in row[3:9])


def test_accuracy_table_matches_evaluate(parts_root, capsys):
    accuracy.main([str(parts_root), "--method", "pca", "--set", "size=32"])
    mean_metrics = gpuad.evaluate(parts_root, "pca", size=32).mean
    expected = "{image_auroc:.3f} | {recall:.1%} | {false_alarm_rate:.1%}".format(**mean_metrics)
    assert f"| Mean | {expected} |" in capsys.readouterr().out
