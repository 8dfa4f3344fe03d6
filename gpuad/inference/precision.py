"""A threshold holds for the precision that it was set in. Another must first be shown to agree."""

import logging
import threading
from collections.abc import Callable

import numpy as np

from gpuad.backend import Array, Backend, run_with_fallback
from gpuad.metrics.image import compute_max_relative_difference
from gpuad.progress import log

_CHECKED_IMAGE_COUNT = 8
# Half of the 1% that is promised, since later images may differ more than the checked ones.
_MAX_RELATIVE_DIFFERENCE = 0.005


def get_preferred_precision(requested: str, model_precision: str, backend: Backend) -> str:
    """Resolve "auto": the model's precision, but float16 in place of float32 on a GPU."""
    if requested != "auto":
        return requested
    return "float16" if model_precision == "float32" and backend.is_gpu else model_precision


class PrecisionChecks:
    """Remembers which other precisions agree with one model's own. It is thread-safe."""

    def __init__(self, model_precision: str) -> None:
        self._model_precision = model_precision
        self._lock = threading.Lock()
        #: For each precision, the number of images that agreed, or None once one did not.
        self._agreed_counts: dict[str, int | None] = {model_precision: _CHECKED_IMAGE_COUNT}

    def select_precision(
        self,
        requested: str,
        pixels: Array,
        score: Callable[[Array, str], np.ndarray],
        backend: Backend,
    ) -> str:
        """Return the precision for `pixels`, scoring the first images in both to compare them.

        Args:
            requested: The `precision` parameter.
            pixels: The batch that is about to be scored.
            score: From pixels and a precision to scores.
            backend: The backend that scores them.
        """
        preferred = get_preferred_precision(requested, self._model_precision, backend)
        with self._lock:
            agreed_count = self._agreed_counts.get(preferred, 0)
            if agreed_count is not None and agreed_count < _CHECKED_IMAGE_COUNT:
                sample = pixels[: min(_CHECKED_IMAGE_COUNT - agreed_count, pixels.shape[0]), ...]
                expected = score(sample, self._model_precision)
                scores = run_with_fallback(
                    f"Scoring in {preferred}",
                    lambda: score(sample, preferred),
                    lambda: np.full_like(expected, np.inf),
                    backend,
                )
                difference = compute_max_relative_difference(expected, scores)
                agreed_count += sample.shape[0]
                if not difference <= _MAX_RELATIVE_DIFFERENCE:  # Also if it is NaN.
                    agreed_count = None
                    self._report_disagreement(preferred, difference, requested == "auto")
                self._agreed_counts[preferred] = agreed_count
        return preferred if agreed_count == _CHECKED_IMAGE_COUNT else self._model_precision

    def _report_disagreement(self, precision: str, difference: float, is_automatic: bool) -> None:
        log.log(
            logging.INFO if is_automatic else logging.WARNING,
            "%s moves this model's scores by %.1f%%, so it runs in %s, as when its threshold was "
            "set. Fit with precision=%s to use that.",
            precision,
            100 * difference,
            self._model_precision,
            precision,
        )
