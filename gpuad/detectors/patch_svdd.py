"""`patch-svdd`: nearest neighbors among learned embeddings of 32 and 64 px patches."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from gpuad import param_validation as constraints
from gpuad.detectors import network_params
from gpuad.detectors.network_params import Precision, PresetName, Presets, make_override_param
from gpuad.detectors.params import param
from gpuad.detectors.patches import (
    BANK_SIZE,
    BANK_SIZE_DOC,
    LOCALITY_DOC,
    SCORER,
    WHITEN_DOC,
    PatchDetector,
    ScorerName,
)
from gpuad.features.training import TrainedExtractor
from gpuad.interfaces import Branch, ModelSpec
from gpuad.postprocessing.aggregators import MapProduct
from gpuad.preprocessing.config import SIZE, Size
from gpuad.storage.outputs import PathLike

_PRESETS: Presets = {
    "quick": dict(
        steps=1000,
        batch_size=32,
        learning_rate=2e-4,
        closeness=0.01,
        pretrained=True,
        stride=8,
        width=32,
        latent=64,
    ),
    "paper": dict(
        samples_per_image=30_000,  # 300 epochs of 100 samples per image
        batch_size=64,
        learning_rate=1e-4,
        closeness=1.0,
        pretrained=False,
        stride=4,
        width=32,
        latent=64,
    ),
}
_SCORER_PRESETS: Presets = {
    "quick": dict(whiten=True, locality=20, bank_size=12_000),
    "paper": dict(whiten=False, locality=0, bank_size=None),
}
# The parameter values that select the preset's. `bank_size=None` already means no limit.
_UNSET_VALUES = {"whiten": None, "locality": None, "bank_size": "preset"}
_FEATURE_NAMES = "small_patches", "large_patches"
# In input pixels. The small patches' stride depends on the preset.
_SMALL_PATCH_SIZE = 32
_LARGE_PATCH_SIZE = 64
_LARGE_PATCH_STRIDE = 16


@dataclass(kw_only=True, eq=False)
class PatchSVDDDetector(PatchDetector):
    """Patch SVDD (Yi and Yoon, 2020): self-supervised embeddings of 32- and 64-pixel patches.

    The anomaly map is the product of the two scales' maps, and the score is its maximum.
    """

    size: Size = param(256, SIZE)
    scorer: ScorerName = param("neighbours", SCORER)
    n_components: int | float | None = param(None, constraints.COMPONENTS)
    whiten: bool | None = make_override_param(  # type: ignore[assignment]
        _SCORER_PRESETS, "whiten", constraints.BOOLEAN, WHITEN_DOC
    )
    bank_size: int | Literal["preset"] | None = param(  # type: ignore[assignment]
        "preset",
        BANK_SIZE | constraints.make_choice_constraint("preset"),
        f"{BANK_SIZE_DOC} 'preset' is 12000 for 'quick', None for 'paper'.",
    )
    locality: float | None = make_override_param(
        _SCORER_PRESETS, "locality", constraints.NON_NEGATIVE, LOCALITY_DOC
    )
    top_share: float = param(
        0.01, constraints.FRACTION, "Unused, since the score is the anomaly map's maximum."
    )
    precision: Precision = network_params.make_precision_param()
    preset: PresetName = network_params.make_preset_param()
    steps: int | None = network_params.make_steps_param(_PRESETS)
    batch_size: int | None = network_params.make_batch_size_param(
        _PRESETS, "Patch pairs per optimizer step, for each loss."
    )
    learning_rate: float | None = network_params.make_learning_rate_param(_PRESETS)
    checkpoints: PathLike | None = network_params.make_checkpoints_param()
    pretrained: bool | None = make_override_param(
        _PRESETS,
        "pretrained",
        constraints.BOOLEAN,
        "Whether a frozen, pretrained `backbone` replaces most of the small patches' encoder.",
    )
    backbone: str = network_params.make_backbone_param()
    weights: PathLike | None = network_params.make_weights_param()
    stages: bool = param(
        True,
        constraints.BOOLEAN,
        "Whether a pretrained 'quick' encoder builds on the backbone's second and third stages, "
        "instead of its first layers.",
    )
    closeness: float | None = make_override_param(
        _PRESETS,
        "closeness",
        constraints.POSITIVE,
        "Weight of the SVDD loss, which pulls adjacent patches together, relative to the position "
        "classification loss.",
    )
    latent: int | None = make_override_param(
        _PRESETS, "latent", constraints.POSITIVE_INTEGER, "Dimension of the patch embeddings."
    )
    width: int | None = make_override_param(
        _PRESETS, "width", constraints.POSITIVE_INTEGER, "Base channel count of the encoders."
    )

    method: ClassVar = "patch-svdd"

    def build_spec(self) -> ModelSpec:
        """Return a spec with one branch for each patch size."""
        params = self.get_params()
        extractor = TrainedExtractor.from_preset(
            self.method, _PRESETS[self.preset], params, _FEATURE_NAMES
        )
        if self.stages and self.preset == "quick" and extractor.plan["weights"] is not None:
            extractor = replace(extractor, architecture="patch-svdd-stages")
        preset_params = {
            name: value
            for name, value in _SCORER_PRESETS[self.preset].items()
            if params[name] == _UNSET_VALUES[name]
        }
        branches = tuple(
            Branch(name, name, self.create_scorer(**preset_params)) for name in _FEATURE_NAMES
        )
        small_window = _SMALL_PATCH_SIZE // extractor.plan["stride"]
        large_window = _LARGE_PATCH_SIZE // _LARGE_PATCH_STRIDE
        return ModelSpec(extractor, branches, MapProduct((small_window, large_window)))
