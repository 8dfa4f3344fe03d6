"""The layering of the package: which modules may import which."""

import ast
import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
PACKAGE_ROOT = REPOSITORY_ROOT / "gpuad"
# A layer may import only itself and later ones. Unlisted modules form the lowest layer.
LAYERS = [
    "cli",
    "workflows",
    "reporting",
    "detectors",
    "training",
    "inference",
    "feedback",
    "postprocessing",
    "estimators",
    "scorers",
    "features",
    "nets",
    "datasets",
    "io",
    "quality",
    "preprocessing",
    "metrics",
    "storage",
    "numerics",
    "interfaces",
    "backend",
]
# The packages that only certain layers may import.
ALLOWED_LAYERS_BY_PACKAGE = {
    "cupy": ["backend"],
    "cupyx": ["backend"],
    "cuml": ["backend"],
    "ndonnx": ["backend"],
    "fallbacks": ["backend"],
    "timm": ["nets"],
    "open_clip": ["nets"],
    "torch": ["nets", "backend"],
    "onnxruntime": ["features"],
}


def iter_imports(path):
    """Yield each dotted name that the file imports, split into its components."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def get_layer_index(layer):
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def test_imports_follow_layer_order():
    for path in PACKAGE_ROOT.rglob("*.py"):
        layer = path.relative_to(PACKAGE_ROOT).parts[0].removesuffix(".py")
        if layer in ("__init__", "__main__"):
            continue
        for package, *submodules in iter_imports(path):
            if package in ALLOWED_LAYERS_BY_PACKAGE:
                assert layer in ALLOWED_LAYERS_BY_PACKAGE[package], f"{path} imports {package}"
            if package == "gpuad" and submodules:
                imported_layer = submodules[0]
                assert get_layer_index(imported_layer) >= get_layer_index(layer), (
                    f"{path} imports {imported_layer}"
                )


def test_fallbacks_do_not_import_gpuad():
    for path in (REPOSITORY_ROOT / "fallbacks").glob("*.py"):
        assert "gpuad" not in {components[0] for components in iter_imports(path)}


def test_architecture_page_lists_layers_in_order():
    page = (REPOSITORY_ROOT / "docs/architecture.md").read_text()
    assert re.findall(r"(?m)^\| `(\w+)(?:/|\.py)` \|", page) == LAYERS
