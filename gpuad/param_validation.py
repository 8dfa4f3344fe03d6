"""Parameter constraints, shared by the detectors, the estimators and the sweeps."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuad.errors import UsageError, make_unknown_name_error

_FLOAT64_MAX: Any = np.finfo(float).max.item()


@dataclass(frozen=True)
class Constraint:
    """A constraint on a parameter's value. `a | b` accepts what `a` or `b` accepts.

    Attributes:
        description: Noun phrase that completes the error message "<name> must be ...".
        accepts: Predicate that is true for valid values.
        choices: The valid strings, from which a correction is suggested for an invalid string.
    """

    description: str
    accepts: Callable[[Any], bool]
    choices: tuple[str, ...] = ()

    def __or__(self, other: "Constraint") -> "Constraint":
        return Constraint(
            f"{self.description}, or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
            self.choices + other.choices,
        )

    def check(self, name: str, value: object) -> None:
        """Raise a UsageError that names the parameter `name` if `value` is invalid."""
        if self.accepts(value):
            return
        if self.choices and isinstance(value, str):
            raise make_unknown_name_error(name, value, self.choices)
        raise UsageError(f"{name} must be {self.description}; got {value!r}.")


def _is_finite_number(value: Any) -> bool:
    """Return whether `value` is a real number, not a bool, within the finite float64 range."""
    if isinstance(value, np.generic):
        value = value.item()
    return isinstance(value, Real) and not isinstance(value, bool) and abs(value) <= _FLOAT64_MAX


def make_integer_constraint(low: int, high: float = math.inf) -> Constraint:
    """Build a constraint that accepts the integers from `low` to `high`, inclusive."""
    return Constraint(
        f"an integer in [{low}, {high}]" if high < math.inf else f"an integer >= {low}",
        lambda value: (
            _is_finite_number(value) and isinstance(value, Integral) and low <= int(value) <= high
        ),
    )


def make_choice_constraint(*choices: str) -> Constraint:
    """Build a constraint that accepts the strings in `choices`."""
    return Constraint(
        " or ".join(map(repr, choices)),
        lambda value: isinstance(value, str) and value in choices,
        choices,
    )


NONE = Constraint("None", lambda value: value is None)
BOOLEAN = Constraint("true or false", lambda value: isinstance(value, bool | np.bool_))
STRING = Constraint("a non-empty string", lambda value: isinstance(value, str) and bool(value))
PATH = Constraint("a path", lambda value: STRING.accepts(value) or isinstance(value, os.PathLike))
NUMBER = Constraint("a finite number", _is_finite_number)
POSITIVE = Constraint("a number > 0", lambda value: _is_finite_number(value) and value > 0)
NON_NEGATIVE = Constraint("a number >= 0", lambda value: _is_finite_number(value) and value >= 0)
FRACTION = Constraint(
    "a fraction in (0, 1)", lambda value: _is_finite_number(value) and 0 < value < 1
)
POSITIVE_INTEGER = make_integer_constraint(1)
SEED = make_integer_constraint(0) | NONE
COMPONENTS = POSITIVE_INTEGER | FRACTION | NONE
SVD_SOLVER = make_choice_constraint("auto", "exact", "randomized")
KERNEL = make_choice_constraint("linear", "poly", "rbf")
