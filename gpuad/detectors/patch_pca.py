"""`patch-pca`: learned PCA filters at several scales, and no neural network."""

from dataclasses import dataclass
from typing import ClassVar

from gpuad import param_validation as constraints
from gpuad.detectors.params import param
from gpuad.detectors.patches import CLUSTERS, PatchDetector
from gpuad.features.filters import PCAFilterExtractor
from gpuad.interfaces import Branch, ModelSpec
from gpuad.postprocessing.aggregators import TopKMean
from gpuad.postprocessing.baseline import BaselineSubtraction
from gpuad.postprocessing.fusion import ScoreFusion
from gpuad.preprocessing.config import SIZE, Size
from gpuad.scorers.gaussians import AlignedOnlyScorer, PositionalGaussianScorer


@dataclass(kw_only=True, eq=False)
class PatchPCADetector(PatchDetector):
    """PCA filter features of 8 x 8 pixel patches, after AnomalyHop.

    It needs no neural network and no download.
    """

    size: Size = param(320, SIZE)
    clusters: int = param(96, CLUSTERS)
    top_share: float = param(0.016, constraints.FRACTION)
    blend: bool = param(
        True,
        constraints.BOOLEAN,
        "Whether local and positional baselines are subtracted from the patch scores and, for "
        "aligned images, the score is fused with that of Gaussians on a coarse grid.",
    )
    filters: int = param(
        24,
        constraints.make_integer_constraint(1, 75),
        "Number of 5 x 5 PCA filters per scale, up to 75.",
    )
    scales: int = param(
        4,
        constraints.make_integer_constraint(1, 8),
        "Number of image scales that are filtered, up to 8.",
    )

    method: ClassVar = "patch-pca"

    def build_spec(self) -> ModelSpec:
        """Return a spec with the patch branch and, with `blend`, the branches fused with it."""
        seed = self.random_state
        top_k = TopKMean(self.top_share, sigma=0.8)
        # Each scale has its own mixture. In a joint one, the coarse scales' variance would
        # dominate the clusters.
        scorer = self.create_scorer(parts=self.scales)
        if not self.blend:
            extractor = PCAFilterExtractor(self.filters, self.scales, seed)
            branch = Branch("patches", "filters.patches", scorer)
            return ModelSpec(extractor, (branch,), top_k, pose_augmentation=True)
        extractor = PCAFilterExtractor(self.filters, self.scales, seed, ("patches", "layout"))
        baseline = BaselineSubtraction(local_weight=0.65, position_weight=0.65)
        layout_scorer = AlignedOnlyScorer(PositionalGaussianScorer(random_state=seed))
        branches = (
            Branch("patches", "filters.patches", scorer, baseline=baseline),
            Branch("layout", "filters.layout", layout_scorer, weight=1.5),
        )
        fusion = ScoreFusion(top_k, coarse_limit=12.0)
        return self.add_blob_branch(ModelSpec(extractor, branches, fusion, pose_augmentation=True))
