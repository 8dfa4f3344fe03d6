"""The base class of all detectors. A subclass adds its parameters and its `ModelSpec`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from gpuad import param_validation as constraints
from gpuad.backend import BACKEND_NAMES, Backend, get_backend, iterate_oom_attempts
from gpuad.detectors import feedback, labels
from gpuad.detectors.feedback_images import check_disjoint, read_feedback_images
from gpuad.detectors.params import add_params_to_docstring, param
from gpuad.errors import UsageError, make_unknown_name_error
from gpuad.inference.model import Model
from gpuad.inference.predictor import Predictor, PredictorCache
from gpuad.interfaces import Box, ExecutionContext, ModelSpec
from gpuad.io.batches import ImageBatch, raise_image_errors
from gpuad.io.items import get_source_name
from gpuad.io.roi_param import ROI
from gpuad.io.sources import (
    Images,
    ImageSource,
    SupportsDLPack,
    resolve_images,
    resolve_training_images,
)
from gpuad.io.training_images import read_training_images
from gpuad.metrics.image import compute_auroc
from gpuad.postprocessing.postprocessor import build_training_result
from gpuad.postprocessing.result import Result, concatenate_results
from gpuad.preprocessing.config import MAX_SIDE, SIZE, PreprocessingConfig, Size
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.progress import log
from gpuad.storage.model_files import write_model
from gpuad.storage.outputs import PathLike
from gpuad.training import checks
from gpuad.training.fitting import fit_model
from gpuad.values import format_value
from gpuad.verdicts import Reason, Verdict

# Machine-specific parameters are excluded from model files. The preprocessor stores the roi.
_UNSAVED_PARAMS = ("backend", "weights", "checkpoints", "roi")


class _FittedState(NamedTuple):
    """The result of a fit. It is replaced atomically, so no thread sees a partial update."""

    model: Model
    backend: Backend
    cache: PredictorCache
    #: The non-adjustable parameters at the time of the fit, formatted as text.
    fixed_params: dict[str, str]


@dataclass(kw_only=True, eq=False)
class Detector:
    """An anomaly detector: it is fitted on normal images, and scores new ones.

    A higher score is more anomalous. Call `fit`, then `inspect`; `save` and `gpuad.load` persist
    the model. "Source pixels" are those of the original image, before it is resized to `size`.
    """

    size: Size = param(
        128,
        SIZE,
        "Input size in pixels. An integer N is about N x N pixels in the training images' aspect "
        f"ratio; (height, width) or 'HxW' is exact. At most {MAX_SIDE} a side.",
    )
    grayscale: bool = param(
        False, constraints.BOOLEAN, "Whether images are converted to grayscale before resizing."
    )
    roi: Box | PathLike | Image.Image | np.ndarray | SupportsDLPack | None = param(
        None,
        ROI | constraints.NONE,
        "Region of interest: a box (x, y, width, height) in source pixels, or a mask of the source "
        "images' size, as a file, a PIL image or an array, that is white where they are inspected. "
        "None inspects the full image.",
    )
    smallest_defect: float | None = param(
        None,
        constraints.POSITIVE | constraints.NONE,
        "Width of the smallest defect to detect, in source pixels. The input size is increased "
        "until such a defect is resolved. None uses `size` unchanged.",
    )
    min_area: float = param(
        0,
        constraints.NON_NEGATIVE,
        "Defect regions of fewer source pixels are dropped, and do not fail an image.",
        adjustable=True,
    )
    false_alarm_rate: float | None = param(
        0.03,
        constraints.FRACTION | constraints.NONE,
        "Target false positive rate: the fraction of normal images that may fail, in (0, 1). "
        "Calibration needs 9 or more training images. None skips it.",
        adjustable=True,
    )
    threshold: float | None = param(
        None,
        constraints.NUMBER | constraints.NONE,
        "Raw score above which an image fails. None uses the calibrated threshold.",
        adjustable=True,
    )
    channel_order: Literal["rgb", "bgr"] = param(
        "rgb",
        constraints.make_choice_constraint("rgb", "bgr"),
        "Channel order of images that are passed as arrays. OpenCV's is 'bgr'.",
        adjustable=True,
    )
    keep_suspects: bool = param(
        False,
        constraints.BOOLEAN,
        "Whether to fit also on the outliers and invalid frames among the training images, which "
        "are otherwise excluded and listed in `suspects_`.",
    )
    random_state: int | None = param(
        0, constraints.SEED, "Seed of every random choice. None draws a new seed for each fit."
    )
    backend: str | None = param(
        None,
        constraints.make_choice_constraint(*BACKEND_NAMES) | constraints.NONE,
        f"Where to compute: {', '.join(map(repr, BACKEND_NAMES))}. None reads the environment "
        "variable GPUAD_BACKEND, else uses 'auto', which prefers a GPU.",
    )

    #: The name that `create`, the command line and model files use.
    method: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        add_params_to_docstring(cls)

    def __post_init__(self) -> None:
        self._state: _FittedState | None = None
        self._labels = labels.DEFAULT_LABELS
        #: The training images' out-of-fold results; None after `load`. Excluded images "fail".
        self.training_: Result | None = None
        #: The file that the model was loaded from or saved to.
        self.file_: Path | None = None

    # Parameters

    def build_spec(self) -> ModelSpec:
        """Return the components that the parameters select, or raise if they conflict."""
        raise NotImplementedError

    @property
    def preprocessing_config(self) -> PreprocessingConfig:
        """The parameters that determine the input pixels."""
        return PreprocessingConfig(self.size, self.grayscale, self.roi, self.smallest_defect)

    @property
    def has_maps(self) -> bool:
        """Whether the method produces anomaly maps and defect regions."""
        return self.build_spec().aggregator.has_maps

    @classmethod
    @cache
    def get_param_constraints(cls) -> dict[str, constraints.Constraint]:
        """Return each parameter's constraint, by name."""
        return {field.name: field.metadata["constraint"] for field in fields(cls)}

    @classmethod
    @cache
    def list_adjustable_params(cls) -> list[str]:
        """Return the names of the parameters that can change without a new fit."""
        return [field.name for field in fields(cls) if field.metadata["adjustable"]]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return every parameter by name. `deep` exists for scikit-learn, and has no effect."""
        return {name: getattr(self, name) for name in self.get_param_constraints()}

    def set_params(self, **params: Any) -> Self:
        """Validate and set parameters, and return this detector.

        Args:
            **params: New values by name. Only `false_alarm_rate`, `threshold`, `min_area`,
                `channel_order`, `precision` and `winclip`'s `weights` apply without a new fit.

        Raises:
            UsageError: A name is unknown or a value is invalid. No parameter is changed then.
        """
        valid_names = self.get_param_constraints().keys()
        if unknown_names := sorted(params.keys() - valid_names):
            raise make_unknown_name_error(f"{self.method} parameter", unknown_names[0], valid_names)
        self.clone_with_params(**params).check_params()
        vars(self).update(params)
        return self

    def clone_with_params(self, **params: Any) -> Self:
        """Return an unfitted, unvalidated copy in which `params` replace the current values."""
        return type(self)(**self.get_params() | params)

    def configure_for_category(self, name: str) -> Self:
        """Return the detector to use on the dataset category `name`."""
        return self

    def check_params(self) -> None:
        """Raise if a parameter is invalid, or two conflict."""
        for name, constraint in self.get_param_constraints().items():
            constraint.check(name, getattr(self, name))
        self.build_spec()

    def list_unused_params(self) -> list[str]:
        """Return the parameters that were set, although the model does not depend on them."""
        spec = self.build_spec()
        always_used = {*Detector.get_param_constraints(), *self.list_adjustable_params()}
        unused_names = []
        for field in fields(self):
            is_default = format_value(getattr(self, field.name)) == format_value(field.default)
            if is_default or field.name in always_used:
                continue
            # A default of None may resolve to the current value, so substitute a unique sentinel.
            other_value = object() if field.default is None else field.default
            with suppress(UsageError, TypeError):
                if self.clone_with_params(**{field.name: other_value}).build_spec() == spec:
                    unused_names.append(field.name)
        return unused_names

    # Fitting

    def create_context(self) -> ExecutionContext:
        """Return the backend and the precision that a fit with these parameters runs in."""
        precision = getattr(self, "precision", None)
        backend = get_backend(self.backend, uses_network=precision not in (None, "int8"))
        return ExecutionContext(
            backend,
            "float32" if precision in (None, "auto") else str(precision),
            getattr(self, "weights", None),
            is_precision_automatic=precision == "auto",
        )

    def check_installed(self) -> None:
        """Raise if the backend or a package is missing, before any image is read."""
        backend = self.create_context().backend
        if extractor := self.build_spec().extractor:
            extractor.check_installed(backend)

    def check_memory(self, source: ImageSource) -> None:
        """Raise if a fit on `source` would exceed the memory, estimated from its first image."""
        backend = self.create_context().backend
        checks.check_memory(
            self.method, self.build_spec(), source, self.preprocessing_config, backend
        )

    def fit(
        self, images: Images = (), y: ArrayLike | None = None, *, defects: Images | None = None
    ) -> Self:
        """Fit on normal images, and calibrate the threshold.

        Args:
            images: A directory, a file, encoded bytes, a PIL image or an array; a list or a
                generator of those; or one array of shape (n, h, w[, c]). Only `winclip` accepts
                the default, no images.
            y: Labels of shape (n,), as scikit-learn's tools pass them: 0 for normal and 1 for
                anomalous, or 1 and -1. Only the normal images are used. The default, None,
                treats all images as normal.
            defects: Images of known defects, in any form of `images`. `dino` and `patch-pca`
                learn from them, and every method reports its recall in `catch_rates_`.
                Default None.

        Returns:
            This detector.

        Raises:
            UsageError: A parameter or `y` is invalid.
            DataError: The images are unreadable or too few.
            BackendError: The backend or a required package is unavailable.
            OutOfMemoryError: The fit exceeds the available memory.
        """
        self.check_params()
        self.check_installed()
        source = resolve_training_images(images, bgr=self._is_bgr, normal_only=y is None)
        if y is not None:
            source = labels.select_normal_images(source, y)
        self.check_memory(source)
        lazy = self.build_spec().supports_lazy_pixels
        batch = read_training_images(source, self.preprocessing_config, lazy=lazy)
        self.fit_batch(batch, self._read_feedback(defects, batch.preprocessor))
        self._labels = labels.DEFAULT_LABELS if y is None else labels.infer_label_pair(y)
        return self

    def fit_batch(self, batch: ImageBatch, defects: ImageBatch | None = None) -> Self:
        """Run `fit` on a decoded `batch` and decoded `defects`, which a workflow may reuse."""
        spec = self.build_spec()
        context = self.create_context()
        if unused_names := self.list_unused_params():
            log.warning(
                "With these parameters, %s does not use %s.", self.method, ", ".join(unused_names)
            )
        if self.min_area and not self.has_maps:
            log.warning("%s has no maps, so min_area has no effect.", self.method)
        checks.check_data(spec, batch.pixels.shape)
        check_disjoint(batch, defects)

        description = checks.describe_fit(self.method, batch.pixels.shape)
        for attempt in iterate_oom_attempts(description, context.backend):
            with attempt as backend:
                model, scores, reasons = fit_model(
                    spec,
                    batch,
                    context.with_backend(backend),
                    self.random_state,
                    calibrated=bool(self.false_alarm_rate),
                    keep_outliers=self.keep_suspects,
                )
        self.set_model(model, context.backend)
        self.training_ = build_training_result(batch, scores, reasons, model.calibration)
        for index in model.outlier_indices:
            name = get_source_name(batch.images[index].item, index)
            is_learned = spec.extractor is None and reasons[index] == Reason.TRAINING_OUTLIER
            log.warning(
                "%s is set aside%s: %s. If it is normal, set keep_suspects=true.",
                name,
                " from the threshold" if is_learned else "",
                reasons[index],
            )
        if defects is None:
            return self
        if error := feedback.get_feedback_error(self.method, model):
            log.warning("%s The defects only measure its recall.", error)
            model = feedback.record_defect_scores(model, defects, context)
            return self.set_model(model, context.backend)
        return self._apply_feedback(None, defects)

    def update(self, *, good: Images | None = None, defects: Images | None = None) -> Self:
        """Learn from misclassified images, without the training images.

        It needs a `dino` or `patch-pca` model that was fitted with `blend` and has a calibrated
        threshold. The threshold stays, and `defects` lower no score, so what failed still fails.

        Args:
            good: False positives, in any form that `fit` accepts: normal images that failed. Only
                `dino` accepts them. Default None.
            defects: False negatives: anomalous images that passed. Default None.

        Returns:
            This detector.

        Raises:
            UsageError: The model does not support the update, no image is given, or a file is in
                both `good` and `defects`.
        """
        if error := self.get_update_error(good is not None):
            raise UsageError(error)
        check_disjoint(good, defects)
        normal_batch = self._read_feedback(good, self.model_.preprocessor, is_normal=True)
        defect_batch = self._read_feedback(defects, self.model_.preprocessor)
        if not (normal_batch or defect_batch):
            raise UsageError(
                "There is nothing to learn from. Pass images as good, defects or both."
            )
        check_disjoint(normal_batch, defect_batch)
        return self._apply_feedback(normal_batch, defect_batch)

    def get_update_error(self, with_good: bool) -> str:
        """Return the error that `update` would raise, or "". `with_good`: if it is given `good`."""
        if error := feedback.get_feedback_error(self.method, self.model_):
            return f"{error} Fit again, with any new normal images in the training set."
        if with_good and not self.build_spec().supports_normal_feedback:
            return (
                f"{self.method} cannot add good images, since it would then pass defects too. Fit "
                "again with them in the training set, or use dino."
            )
        return ""

    def _read_feedback(
        self, images: Images | None, preprocessor: PreProcessor, is_normal: bool = False
    ) -> ImageBatch | None:
        channels = self._get_source_channels(preprocessor)
        return read_feedback_images(
            images, preprocessor, is_normal=is_normal, bgr=self._is_bgr, source_channels=channels
        )

    def _apply_feedback(self, normal: ImageBatch | None, defects: ImageBatch | None) -> Self:
        context = self.predictor.context
        with context.backend.enforce_float32():
            model = feedback.apply_feedback(self.model_, normal, defects, self.threshold_, context)
        return self.set_model(model, context.backend)

    # The fitted model

    def set_model(self, model: Model, backend: Backend) -> Self:
        """Install a `model` that was fitted with these parameters, with its arrays on `backend`."""
        cache = PredictorCache(model.precision, backend)
        self._state = _FittedState(model, backend, cache, self._format_fixed_params())
        self.file_ = None
        return self

    def _format_fixed_params(self) -> dict[str, str]:
        adjustable = self.list_adjustable_params()
        params = self.get_params().items()
        return {name: format_value(value) for name, value in params if name not in adjustable}

    def _get_state(self) -> _FittedState:
        state = self._state
        if state is None:
            raise UsageError(f"This {self.method} detector is not fitted. Call fit() first.")
        adjustable = self.list_adjustable_params()
        if changed_params := self._format_fixed_params().items() - state.fixed_params.items():
            changed_name, _ = min(changed_params)
            raise UsageError(
                f"{changed_name} is fixed when a model is fitted, so this detector is not fitted "
                f"now. Fit again; a fitted {self.method} model takes only {', '.join(adjustable)}."
            )
        for name in adjustable:
            self.get_param_constraints()[name].check(name, getattr(self, name))
        return state

    @property
    def model_(self) -> Model:
        """The fitted model. This raises if a parameter has changed that needs a new fit."""
        return self._get_state().model

    @property
    def predictor(self) -> Predictor:
        """An immutable predictor for the model and the current adjustable parameters."""
        model, backend, cache, _ = self._get_state()
        return Predictor(
            model,
            ExecutionContext(backend, model.precision, getattr(self, "weights", None)),
            cache,
            getattr(self, "precision", model.precision),
            self._get_threshold(model),
            self.min_area,
            self.channel_order,
            check_color=not self.grayscale,
        )

    @property
    def suspects_(self) -> list[Path | int]:
        """The training images that were excluded as outliers: paths, or else indices."""
        indices = self.model_.outlier_indices
        if self.training_ is None:
            return list(indices)
        return [self.training_.paths[index] or index for index in indices]

    @property
    def threshold_(self) -> float | None:
        """The raw score above which an image fails: `threshold` if set, else the calibrated one."""
        return self._get_threshold(self.model_)

    def _get_threshold(self, model: Model) -> float | None:
        if self.threshold is not None:
            return self.threshold
        return model.calibration.get_threshold(self.false_alarm_rate)[0]

    @property
    def false_alarm_rate_(self) -> float | None:
        """The calibrated threshold's expected false positive rate; None if it is not in use."""
        calibration = self.model_.calibration
        if self.threshold is not None:
            return None
        return calibration.get_threshold(self.false_alarm_rate)[1]

    @property
    def catch_rates_(self) -> dict[float, float]:
        """The out-of-fold recall of the known defects, by false alarm rate."""
        return feedback.compute_recall_at_fpr(self.model_, self.false_alarm_rate)

    def describe(self) -> dict[str, Any]:
        """Return the input shape, the threshold and the other results of the fit, by name."""
        operating_point = {"threshold": self.threshold_, "false_alarm_rate": self.false_alarm_rate_}
        return self.model_.describe() | operating_point

    def describe_threshold(self) -> str:
        """Return a sentence that states the threshold and how it was determined."""
        if self.threshold is not None:
            return f"Threshold {self.threshold:.6g}, as set."
        return self.model_.calibration.describe(self.false_alarm_rate)

    def save(self, path: PathLike) -> None:
        """Write the model to one file, atomically. `gpuad.load` reads it on any backend.

        Args:
            path: The output file, by convention with the suffix ".gpuad". An existing file is
                replaced only if it is a model file.
        """
        # Raise now if the calibration cannot support `false_alarm_rate`, since `load` would.
        self.model_.calibration.get_threshold(self.false_alarm_rate)
        params = {
            name: value for name, value in self.get_params().items() if name not in _UNSAVED_PARAMS
        }
        write_model(path, {"method": self.method, "params": params, "model": self.model_})
        self.file_ = Path(path).absolute()

    # Scoring

    @property
    def _is_bgr(self) -> bool:
        return self.channel_order == "bgr"

    def _get_source_channels(self, preprocessor: PreProcessor) -> int:
        return 0 if self.grayscale else preprocessor.channels  # 0 means unknown.

    def resolve_images(self, images: Images) -> ImageSource:
        """Return `images` as a source for this detector's predictor."""
        channels = self._get_source_channels(self.model_.preprocessor)
        return resolve_images(images, bgr=self._is_bgr, source_channels=channels)

    def inspect(self, images: Images, *, maps: bool = True) -> Result:
        """Score images, and return their verdicts, defect regions and anomaly maps.

        Args:
            images: The n images, in any form that `fit` accepts.
            maps: Whether the result includes the anomaly maps, shape (n, h, w). Default True.

        Returns:
            One row for each image. An unreadable or invalid image gets the verdict "error".
        """
        predictor = self.predictor
        batches = predictor.read(self.resolve_images(images))
        predictions = predictor.predict(batches, with_maps=maps)
        return concatenate_results([prediction.result for prediction in predictions])

    def stream(self, images: Images, *, maps: bool = True) -> Iterator[Result]:
        """Yield `inspect`'s result a batch at a time, in constant memory.

        Args:
            images: In any form that `fit` accepts. Each frame of a generator is copied, and its
                result is yielded before the next frame is requested.
            maps: Whether the results include the anomaly maps. Default True.
        """
        predictor = self.predictor
        source = self.resolve_images(images)
        batches = predictor.read(source, low_latency=True)
        for prediction in predictor.predict(batches, with_maps=maps, low_latency=source.is_stream):
            yield prediction.result

    def anomaly_score(self, images: Images) -> np.ndarray:
        """Compute raw anomaly scores, without verdicts or maps.

        Args:
            images: The n images, in any form that `fit` accepts.

        Returns:
            Scores of shape (n,). Higher is more anomalous.

        Raises:
            ImageError: Some images are unreadable or invalid. It names each of them.
        """
        predictor = self.predictor
        return predictor.score_batches(predictor.read(self.resolve_images(images)))

    # scikit-learn's classifier API

    def score(self, images: Images, y: ArrayLike) -> float:
        """Return the image-level AUROC, which scikit-learn's searches maximize.

        Args:
            images: The n images, in any form that `fit` accepts.
            y: Labels of shape (n,): 0 for normal and 1 for anomalous, or 1 and -1.
        """
        is_anomalous = np.asarray(y) == labels.infer_label_pair(y)[1]
        return float(compute_auroc(is_anomalous, self.anomaly_score(images)))

    def decision_function(self, images: Images) -> np.ndarray:
        """Return the signed distances of the scores from the threshold, shape (n,).

        Args:
            images: The n images, in any form that `fit` accepts.

        Returns:
            Distances in raw score units, positive on the side of `classes_[1]`.
        """
        margins = self.anomaly_score(images) - (self.threshold_ or 0)
        return np.asarray(-margins if self._labels == labels.DEFAULT_LABELS else margins)

    def predict(self, images: Images) -> np.ndarray:
        """Return the verdicts as class labels, shape (n,).

        Args:
            images: The n images, in any form that `fit` accepts.

        Returns:
            The labels that `fit` got in `y`; by default 1 for normal and -1 for anomalous.

        Raises:
            UsageError: The model has no threshold.
            ImageError: Some images are unreadable or invalid.
        """
        if self.threshold_ is None:
            raise UsageError(self.describe_threshold())
        result = self.inspect(images, maps=False)
        raise_image_errors(result.errors)
        return np.where(result.verdicts == Verdict.PASS, *self._labels)

    @property
    def classes_(self) -> np.ndarray:
        """The two labels, in ascending order."""
        return np.array(sorted(self._labels))

    def __sklearn_tags__(self) -> Any:
        return labels.build_classifier_tags()

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None


add_params_to_docstring(Detector)
