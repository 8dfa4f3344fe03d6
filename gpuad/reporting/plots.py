"""The sweep plot: image AUROC as a curve over one parameter, or as a heat map over two."""

import math
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from gpuad.errors import UsageError
from gpuad.storage.outputs import PathLike, write_atomically
from gpuad.values import format_value

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_TICK_COUNT = 12
_MAX_COLUMN_COUNT = 3


def check_plot_path(path: PathLike) -> None:
    """Raise `UsageError` unless `path` has the suffix of a supported format."""
    if Path(path).suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"The plot's name must end in {', '.join(_PLOT_SUFFIXES)}; got {path}.")


def write_sweep_plot(
    path: PathLike, rows: Sequence[dict[str, Any]], param_names: Sequence[str]
) -> None:
    """Plot each category's image AUROC against the first one or two parameters that vary.

    Args:
        path: The output file. Its suffix selects the format.
        rows: Sweep results, with "category", "failure", "image_auroc" and each parameter.
        param_names: The swept parameters. If more than two vary, each cell shows the maximum
            AUROC over the remaining ones.
    """
    values_by_param = {
        name: {format_value(row[name]): row[name] for row in rows} for name in param_names
    }
    varying_names = [name for name in param_names if len(values_by_param[name]) > 1]
    plotted_names = varying_names[:2] or param_names[:1]
    reduced_names = varying_names[2:]
    indices_by_param = {
        name: {label: index for index, label in enumerate(values_by_param[name])}
        for name in plotted_names
    }
    grid_shape = [len(indices) for indices in indices_by_param.values()]
    categories = dict.fromkeys(row["category"] for row in rows)
    auroc_grids = {category: np.full(grid_shape, np.nan) for category in categories}
    for row in rows:
        if row["failure"]:
            continue
        index = tuple(indices_by_param[name][format_value(row[name])] for name in plotted_names)
        auroc_grid = auroc_grids[row["category"]]
        auroc_grid[index] = np.fmax(auroc_grid[index], row["image_auroc"])

    figure = Figure(layout="constrained")
    plotted_params = {name: list(values_by_param[name].values()) for name in plotted_names}
    if len(plotted_params) == 1:
        _draw_curves(figure, auroc_grids, plotted_params)
    else:
        _draw_heat_maps(figure, auroc_grids, plotted_params)
    if reduced_names:
        figure.suptitle(f"Best over {', '.join(reduced_names)} (optimistic)")
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=Path(path).suffix[1:].lower(), dpi=120)


def _draw_curves(
    figure: Figure, auroc_grids: dict[str, np.ndarray], params: dict[str, list[Any]]
) -> None:
    [(name, values)] = params.items()
    axes = figure.subplots()
    is_numeric = all(isinstance(value, Real) and not isinstance(value, bool) for value in values)
    positions = np.array(values if is_numeric else range(len(values)))
    order = np.argsort(positions)
    lines = [axes.plot(positions[order], aurocs[order], ".-")[0] for aurocs in auroc_grids.values()]
    if not is_numeric:
        _set_tick_labels(axes.xaxis, values)
    elif positions.min() > 0 and np.median(positions) < positions.max() / 4:
        axes.set_xscale("log")
    axes.set(xlabel=name, ylabel="image AUROC")
    axes.grid(alpha=0.3)
    legend = figure.legend(lines, list(auroc_grids), loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)


def _draw_heat_maps(
    figure: Figure, auroc_grids: dict[str, np.ndarray], params: dict[str, list[Any]]
) -> None:
    column_count = min(len(auroc_grids), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(auroc_grids) / column_count)
    figure.set_size_inches(4.8 * column_count, 4 * row_count)
    for subplot_index, (category, auroc_grid) in enumerate(auroc_grids.items(), 1):
        axes = figure.add_subplot(row_count, column_count, subplot_index)
        image = axes.imshow(auroc_grid.T, origin="lower", aspect="auto")
        figure.colorbar(image, label="image AUROC")
        axes.set_title(category, parse_math=False)
        for axis, (name, values) in zip((axes.xaxis, axes.yaxis), params.items(), strict=True):
            axis.set_label_text(name)
            _set_tick_labels(axis, values)
        axes.tick_params("x", labelrotation=45)


def _set_tick_labels(axis: Axis, values: list[Any]) -> None:
    step = math.ceil(len(values) / _MAX_TICK_COUNT)
    labels = [
        f"{value:.3g}" if isinstance(value, float) else format_value(value)
        for value in values[::step]
    ]
    axis.set_ticks(range(0, len(values), step), labels, parse_math=False)
