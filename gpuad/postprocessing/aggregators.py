"""Aggregators: from the branches' patch scores to one score and one anomaly map an image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from gpuad.backend import Array, Backend
from gpuad.interfaces import BranchScores, ScoreAggregator, ScoreBatch, Shape, register_serializable
from gpuad.numerics.maps import compute_top_k_mean, resample

# The blur's sigma, as a fraction of the map's shorter side.
_BLUR_FRACTION = 1 / 128
_MIN_WINDOW_SCORE = 1e-12


@register_serializable("global-score")
@dataclass(frozen=True)
class GlobalScore(ScoreAggregator):
    """The only branch already has one score for each image."""

    has_maps: ClassVar = False

    def aggregate(
        self, branches: Sequence[BranchScores], shape: Shape, with_maps: bool, backend: Backend
    ) -> ScoreBatch:
        return ScoreBatch(branches[0].values[:, 0, 0])


@register_serializable("top-k-mean")
@dataclass(frozen=True)
class TopKMean(ScoreAggregator):
    """The mean of the highest patch scores. A second branch, if any, gives the score instead.

    Attributes:
        fraction: The fraction of the patches that is averaged; 0 for the maximum.
        sigma: The blur of the anomaly map, in strides. None if the patches are the pixels.
        window: The width of a patch, in strides.
    """

    fraction: float
    sigma: float | None = None
    window: int = 1

    def get_top_fraction(self) -> float:
        return self.fraction

    def with_top_fraction(self, fraction: float) -> Self:
        return replace(self, fraction=fraction)

    @property
    def uses_mean_only(self) -> bool:
        return self.fraction == 1

    def compute_scores(self, patch_scores: Array, backend: Backend) -> Array:
        """Return the image scores (n,)."""
        return compute_top_k_mean(patch_scores, self.fraction, backend)

    def compute_maps(self, patch_scores: Array, shape: Shape, backend: Backend) -> Array:
        """Return the anomaly maps (n, *shape)."""
        if not self.sigma:
            return patch_scores
        return resample(patch_scores, shape, self.sigma, backend, self.window)

    def aggregate(
        self, branches: Sequence[BranchScores], shape: Shape, with_maps: bool, backend: Backend
    ) -> ScoreBatch:
        patch_scores = branches[0].values
        if len(branches) > 1:
            scores = branches[1].values[:, 0, 0]
        else:
            scores = self.compute_scores(patch_scores, backend)
        maps = self.compute_maps(patch_scores, shape, backend) if with_maps else None
        return ScoreBatch(scores, maps)


@register_serializable("weighted-top-k-mean")
@dataclass(frozen=True)
class WeightedTopKMean(ScoreAggregator):
    """`aggregator` of the product of two branches' patch scores."""

    aggregator: TopKMean

    def get_top_fraction(self) -> float:
        return self.aggregator.fraction

    def with_top_fraction(self, fraction: float) -> Self:
        return replace(self, aggregator=self.aggregator.with_top_fraction(fraction))

    def aggregate(
        self, branches: Sequence[BranchScores], shape: Shape, with_maps: bool, backend: Backend
    ) -> ScoreBatch:
        distances, weights = branches
        product = distances._replace(values=distances.values * weights.values)
        return self.aggregator.aggregate([product], shape, with_maps, backend)


@register_serializable("blurred-top-k-mean")
@dataclass(frozen=True)
class BlurredTopKMean(ScoreAggregator):
    """The mean of the highest `fraction` of the blurred anomaly map."""

    fraction: float

    def get_top_fraction(self) -> float:
        return self.fraction

    def with_top_fraction(self, fraction: float) -> Self:
        return replace(self, fraction=fraction)

    def aggregate(
        self, branches: Sequence[BranchScores], shape: Shape, with_maps: bool, backend: Backend
    ) -> ScoreBatch:
        patch_scores = branches[0].values
        sigma = max(_BLUR_FRACTION * min(patch_scores.shape[1:]), 0.5)
        maps = resample(patch_scores, shape, sigma, backend)
        return ScoreBatch(compute_top_k_mean(maps, self.fraction, backend), maps)


@register_serializable("map-product")
@dataclass(frozen=True)
class MapProduct(ScoreAggregator):
    """The maximum product of two branches' maps, whose patches are `windows` strides wide."""

    windows: tuple[int, int]

    def aggregate(
        self, branches: Sequence[BranchScores], shape: Shape, with_maps: bool, backend: Backend
    ) -> ScoreBatch:
        fine_maps, coarse_maps = (
            resample(branch.values, shape, "cover", backend, window)
            for branch, window in zip(branches, self.windows, strict=True)
        )
        maps = fine_maps * coarse_maps
        return ScoreBatch(backend.xp.max(maps, axis=(1, 2)), maps)


@register_serializable("window-harmonic-mean")
@dataclass(frozen=True)
class WindowHarmonicMean(ScoreAggregator):
    """WinCLIP's aggregation.

    The first three branches are the prompt scores of the image's crops and of its 2 x 2 and 3 x 3
    windows. With reference images, three more are the distances of its tokens and of those windows.
    """

    def aggregate(
        self, branches: Sequence[BranchScores], shape: Shape, with_maps: bool, backend: Backend
    ) -> ScoreBatch:
        xp = backend.xp
        crops, small_windows, large_windows, *references = (branch.values for branch in branches)
        token_grid = small_windows.shape[1] + 1, small_windows.shape[2] + 1

        def compute_harmonic_mean(window_scores: Array) -> Array:
            """Return, for each token, the harmonic mean of the windows that cover it."""
            inverse = 1 / xp.maximum(window_scores, _MIN_WINDOW_SCORE)
            window = token_grid[0] - window_scores.shape[1] + 1
            return 1 / resample(inverse, token_grid, "cover", backend, window)

        scores = xp.mean(crops, axis=(1, 2))
        token_scores = 3 / (
            1 / crops[:, :, :1]
            + 1 / compute_harmonic_mean(small_windows)
            + 1 / compute_harmonic_mean(large_windows)
        )
        if references:
            reference_scores = sum(map(compute_harmonic_mean, references)) / 3
            token_scores = (token_scores + reference_scores) / 2
            scores = (scores + xp.max(reference_scores, axis=(1, 2))) / 2
        return ScoreBatch(scores, resample(token_scores, shape, "linear", backend))
