"""Everything that a fit learns, as immutable arrays. `Predictor` runs it."""

import math
from dataclasses import dataclass, field
from typing import Any

from gpuad.backend import Array, Backend
from gpuad.feedback.model import FeedbackModel
from gpuad.feedback.patch_samples import PatchSampleStore
from gpuad.interfaces import (
    Baseline,
    BranchScores,
    FittedFeatureExtractor,
    FittedScorer,
    ScoreAggregator,
    register_serializable,
)
from gpuad.postprocessing.calibration import UNCALIBRATED, Calibration
from gpuad.preprocessing.config import MIN_DETECTABLE_WIDTH
from gpuad.preprocessing.preprocessor import PreProcessor
from gpuad.quality.model import ImageQualityModel


@register_serializable("branch")
@dataclass(frozen=True)
class FittedBranch:
    """A `Branch` after the fit. `statistics` is the center and scale of its normal image scores."""

    name: str
    feature: str
    scorer: FittedScorer
    weight: float = 1.0
    baseline: Baseline | None = None
    statistics: tuple[float, float] | None = None

    def apply_baseline(self, patch_scores: Array, backend: Backend) -> BranchScores:
        """Return the scorer's patch scores, ready for the aggregator."""
        if self.baseline is not None:
            patch_scores = self.baseline.subtract(patch_scores, backend)
        return BranchScores(self.name, patch_scores, self.weight, self.statistics)


@register_serializable("model")
@dataclass(frozen=True)
class Model:
    """A fitted model. A field that is added later must have a default.

    Attributes:
        preprocessor: From source images to input pixels.
        extractor: From input pixels to feature maps; None if the pixels are scored directly.
        branches: From feature maps to patch scores. The first is the primary branch.
        aggregator: From patch scores to image scores and anomaly maps.
        calibration: From image scores to a threshold.
        quality: The limits of a valid frame.
        precision: The number format that the threshold holds for.
        outlier_indices: The training images that were excluded.
        normal_samples: Patches of the calibration images, if the method supports feedback.
        defect_samples: Patches of the known defects.
        defect_scores: The known defects' out-of-fold scores.
        feedback: What known defects and false rejects have added.
    """

    preprocessor: PreProcessor
    extractor: FittedFeatureExtractor | None
    branches: tuple[FittedBranch, ...]
    aggregator: ScoreAggregator
    calibration: Calibration = UNCALIBRATED
    quality: ImageQualityModel = field(default_factory=ImageQualityModel)
    precision: str = "float32"
    outlier_indices: tuple[int, ...] = ()
    normal_samples: PatchSampleStore | None = None
    defect_samples: PatchSampleStore | None = None
    defect_scores: tuple[float, ...] = ()
    feedback: FeedbackModel | None = None

    def describe(self) -> dict[str, Any]:
        """Return what the fit determined, including each component's own `describe`, if any."""
        facts: dict[str, Any] = {"shape": list(self.preprocessor.image_shape)}
        facts |= getattr(self.extractor, "describe", dict)()
        scorer_facts: list[Any] = [
            getattr(branch.scorer, "describe", dict)() for branch in self.branches
        ]
        for branch_facts in scorer_facts:
            facts |= branch_facts
        if "scorer" in facts:
            # In a fusion, the `scorer` parameter chooses only the primary branch's.
            configurable = scorer_facts[:1] if self.aggregator.fuses_branches else scorer_facts
            named = [branch_facts for branch_facts in configurable if "scorer" in branch_facts]
            facts["scorer"] = "+".join(branch_facts["scorer"] for branch_facts in named)
            facts["bank_size"] = sum(branch_facts["bank_size"] for branch_facts in named)
        pixel_ratio = self.preprocessor.source_pixel_ratio
        if self.aggregator.has_maps and pixel_ratio:
            # A score that averages over an area dilutes a much smaller defect.
            area = self.aggregator.get_top_fraction() * math.prod(self.preprocessor.shape)
            width = max(MIN_DETECTABLE_WIDTH, math.sqrt(area) / 3)
            facts["smallest_defect_seen"] = width * pixel_ratio
        return facts | {"held_out_images": self.calibration.sample_count}
