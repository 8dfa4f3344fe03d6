"""Running one batch on a backend: one upload, the forward pass, and one download."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuad.backend import Array, iterate_oom_attempts, to_backend
from gpuad.backend.base import GraphRunner
from gpuad.errors import SolverError
from gpuad.inference.forward import forward
from gpuad.inference.global_scores import forward_with_global_scores
from gpuad.inference.model import Model
from gpuad.inference.precision import PrecisionChecks
from gpuad.interfaces import ExecutionContext, ScoreBatch
from gpuad.quality.statistics import (
    ImageStatistics,
    compute_batch_statistics,
    sample_red_blue_differences,
)

# Below this many images, BLAS's threads would spin on the cores that a network needs.
_MIN_MULTITHREADED_BATCH_SIZE = 8
_STATISTIC_COUNT = len(ImageStatistics._fields)


class BatchOutputs(NamedTuple):
    """What a batch brings back from the device."""

    scored: ScoreBatch
    statistics: ImageStatistics
    global_scores: np.ndarray | None = None


@dataclass(frozen=True)
class BatchRunner:
    """Scores batches of input pixels with one model.

    Attributes:
        model: The fitted model, with its arrays on the context's backend.
        context: The backend, and the precision of the model's threshold.
        precision: The requested precision, or "auto".
        precision_checks: Which precisions have been found to keep the model's scores.
        run_graph: Replays the device work of a batch shape that it has seen before.
        with_global_scores: Whether maps come with the scores of the whole-image branches.
    """

    model: Model
    context: ExecutionContext
    precision: str
    precision_checks: PrecisionChecks
    run_graph: GraphRunner
    with_global_scores: bool

    def submit(
        self, pixels: Array, with_maps: bool, with_quality: bool, precision: str | None = None
    ) -> Callable[[], BatchOutputs]:
        """Queue one batch on the device, and return a function that waits for its outputs.

        Args:
            pixels: The input pixels, shape (n, h, w, c).
            with_maps: Whether the outputs hold anomaly maps, if the model has any.
            with_quality: Whether the outputs hold all statistics, or only the color differences.
            precision: A precision to use unchecked. By default, the requested one if it passes.
        """
        with_maps = with_maps and self.model.aggregator.has_maps
        if pixels.shape[0] == 0:
            return partial(self._create_empty_outputs, with_maps)
        pixels = to_backend(pixels, self.context.backend)
        is_checked = precision is None
        precision = precision or self.precision_checks.select_precision(
            self.precision, pixels, self._score_with_precision, self.context.backend
        )
        is_small = pixels.shape[0] < _MIN_MULTITHREADED_BATCH_SIZE
        for attempt in iterate_oom_attempts("Scoring these images", self.context.backend):
            with attempt as backend, backend.limit_threads(0) if is_small else nullcontext():
                context = self.context.with_backend(backend).with_precision(precision)
                compute = partial(self._compute_outputs, context, with_maps, with_quality)
                staged = backend.upload_if_small(pixels)
                if isinstance(staged, np.ndarray):  # It stays on the host, or goes up in blocks.
                    download = backend.start_download(compute(staged))
                else:
                    requests = with_maps, with_quality, self.with_global_scores
                    key = precision, requests, backend.block_bytes, context.weights_path
                    download = backend.start_download(self.run_graph(key, compute, staged))
        return partial(
            self._wait_for_outputs, download, with_maps, precision if is_checked else None
        )

    def _compute_outputs(
        self, context: ExecutionContext, with_maps: bool, with_quality: bool, pixels: Array
    ) -> list[Array]:
        """Return the scores, the `ImageStatistics`, and if needed the maps and global scores."""
        if with_maps and self.with_global_scores:
            scores, *optional_outputs = forward_with_global_scores(self.model, pixels, context)
        else:
            scores, maps = forward(self.model, pixels, with_maps, context)
            optional_outputs = [] if maps is None else [maps]
        if with_quality:
            statistics = compute_batch_statistics(pixels, context.backend)
        else:
            differences = sample_red_blue_differences(pixels, context.backend)
            empty = differences[:, :0, 0]
            statistics = ImageStatistics(empty, empty, differences, empty, empty)
        return [scores, *statistics, *optional_outputs]

    def _wait_for_outputs(
        self,
        download: Callable[[], list[np.ndarray]],
        with_maps: bool,
        checked_precision: str | None,
    ) -> BatchOutputs:
        scores, *arrays = download()
        invalid_indices = np.flatnonzero(~np.isfinite(scores))
        # A precision on trial may overflow, and `precision_checks` then rejects it.
        if invalid_indices.size and checked_precision:
            raise SolverError(
                f"The scores at batch indices {invalid_indices[:8].tolist()} are not finite "
                f"(precision={checked_precision}, backend={self.context.backend.name}). "
                "Check the method's parameters."
            )
        global_scores = arrays.pop() if with_maps and self.with_global_scores else None
        maps = arrays.pop().astype(np.float32, copy=False) if with_maps else None
        scored = ScoreBatch(scores.astype(float), maps)
        return BatchOutputs(scored, ImageStatistics(*arrays), global_scores)

    def _create_empty_outputs(self, with_maps: bool) -> BatchOutputs:
        maps = np.empty((0, *self.model.preprocessor.shape), np.float32) if with_maps else None
        statistics = ImageStatistics(*[np.empty((0, 4), np.float32)] * _STATISTIC_COUNT)
        return BatchOutputs(ScoreBatch(np.empty(0), maps), statistics)

    def _score_with_precision(self, pixels: Array, precision: str) -> np.ndarray:
        wait = self.submit(pixels, False, False, precision)
        return np.asarray(wait().scored.scores)
