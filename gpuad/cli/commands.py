"""One function per command. Each returns the exit status, and imports its workflow lazily."""

import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import Any

import gpuad
from gpuad.cli.backend_selection import is_selectable, select_backend
from gpuad.cli.output import (
    VerdictPrinter,
    print_backend_info,
    print_escaped,
    print_fit_summary,
    print_threshold_summary,
)
from gpuad.detectors import DEFAULT_METHOD, create, create_detectors
from gpuad.errors import UsageError
from gpuad.progress import log
from gpuad.reporting.tables import write_json
from gpuad.storage.outputs import check_not_inputs, check_outputs
from gpuad.values import format_value, parse_value
from gpuad.verdicts import Verdict


def run_demo(arguments: Namespace) -> int:
    """Generate a sample dataset, evaluate a method on it, and print the output paths."""
    from gpuad.workflows import demo

    result = demo.run_demo(arguments.out, arguments.backend)
    print(f"{result.report}\n\nInput, PCA reconstruction and error map: {result.plot_path}")
    print(f"Open the report in a browser: {result.report_path}")
    return 0


def run_info(arguments: Namespace) -> int:
    """Print a summary of the model file if one is specified, and otherwise of the backends."""
    if not arguments.model:
        print_backend_info(arguments.backend)
        return 0
    from gpuad.workflows.model_info import describe_model_file

    for label, value in describe_model_file(arguments.model).items():
        print_escaped(f"{label:16} {value}")
    return 0


def run_fit(arguments: Namespace) -> int:
    """Fit a detector and save it."""
    params = select_backend(
        _parse_params(arguments), [arguments.method], arguments.images, needs_fit=True
    )
    detector = create(arguments.method, **params)
    inputs = [
        *arguments.images,
        *(arguments.defects or ()),
        detector.roi,
        getattr(detector, "weights", None),
    ]
    check_outputs((arguments.output, "model"), (arguments.report, "page"), inputs=inputs)
    detector.fit(arguments.images, defects=arguments.defects)
    detector.save(arguments.output)
    print_fit_summary(detector, arguments.output)
    print_threshold_summary(detector)
    if arguments.report:
        from gpuad.workflows.fit_report import write_fit_report

        write_fit_report(arguments.report, detector)
    return 0


def run_update(arguments: Namespace) -> int:
    """Update a saved model with misclassified images, and save the result."""
    inputs = [*(arguments.good or ()), *(arguments.defects or ())]
    check_outputs((arguments.output, "model"), inputs=inputs)
    detector = gpuad.load(arguments.model, **_parse_params(arguments))
    detector.update(good=arguments.good, defects=arguments.defects)
    detector.save(arguments.output)
    print_escaped(f"{arguments.output}: {detector.method}, updated.")
    print_threshold_summary(detector)
    return 0


def run_predict(arguments: Namespace) -> int:
    """Print each image's verdict. Without --watch, return 1 if any image could not be scored."""
    outputs = {name: getattr(arguments, name) for name in ("csv", "json", "heatmaps", "masks")}
    check_not_inputs([*outputs.values(), arguments.report], [arguments.model])
    params = _parse_params(arguments)
    if not arguments.watch:
        params = _select_model_backend(params, arguments.model, arguments.images)
    detector = gpuad.load(arguments.model, **params)
    log_level = logging.WARNING if detector.threshold_ is None else logging.INFO
    log.log(log_level, "%s", detector.describe_threshold())

    printer = VerdictPrinter()
    if arguments.watch:
        if arguments.report:
            raise UsageError(
                "--report cannot be combined with --watch. Run predict with --report on the "
                "directory separately."
            )
        verdict_counts = gpuad.watch(
            detector, arguments.images, **outputs, on_batch=printer.print_batch
        )
        _log_verdict_counts(verdict_counts)
        return 0

    result = gpuad.predict(
        detector,
        arguments.images,
        **outputs,
        report=arguments.report,
        on_batch=printer.print_batch,
        regions=False,
    )
    verdict_counts = Counter(result.verdicts.tolist())
    _log_verdict_counts(verdict_counts)
    return 1 if verdict_counts[Verdict.ERROR] else 0


def run_export(arguments: Namespace) -> int:
    """Export a saved model to ONNX, and print the result of the verification."""
    check_not_inputs([arguments.output], [arguments.model])
    detector = gpuad.load(arguments.model, **_parse_params(arguments))
    agreement = gpuad.export(
        detector, arguments.output, arguments.images or None, shape=arguments.shape
    )
    height, width = agreement.shape
    color_space = "RGB" if agreement.channels == 3 else "gray"
    print_escaped(
        f"{arguments.output}: takes {agreement.dtype} frames of "
        f"{height} x {width} x {agreement.channels}, in {color_space}."
    )
    frame_type = "images" if arguments.images else "synthetic frames"
    print(
        f"On {agreement.images} {frame_type}, it is within {agreement.difference:.2%} of the model."
    )
    return 0


def run_evaluate(arguments: Namespace) -> int:
    """Evaluate methods or a saved model on a dataset, and print the metrics."""
    params = _parse_params(arguments)
    method_names: list[str] = list(dict.fromkeys(arguments.method or ()))
    # Both branches validate `params`, so that --set cannot pass a keyword of `evaluate` itself.
    if arguments.model:
        params = _select_model_backend(params, arguments.model, [arguments.root])
        params = {"model": gpuad.load(arguments.model, **params)}
    else:
        methods = method_names or [DEFAULT_METHOD]
        create_detectors(methods, params)
        params = select_backend(params, methods, [arguments.root], needs_fit=True)
    check_not_inputs([arguments.json], [arguments.root])
    check_outputs(
        (arguments.json, "JSON file"), (arguments.report, "page"), (arguments.submission, "table")
    )
    # A list yields a comparison table, so a single name is passed as a string.
    method = method_names if len(method_names) > 1 else next(iter(method_names), None)
    evaluation = gpuad.evaluate(
        arguments.root,
        method,
        categories=arguments.category,
        report=arguments.report,
        submission=arguments.submission,
        pixel_metrics=not arguments.no_pixel_metrics,
        **params,
    )
    print(evaluation)
    if arguments.json:
        write_json(arguments.json, evaluation.to_dict())
    return 0


def run_sweep(arguments: Namespace) -> int:
    """Run a grid search and print its summary. Return 1 if any candidate failed."""
    grid: dict[str, str] = {}
    for name, values in arguments.grid:
        grid[name] = f"{grid[name]},{values}" if name in grid else values
    params = _parse_params(arguments)
    # This validates `params`, so that --set cannot pass a keyword of `sweep` itself.
    detector = create(arguments.method, **params)
    if is_selectable(params) and not (arguments.workers or arguments.scheduler or "size" in grid):
        from gpuad.workflows.grid import expand_grid

        setting_count = len(expand_grid(detector, grid))
        params = select_backend(
            params,
            [arguments.method],
            [arguments.root],
            needs_fit=True,
            setting_count=setting_count,
        )
    rows = gpuad.sweep(
        arguments.root,
        arguments.method,
        grid,
        categories=arguments.category,
        csv=arguments.csv,
        plot=arguments.plot,
        workers=arguments.workers,
        scheduler=arguments.scheduler,
        **params,
    )
    print(rows.summary())
    return 1 if any(row["failure"] for row in rows) else 0


def run_cache(arguments: Namespace) -> int:
    """Print the size of the decoded image cache, after clearing it if requested."""
    from gpuad.io.cache import get_configured_cache

    cache = get_configured_cache()
    if cache is None:
        print("The cache is disabled by GPUAD_CACHE.")
        return 0
    if arguments.action == "clear":
        cache.shrink_to(0)
    entry_sizes = [size_bytes for _, size_bytes, _ in cache.list_entries()]
    usage = f"{sum(entry_sizes) / 1e6:.0f} of {cache.limit_bytes / 1e6:g} MB"
    print(f"{cache.directory}: {len(entry_sizes)} images, {usage}")
    return 0


def run_parity(arguments: Namespace) -> int:
    """Compare the other backends with the CPU. Return 1 if any comparison failed."""
    check_outputs((arguments.json, "JSON file"))
    report = gpuad.parity(
        arguments.root, arguments.method, categories=arguments.category, **_parse_params(arguments)
    )
    print(report)
    if arguments.json:
        write_json(arguments.json, report.to_dict())
    return 0 if report.passed else 1


def _parse_params(arguments: Namespace) -> dict[str, Any]:
    """Return the detector parameters that --set, --backend and --threshold specify."""
    assignments = [(name, parse_value(value)) for name, value in arguments.set]
    for name in "backend", "threshold":
        value = getattr(arguments, name, None)
        if value is not None:
            assignments.append((name, value))
    params: dict[str, Any] = {}
    for name, value in assignments:
        if params.setdefault(name, value) != value:
            raise UsageError(
                f"{name} takes one value, but is set to both {format_value(params[name])} and "
                f"{format_value(value)}. Remove one."
            )
    return params


def _select_model_backend(
    params: dict[str, Any], model_path: str, paths: list[str]
) -> dict[str, Any]:
    """Return `params`, with the backend that scores `paths` with the saved model soonest."""
    if not is_selectable(params):
        return params
    from gpuad.storage.model_files import read_model

    content, _ = read_model(model_path)
    return select_backend(params, [str(content.get("method"))], paths, needs_fit=False)


def _log_verdict_counts(verdict_counts: Counter[str]) -> None:
    summaries = [
        f"{image_count} {verdict or 'scored'}"
        for verdict, image_count in sorted(verdict_counts.items())
    ]
    log.info("%s", ", ".join(summaries))


#: The function of each subcommand that `build_parser` defines.
COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "demo": run_demo,
    "info": run_info,
    "fit": run_fit,
    "update": run_update,
    "predict": run_predict,
    "export": run_export,
    "evaluate": run_evaluate,
    "sweep": run_sweep,
    "cache": run_cache,
    "parity": run_parity,
}
