"""`pca`: the reconstruction error of a PCA on full images."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from gpuad import param_validation as constraints
from gpuad.backend import iterate_oom_attempts, to_backend
from gpuad.detectors.base import Detector
from gpuad.detectors.params import param
from gpuad.interfaces import PIXELS, Branch, ModelSpec
from gpuad.io.reading import read_all
from gpuad.io.sources import Images
from gpuad.postprocessing.aggregators import TopKMean
from gpuad.scorers.components import PCAConfig, flatten_pixels
from gpuad.scorers.reconstruction import FittedReconstructionScorer, ReconstructionScorer

_DEFAULT_COMPONENT_COUNT = 50
# For each value of `error`, the fraction of the map that is averaged; 0 selects the maximum.
_TOP_FRACTIONS = {"mse": 1.0, "max": 0.0, "top": 0.01}


@dataclass(kw_only=True, eq=False)
class PCADetector(Detector):
    """Standardizes full images, and reconstructs them from their principal components.

    The anomaly map is the squared error in gray levels. It suits aligned parts, and misses small
    defects.
    """

    n_components: int | float | None = param(
        None,
        constraints.COMPONENTS,
        "Number of principal components, or the fraction of the variance to explain, in (0, 1). "
        f"None is {_DEFAULT_COMPONENT_COUNT}, or fewer if the training images cannot support that.",
    )
    svd_solver: Literal["auto", "exact", "randomized"] = param(
        "auto",
        constraints.SVD_SOLVER,
        "PCA solver. 'auto' is exact up to 4,096 training images, and randomized above.",
    )
    error: Literal["mse", "max", "top"] = param(
        "mse",
        constraints.make_choice_constraint(*_TOP_FRACTIONS),
        "Reduction of the anomaly map to the score: its mean ('mse'), its maximum ('max'), or the "
        "mean of its highest 1% ('top').",
    )

    method: ClassVar = "pca"

    def build_spec(self) -> ModelSpec:
        """Return a spec with no extractor, whose only branch reconstructs the pixels."""
        pca_config = PCAConfig(
            n_components=self.n_components or _DEFAULT_COMPONENT_COUNT,
            is_explicit=bool(self.n_components),
            solver=self.svd_solver,
            seed=self.random_state,
        )
        branches = (Branch(PIXELS, PIXELS, ReconstructionScorer(pca_config)),)
        return ModelSpec(None, branches, TopKMean(_TOP_FRACTIONS[self.error]), min_image_count=2)

    def reconstruct(self, images: Images) -> np.ndarray:
        """Return the model's reconstruction of each image, at the input size.

        Args:
            images: The n images, in any form that `fit` accepts.

        Returns:
            Float32 intensities of shape (n, h, w, c), on the scale 0 to 255 but not clipped.
        """
        predictor = self.predictor
        scorer = predictor.model.branches[0].scorer
        assert isinstance(scorer, FittedReconstructionScorer)
        pixels = read_all(self.resolve_images(images), predictor.model.preprocessor).pixels
        for attempt in iterate_oom_attempts(
            "Reconstructing these images", predictor.context.backend
        ):
            with attempt as backend:
                rows = flatten_pixels(to_backend(pixels, backend), backend)
                embeddings = scorer.subspace.project(rows, backend)
                reconstructions = backend.to_numpy(scorer.subspace.reconstruct(embeddings))
        return reconstructions.reshape(pixels.shape)
