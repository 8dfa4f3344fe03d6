"""A scorer for contrast features, which are non-negative and higher for anomalies."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuad.backend import Array, Backend
from gpuad.interfaces import Scorer, ScorerFitResult, register_serializable
from gpuad.numerics.maps import resample

# Standard deviations of the Gaussian blurs, in patches.
_POSITION_SIGMA = 1.0
_NEIGHBORHOOD_SIGMA = 2.0
# Weights of the baseline's terms: the RMS contrast at each position, and the mean image maximum.
_POSITION_WEIGHT = 3.0
_MAXIMUM_WEIGHT = 0.3
# In gray levels.
_NOISE_FLOOR = 1.0


@register_serializable("contrast-ratios")
@dataclass(frozen=True)
class FittedContrastRatioScorer:
    """Divides each contrast by the sum of a baseline and the mean contrast in its neighborhood.

    Attributes:
        baseline: Contrast expected in normal images, shape (d, rows, columns).
        weights: Weight of each channel, shape (d, 1, 1).
    """

    baseline: Array
    weights: Array

    def compute_patch_scores(
        self, features: Array, backend: Backend, mean_only: bool = False
    ) -> Array:
        """Return each patch's maximum weighted ratio over channels, shape (n, rows, columns)."""
        contrasts = backend.xp.permute_dims(features, (0, 3, 1, 2))
        local_mean = resample(contrasts, contrasts.shape[2:], _NEIGHBORHOOD_SIGMA, backend)
        return backend.xp.max(self.weights * contrasts / (self.baseline + local_mean), axis=1)


@dataclass(frozen=True)
class ContrastRatioScorer(Scorer):
    """Scores contrast relative to that of normal images. `weights` has one value per channel."""

    weights: tuple[float, ...]

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Estimate the baseline contrast at each position."""
        xp = backend.xp
        contrasts = xp.permute_dims(xp.concat(list(chunks)), (0, 3, 1, 2))
        rms = xp.sqrt(xp.mean(contrasts**2, axis=0))
        smoothed_rms = resample(rms, contrasts.shape[2:], _POSITION_SIGMA, backend)
        mean_maximum = xp.mean(xp.max(contrasts, axis=(2, 3), keepdims=True), axis=0)
        baseline = _POSITION_WEIGHT * smoothed_rms + _MAXIMUM_WEIGHT * mean_maximum + _NOISE_FLOOR
        weights = backend.asarray(self.weights, xp.float32)[:, None, None]
        return ScorerFitResult(self, FittedContrastRatioScorer(baseline, weights))
