"""`cutpaste`: density estimation on features that are trained to detect pasted patches."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

from gpuad import param_validation as constraints
from gpuad.detectors import network_params
from gpuad.detectors.network_params import Precision, PresetName, Presets, make_override_param
from gpuad.detectors.params import param
from gpuad.detectors.patches import PatchDetector, create_scorer
from gpuad.features.training import TrainedExtractor
from gpuad.interfaces import Branch, ModelSpec, ScoreAggregator
from gpuad.postprocessing.aggregators import TopKMean, WeightedTopKMean
from gpuad.preprocessing.config import SIZE, Size
from gpuad.scorers.basic import IdentityScorer
from gpuad.storage.outputs import PathLike

Variant = Literal["3-way", "patch", "scar", "cutout", "plain-scar"]

# `variant=None` is a placeholder, which `from_preset` replaces with the parameter's value.
_PRESETS: Presets = {
    "quick": dict(
        steps=300,
        batch_size=16,
        learning_rate=3e-3,
        variant=None,
        pretrained=True,
        dense=True,
        image_model=False,
    ),
    "paper": dict(
        steps=65_536,
        batch_size=32,
        learning_rate=0.03,
        variant=None,
        pretrained=False,
        dense=False,
        image_model=True,
    ),
}


@dataclass(kw_only=True, eq=False)
class CutPasteDetector(PatchDetector):
    """CutPaste (Li et al., 2021): self-supervised training on synthetic cut-and-paste anomalies.

    The patch network produces the anomaly map. The score is the mean of the highest patch scores
    or, with `image_model`, comes from a second network on full images.
    """

    size: Size = param(256, SIZE)
    n_components: int | float | None = param(96, constraints.COMPONENTS)
    precision: Precision = network_params.make_precision_param()
    preset: PresetName = network_params.make_preset_param()
    steps: int | None = network_params.make_steps_param(_PRESETS)
    batch_size: int | None = network_params.make_batch_size_param(
        _PRESETS,
        "Normal images per optimizer step. Each is also augmented once for every anomaly class.",
    )
    learning_rate: float | None = network_params.make_learning_rate_param(_PRESETS)
    checkpoints: PathLike | None = network_params.make_checkpoints_param()
    pretrained: bool | None = make_override_param(
        _PRESETS,
        "pretrained",
        constraints.BOOLEAN,
        "Whether `backbone` starts from pretrained weights.",
    )
    backbone: str = network_params.make_backbone_param()
    weights: PathLike | None = network_params.make_weights_param()
    variant: Variant = param(
        "3-way",
        constraints.make_choice_constraint(*get_args(Variant)),
        "Synthetic anomaly classes: a pasted 'patch', a thin pasted 'scar', or both ('3-way'). "
        "'cutout' and 'plain-scar' are the paper's baselines.",
    )
    image_model: bool | None = make_override_param(
        _PRESETS,
        "image_model",
        constraints.BOOLEAN,
        "Whether a second network, on full images, produces the image score.",
    )
    image_scorer: Literal["gaussian", "density"] = param(
        "gaussian",
        constraints.make_choice_constraint("gaussian", "density"),
        "Scorer of `image_model`'s embeddings. 'density' uses `bandwidth`, or 1 if that is None.",
    )
    dense: bool | None = make_override_param(
        _PRESETS,
        "dense",
        constraints.BOOLEAN,
        "Whether one forward pass embeds the full image, instead of each 32-pixel patch at a "
        "stride of 4.",
    )
    frozen: bool = param(
        True,
        constraints.BOOLEAN,
        "Whether the backbone keeps its pretrained weights, so that only a patch classifier is "
        "trained. It applies with `pretrained` and `dense`, and without `image_model`.",
    )

    method: ClassVar = "cutpaste"

    def build_spec(self) -> ModelSpec:
        """Return a spec with a patch branch, and one for the classifier or the image model."""
        extractor = TrainedExtractor.from_preset(
            self.method, _PRESETS[self.preset], self.get_params(), feature_names=()
        )
        plan = extractor.plan
        can_freeze = plan["weights"] is not None and plan["dense"] and not plan["image_model"]
        is_frozen = self.frozen and can_freeze
        branches = [Branch("patches", "patches", self.create_scorer())]
        if plan["dense"]:
            top_k = TopKMean(self.top_share, sigma=0.8)
        else:
            # The paper's patches are 32 px wide at a stride of 4, and its blur has a sigma of 8 px.
            top_k = TopKMean(self.top_share, sigma=2.0, window=8)
        aggregator: ScoreAggregator = top_k
        if is_frozen:
            branches.append(Branch("anomaly_weights", "anomaly_weights", IdentityScorer()))
            aggregator = WeightedTopKMean(top_k)
        elif plan["image_model"]:
            scorer = create_scorer(self.image_scorer, whiten=False, bandwidth=self.bandwidth or 1.0)
            branches.append(Branch("image", "image", scorer))
            aggregator = top_k.with_top_fraction(0)
        feature_names = tuple(branch.feature for branch in branches)
        extractor = replace(
            extractor, plan=plan | {"frozen": is_frozen}, feature_names=feature_names
        )
        return ModelSpec(extractor, tuple(branches), aggregator)
