"""`dino`: frozen DINOv2 patch features, scored against a memory bank, with score fusion."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from gpuad import param_validation as constraints
from gpuad.detectors import network_params
from gpuad.detectors.params import param
from gpuad.detectors.patches import BANK_SIZE, SCORER, PatchDetector, ScorerName
from gpuad.features.backbones import BackboneExtractor
from gpuad.features.dinov2.weights import MODEL_NAME
from gpuad.features.filters import PCAFilterExtractor
from gpuad.features.network import PRECISION
from gpuad.features.tiling import TiledExtractor
from gpuad.features.union import FeatureUnion
from gpuad.interfaces import Branch, ModelSpec
from gpuad.postprocessing.aggregators import TopKMean
from gpuad.postprocessing.baseline import BaselineSubtraction
from gpuad.postprocessing.fusion import ScoreFusion
from gpuad.preprocessing.config import SIZE, Size
from gpuad.scorers.gaussians import AlignedOnlyScorer, GaussianScorer, PositionalGaussianScorer
from gpuad.storage.outputs import PathLike

# In patches. Larger inputs are split into tiles.
_MAX_TILE_LENGTH = 28


def _parse_layer_indices(layers: object) -> tuple[int, ...] | None:
    """Return the sorted indices in 8, (7, 8, 9), "7+8+9", "7,8,9" or "7x8x9"; else None.

    A sweep's grid splits at commas, so it needs "+". `format_value` joins a tuple with "x".
    """
    text = "+".join(map(str, layers)) if isinstance(layers, list | tuple) else str(layers)
    if not re.fullmatch(r"\d{1,3}([+,x]\d{1,3})*", text):
        return None
    return tuple(sorted({int(digits) for digits in re.findall(r"\d+", text)}))


_LAYERS = constraints.Constraint(
    "layer indices, such as 7+8+9", lambda value: bool(_parse_layer_indices(value))
)


@dataclass(kw_only=True, eq=False)
class DinoDetector(PatchDetector):
    """The default method: frozen DINOv2 patch features, after AnomalyDINO (Damm et al., 2025).

    It works from one normal image, and needs no torch with the default `backbone`.
    """

    size: Size = param(336, SIZE)
    scorer: ScorerName = param("neighbours", SCORER)
    n_components: int | float | None = param(192, constraints.COMPONENTS)
    bank_size: int | None = param(8000, BANK_SIZE)
    discount: float = param(0.8, constraints.NON_NEGATIVE)
    blend: bool = param(
        True,
        constraints.BOOLEAN,
        "Whether the score of `scorer` is fused with those of a Gaussian per position, and of PCA "
        "filters that detect layout and color anomalies. It needs 9 or more training images.",
    )
    turned_copies: bool = param(
        True,
        constraints.BOOLEAN,
        "Whether fewer than 9 training images are augmented with rotations in steps of 45 degrees, "
        "unless they are aligned. Disable it if a rotated part is a defect.",
    )
    top_share: float = param(0.004, constraints.FRACTION)
    backbone: str = param(
        MODEL_NAME,
        constraints.STRING,
        "Name of a timm vision transformer or convolutional network. Any but the default needs the "
        "extra `deep`.",
    )
    layers: Sequence[int] | int | str | None = param(
        None,
        _LAYERS | constraints.NONE,
        "Zero-based indices of the transformer blocks to average, or of the convolutional stages "
        "to concatenate, such as (7, 8, 9) or '7+8+9'. None selects the blocks at 7/12, 8/12 and "
        "9/12 of the depth, or the stages of stride 8 and 16.",
    )
    weights: PathLike | None = network_params.make_weights_param()
    precision: Literal["auto", "float32", "float16", "bfloat16", "int8"] = param(
        "auto",
        PRECISION | constraints.make_choice_constraint("int8"),
        f"{network_params.PRECISION_DOC} 'int8' is faster on a CPU.",
        adjustable=True,
    )

    method: ClassVar = "dino"

    def build_spec(self) -> ModelSpec:
        """Return a spec with the patch branch and, with `blend`, the branches fused with it."""
        layer_groups = (("backbone", _parse_layer_indices(self.layers)),)
        weights_path = None if self.weights is None else os.fspath(self.weights)
        backbone = TiledExtractor(
            BackboneExtractor(self.backbone, layer_groups, weights_path), _MAX_TILE_LENGTH
        )
        scorer = self.create_scorer()
        top_k = TopKMean(self.top_share, sigma=0.55)
        spec = ModelSpec(
            backbone,
            (Branch("patches", "backbone", scorer),),
            top_k,
            # A few images are not enough to estimate each patch cluster's excess distance.
            few_shot_scorer=self.create_scorer(discount=0.0),
            rotation_augmentation=self.turned_copies and self.scorer != "position",
        )
        if not self.blend:
            return spec
        seed = self.random_state
        filters = PCAFilterExtractor(
            filter_count=24, scale_count=4, random_state=seed, views=("layout", "global_max")
        )
        baseline = BaselineSubtraction(local_weight=0.0, position_weight=0.8)
        layout_scorer = AlignedOnlyScorer(PositionalGaussianScorer(random_state=seed))
        position_scorer = PositionalGaussianScorer(n_components=96, random_state=seed)
        branches = (
            Branch("patches", "backbone", scorer, baseline=baseline),
            Branch("positions", "backbone", position_scorer, weight=0.8, baseline=baseline),
            Branch("layout", "filters.layout", layout_scorer, weight=0.8),
            Branch("global", "filters.global_max", GaussianScorer(random_state=seed), weight=0.6),
        )
        spec = replace(
            spec,
            extractor=FeatureUnion((backbone, filters)),
            branches=branches,
            aggregator=ScoreFusion(top_k),
            supports_normal_feedback=True,
        )
        return self.add_blob_branch(spec)
