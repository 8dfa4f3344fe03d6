"""The components that a method is composed of. `training/` fits them and `inference/` runs them.

Pixels have shape (n, h, w, c) and values from 0 to 255. An extractor turns them into named feature
maps. A branch's scorer turns one feature map into patch scores of shape (n, rows, columns), and
the aggregator turns all branches' patch scores into image scores and anomaly maps.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from gpuad.backend import Array, Backend

#: Height and width.
Shape = tuple[int, int]
#: x, y, width and height.
Box = tuple[int, int, int, int]

#: With fewer calibration scores, even the largest would reject more than 10% of normal images.
MIN_CALIBRATION_COUNT = 9
#: The number of out-of-fold anomaly maps that set the heat maps' color scale.
HELD_OUT_MAP_COUNT = 16
#: The name of the only feature map of a model that has no extractor: its input pixels.
PIXELS = "pixels"
#: The classes that a model file may hold, by their kind.
TYPE_REGISTRY: dict[str, type] = {}


def register_serializable[T](kind: str) -> Callable[[type[T]], type[T]]:
    """Return a decorator that allows a frozen dataclass in model files.

    Args:
        kind: The class's name in the file. It and the field names are part of the file format.
    """

    def register(cls: type[T]) -> type[T]:
        TYPE_REGISTRY[kind] = cls
        return cls

    return register


@dataclass(frozen=True)
class ExecutionContext:
    """Where and how a computation runs. None of this is part of a model.

    Attributes:
        backend: The array library, its device and its block size.
        precision: The number format that networks compute in.
        weights_path: The location of a checkpoint that the model only names.
        is_precision_automatic: Whether a fit on a GPU may extract features in float16.
    """

    backend: Backend
    precision: str = "float32"
    weights_path: str | None = None
    is_precision_automatic: bool = False

    def with_backend(self, backend: Backend) -> Self:
        """Return a copy that runs on `backend`."""
        return replace(self, backend=backend)

    def with_precision(self, precision: str) -> Self:
        """Return a copy whose networks run in `precision`. float16 also covers the bank search."""
        is_half = precision == "float16" and self.backend.supports_half_precision
        backend = self.backend.with_options(allow_half_precision=is_half)
        return replace(self, backend=backend, precision=precision)


class FeatureMap(NamedTuple):
    """One output of an extractor.

    Attributes:
        values: Float32 features of shape (n, rows, columns, d).
        stride: Input pixels from one patch to the next. None if the map describes whole images.
    """

    values: Array
    stride: float | None


FeatureMaps = dict[str, FeatureMap]


@runtime_checkable
class FittedFeatureExtractor(Protocol):
    """A serializable dataclass that computes features."""

    def extract(self, pixels: Array, context: ExecutionContext) -> FeatureMaps:
        """Return the feature maps of (n, h, w, c) pixels, by name."""


class FeatureExtractor:
    """How features are learned. An extractor is a frozen dataclass of its options."""

    @property
    def trains_network(self) -> bool:
        """Whether `fit` trains a network, which needs all pixels at once and varies by backend."""
        return False

    def fit(
        self, pixels: Array, order: np.ndarray, context: ExecutionContext
    ) -> FittedFeatureExtractor:
        """Learn from the images of (n, h, w, c) `pixels` whose indices `order` lists, shuffled."""
        raise NotImplementedError

    def get_calibration_indices(self, image_count: int) -> range:
        """Return the positions in `order` of the images that may set the threshold."""
        return range(image_count)

    def get_patch_size(self) -> int | None:
        """Return a transformer's patch size in pixels, or None if the extractor needs no tiles."""
        return None

    def check_installed(self, backend: Backend) -> None:
        """Raise if a package is missing, before any image is read."""

    def estimate_working_bytes(self, shape: tuple[int, ...]) -> float:
        """Return the least memory that a fit on pixels of that shape needs, beside the pixels."""
        return 40 * shape[1] * shape[2] * shape[3]


@runtime_checkable
class FittedScorer(Protocol):
    """A serializable dataclass that measures how far features are from the normal ones."""

    def compute_patch_scores(
        self, features: Array, backend: Backend, mean_only: bool = False
    ) -> Array:
        """Return the scores (n, rows, columns) of features (n, rows, columns, d).

        With `mean_only`, a scorer may return only each image's mean, with shape (n, 1, 1).
        """


class ScorerFitResult(NamedTuple):
    """What `Scorer.fit` returns.

    Attributes:
        scorer: The options that were used, after any automatic choice.
        fitted_scorer: The fitted scorer.
        score_out_of_fold: `(features, first_image_index, mean_only)` to the patch scores of those
            training images, each as if it had been left out. If None, `scorer` is refit in folds.
    """

    scorer: "Scorer"
    fitted_scorer: FittedScorer
    score_out_of_fold: Callable[[Array, int, bool], Array] | None = None


class Scorer:
    """How normal features are modeled. A scorer is a frozen dataclass of its options."""

    #: Whether `fit` reads the training features.
    needs_features: ClassVar[bool] = True

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult | None:
        """Fit on chunks of features, of which the first is a random sample of the images.

        Returns:
            None if the scorer does not apply to this data. The model then omits its branch.
        """
        raise NotImplementedError

    def with_pose_deviations(self, get_deviations: Callable[[], Array]) -> Self:
        """Return a scorer that tolerates small changes of pose. Most do so as they are.

        Args:
            get_deviations: Computes how the features change, shape (poses, rows, columns, d).
        """
        return self

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise if training pixels of that shape cannot support these options."""

    def estimate_working_bytes(self, shape: tuple[int, ...]) -> float:
        """Return the least memory that a fit on pixels of that shape needs."""
        return 0

    @classmethod
    def sweep(
        cls, scorers: Sequence[Any], train: Array, test: Array, backend: Backend, mean_only: bool
    ) -> Iterable[tuple[list[int], Array]] | None:
        """Fit many scorers of this class at once, if there is a closed form for that.

        Returns:
            Pairs of indices into `scorers` and their stacked patch scores of `test`, or None.
        """
        return None


@runtime_checkable
class Baseline(Protocol):
    """A serializable dataclass that removes the expected part of a branch's patch scores."""

    def subtract(self, patch_scores: Array, backend: Backend) -> Array:
        """Return the corrected patch scores."""

    def fit(self, patch_scores: Array, backend: Backend) -> tuple[Self, Array]:
        """Return the fitted baseline, and the leave-one-out corrections of the same scores."""


@dataclass(frozen=True)
class Branch:
    """One way to score an image.

    Attributes:
        name: Unique within a model.
        feature: The name of the feature map that it scores. Several branches may share one.
        scorer: How the normal features are modeled.
        weight: Its weight in a fusion, relative to the first branch.
        baseline: What is subtracted from its patch scores. Only a fusion fits one.
    """

    name: str
    feature: str
    scorer: Scorer
    weight: float = 1.0
    baseline: Baseline | None = None


class BranchScores(NamedTuple):
    """A branch's patch scores (n, rows, columns), with what an aggregator needs to weigh them.

    `statistics` is the center and scale of its image scores on normal images, if they are known.
    """

    name: str
    values: Array
    weight: float = 1.0
    statistics: tuple[float, float] | None = None


class ScoreBatch(NamedTuple):
    """Image scores (n,) and, if requested and supported by the method, anomaly maps (n, h, w)."""

    scores: Array
    maps: Array | None = None


class ScoreAggregator:
    """From the branches' patch scores to image scores and maps. It is a serializable dataclass."""

    has_maps: ClassVar[bool] = True
    #: Whether it needs the branches' baselines and statistics, which cross-validation provides.
    fuses_branches: ClassVar[bool] = False

    def get_top_fraction(self) -> float:
        """Return the fraction of the map whose mean is the image score; 0 for its maximum."""
        return 0

    def with_top_fraction(self, fraction: float) -> Self:
        """Return a copy that averages that fraction, if this aggregator has one."""
        return self

    @property
    def uses_mean_only(self) -> bool:
        """Whether the image score needs only the mean of the patch scores."""
        return False

    def aggregate(
        self, branches: Sequence[BranchScores], shape: Shape, with_maps: bool, backend: Backend
    ) -> ScoreBatch:
        """Return image scores, and maps of `shape`. The first branch is the primary one."""
        raise NotImplementedError


@dataclass(frozen=True)
class ModelSpec:
    """A method's components, before the fit.

    Attributes:
        extractor: If None, the only branch scores the feature map `PIXELS`, all images at once.
        branches: The first is the primary branch, which gives the score its unit.
        aggregator: Combines the branches.
        min_image_count: The fewest training images that the method accepts.
        supports_normal_feedback: Whether the primary features tell a benign mark from a defect.
        few_shot_scorer: Replaces the primary scorer if there are too few images for a threshold.
        rotation_augmentation: Whether `few_shot_scorer` also learns rotated copies.
        pose_augmentation: Whether the scorers learn how a small shift or rotation changes the
            features. It extracts 19 more images.
    """

    extractor: FeatureExtractor | None
    branches: tuple[Branch, ...]
    aggregator: ScoreAggregator
    min_image_count: int = 1
    supports_normal_feedback: bool = False
    few_shot_scorer: Scorer | None = None
    rotation_augmentation: bool = False
    pose_augmentation: bool = False

    @property
    def supports_lazy_pixels(self) -> bool:
        """Whether a fit can leave the images on disk, and decode a batch at a time."""
        return self.extractor is not None and not self.extractor.trains_network
