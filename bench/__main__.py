"""Time gpuad against its baselines."""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.harness import BenchmarkConfig, find_or_generate_category, format_comparisons
from bench.runner import ANOMALIB_CASES, CASES, create_base_parser, run_cases
from gpuad.backend import get_backend
from gpuad.reporting.tables import write_json


def main(argv: list[str] | None = None) -> None:
    """Run the selected cases, and print a table of their comparisons."""
    parser = create_base_parser(__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"{', '.join(CASES | ANOMALIB_CASES)} (default: all)",
    )
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--json", type=Path)
    parser.add_argument(
        "--anomalib", default="", metavar="PYTHON", help="an interpreter that has anomalib"
    )
    arguments = parser.parse_args(argv)
    available_cases = CASES | ANOMALIB_CASES if arguments.anomalib else CASES
    if unknown_cases := set(arguments.cases) - set(available_cases):
        parser.error(f"unknown cases, or cases that need --anomalib: {', '.join(unknown_cases)}")

    backend = get_backend(arguments.backend)
    with TemporaryDirectory() as directory:
        category = find_or_generate_category(arguments.data, Path(directory), arguments.quick)
        config = BenchmarkConfig(
            category, backend.name, arguments.size, arguments.quick, arguments.anomalib
        )
        comparisons = list(run_cases(arguments.cases or available_cases, config))
    print(category.describe())
    print(f"size {arguments.size}; {backend.describe()}\n")
    print(format_comparisons(comparisons))
    if arguments.json:
        rows = [asdict(comparison) for comparison in comparisons]
        write_json(arguments.json, {"device": backend.describe(), "rows": rows})


if __name__ == "__main__":
    main()
