"""`ocsvm`: a One-Class SVM on the images' principal components."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from gpuad import param_validation as constraints
from gpuad.detectors.base import Detector
from gpuad.detectors.params import param
from gpuad.errors import UsageError
from gpuad.interfaces import PIXELS, Branch, ModelSpec
from gpuad.numerics.kernels import Kernel
from gpuad.numerics.one_class import DEFAULT_TOL
from gpuad.postprocessing.aggregators import GlobalScore
from gpuad.scorers.components import PCAConfig
from gpuad.scorers.svm import OneClassSvmScorer

_DEFAULT_COMPONENT_COUNT = 180


@dataclass(kw_only=True, eq=False)
class OCSVMDetector(Detector):
    """Standardizes full images, projects them by PCA or kernel PCA, and fits a One-Class SVM.

    With the RBF kernel, the score is the negative log of the SVM's density. There is no map.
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
    whiten: bool = param(
        True, constraints.BOOLEAN, "Whether each component is scaled to unit variance."
    )
    kernel: Literal["poly", "rbf"] = param("rbf", constraints.KERNEL, "Kernel of the SVM.")
    gamma: float = param(
        0.001,
        constraints.POSITIVE,
        "Kernel coefficient: 'rbf' is exp(-gamma * |x - y|^2), and 'poly' is "
        "(gamma * <x, y> + coef0) ** degree.",
    )
    nu: float = param(
        0.01,
        constraints.FRACTION,
        "Upper bound on the SVM's fraction of training errors, in (0, 1). It does not set the "
        "threshold; `false_alarm_rate` does.",
    )
    degree: int = param(
        3, constraints.make_integer_constraint(2), "Degree of the 'poly' kernel, at least 2."
    )
    coef0: float = param(0.0, constraints.NUMBER, "Constant term of the 'poly' kernel.")
    tol: float = param(DEFAULT_TOL, constraints.POSITIVE, "Stopping tolerance of the SVM solver.")
    pca_kernel: Literal["linear", "poly", "rbf"] | None = param(
        None,
        constraints.KERNEL | constraints.NONE,
        "Kernel for kernel PCA. None selects linear PCA.",
    )
    pca_gamma: float | None = param(
        None,
        constraints.POSITIVE | constraints.NONE,
        "Coefficient of `pca_kernel`. None is 1 / (height * width * channels) of the input.",
    )

    method: ClassVar = "ocsvm"

    def build_spec(self) -> ModelSpec:
        """Return a spec with no extractor, whose only branch is the PCA and the SVM."""
        # The constraint accepts "linear" so that this error can explain why it is unsupported.
        if self.kernel == "linear":  # type: ignore[comparison-overlap]
            raise UsageError(
                "ocsvm refuses kernel='linear': on centered features it scores only solver noise. "
                "Use 'rbf' or 'poly'."
            )
        if self.pca_gamma is not None and self.pca_kernel is None:
            raise UsageError("pca_gamma does nothing without pca_kernel. Set pca_kernel='rbf'.")
        if self.kernel == "poly":
            kernel = Kernel("poly", float(self.gamma), int(self.degree), float(self.coef0))
        else:
            kernel = Kernel(self.kernel, float(self.gamma))
        pca_config = PCAConfig(
            n_components=self.n_components or _DEFAULT_COMPONENT_COUNT,
            is_explicit=bool(self.n_components),
            solver=self.svd_solver,
            seed=self.random_state,
        )
        scorer = OneClassSvmScorer(
            pca_config, self.whiten, kernel, self.nu, self.tol, self.pca_kernel, self.pca_gamma
        )
        return ModelSpec(None, (Branch(PIXELS, PIXELS, scorer),), GlobalScore(), min_image_count=2)
