"""`autoencoder`: the reconstruction error of a convolutional autoencoder."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from gpuad import param_validation as constraints
from gpuad.detectors import network_params
from gpuad.detectors.base import Detector
from gpuad.detectors.network_params import Precision, PresetName, Presets, make_override_param
from gpuad.detectors.params import param
from gpuad.features.training import TrainedExtractor
from gpuad.interfaces import Branch, ModelSpec
from gpuad.io.reading import read_all
from gpuad.io.sources import Images
from gpuad.numerics.maps import resample
from gpuad.postprocessing.aggregators import BlurredTopKMean
from gpuad.preprocessing.config import SIZE, Size
from gpuad.scorers.basic import IdentityScorer
from gpuad.storage.outputs import PathLike

_PRESETS: Presets = {
    "quick": dict(
        latent=100,
        loss="ssim",
        steps=2000,
        shrink=2,
        batch_size=8,
        learning_rate=2e-3,
        decay=0,
        width=16,
    ),
    "paper": dict(
        latent=100,
        loss="ssim",
        steps=15_625,  # 200 epochs of 10,000 augmented images
        shrink=1,
        batch_size=128,
        learning_rate=2e-4,
        decay=1e-5,
        width=32,
    ),
}


@dataclass(kw_only=True, eq=False)
class AutoencoderDetector(Detector):
    """A convolutional autoencoder that is trained on normal images (Bergmann et al., 2019).

    The anomaly map is the blurred per-pixel `loss`. The score is the mean of its highest values.
    """

    size: Size = param(256, SIZE)
    precision: Precision = network_params.make_precision_param()
    preset: PresetName = network_params.make_preset_param()
    steps: int | None = network_params.make_steps_param(_PRESETS)
    batch_size: int | None = network_params.make_batch_size_param(
        _PRESETS, "Images per optimizer step."
    )
    learning_rate: float | None = network_params.make_learning_rate_param(_PRESETS)
    checkpoints: PathLike | None = network_params.make_checkpoints_param()
    loss: Literal["l2", "ssim"] | None = make_override_param(
        _PRESETS,
        "loss",
        constraints.make_choice_constraint("l2", "ssim"),
        "Reconstruction loss. 'ssim' compares grayscale 11 x 11 windows; 'l2' also detects a "
        "change of color alone.",
    )
    latent: int | None = make_override_param(
        _PRESETS, "latent", constraints.POSITIVE_INTEGER, "Dimension of the bottleneck."
    )
    width: int | None = make_override_param(
        _PRESETS, "width", constraints.POSITIVE_INTEGER, "Channel count of the first layer."
    )
    shrink: int | None = make_override_param(
        _PRESETS,
        "shrink",
        constraints.POSITIVE_INTEGER,
        "Factor by which the input is downscaled for the network, to at least 64 pixels a side.",
    )
    top_share: float = param(
        0.002,
        constraints.FRACTION,
        "Fraction of the highest anomaly map pixels whose mean is the image score, in (0, 1).",
    )

    method: ClassVar = "autoencoder"

    def build_spec(self) -> ModelSpec:
        """Return a spec whose only branch is the network's per-pixel error."""
        extractor = TrainedExtractor.from_preset(
            self.method, _PRESETS[self.preset], self.get_params(), ("error", "reconstruction")
        )
        branches = (Branch("error", "error", IdentityScorer()),)
        return ModelSpec(extractor, branches, BlurredTopKMean(self.top_share), min_image_count=2)

    def reconstruct(self, images: Images) -> np.ndarray:
        """Return the model's reconstruction of each image, at the input size.

        Args:
            images: The n images, in any form that `fit` accepts.

        Returns:
            Float32 intensities of shape (n, h, w, c), on the scale 0 to 255 but not clipped.
        """
        predictor = self.predictor
        backend = predictor.context.backend
        preprocessor = predictor.model.preprocessor
        pixels = read_all(self.resolve_images(images), preprocessor).pixels
        reconstructions = [
            features["reconstruction"].values for features in predictor.extract_batches(pixels)
        ]
        channels_first = backend.xp.permute_dims(backend.xp.concat(reconstructions), (0, 3, 1, 2))
        upsampled = resample(channels_first, preprocessor.shape, "linear", backend)
        return np.moveaxis(backend.to_numpy(255 * upsampled), 1, 3)
