"""WinCLIP features: CLIP embeddings of an image and its windows, compared with text prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.errors import UsageError
from gpuad.features import network_cache
from gpuad.features.network import check_torch
from gpuad.features.prompts import ANOMALOUS_STATES, NORMAL_STATES, build_prompts
from gpuad.interfaces import (
    ExecutionContext,
    FeatureExtractor,
    FeatureMap,
    FeatureMaps,
    register_serializable,
)

# Keeps the sigmoid's exponential from overflowing.
_MAX_EXPONENT = 25.0
# The patch size of the paper's model, which sets the tile size for any model.
_PATCH_SIZE = 16
#: The feature maps that hold anomaly probabilities, and those that hold embeddings.
SCORE_FEATURES = "crop_scores", "small_window_scores", "large_window_scores"
EMBEDDING_FEATURES = "tokens", "small_windows", "large_windows"


@register_serializable("clip")
@dataclass(frozen=True)
class FittedClipExtractor:
    """Text prototypes, and a reference to the CLIP weights, which model files do not contain.

    Attributes:
        model: CLIP architecture name.
        weights: Pretrained tag or checkpoint path.
        digest: Digest of the weights used for fitting.
        prototypes: Normal and anomalous text embeddings, in that order, shape (2, d).
        crops: Whether five crops are embedded in addition to the full image.
        temperature: Softmax temperature of the cosine similarities to `prototypes`.
    """

    model: str
    weights: str
    digest: str
    prototypes: Array
    crops: bool
    temperature: float

    def get_or_create_runner(self, context: ExecutionContext, clip: Any = None) -> Any:
        """Return the encoder's cached runner, creating it on first use.

        Args:
            context: Execution context; its `weights_path`, if set, overrides the stored path.
            clip: An already loaded CLIP network, which skips loading and the digest check.

        Raises:
            UsageError: The loaded weights do not match `digest`.
        """
        check_torch(context.backend)
        from gpuad.nets.clip import WindowEncoder, compute_weights_digest, load_clip
        from gpuad.nets.running import Runner

        def create_runner() -> Runner:
            network = clip
            if network is None:
                weights = str(context.weights_path or self.weights)
                network = load_clip(self.model, weights)
                if compute_weights_digest(network) != self.digest:
                    raise UsageError(
                        f"Digest mismatch: {weights} contains other weights than the checkpoint "
                        f"this model was fitted with ({self.weights}). Set weights to that "
                        "checkpoint, or fit again."
                    )
            return Runner(WindowEncoder(network, self.crops), context.precision, context.backend)

        # The path is part of the key, so that each checkpoint that is named gets checked.
        key = "clip", self.digest, self.crops, context.weights_path
        return network_cache.get_or_create_runner(self, key, {}, context, create_runner)

    def extract(self, pixels: Array, context: ExecutionContext) -> FeatureMaps:
        """Return six feature maps of (n, h, w, c) pixels.

        Returns:
            The anomaly probabilities of the image with its crops, of its 2 x 2 windows and of its
            3 x 3 windows; then the embeddings of its patch tokens and of those two window sizes.
        """
        xp = context.backend.xp
        runner = self.get_or_create_runner(context)
        image_embeddings, token_embeddings, *window_embeddings = runner(pixels, context.backend)
        # A two-class softmax is the sigmoid of the logit difference.
        logit_weights = (self.prototypes[1, :] - self.prototypes[0, :])[:, None] / self.temperature
        probabilities = []
        for embeddings in (image_embeddings, *window_embeddings):
            logits = embeddings @ logit_weights
            probabilities.append(1 / (1 + xp.exp(xp.minimum(-logits, _MAX_EXPONENT))))
        arrays = [*probabilities, token_embeddings, *window_embeddings]
        stride = pixels.shape[1] / token_embeddings.shape[1]
        return {
            name: FeatureMap(values, None if name == "crop_scores" else stride)
            for name, values in zip(SCORE_FEATURES + EMBEDDING_FEATURES, arrays, strict=True)
        }

    def describe(self) -> dict[str, Any]:
        """Return this extractor's entries of the model summary."""
        return {"shots": 0, "digest": self.digest}


@dataclass(frozen=True)
class ClipExtractor(FeatureExtractor):
    """Embeds the normal and the anomalous prompt ensemble with a pretrained CLIP model.

    Attributes:
        model: CLIP architecture name.
        weights: Pretrained tag or checkpoint path.
        object_name: Noun that the prompts use for the inspected object.
        extra_states: Additional normal and anomalous state phrases, in that order. Each is a
            sequence, a semicolon-separated string or None.
        crops: Whether five crops are embedded in addition to the full image.
        temperature: Softmax temperature of the cosine similarities to the text prototypes.
        calibration_indices: Indices of the images that calibrate the threshold. They are limited
            because scoring one image costs 13 forward passes of the transformer.
    """

    model: str
    weights: str
    object_name: str
    extra_states: tuple[Sequence[str] | str | None, ...]
    crops: bool
    temperature: float
    calibration_indices: range

    def check_installed(self, backend: Backend) -> None:
        """Raise if PyTorch is unavailable for `backend`."""
        check_torch(backend)

    def get_patch_size(self) -> int:
        """Return the patch size that tiles are measured in."""
        return _PATCH_SIZE

    def get_calibration_indices(self, image_count: int) -> range:
        """Return the `calibration_indices` below `image_count`."""
        indices = self.calibration_indices
        return range(indices.start, min(indices.stop, image_count))

    def fit(
        self, pixels: Array, order: np.ndarray, context: ExecutionContext
    ) -> FittedClipExtractor:
        """Compute the two text prototypes. `pixels` and `order` are unused."""
        from gpuad.nets.clip import compute_prototype, compute_weights_digest, load_clip

        clip = load_clip(self.model, self.weights)
        prototypes = []
        default_states = NORMAL_STATES, ANOMALOUS_STATES
        for defaults, extras in zip(default_states, self.extra_states, strict=True):
            prompts = build_prompts([*defaults, *_parse_states(extras)], self.object_name)
            prototypes.append(compute_prototype(clip, self.model, prompts, context.backend))
        extractor = FittedClipExtractor(
            model=self.model,
            weights=_normalize_weights_path(self.weights),
            digest=compute_weights_digest(clip),
            prototypes=context.backend.asarray(np.stack(prototypes)),
            crops=self.crops,
            temperature=self.temperature,
        )
        extractor.get_or_create_runner(context, clip)  # Caches the loaded network.
        return extractor


def _parse_states(states: Sequence[str] | str | None) -> list[str]:
    """Return the non-empty, stripped phrases of a sequence or a semicolon-separated string."""
    if isinstance(states, str):
        states = states.split(";")
    return [state.strip() for state in states or () if state.strip()]


def _normalize_weights_path(weights: str) -> str:
    """Return a pretrained tag unchanged, or a path that is independent of the working directory.

    The home directory is replaced by "~", so that model files do not leak the user name.
    """
    path = Path(weights).absolute()
    if not path.is_file():
        return weights
    if path.is_relative_to(Path.home()):
        return str("~" / path.relative_to(Path.home()))
    return str(path)
