"""The One-Class SVM, with scikit-learn's API."""

from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin

from gpuad import param_validation
from gpuad.backend import Array, Backend, to_numpy
from gpuad.errors import DataError
from gpuad.estimators.base import (
    KERNEL_CONSTRAINTS,
    Estimator,
    KernelName,
    get_array_backend,
    move_like,
    move_to_backend,
)
from gpuad.numerics.kernels import Kernel
from gpuad.numerics.one_class import DEFAULT_TOL, OneClassSvmModel, fit_one_class


class OneClassSVM(OutlierMixin, Estimator):
    """One-Class SVM for outlier detection (Schoelkopf et al., 2001).

    As in scikit-learn, higher scores are more normal, and `predict` returns -1 for an outlier.

    Methods take dense host data or CuPy arrays, and return arrays on the input's device. Scores
    are float64. Array attributes, except `n_support_`, are on the training data's device.

    Args:
        kernel (str): "rbf" (default), "linear", "poly", "sigmoid" or "precomputed". With
            "precomputed", `X` is a kernel matrix: symmetric of shape (n_samples, n_samples) in
            `fit`, and of shape (n_queries, n_samples) in the other methods.
        gamma (float | str): Coefficient of the "poly", "rbf" and "sigmoid" kernels: a number above
            0, "scale" (default) for 1 / (n_features * X.var()), or "auto" for 1 / n_features.
        nu (float): Upper bound on the fraction of training outliers, and lower bound on the
            fraction of support vectors, in (0, 1). Default 0.5.
        degree (int): Degree of the "poly" kernel, at least 1. Default 3.
        coef0 (float): Constant term of the "poly" and "sigmoid" kernels. Default 0.0.
        tol (float): Stopping tolerance, relative to the range of the kernel's values, above 0. The
            default, 1e-6, is tight enough for the backends to agree.
        backend (str | None): Where to compute: "auto", "cpu", "cupy", "cuml" or "strict". The
            default, None, reads the environment variable GPUAD_BACKEND, else uses "auto".

    Attributes:
        support_ (array): Row indices of the support vectors in the training data, shape (n_SV,).
        support_vectors_ (array): The support vectors, shape (n_SV, n_features), or (0, 0) with a
            precomputed kernel.
        n_support_ (numpy.ndarray): The number of support vectors n_SV, int32 of shape (1,).
        dual_coef_ (array): Dual coefficients of the support vectors, shape (1, n_SV).
        coef_ (array): Weight of each feature, shape (1, n_features). Only with a linear kernel.
        offset_ (array): `score_samples` minus `decision_function`, shape (1,).
        intercept_ (array): `-offset_`, shape (1,).
        n_features_in_ (int): Number of columns of the training data.
        feature_names_in_ (numpy.ndarray): Column names, shape (n_features_in_,). Set only if the
            training data has string column names.
    """

    _param_constraints: ClassVar = {
        **KERNEL_CONSTRAINTS,
        "gamma": param_validation.POSITIVE
        | param_validation.make_choice_constraint("scale", "auto"),
        "nu": param_validation.FRACTION,
        "tol": param_validation.POSITIVE,
    }

    def __init__(
        self,
        *,
        kernel: KernelName = "rbf",
        gamma: float | Literal["scale", "auto"] = "scale",
        nu: float = 0.5,
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = DEFAULT_TOL,
        backend: str | None = None,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.nu = nu
        self.degree = degree
        self.coef0 = coef0
        self.tol = tol
        self.backend = backend

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: Training data, shape (n_samples, n_features).
            y: Ignored.
            sample_weight: Upper bound on each sample's dual coefficient: a scalar, or of shape
                (n_samples,). Negative weights count as 0. Weighted problems are solved on the
                CPU. The default, None, bounds every coefficient by 1.

        Returns:
            This estimator.

        Raises:
            ValueError: A parameter, `X` or `sample_weight` is invalid.
            gpuad.errors.SolverError: The kernel matrix overflows or is constant up to rounding
                error, or the solution fails its optimality check.
        """
        samples = self._validate_for_fit(X, min_samples=1)
        weights = None
        if sample_weight is not None:
            weights = _validate_sample_weight(sample_weight, samples.shape[0])

        def fit_model(data: Array, backend: Backend) -> None:
            points = backend.asarray(data, backend.xp.float64)
            gamma = self._resolve_gamma(points, backend)
            self._kernel = Kernel(self.kernel, gamma, self.degree, self.coef0)
            model, support_indices = fit_one_class(
                points, self._kernel, self.nu, self.tol, backend, weights
            )
            support_vectors = model.vectors[:0, :0] if self._is_precomputed else model.vectors
            self.support_ = move_like(support_indices, samples)
            self.support_vectors_ = move_like(support_vectors, samples)
            self.n_support_ = np.array([support_indices.shape[0]], np.int32)
            self.dual_coef_ = move_like(model.duals[None, :], samples)
            self.offset_ = move_like(np.array([model.offset]), samples)
            self.intercept_ = -self.offset_

        self._run_on_backend(samples, fit_model)
        return self

    @property
    def coef_(self) -> Array:
        """Weight of each feature, shape (1, n_features). Only with a linear kernel."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self.dual_coef_ @ self.support_vectors_

    def score_samples(self, X: ArrayLike) -> Array:
        """Compute the kernel expansion over the support vectors, without the offset.

        Args:
            X: Samples, shape (n_queries, n_features).

        Returns:
            Scores, shape (n_queries,). Higher is more normal.
        """
        samples = self._validate_input(X)

        def compute_scores(data: Array, backend: Backend) -> Array:
            if self._is_precomputed:
                support_indices = move_to_backend(self.support_, backend)
                data = backend.xp.take(backend.asarray(data), support_indices, axis=1)
            support_vectors = move_to_backend(self.support_vectors_, backend)
            dual_coef = move_to_backend(self.dual_coef_, backend)
            model = OneClassSvmModel(self._kernel, support_vectors, dual_coef[0, :], 0.0)
            return model.compute_density(data, backend)

        return self._run_on_backend(samples, compute_scores)

    def decision_function(self, X: ArrayLike) -> Array:
        """Compute `score_samples(X) - offset_`.

        Args:
            X: Samples, shape (n_queries, n_features).

        Returns:
            Decision values, shape (n_queries,). They are negative for outliers.
        """
        return self.score_samples(X) - float(to_numpy(self.offset_)[0])

    def predict(self, X: ArrayLike) -> Array:
        """Classify samples as inliers or outliers.

        Args:
            X: Samples, shape (n_queries, n_features).

        Returns:
            int64 labels, shape (n_queries,): 1 where `decision_function(X) >= 0`, else -1. At most
            `nu` of the training samples get -1.
        """
        decision_values = self.decision_function(X)
        xp = get_array_backend(decision_values).xp
        return 2 * xp.astype(decision_values >= 0, xp.int64) - 1

    def _resolve_gamma(self, points: Array, backend: Backend) -> float:
        if not isinstance(self.gamma, str):
            return self.gamma
        feature_count: int = points.shape[1]
        variance = float(backend.xp.var(points)) if self.gamma == "scale" else 1.0
        return 1 / (feature_count * variance) if variance else 1.0


def _validate_sample_weight(sample_weight: ArrayLike, sample_count: int) -> np.ndarray:
    """Return non-negative float64 host weights of shape (sample_count,)."""
    weights = np.asarray(to_numpy(sample_weight), float)
    if weights.shape not in ((), (sample_count,)) or not np.isfinite(weights).all():
        raise DataError(
            f"sample_weight must be finite, and a scalar or of shape ({sample_count},); "
            f"got shape {weights.shape}."
        )
    if not (weights > 0).any():
        raise DataError("Invalid input - all samples have zero or negative weights.")
    return np.broadcast_to(weights.clip(0), sample_count)
