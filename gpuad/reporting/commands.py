"""The shell commands that a report offers, with every argument quoted."""

import math
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gpuad.postprocessing.calibration import Calibration
from gpuad.values import format_value

_MAX_OPERATING_POINT_COUNT = 200
# PowerShell treats the typographic single quotes as delimiters too.
_POWERSHELL_QUOTES = "'\u2018\u2019\u201a\u201b"


def quote_argument(argument: str | os.PathLike[str]) -> str:
    """Quote `argument` for bash and zsh, or for PowerShell on Windows."""
    text = os.fspath(argument)
    if os.name == "nt":
        for quote in _POWERSHELL_QUOTES:
            text = text.replace(quote, quote + quote)
        return f"'{text}'"
    if text.isprintable():
        return shlex.quote(text)
    # Line breaks and undecodable bytes do not survive a copy from HTML, so use ANSI-C quoting.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def format_command(arguments: Iterable[str | os.PathLike[str]]) -> str:
    """Return the `gpuad` command line with these arguments."""
    return " ".join(["gpuad", *map(quote_argument, arguments)])


def format_set_options(params: Mapping[str, object]) -> str:
    """Return a quoted `--set` option for each of `params`."""
    options = []
    for name, value in params.items():
        # format_value rounds a float, which could move a threshold across a score.
        text = repr(float(value)) if isinstance(value, float) else format_value(value)
        options.append(f"--set {quote_argument(f'{name}={text}')}")
    return " ".join(options)


@dataclass(frozen=True)
class ReportActions:
    """The data from which page.js builds follow-up commands.

    Attributes:
        predict_command: The start of the slider's command.
        image_arguments: Its quoted paths, or None to list the file of each image on the page.
        update_command: The start of the command for the marked files.
        update_errors: For the options "good" and "defects", why `update` rejects it; or "".
        threshold_options: The `--set` options that select the report's own threshold.
        operating_points: The slider's positions, from `list_operating_points`.
    """

    predict_command: str
    image_arguments: list[str] | None
    update_command: str
    update_errors: dict[str, str]
    threshold_options: str
    operating_points: list[dict[str, Any]]


def list_operating_points(
    calibration: Calibration, current_fpr: float | None
) -> list[dict[str, Any]]:
    """List the false positive rates up to 0.5 that the calibration scores can resolve.

    Args:
        calibration: The model's calibration.
        current_fpr: The detector's `false_alarm_rate`, which is listed too.

    Returns:
        Dicts of `threshold`, `expected_fpr`, a `description` and the `threshold_options` that
        select it, in ascending order of `expected_fpr`. Empty if there are too few scores.
    """
    if not calibration.scores:
        return []
    rank_count = len(calibration.scores) + 1
    rank_step = math.ceil(rank_count / (2 * _MAX_OPERATING_POINT_COUNT))
    ranks = range(1, rank_count // 2 + 1, rank_step)
    target_fprs = [math.ceil(1e6 * rank / rank_count) / 1e6 for rank in ranks]
    if current_fpr:
        target_fprs.append(current_fpr)
    points_by_fpr = {}
    for target_fpr in target_fprs:
        threshold, expected_fpr = calibration.get_threshold(target_fpr)
        if threshold is not None:
            params = {"false_alarm_rate": target_fpr, "threshold": None}
            points_by_fpr[expected_fpr] = {
                "threshold_options": format_set_options(params),
                "description": calibration.describe(target_fpr),
                "threshold": threshold,
                "expected_fpr": expected_fpr,
            }
    return sorted(points_by_fpr.values(), key=lambda point: point["expected_fpr"])
