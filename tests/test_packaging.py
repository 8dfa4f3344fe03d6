"""The built wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]


def test_wheel_is_complete_and_imports_outside_repository(tmp_path):
    source_directory = tmp_path / "source"
    for package in "gpuad", "fallbacks":
        shutil.copytree(
            REPOSITORY_ROOT / package,
            source_directory / package,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    expected_files = {
        path.relative_to(source_directory).as_posix().replace("fallbacks/", "gpuad/_fallbacks/")
        for path in source_directory.rglob("*.*")
    }
    for file_name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(REPOSITORY_ROOT / file_name, source_directory)
    build_command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(
        [*build_command, "--outdir", tmp_path, source_directory], check=True, capture_output=True
    )

    install_directory = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected_files
        wheel.extractall(install_directory)

    working_directory = tmp_path / "user"
    working_directory.mkdir()
    (working_directory / "fallbacks.py").write_text(
        "raise RuntimeError('imported the user module')"
    )
    code = "import gpuad.backend.cpu as cpu; print(cpu.fallbacks.__file__)"
    environment = os.environ | {"PYTHONPATH": str(install_directory)}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=working_directory, env=environment, text=True
    )
    assert Path(output.strip()) == install_directory / "gpuad" / "_fallbacks" / "__init__.py"
