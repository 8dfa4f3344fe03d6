"""The case registry, and the options that `python -m bench` and `python -m bench.gpu` share."""

import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from bench import anomalib_baselines, commands, estimators, fit_memory, fits, predict, sweeps
from bench.harness import BenchmarkConfig, Comparison


# `bench.throughput` is imported on use: it needs the `tests` package, and no other case does.
def _compare_scoring(method: str, config: BenchmarkConfig) -> Iterator[Comparison]:
    from bench import throughput

    return throughput.compare_scoring(method, config)


def _compare_paper_steps(config: BenchmarkConfig) -> Iterator[Comparison]:
    from bench import throughput

    return throughput.compare_paper_steps(config)


CASES = {
    "pca": fits.compare_pca,
    "ocsvm": fits.compare_ocsvm,
    "sweep-ocsvm": sweeps.compare_ocsvm_sweep,
    "sweep-pca": sweeps.compare_pca_sweep,
    "evaluate": commands.compare_evaluate,
    "predict": predict.compare_predict,
    "score-patch-pca": partial(_compare_scoring, "patch-pca"),
    "score-dino": partial(_compare_scoring, "dino"),
    "paper-steps": _compare_paper_steps,
    "estimators": estimators.compare_estimators,
    "growth": fit_memory.measure_fit_memory,
}
ANOMALIB_CASES = {
    "padim": anomalib_baselines.compare_padim,
    "patchcore": anomalib_baselines.compare_patchcore,
    "pixel-metrics": anomalib_baselines.compare_pixel_metrics,
    "winclip": anomalib_baselines.compare_winclip,
}


def create_base_parser(description: str | None) -> ArgumentParser:
    """Return a parser with `--data`, `--size` and `--quick`."""
    parser = ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, help="a category's directory (default: synthetic images)"
    )
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--quick", action="store_true", help="minimal workloads, to test the logic")
    return parser


def run_cases(names: Iterable[str], config: BenchmarkConfig) -> Iterator[Comparison]:
    """Yield the comparisons of each named case, and print progress to stderr."""
    for name in names:
        print(f"running {name} on {config.backend}", file=sys.stderr)
        run_case = (CASES | ANOMALIB_CASES)[name]
        yield from run_case(config)
