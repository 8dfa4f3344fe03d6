"""The base class of the methods that score a feature map patch by patch."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from gpuad import param_validation as constraints
from gpuad.detectors.base import Detector
from gpuad.detectors.params import param
from gpuad.features import blob_contrast
from gpuad.features.union import FeatureUnion
from gpuad.interfaces import Branch, ModelSpec, Scorer
from gpuad.scorers.contrast import ContrastRatioScorer
from gpuad.scorers.gaussians import (
    AutoScorer,
    GaussianMixtureScorer,
    GaussianScorer,
    PCAResidualScorer,
    PositionalGaussianScorer,
)
from gpuad.scorers.memory_bank import KernelDensityScorer, NearestNeighborScorer

ScorerName = Literal["auto", "position", "mixture", "gaussian", "residual", "neighbours", "density"]

_SCORER_CLASSES: dict[str, Any] = {
    "position": PositionalGaussianScorer,
    "mixture": GaussianMixtureScorer,
    "gaussian": GaussianScorer,
    "residual": PCAResidualScorer,
    "neighbours": NearestNeighborScorer,
    "density": KernelDensityScorer,
}
SCORER = constraints.make_choice_constraint(*get_args(ScorerName))
CLUSTERS = constraints.make_integer_constraint(1, 1024)
BANK_SIZE = constraints.make_integer_constraint(2) | constraints.NONE
BANK_SIZE_DOC = (
    "Maximum number of patches in the memory bank of the 'neighbours' and 'density' scorers. None "
    "stores all patches."
)
LOCALITY_DOC = (
    "For aligned images and the 'neighbours' and 'density' scorers, the penalty for a match from "
    "across the image, in median nearest-neighbor distances. 0 ignores positions."
)
WHITEN_DOC = "Whether the 'neighbours' and 'density' scorers whiten the features."


def create_scorer(name: str, **params: Any) -> Any:
    """Create the scorer called `name`, with those of `params` that are fields of its class."""
    if name == "auto":
        return AutoScorer(create_scorer("position", **params), create_scorer("mixture", **params))
    scorer_class = _SCORER_CLASSES[name]
    field_names = {field.name for field in fields(scorer_class)}
    return scorer_class(**{key: value for key, value in params.items() if key in field_names})


@dataclass(kw_only=True, eq=False)
class PatchDetector(Detector):
    """A detector that scores each patch of a feature map with a configurable scorer."""

    scorer: ScorerName = param(
        "auto",
        SCORER,
        "Model of the normal patch features. 'position': a Gaussian per position (PaDiM). "
        "'mixture': a Gaussian per cluster. 'gaussian': one Gaussian. 'residual': the PCA "
        "reconstruction error. 'neighbours': the distance to a coreset memory bank (PatchCore). "
        "'density': a kernel density estimate. 'auto': 'position' if the training images are "
        "aligned, else 'mixture'.",
    )
    n_components: int | float | None = param(
        64,
        constraints.COMPONENTS,
        "Number of principal components of the features to keep, or the fraction of the variance "
        "to explain, in (0, 1). None keeps all, or 0.99 of the variance for the 'residual' scorer.",
    )
    whiten: bool = param(True, constraints.BOOLEAN, WHITEN_DOC)
    bank_size: int | None = param(12_000, BANK_SIZE, BANK_SIZE_DOC)
    clusters: int = param(
        48, CLUSTERS, "Maximum number of k-means clusters of the 'mixture' scorer, up to 1024."
    )
    shrinkage: float | None = param(
        None,
        constraints.POSITIVE | constraints.NONE,
        "Multiple of the pooled covariance that is added to each Gaussian's covariance. None is "
        "0.1 for the 'position' scorer and 0.5 for 'mixture'.",
    )
    bandwidth: float | None = param(
        None,
        constraints.POSITIVE | constraints.NONE,
        "Kernel bandwidth of the 'density' scorer, as a distance between projected features. None "
        "is a quarter of the median nearest-neighbor distance.",
    )
    locality: float | None = param(
        None,
        constraints.NON_NEGATIVE | constraints.NONE,
        f"{LOCALITY_DOC} None is 0.",
    )
    discount: float = param(
        0.0,
        constraints.NON_NEGATIVE,
        "Fraction of a patch cluster's mean excess distance that the 'neighbours' scorer "
        "subtracts, to allow for patches such as edges that vary more between normal images.",
    )
    top_share: float = param(
        0.01,
        constraints.FRACTION,
        "Fraction of the highest patch scores whose mean is the image score, in (0, 1).",
    )

    def create_scorer(self, **overrides: Any) -> Scorer:
        """Create the scorer that `scorer` selects. `overrides` replace this detector's values."""
        scorer: Scorer = create_scorer(self.scorer, **self.get_params() | overrides)
        return scorer

    def add_blob_branch(self, spec: ModelSpec) -> ModelSpec:
        """Return a fusion's `spec`, plus a blob contrast branch if `smallest_defect` is set."""
        if not self.smallest_defect:
            return spec
        assert spec.extractor is not None
        scorer = ContrastRatioScorer(blob_contrast.CHANNEL_WEIGHTS)
        return replace(
            spec,
            extractor=FeatureUnion((spec.extractor, blob_contrast.BlobContrastExtractor())),
            branches=(*spec.branches, Branch("blobs", "blob_contrast", scorer, weight=1.5)),
        )
