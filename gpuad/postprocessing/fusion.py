"""Fusing several branches, each standardized by its scores on normal images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from gpuad.backend import Backend
from gpuad.interfaces import BranchScores, ScoreAggregator, ScoreBatch, Shape, register_serializable
from gpuad.numerics.maps import resample
from gpuad.postprocessing.aggregators import TopKMean


@register_serializable("score-fusion")
@dataclass(frozen=True)
class ScoreFusion(ScoreAggregator):
    """The log-sum-exp of the branches' weighted z-scores, in the unit of the primary branch.

    Without branch statistics, as after a fit on too few images, only the primary branch counts.

    Attributes:
        primary_aggregator: Reduces each branch's patch scores, and draws the primary map.
        coarse_limit: The most standard deviations that a coarser branch adds to the map. More
            would hide the outline that the primary branch gives.
    """

    primary_aggregator: TopKMean
    coarse_limit: float = 4.0

    fuses_branches: ClassVar = True

    def get_top_fraction(self) -> float:
        return self.primary_aggregator.fraction

    def with_top_fraction(self, fraction: float) -> Self:
        return replace(self, primary_aggregator=self.primary_aggregator.with_top_fraction(fraction))

    def aggregate(
        self, branches: Sequence[BranchScores], shape: Shape, with_maps: bool, backend: Backend
    ) -> ScoreBatch:
        xp = backend.xp
        aggregator = self.primary_aggregator
        primary = branches[0]
        scores, maps = aggregator.aggregate([primary], shape, with_maps, backend)
        if primary.statistics is None:
            return ScoreBatch(scores, maps)

        center, scale = primary.statistics
        z_scores = [(scores - center) / scale]
        for branch in branches[1:]:
            assert branch.statistics is not None
            branch_center, branch_scale = branch.statistics
            patch_z_scores = branch.weight * (branch.values - branch_center) / branch_scale
            z_scores.append(aggregator.compute_scores(patch_z_scores, backend))
            patch_count = math.prod(branch.values.shape[1:])
            if with_maps and patch_count > 1:
                # A branch shows only where it exceeds its median image score.
                excess = scale * xp.maximum(patch_z_scores, 0.0)
                if patch_count < math.prod(primary.values.shape[1:]):
                    excess = xp.minimum(excess, self.coarse_limit * scale)
                maps = maps + resample(excess, shape, aggregator.sigma or 0.5, backend)

        stacked = xp.stack(z_scores)
        max_z_scores = xp.max(stacked, axis=0)
        fused = max_z_scores + xp.log(xp.sum(xp.exp(stacked - max_z_scores), axis=0))
        return ScoreBatch(center + scale * fused, maps)
