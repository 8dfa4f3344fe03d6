"""What `inspect` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gpuad.interfaces import Shape
from gpuad.postprocessing.regions import Defect
from gpuad.verdicts import Reason


@dataclass(frozen=True)
class Result:
    """The inspection of n images. Each attribute has an entry for each, in the order given.

    Attributes:
        scores: Raw anomaly scores, shape (n,). Higher is more anomalous; NaN after an error.
        calibrated: The scores in standard deviations above the median good image, shape (n,).
        verdicts: "pass", "fail" or "error", or "" if the model has no threshold; shape (n,).
        maps: Float32 anomaly maps (n, h, w) at the model's input size, NaN after an error. None if
            they were not requested, or the method has none.
        paths: Each image's file, or None if it came from memory.
        errors: Why an image could not be scored, or "".
        sizes: Each upright source image's `(height, width)`, or None after an error.
        reasons: Why an image failed without a defect region, such as "the frame is black", or "".
            Each is a string and a member of the enum `Reason`.
        defects: The regions of each failed image, worst first.
        drift: Whether the lighting, camera or pose had drifted when the image was taken, which
            puts its verdict in doubt; booleans of shape (n,). It takes 8 images to tell, and calls
            with fewer count together.
    """

    scores: np.ndarray
    calibrated: np.ndarray
    verdicts: np.ndarray
    maps: np.ndarray | None
    paths: list[Path | None]
    errors: list[str]
    sizes: list[Shape | None]
    reasons: list[Reason]
    defects: list[list[Defect]]
    drift: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def select_rows(self, indices: list[int]) -> "Result":
        """Return the result of the images at `indices`."""

        def select(column: Any) -> Any:
            if isinstance(column, list):
                return [column[index] for index in indices]
            return None if column is None else column[indices]

        return Result(*(select(getattr(self, field.name)) for field in fields(self)))

    @property
    def quality_errors(self) -> list[Reason]:
        """Those of the `reasons` for which an image fails whatever its score; "" for the others."""
        return [
            Reason.NONE if reason is Reason.GLOBAL_ANOMALY else reason for reason in self.reasons
        ]


def concatenate_results(results: Sequence[Result]) -> Result:
    """Return one result with the rows of one or more."""

    def concatenate(name: str) -> Any:
        columns = [getattr(result, name) for result in results]
        if isinstance(columns[0], list):
            return list(chain.from_iterable(columns))
        return None if columns[0] is None else np.concatenate(columns)

    return Result(*(concatenate(field.name) for field in fields(Result)))
