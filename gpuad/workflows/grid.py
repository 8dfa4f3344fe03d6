"""Expanding a grid of value lists and ranges into validated candidates."""

import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np

from gpuad.detectors.base import Detector
from gpuad.errors import UsageError, make_unknown_name_error
from gpuad.param_validation import NUMBER, Constraint, make_integer_constraint
from gpuad.values import format_value, parse_value

MAX_CANDIDATE_COUNT = 1_000_000

#: By parameter name: an iterable of values, a single value, or a string of comma-separated values
#: and `START:STOP:COUNT[:log]` ranges.
type Grid = Mapping[str, object]


def expand_grid(base_detector: Detector, grid: Grid) -> list[Detector]:
    """Return a validated copy of `base_detector` for each combination of values in `grid`.

    The last parameter varies fastest. Duplicate values are dropped.

    Raises:
        UsageError: The grid is empty or too large, or a name, value or combination is invalid.
    """
    if not isinstance(grid, Mapping) or not grid:
        raise UsageError('A sweep needs a grid, such as {"n_components": [10, 50]}.')
    constraints = base_detector.get_param_constraints()
    axes = {}
    for name, axis_spec in grid.items():
        if name not in constraints:
            raise make_unknown_name_error(f"{base_detector.method} parameter", name, constraints)
        axes[name] = _expand_axis(name, axis_spec, constraints[name])
    candidate_count = math.prod(map(len, axes.values()))
    if candidate_count > MAX_CANDIDATE_COUNT:
        raise UsageError(
            f"The grid has {candidate_count:,} settings; at most {MAX_CANDIDATE_COUNT:,} are "
            "allowed."
        )
    candidates = [
        base_detector.clone_with_params(**dict(zip(axes, values, strict=True)))
        for values in product(*axes.values())
    ]
    for candidate in candidates:
        candidate.build_spec()  # This raises if parameters conflict.
    return candidates


def _expand_axis(name: str, axis_spec: object, constraint: Constraint) -> list[Any]:
    """Return the distinct, validated values of one entry of a `Grid`."""
    values: list[Any] = []
    if isinstance(axis_spec, str):
        for token in axis_spec.split(","):
            if ":" in token and not constraint.accepts(token):
                values += _expand_range(name, token, constraint)
            else:
                values.append(parse_value(token))
    elif isinstance(axis_spec, Iterable):
        values = list(axis_spec)
    else:
        values = [axis_spec]
    if not values:
        raise UsageError(f"The grid has no values for {name}.")
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    for value in values:
        constraint.check(name, value)
    return list({format_value(value): value for value in values}.values())


def _expand_range(name: str, text: str, constraint: Constraint) -> list[Any]:
    """Return the values of `START:STOP:COUNT[:log]`, rounded if the parameter is an integer."""
    fields: list[Any] = [parse_value(field) for field in text.split(":")]
    is_logarithmic = fields[3:] == ["log"]
    if not (len(fields) == 3 or is_logarithmic) or not all(map(NUMBER.accepts, fields[:2])):
        raise UsageError(
            f"{name}={text} is not a valid range. Write START:STOP:COUNT, with :log for "
            "logarithmic spacing."
        )
    start, stop, count = fields[:3]
    make_integer_constraint(1, MAX_CANDIDATE_COUNT).check(f"The COUNT of {name}={text}", count)
    if is_logarithmic and min(start, stop) <= 0:
        raise UsageError(f"{name}={text}: a log range must start and stop above 0.")
    generate_values = np.geomspace if is_logarithmic else np.linspace
    with np.errstate(all="ignore"):  # The parameter's constraint rejects values that overflow.
        values = generate_values(float(start), float(stop), count).tolist()
    if isinstance(start, int) and isinstance(stop, int) and not constraint.accepts(float(stop)):
        return [round(value) for value in values]
    # Eight significant digits are few enough to type, and to survive in a CSV file.
    return [float(f"{value:.8g}") for value in values]
