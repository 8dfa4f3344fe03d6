"""`deep-svdd`: the squared distance of an image's embedding from a fixed center."""

from dataclasses import dataclass
from typing import ClassVar

from gpuad import param_validation as constraints
from gpuad.detectors import network_params
from gpuad.detectors.base import Detector
from gpuad.detectors.network_params import Precision, PresetName, Presets, make_override_param
from gpuad.detectors.params import param
from gpuad.features.training import TrainedExtractor
from gpuad.interfaces import Branch, ModelSpec
from gpuad.postprocessing.aggregators import GlobalScore
from gpuad.preprocessing.config import SIZE, Size
from gpuad.scorers.basic import IdentityScorer
from gpuad.storage.outputs import PathLike

_SHARED_HYPERPARAMETERS = dict(width=32, decay=1e-6, learning_rate=1e-4)
_PRESETS: Presets = {
    "quick": dict(_SHARED_HYPERPARAMETERS, steps=1000, batch_size=64, latent=256, pretrained=True),
    "paper": dict(
        _SHARED_HYPERPARAMETERS, samples_per_image=150, batch_size=32, latent=128, pretrained=False
    ),
}


@dataclass(kw_only=True, eq=False)
class DeepSVDDDetector(Detector):
    """Deep SVDD (Ruff et al., 2018): a network maps normal images close to a fixed center.

    The score is the squared distance from that center. There is no anomaly map.
    """

    size: Size = param(224, SIZE)
    # The distances are too small for 16-bit floats.
    precision: Precision = network_params.make_precision_param("float32")
    preset: PresetName = network_params.make_preset_param()
    steps: int | None = network_params.make_steps_param(_PRESETS)
    batch_size: int | None = network_params.make_batch_size_param(
        _PRESETS, "Images per optimizer step."
    )
    learning_rate: float | None = network_params.make_learning_rate_param(_PRESETS)
    checkpoints: PathLike | None = network_params.make_checkpoints_param()
    pretrained: bool | None = make_override_param(
        _PRESETS,
        "pretrained",
        constraints.BOOLEAN,
        "Whether two dense layers are trained on the features of a frozen `backbone`, instead of a "
        "convolutional network on the pixels.",
    )
    backbone: str = network_params.make_backbone_param()
    weights: PathLike | None = network_params.make_weights_param()
    latent: int | None = make_override_param(
        _PRESETS, "latent", constraints.POSITIVE_INTEGER, "Dimension of the embedding."
    )
    width: int | None = make_override_param(
        _PRESETS, "width", constraints.POSITIVE_INTEGER, "Base channel count of the trained layers."
    )

    method: ClassVar = "deep-svdd"

    def build_spec(self) -> ModelSpec:
        """Return a spec whose only branch is the network's squared distance."""
        extractor = TrainedExtractor.from_preset(
            self.method, _PRESETS[self.preset], self.get_params(), ("distance",)
        )
        branches = (Branch("distance", "distance", IdentityScorer()),)
        return ModelSpec(extractor, branches, GlobalScore(), min_image_count=2)
