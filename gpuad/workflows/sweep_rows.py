"""The result of a sweep, and its text summary."""

import shlex
from collections.abc import Iterable
from typing import Any

from gpuad.datasets.layouts import Category
from gpuad.errors import DataError, UsageError
from gpuad.reporting.tables import format_fraction, format_table
from gpuad.values import format_value
from gpuad.workflows.selection import BestCandidate, select_best_candidate
from gpuad.workflows.sweep_file import Row

_SUMMARY_HEADER = [
    "category",
    "chosen setting",
    "held-out AUROC",
    "95% interval",
    "best raw AUROC (optimistic)",
]


class SweepRows(list[Row]):
    """A list with one dict for each category and candidate, by category and then in grid order.

    Each dict has these keys:

    - `category` (str): The category's name.
    - The name of each swept parameter: The candidate's value.
    - `image_auroc` (float | None): AUROC on all labeled test images. None if the candidate failed.
    - `selection_auroc`, `holdout_auroc` (float | None): AUROC on the half that selects the winner,
      and on the other half. Also None with fewer than 2 normal or 2 anomalous test images.
    - `failure` (str): The candidate's error message, or "".

    Attributes:
        method: Name of the method.
        params: The fixed parameters.
        swept: Names of the grid's parameters.
        categories: The categories that were evaluated.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        method: str,
        params: dict[str, Any],
        swept: tuple[str, ...],
        categories: list[Category],
    ) -> None:
        super().__init__(rows)
        self.method = method
        self.params = params
        self.swept = swept
        self.categories = categories

    def winner(self, category: str | None = None) -> BestCandidate:
        """Select the best candidate on half of the labeled images, and measure it on the rest.

        Args:
            category: Name of the category to select for. By default, the mean over all categories.

        Returns:
            The candidate's swept `params`, and its held-out `auroc` with a 95% `interval`.

        Raises:
            UsageError: The sweep has no such category.
            DataError: No candidate succeeded on `category`, or by default on every category.
        """
        categories = [item for item in self.categories if category in (None, item.name)]
        if not categories:
            raise UsageError(f"This sweep has no category {category!r}.")
        best = select_best_candidate(self, self.swept, categories)
        if best is None:
            scope = "every category" if category is None else repr(category)
            raise DataError(f"No setting succeeded on {scope}. See each row's 'failure'.")
        return best

    def summary(self) -> str:
        """Return a table of the winners, and the `gpuad fit` command for each category's winner."""
        table = []
        commands = []
        for category in self.categories:
            best = select_best_candidate(self, self.swept, [category])
            table.append(_format_summary_row(category.name, best))
            if best:
                commands.append(self._format_fit_command(category, best))
        if len(self.categories) > 1:
            overall_best = select_best_candidate(self, self.swept, self.categories)
            table.append(_format_summary_row("(one for all)", overall_best))
        lines = [
            format_table(_SUMMARY_HEADER, table, left_aligned_count=2),
            "Settings are chosen on half of the labelled images, and measured on the other half.",
        ]
        if failures := [row["failure"] for row in self if row["failure"]]:
            lines.append(f"{len(failures)} of {len(self)} rows failed, such as: {failures[0]}")
        if commands:
            lines += ["", "To fit the chosen setting:", *commands]
        return "\n".join(lines)

    def _format_fit_command(self, category: Category, best: BestCandidate) -> str:
        arguments = ["gpuad", "fit", str(category.train_directory or "GOOD_DIR")]
        arguments += ["-o", f"./{category.name}.gpuad", "--method", self.method]
        for name, value in (self.params | best.params).items():
            if name != "backend":
                arguments += ["--set", f"{name}={format_value(value)}"]
        return shlex.join(arguments)


def _format_summary_row(label: str, best: BestCandidate | None) -> list[str]:
    if best is None:
        return [label, "(every setting failed)"]
    params = " ".join(f"{name}={format_value(value)}" for name, value in best.params.items())
    interval = "{:.3f} to {:.3f}".format(*best.interval) if best.interval else "too few images"
    return [
        label,
        params,
        format_fraction(best.auroc),
        interval,
        format_fraction(best.optimistic_auroc),
    ]
