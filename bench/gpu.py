"""Check and time each GPU backend, beside this machine's CPU, within a time limit."""

import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gpuad
from bench import device_commands, throughput
from bench.harness import BenchmarkConfig, Comparison, find_or_generate_category, format_comparisons
from bench.runner import create_base_parser
from gpuad.backend import GPU_BACKENDS, get_backend, get_unavailable_reason, has_gpu
from gpuad.backend.cpu import get_core_count
from gpuad.reporting.tables import write_json
from tests.optional import list_missing_packages

CHECKOUT = Path(__file__).parents[1]
_NETWORK_PACKAGES = "torch", "torchvision", "timm"


def run_device_tests(config: BenchmarkConfig) -> dict[str, Any]:
    """Run the tests that take the device."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "device", "--backend", config.backend]
    if config.quick:
        command += ["tests/test_backends.py", "-k", "one_download"]
    elif find_spec("xdist"):
        command += ["-n", str(max(get_core_count() // 2, 1))]
    completed = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    output = (completed.stdout + completed.stderr)[-6000:]
    return {"passed": completed.returncode == 0, "output": output}


def run_parity(config: BenchmarkConfig) -> dict[str, Any]:
    """Compare the methods that need no network with the CPU."""
    options = {"methods": ["pca", "ocsvm"], "size": config.size} if config.quick else {}
    report = gpuad.parity(config.category.directory, backend=config.backend, **options)
    return report.to_dict() | {"output": str(report)}


def run_timing(
    compare: Callable[[BenchmarkConfig], Iterable[Comparison]], config: BenchmarkConfig
) -> dict[str, Any]:
    """Run a benchmark. It passes unless it raises."""
    rows = list(compare(config))
    return {"passed": True, "rows": list(map(asdict, rows)), "output": format_comparisons(rows)}


class Step(NamedTuple):
    """A check or a timing, the GPU backends that it applies to, and the packages that it needs."""

    run: Callable[[BenchmarkConfig], dict[str, Any]]
    backends: tuple[str, ...] = GPU_BACKENDS
    packages: tuple[str, ...] = ()


def _create_timing_step(
    compare: Any, backends: tuple[str, ...], packages: tuple[str, ...] = ()
) -> Step:
    return Step(partial(run_timing, compare), backends, packages)


#: In order. What has run least on hardware comes first, in case time runs out.
STEPS = {
    "float16": Step(throughput.check_half_precision, ("torch", "cupy"), _NETWORK_PACKAGES),
    "tests": Step(run_device_tests, packages=("pytest",)),
    "jpeg": Step(throughput.check_device_jpeg, ("torch",), _NETWORK_PACKAGES),
    "parity": Step(run_parity),
    "score-dino": _create_timing_step(
        partial(throughput.compare_scoring, "dino"), ("torch",), _NETWORK_PACKAGES
    ),
    "predict": _create_timing_step(
        device_commands.compare_predict, ("torch", "cupy"), _NETWORK_PACKAGES
    ),
    "sweep": _create_timing_step(device_commands.compare_sweep, ("cupy", "cuml")),
    "score-patch-pca": _create_timing_step(
        partial(throughput.compare_scoring, "patch-pca"), ("cupy",)
    ),
    "paper-steps": _create_timing_step(
        throughput.compare_paper_steps, ("torch",), _NETWORK_PACKAGES
    ),
}


def run_step(step: Step, config: BenchmarkConfig) -> dict[str, Any]:
    """Return the step's report, also if it raises."""
    if missing := list_missing_packages(step.packages):
        return {"passed": True, "skipped": f"it needs {', '.join(missing)}"}
    try:
        return step.run(config)
    except Exception:  # Rented time is short, so one failure must not cost the other results.
        return {"passed": False, "output": traceback.format_exc()}


def main(argv: list[str] | None = None) -> int:
    """Return 0 if every step that ran has passed."""
    parser = create_base_parser(__doc__)
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"{', '.join(STEPS)} (default: all)"
    )
    parser.add_argument(
        "--backend", action="append", help="repeatable; it gets every step. strict needs no GPU"
    )
    parser.add_argument("--json", type=Path, default=Path("bench-gpu.json"))
    parser.add_argument("--seconds", type=float, default=480, help="no step starts after this")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"unknown steps: {', '.join(unknown)}")
    backends = arguments.backend or list(filter(has_gpu, GPU_BACKENDS))
    if not backends:
        reason = get_unavailable_reason("cupy")
        parser.exit(1, f"No GPU: {reason}. --backend strict runs without one.\n")

    deadline = time.monotonic() + arguments.seconds
    reports = {name: {"device": get_backend(name).describe()} for name in backends}
    results: dict[str, Any] = {"gpuad": gpuad.__version__, "passed": True, "backends": reports}
    with TemporaryDirectory() as directory:
        category = find_or_generate_category(arguments.data, Path(directory), arguments.quick)
        config = BenchmarkConfig(category, "", arguments.size, arguments.quick)
        results["data"] = category.describe()
        for name in arguments.steps or STEPS:
            for backend in arguments.backend or [b for b in backends if b in STEPS[name].backends]:
                start = time.monotonic()
                report: dict[str, Any] = {"passed": True, "skipped": "the time limit has passed"}
                if start < deadline:
                    report = run_step(STEPS[name], replace(config, backend=backend))
                print(f"{name} on {backend}, {time.monotonic() - start:.0f} s")
                print(report.get("output", report), flush=True)
                results["backends"][backend][name] = report
                results["passed"] &= report["passed"]
                write_json(arguments.json, results)
    return 0 if results["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
