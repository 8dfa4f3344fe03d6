"""Every install command in the docs resolves, to libraries of a single CUDA version."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.package_index
REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/**/*.md")]
DOCS_TEXT = "".join(page.read_text() for page in PAGES)
REQUIREMENTS = sorted(set(re.findall(r'"(\.\[[\w,-]+\])"', DOCS_TEXT)))
# These have no CUDA suffix in their names; their own major version is CUDA's.
CUDA_VERSIONED_PACKAGES = ("cuda-toolkit", "cuda-bindings", "nvidia-cublas")


def get_cuda_major_version(package_name, package_version):
    """Return the CUDA major version that a package is built for, or None."""
    if suffix_match := re.search(r"[-_]cu(?:da)?(\d\d)x?$", package_name):
        return suffix_match[1]
    if package_name.replace("_", "-") in CUDA_VERSIONED_PACKAGES:
        return package_version.split(".")[0]
    return None


@pytest.mark.parametrize("requirement", REQUIREMENTS)
def test_requirement_resolves_to_one_cuda_version(requirement):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
    report = subprocess.check_output([*command, "--report", "-", requirement], cwd=REPOSITORY_ROOT)
    packages = [entry["metadata"] for entry in json.loads(report)["install"]]
    resolved_versions = {
        get_cuda_major_version(package["name"], package["version"]) for package in packages
    }
    resolved_versions.discard(None)
    requested_versions = set(re.findall(r"cuda(\d\d)", requirement))
    if requested_versions:
        assert resolved_versions == requested_versions
    else:
        assert len(resolved_versions) <= 1
