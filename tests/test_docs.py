"""The examples in the docs run, and their links resolve."""

import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

import gpuad
from gpuad import detectors, interfaces
from gpuad.cli import commands
from gpuad.cli.parser import build_parser
from gpuad.storage.model_files import read_metadata

REPOSITORY_ROOT = Path(__file__).parents[1]
STORED_DIRECTORY = Path(__file__).parent / "stored"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _restore_registries():
    """Undo the registration of the examples' methods and serializable classes."""
    with patch.dict(detectors._METHODS), patch.dict(interfaces.TYPE_REGISTRY):
        yield


@pytest.fixture
def example_directories(parts_root, tmp_path, monkeypatch):
    """Change to a working directory with the image directories that the examples refer to."""
    category_directory = parts_root / "board"
    shutil.copytree(category_directory, tmp_path / "mvtec/bottle")
    sources_by_destination = {
        "photos/good": "train/good",
        "photos/new": "test/chip",
        "rejected": "test/good",
        "checked/good": "test/good",
        "escaped": "test/stain",
        "checked/bad": "test/stain",
        "data/board/train": "train",
    }
    for destination, source in sources_by_destination.items():
        shutil.copytree(category_directory / source, tmp_path / destination)
    course_directory = tmp_path / "data/board"
    (course_directory / "test").mkdir()
    for index, path in enumerate(sorted(category_directory.glob("test/[cg]*/00[0-3].png"))):
        shutil.copy(path, course_directory / "test" / f"{index:03}.png")
    (course_directory / "val.csv").write_text("ID,label\n0,-1\n1,-1\n6,1\n7,1\n")
    monkeypatch.chdir(tmp_path)


def is_too_slow_to_run(argv):
    """Validate a command's arguments, and return whether it runs a chosen network or a cluster.

    Other tests cover those.
    """
    arguments = build_parser().parse_args(argv)
    method = getattr(arguments, "method", None)
    if method and argv[0] == "evaluate":
        method = method[0]
    if not isinstance(method, str):
        return False
    detector = gpuad.create(method, **commands._parse_params(arguments))
    selects_network = hasattr(detector, "precision") and "--method" in argv
    uses_cluster = "--workers" in argv or "--scheduler" in argv
    return selects_network or uses_cluster


def read_custom_method_example():
    page_text = (REPOSITORY_ROOT / "docs/architecture.md").read_text()
    [code] = re.findall(r"(?ms)^```python\n(.*?)^```", page_text)
    return code


def make_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@parametrize_pages
def test_examples_run(page, example_directories, cli, small_default_detector):
    for language, code in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text()):
        if language == "python":
            exec(code, {"__name__": __name__})
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *argv = shlex.split(line, comments=True) or [""]
            if program == "gpuad" and not is_too_slow_to_run(argv):
                exit_status, _, stderr = cli(*argv)
                assert exit_status == 0, f"{line}\n{stderr}"


@parametrize_pages
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    for relative_path, anchor in links:
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [make_anchor(heading) for heading in headings]


def test_every_method_has_a_page():
    page_names = {page.stem for page in REPOSITORY_ROOT.glob("docs/methods/*.md")}
    assert page_names == set(gpuad.methods())


def test_custom_method_example_supports_all_workflows(example_directories, device):
    code = read_custom_method_example()
    assert code.count("\n") < 50
    exec(code, {"__name__": __name__})
    detector = gpuad.create("color", size=48).fit("photos/good")
    detector.save("model")
    loaded_detector = gpuad.load("model", device)
    result = gpuad.predict(loaded_detector, "photos/new", report="report.html", heatmaps="heatmaps")
    assert result.scores == pytest.approx(detector.anomaly_score("photos/new"), rel=1e-3)
    assert set(result.verdicts) == {"fail"}
    assert "data:image/png" in Path("report.html").read_text()
    grid = {"grid_size": [8, 16], "top_share": [0.01, 0.1]}
    rows = gpuad.sweep("mvtec", "color", grid, size=48)
    assert rows[2]["image_auroc"] == gpuad.evaluate("mvtec", "color", size=48).mean["image_auroc"]


def test_upgraded_custom_method_loads_its_format_2_file(backend):
    """gpuad 0.2.0 wrote the file and these scores, with the example on its architecture page."""
    code = read_custom_method_example()
    # As the changelog says: keep the names that the file stores, and use the migration's map name.
    stored_names = {
        '"mean-color"': '"colour-cells"',
        '"color"': '"colour"',
        "grid_size": "cells",
        '"means"': '"feature_0"',
    }
    for name, stored_name in stored_names.items():
        assert name in code
        code = code.replace(name, stored_name)
    exec(code, {"__name__": __name__})

    model_path = STORED_DIRECTORY / "custom/colour.model"
    assert read_metadata(model_path)["format_version"] == "2"
    result = gpuad.load(model_path, backend.name).inspect(STORED_DIRECTORY / "images")
    assert result.scores == pytest.approx([2.065226, 2.096189, 5.248973, 2.776470], rel=1e-4)
    assert result.verdicts.tolist() == ["pass", "pass", "fail", "pass"]
