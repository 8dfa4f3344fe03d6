"""Parsing and formatting of parameter values for the command line, grids and CSV files."""

import os
from contextlib import suppress
from numbers import Integral, Real

_KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}


def parse_value(text: str) -> object:
    """Parse `text` as an int, a float, a bool or None, or else return it stripped of whitespace."""
    text = text.strip()
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return _KEYWORD_VALUES.get(text.lower(), text)


def escape_undecodable(text: object) -> str:
    """Backslash-escape the surrogates of undecodable file name bytes, so UTF-8 can encode them."""
    return str(text).encode(errors="backslashreplace").decode()


def format_value(value: object) -> str:
    """Format `value` as text for `parse_value`. Equal numbers produce the same text."""
    # Built-in types are tested before the slower abstract ones, since sweeps call this often.
    if isinstance(value, int | None):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, tuple | list):
        is_shape = all(isinstance(item, Integral) for item in value)
        separator = "x" if is_shape else ","
        return separator.join(map(str, value))
    if isinstance(value, Real) and not isinstance(value, Integral):
        return format_value(float(value))
    return str(value).lower()
