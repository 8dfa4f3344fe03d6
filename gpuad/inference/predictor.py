"""The one path from images to verdicts, which every workflow takes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuad.backend import Array, Backend, to_backend
from gpuad.batching import get_batch_slices
from gpuad.inference.batch_runner import BatchOutputs, BatchRunner
from gpuad.inference.forward import (
    aggregate_scores,
    compute_patch_scores,
    extract_features,
    get_batch_size,
)
from gpuad.inference.model import Model
from gpuad.inference.precision import PrecisionChecks
from gpuad.interfaces import ExecutionContext, FeatureMaps, ScoreBatch
from gpuad.io.batches import ImageBatch, raise_image_errors
from gpuad.io.device_reading import read_device_batches
from gpuad.io.reading import read_batches, split_batch
from gpuad.io.sources import ImageSource
from gpuad.postprocessing.postprocessor import PostProcessor
from gpuad.postprocessing.result import Result
from gpuad.progress import log
from gpuad.quality.history import CallHistory, FrameHistory
from gpuad.quality.statistics import (
    ImageStatistics,
)
from gpuad.verdicts import Reason


class Prediction(NamedTuple):
    """A batch, its result, and its samples' statistics and any global scores on the host."""

    batch: ImageBatch
    result: Result
    statistics: ImageStatistics
    global_scores: np.ndarray | None


class PredictorCache:
    """What one model's predictors learn at run time. It is thread-safe, and never saved."""

    def __init__(self, model_precision: str, backend: Backend) -> None:
        self._arguments = model_precision, backend
        self.precision_checks = PrecisionChecks(model_precision)
        self.run_graph = backend.create_graph_runner()
        #: The frames of the calls that have too few to show a drift by themselves.
        self.short_call_history = FrameHistory()
        #: The frames of the calls that continue one sequence.
        self.continued_history = FrameHistory()

    def __reduce__(self) -> tuple[Any, ...]:
        return PredictorCache, self._arguments


@dataclass(frozen=True)
class Predictor:
    """Scores and judges images with one model. It is immutable and thread-safe.

    Attributes:
        model: The fitted model, with its arrays on the context's backend.
        context: The backend, and the precision of the model's threshold.
        cache: Shared by all predictors of this model.
        precision: The requested precision, or "auto".
        threshold: The raw score above which an image fails, or None for no verdicts.
        min_area: Defects of fewer source pixels are dropped.
        channel_order: The order that arrays were said to have, for a warning if it looks wrong.
        check_color: Whether an image with color fails if the model is gray. False if the
            conversion to gray was requested.
    """

    model: Model
    context: ExecutionContext
    cache: PredictorCache
    precision: str
    threshold: float | None = None
    min_area: float = 0
    channel_order: str = "rgb"
    check_color: bool = False

    @classmethod
    def from_model(cls, model: Model, context: ExecutionContext) -> "Predictor":
        """Return a predictor without a threshold, which always runs in the context's precision."""
        cache = PredictorCache(context.precision, context.backend)
        return cls(model, context, cache, context.precision)

    @property
    def postprocessor(self) -> PostProcessor:
        """The decision rule."""
        model = self.model
        return PostProcessor(
            model.calibration,
            model.quality,
            self.threshold,
            self.min_area,
            model.aggregator.has_maps,
            model.aggregator.get_top_fraction(),
        )

    @property
    def _runner(self) -> BatchRunner:
        return BatchRunner(
            self.model,
            self.context,
            self.precision,
            self.cache.precision_checks,
            self.cache.run_graph,
            with_global_scores=bool(self.min_area and self.model.aggregator.fuses_branches),
        )

    @property
    def batch_size(self) -> int:
        """The number of images that are scored together."""
        return get_batch_size(self.model.preprocessor.image_shape, self.context.backend)

    def read(
        self, source: ImageSource, *, low_latency: bool = False, keep_originals: bool = False
    ) -> Iterator[ImageBatch]:
        """Yield the source's batches, decoded on threads ahead of the caller.

        Args:
            source: The images.
            low_latency: Whether each frame of a stream is a batch, taken only when it is needed.
            keep_originals: Whether each image's full-size pixels are kept.
        """
        backend = self.context.backend
        options = {
            "low_latency": low_latency,
            "keep_originals": keep_originals,
            "check_color": self.check_color,
        }
        if backend.is_device:
            return read_device_batches(
                source, self.model.preprocessor, self.batch_size, backend, **options
            )
        return read_batches(source, self.model.preprocessor, self.batch_size, **options)

    def split(self, batch: ImageBatch) -> Iterator[ImageBatch]:
        """Yield images that were all read before, in batches of the size to score."""
        return split_batch(batch, self.batch_size, self.check_color)

    def predict(
        self,
        batches: Iterable[ImageBatch],
        *,
        with_maps: bool,
        with_regions: bool = True,
        low_latency: bool = False,
        is_continuation: bool = False,
    ) -> Iterator[Prediction]:
        """Yield each batch's verdicts, and warn of drift and of a frozen camera.

        Args:
            batches: From `read` or `split`.
            with_maps: Whether the results hold anomaly maps.
            with_regions: Whether defects are located even if no map is requested.
            low_latency: Whether a batch is answered before the next is taken.
            is_continuation: Whether the images continue the sequence of the earlier calls, however
                many they are. Otherwise the verdicts depend on no other call.
        """
        postprocessor = self.postprocessor
        needs_regions = self.threshold is not None and bool(with_regions or self.min_area)
        outputs = self._run_pipeline(batches, with_maps or needs_regions, True, low_latency)
        quality = self.model.quality
        call_history = CallHistory(self.cache.short_call_history)
        history = self.cache.continued_history if is_continuation else call_history
        for batch, (scored, statistics, global_scores) in outputs:
            rows = [sample.image_index for sample in batch.samples]
            paths = [batch.images[row].path for row in rows]
            drift, frozen = history.add(quality, statistics, paths, is_stream=low_latency)
            frame_errors = quality.get_reasons(statistics.exposure_and_sharpness)
            for index, row in enumerate(rows):
                if frozen[index]:
                    frame_errors[index] = frame_errors[index] or Reason.FROZEN_FRAME
                if batch.images[row].has_color:
                    frame_errors[index] = frame_errors[index] or Reason.COLOR_FRAME
            result = postprocessor.postprocess_batch(batch, scored, frame_errors, global_scores)
            result.drift[rows] = drift
            if not with_maps:
                result = replace(result, maps=None)
            yield Prediction(batch, result, statistics, global_scores)

    def score_batches(self, batches: Iterable[ImageBatch]) -> np.ndarray:
        """Return the raw scores, or raise an error that names every image that failed."""
        scores = []
        errors: list[str] = []
        for batch, outputs in self._run_pipeline(batches, False, False, False):
            scores.append(outputs.scored.scores)
            errors += [image.error for image in batch.images if image.error]
        raise_image_errors(errors)
        return np.concatenate(scores)

    def score_pixels(self, pixels: Array, with_maps: bool = False) -> ScoreBatch:
        """Return host scores and maps of one or more images' input pixels."""
        batches = [
            self._runner.submit(pixels[rows, ...], with_maps, False)().scored
            for rows in get_batch_slices(pixels.shape[0], self.batch_size)
        ]
        scores = np.concatenate([batch.scores for batch in batches])
        if batches[0].maps is None:
            return ScoreBatch(scores)
        return ScoreBatch(scores, np.concatenate([batch.maps for batch in batches]))

    def extract_batches(self, pixels: Array) -> list[FeatureMaps]:
        """Return the feature maps of input pixels on the device, a batch at a time."""
        return [
            extract_features(
                self.model.extractor,
                to_backend(pixels[rows, ...], self.context.backend),
                self.context,
            )
            for rows in get_batch_slices(pixels.shape[0], self.batch_size)
        ]

    def score_features(self, batches: Iterable[FeatureMaps], models: Sequence[Model]) -> np.ndarray:
        """Return a row of host scores for each of `models`, which share this model's scorers."""
        backend = self.context.backend
        columns = []
        for features in batches:
            patch_scores = compute_patch_scores(self.model, features, backend)
            scored = [
                aggregate_scores(model, patch_scores, features, False, backend) for model in models
            ]
            columns.append(backend.xp.stack([each.scores for each in scored]))
        return backend.to_numpy(backend.xp.concat(columns, axis=1))

    def _run_pipeline(
        self, batches: Iterable[ImageBatch], with_maps: bool, with_quality: bool, low_latency: bool
    ) -> Iterator[tuple[ImageBatch, BatchOutputs]]:
        """Yield each batch's outputs. A device scores the next while the caller handles it."""
        depth = 1 if self.context.backend.is_device and not low_latency else 0
        pending: deque[tuple[ImageBatch, Callable[[], BatchOutputs]]] = deque()
        has_warned = False

        def finish_oldest() -> tuple[ImageBatch, BatchOutputs]:
            nonlocal has_warned
            batch, wait = pending.popleft()
            outputs = wait()
            has_warned = has_warned or self._warn_if_swapped(outputs.statistics)
            has_warned = has_warned or _warn_if_color_is_lost(batch)
            return batch, outputs

        for batch in batches:
            pending.append((batch, self._runner.submit(batch.pixels, with_maps, with_quality)))
            if len(pending) > depth:
                yield finish_oldest()
        while pending:
            yield finish_oldest()

    def _warn_if_swapped(self, statistics: ImageStatistics) -> bool:
        if not self.model.quality.has_swapped_channels(statistics.red_blue_differences):
            return False
        log.warning(
            "These frames look like the training images with red and blue swapped. If they are "
            "arrays, set channel_order=%s; OpenCV gives bgr.",
            "rgb" if self.channel_order == "bgr" else "bgr",
        )
        return True


def _warn_if_color_is_lost(batch: ImageBatch) -> bool:
    if not any(image.has_color for image in batch.images):
        return False
    log.warning(
        "The training images were grey, so the model cannot judge these colour images. Fit it on "
        "colour images, or with grayscale=true to ignore colour."
    )
    return True
