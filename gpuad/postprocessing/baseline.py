"""Subtracting the part of a branch's patch scores that normal images have too."""

from dataclasses import dataclass, replace
from typing import Self

from gpuad.backend import Array, Backend
from gpuad.interfaces import register_serializable
from gpuad.numerics.maps import resample

# In strides.
_LOCAL_SIGMA = 3.5
_POSITION_SIGMA = 0.7
# A position's 95th percentile lies this many standard deviations above its mean.
_UPPER_Z_SCORE = 1.65


@register_serializable("baseline-subtraction")
@dataclass(frozen=True)
class BaselineSubtraction:
    """A local and a positional baseline.

    Attributes:
        local_weight: The multiple of the blurred scores around a patch that is subtracted.
        position_weight: The multiple of a position's upper normal score that is subtracted.
        offsets: The fitted positional baseline, shape (rows, columns).
    """

    local_weight: float
    position_weight: float
    offsets: Array | None = None

    def subtract(self, patch_scores: Array, backend: Backend) -> Array:
        """Return patch scores (n, rows, columns) without the baseline."""
        if self.local_weight:
            local_means = _blur(patch_scores, _LOCAL_SIGMA, backend)
            patch_scores = patch_scores - self.local_weight * local_means
        return patch_scores if self.offsets is None else patch_scores - self.offsets

    def fit(self, patch_scores: Array, backend: Backend) -> tuple[Self, Array]:
        """Return the fitted baseline, and each image's scores under a fit without that image."""
        xp = backend.xp
        image_count = patch_scores.shape[0]
        corrected = self.subtract(patch_scores, backend)
        mean = xp.mean(corrected, axis=0)
        deviations = corrected - mean
        squares = deviations**2
        scatter = xp.sum(squares, axis=0)

        def compute_offsets(mean: Array, variance: Array) -> Array:
            upper_scores = mean + _UPPER_Z_SCORE * xp.sqrt(xp.maximum(variance, 0.0))
            return self.position_weight * _blur(upper_scores, _POSITION_SIGMA, backend)

        offsets = compute_offsets(mean, scatter / image_count)
        leave_one_out_offsets = compute_offsets(
            mean - deviations / (image_count - 1),
            (scatter - squares * (image_count / (image_count - 1))) / (image_count - 1),
        )
        # Adding this back keeps the mean score, and so keeps scores positive.
        shift = xp.mean(offsets) + xp.mean(patch_scores - corrected)
        return replace(self, offsets=offsets - shift), corrected - leave_one_out_offsets + shift


def _blur(patch_scores: Array, sigma: float, backend: Backend) -> Array:
    return resample(patch_scores, patch_scores.shape[-2:], sigma, backend)
