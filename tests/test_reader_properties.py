"""Property-based tests: for any input, a parser returns a valid value or raises a gpuad error."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuad
from gpuad.datasets.course import read_labels
from gpuad.datasets.layouts import find_categories
from gpuad.errors import DataError, UsageError
from gpuad.storage import model_files
from gpuad.values import format_value, parse_value
from gpuad.workflows.grid import expand_grid

DETERMINISTIC_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=150)
STORED_DIRECTORY = Path(__file__).parent / "stored"
IMAGE_PATHS = [Path(f"{index:03}.png") for index in range(12)]
DIRECTORY_COMPONENTS = st.lists(
    st.sampled_from(["train", "test", "Test", "good", "OK", "dent", ".git"]), max_size=3
)
FILE_NAMES = st.sampled_from(["a.png", "B.JPG", "._a.png", "Thumbs.db"])
GRID_TOKENS = st.sampled_from([*"0123:,-.e ", "log", "nan", "inf", "1e308", "none", "x", "9" * 400])


def parse_labels(content):
    """Return the labels of `IMAGE_PATHS` from a val.csv with these bytes."""
    with TemporaryDirectory() as directory:
        csv_path = Path(directory, "val.csv")
        csv_path.write_bytes(content)
        return read_labels(csv_path, IMAGE_PATHS)


def iter_json_entries(node):
    """Yield `(container, key)` for every value in a JSON tree, in pre-order."""
    if not isinstance(node, dict | list):
        return
    keys = node.keys() if isinstance(node, dict) else range(len(node))
    for key in keys:
        yield node, key
        yield from iter_json_entries(node[key])


@DETERMINISTIC_SETTINGS
@given(
    st.dictionaries(st.integers(0, 11), st.booleans(), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["{}", "{:03}", "{:03}.png", '"{}"']),
    st.sampled_from(["", "\ufeff", "Labels\n"]),
)
def test_val_csv_round_trips(labels, delimiter, line_terminator, id_format, prefix):
    rows = [
        f"{id_format.format(index)}{delimiter}{-1 if is_anomalous else 1}"
        for index, is_anomalous in labels.items()
    ]
    text = prefix + line_terminator.join([f"ID{delimiter}label", *rows])
    expected = {IMAGE_PATHS[index]: is_anomalous for index, is_anomalous in labels.items()}
    assert parse_labels(text.encode()) == expected


@DETERMINISTIC_SETTINGS
@given(st.binary(max_size=40) | st.text('01-,;."\n²e \0', max_size=30).map(str.encode))
def test_any_val_csv_is_parsed_or_rejected(rows):
    try:
        labels = parse_labels(b"ID,label\n" + rows)
    except DataError:
        return
    assert set(labels) <= set(IMAGE_PATHS)


@DETERMINISTIC_SETTINGS
@given(st.lists(st.tuples(DIRECTORY_COMPONENTS, FILE_NAMES)))
def test_any_directory_tree_has_disjoint_splits_or_is_rejected(files):
    with TemporaryDirectory() as root:
        for components, file_name in files:
            directory = Path(root, *components)
            directory.mkdir(parents=True, exist_ok=True)
            (directory / file_name).touch()
        try:
            categories = find_categories(root, need_labels=False)
        except DataError:
            return
        for category in categories:
            assert not set(category.train) & set(category.test)
            assert len(category.defect_types) == len(category.test) > 0
            assert all(path.name in ("a.png", "B.JPG") for path in category.train + category.test)


@DETERMINISTIC_SETTINGS
@given(
    st.sampled_from(["nu", "size", "gamma", "kernel"]),
    st.lists(GRID_TOKENS, max_size=7).map("".join),
)
def test_any_grid_has_valid_candidates_or_is_rejected(param_name, grid_text):
    try:
        candidates = expand_grid(gpuad.create("ocsvm"), {param_name: grid_text})
    except UsageError:
        return
    assert candidates
    for candidate in candidates:
        candidate.check_params()  # its UsageError must fail the test


@DETERMINISTIC_SETTINGS
@given(st.integers() | st.booleans() | st.none() | st.floats(-1e9, 1e9).map(lambda x: round(x, 4)))
def test_formatted_value_round_trips(value):
    assert parse_value(format_value(value)) == value


@DETERMINISTIC_SETTINGS
@given(
    st.sampled_from(["pca", "ocsvm", "patch-pca"]),
    st.integers(0, 999),
    st.sampled_from(
        [["x"], [[1]], {"x": "y"}, {"$tensor": "no"}, {"$kind": "Path"}, {"$kind": []}]
    ),
)
def test_model_metadata_of_the_wrong_type_is_rejected(method, entry_index, invalid_value):
    content, tensors = model_files.read_model(STORED_DIRECTORY / f"{method}.gpuad")
    entries = list(iter_json_entries(content))
    container, key = entries[entry_index % len(entries)]
    container[key] = invalid_value
    content_json = json.dumps(content)
    metadata = {
        "format": "gpuad",
        "format_version": "2",
        "content": content_json,
        "crc32": model_files._compute_checksum(content_json, tensors),
    }
    with TemporaryDirectory() as directory:
        model_path = Path(directory, "model.gpuad")
        safetensors.numpy.save_file(tensors, model_path, metadata)
        with pytest.raises(DataError):
            gpuad.load(model_path)
