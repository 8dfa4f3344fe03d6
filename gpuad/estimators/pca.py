"""Principal component analysis, with scikit-learn's API."""

import math
from numbers import Integral
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from gpuad import param_validation
from gpuad.backend import Array, Backend, to_numpy
from gpuad.errors import UsageError
from gpuad.estimators.base import (
    RANDOM_STATE_CONSTRAINT,
    Transformer,
    get_array_backend,
    get_float_dtype,
    move_like,
    move_to_backend,
)
from gpuad.numerics.pca import Subspace, fit_pca, is_randomized
from gpuad.numerics.reconstruction import compute_mean_squared_error
from gpuad.numerics.spectrum import compute_sign_flips, whiten_embeddings
from gpuad.numerics.standardize import Scaling

SvdSolver = Literal["auto", "exact", "randomized", "full", "covariance_eigh", "arpack"]


class PCA(Transformer):
    """Principal component analysis.

    Methods take dense host data or CuPy arrays, and return arrays on the input's device: float32
    for float32 input, and float64 otherwise. Array attributes are on the training data's device.

    A component beyond the rank of the training data has variance 0 and whitens to 0. If
    n_features >= n_samples, its row of `components_` is all zeros.

    Args:
        n_components (int | float | None): Number of components to keep, from 1 to
            min(n_samples, n_features); or the fraction of the variance to explain, in (0, 1). The
            default, None, keeps min(n_samples, n_features), or one fewer with "arpack".
        whiten (bool): Whether `transform` scales each component to unit variance. Default False.
        svd_solver (str): "auto" (default), "exact" or "randomized". "randomized" requires an
            integer `n_components`. "auto" is randomized if `n_components` is an integer and both
            dimensions of `X` exceed 4,096, and exact otherwise. scikit-learn's "full",
            "covariance_eigh" and "arpack" select the exact solver.
        random_state (int | numpy.random.RandomState | None): Seed of the randomized solver. None
            draws a new seed for each fit. Default 0.
        backend (str | None): Where to compute: "auto", "cpu", "cupy", "cuml" or "strict". The
            default, None, reads the environment variable GPUAD_BACKEND, else uses "auto".

    Attributes:
        components_ (array): Principal axes in order of decreasing variance, shape
            (n_components_, n_features).
        explained_variance_ (array): Variance along each axis, with n_samples - 1 degrees of
            freedom, shape (n_components_,).
        explained_variance_ratio_ (array): `explained_variance_` as a fraction of the total
            variance, shape (n_components_,).
        singular_values_ (array): Singular values of the centered data, shape (n_components_,).
        mean_ (array): Mean of each feature, shape (n_features,).
        noise_variance_ (float): Mean variance of the discarded components, or 0 if there are none.
        n_components_ (int): Number of components kept.
        n_samples_ (int): Number of rows of the training data.
        n_features_in_ (int): Number of columns of the training data.
        feature_names_in_ (numpy.ndarray): Column names, shape (n_features_in_,). Set only if the
            training data has string column names.
    """

    _param_constraints: ClassVar = {
        "n_components": param_validation.COMPONENTS,
        "whiten": param_validation.BOOLEAN,
        "svd_solver": param_validation.SVD_SOLVER
        | param_validation.make_choice_constraint("full", "covariance_eigh", "arpack"),
        "random_state": RANDOM_STATE_CONSTRAINT,
    }

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        whiten: bool = False,
        svd_solver: SvdSolver = "auto",
        random_state: int | np.random.RandomState | None = 0,
        backend: str | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.random_state = random_state
        self.backend = backend

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Fit the model.

        Args:
            X: Training data, shape (n_samples, n_features), with at least 2 samples.
            y: Ignored.

        Returns:
            This estimator.

        Raises:
            ValueError: A parameter or `X` is invalid.
        """
        samples = self._validate_for_fit(X, min_samples=2)
        n_components = self._resolve_n_components(min(samples.shape))
        seed = self._resolve_seed()

        def fit_subspace(data: Array, backend: Backend) -> None:
            # The exact solver's Gram or covariance matrix squares the condition number, so in
            # float32 it would lose the small components.
            dtype = backend.xp.float64
            if is_randomized(samples.shape, self.n_components, self.svd_solver):
                dtype = get_float_dtype(samples, backend)
            decomposition = fit_pca(
                data, n_components, backend, dtype=dtype, solver=self.svd_solver, seed=seed
            )
            self._set_fitted_attributes(decomposition.subspace, samples, backend)

        self._run_on_backend(samples, fit_subspace)
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Project samples onto the components, and whiten them if `whiten` is set.

        Args:
            X: Samples, shape (n_queries, n_features).

        Returns:
            The projection, shape (n_queries, n_components_).
        """
        samples = self._validate_input(X)

        def project_samples(data: Array, backend: Backend) -> Array:
            subspace = self._build_subspace(get_float_dtype(samples, backend), backend)
            embeddings = subspace.project(data, backend)
            if self.whiten:
                return whiten_embeddings(embeddings, subspace.variances, backend)
            return embeddings

        return self._run_on_backend(samples, project_samples)

    def inverse_transform(self, X: ArrayLike) -> Array:
        """Map projections back to the input space, undoing any whitening.

        Args:
            X: Projections, shape (n_queries, n_components_).

        Returns:
            The reconstruction, shape (n_queries, n_features).
        """
        check_is_fitted(self)
        embeddings = self._validate_embeddings(X)

        def reconstruct_samples(data: Array, backend: Backend) -> Array:
            dtype = get_float_dtype(embeddings, backend)
            subspace = self._build_subspace(dtype, backend)
            data = backend.asarray(data, dtype)
            if self.whiten:
                data = data * backend.xp.sqrt(subspace.variances)
            return subspace.reconstruct(data)

        return self._run_on_backend(embeddings, reconstruct_samples)

    def score_samples(self, X: ArrayLike) -> Array:
        """Compute each sample's log-likelihood under probabilistic PCA (Tipping and Bishop, 1999).

        Args:
            X: Samples, shape (n_queries, n_features).

        Returns:
            Log-likelihoods in nats, shape (n_queries,). Higher is more normal. All are -inf if the
            model's covariance matrix is singular.
        """
        samples = self._validate_input(X)
        sample_count, feature_count = samples.shape
        noise_variance = self.noise_variance_

        def compute_log_likelihoods(data: Array, backend: Backend) -> Array:
            xp = backend.xp
            dtype = get_float_dtype(samples, backend)
            subspace = self._build_subspace(xp.float64, backend)
            residual_dimension = feature_count - subspace.count
            variances = self._compute_signal_variances(subspace.variances, xp) + noise_variance
            if float(xp.min(variances)) <= 0 or (noise_variance == 0 and residual_dimension > 0):
                return backend.zeros(sample_count, dtype) - xp.inf
            embeddings = subspace.project(data, backend)
            # Minus twice the log-likelihood: the squared Mahalanobis distance, the covariance's
            # log-determinant, and a constant.
            deviance = xp.sum(embeddings**2 / variances + xp.log(variances), axis=1)
            if residual_dimension > 0:
                mean_squared_error = compute_mean_squared_error(subspace, data, embeddings, backend)
                deviance += mean_squared_error * (feature_count / noise_variance)
                deviance += residual_dimension * math.log(noise_variance)
            deviance += feature_count * math.log(2 * math.pi)
            return xp.astype(-deviance / 2, dtype)

        return self._run_on_backend(samples, compute_log_likelihoods)

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Compute the mean log-likelihood of the samples.

        Args:
            X: Samples, shape (n_queries, n_features).
            y: Ignored.

        Returns:
            The mean of `score_samples(X)`, in nats.
        """
        return float(to_numpy(self.score_samples(X)).mean())

    def get_covariance(self) -> Array:
        """Return the covariance matrix under probabilistic PCA, shape (n_features, n_features)."""
        check_is_fitted(self)
        components = self.components_
        backend = get_array_backend(components)
        xp = backend.xp
        identity = xp.eye(components.shape[1], dtype=components.dtype, device=backend.device)
        signal_variances = self._compute_signal_variances(self.explained_variance_, xp)
        return (components.T * signal_variances) @ components + self.noise_variance_ * identity

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`, shape (n_features, n_features)."""
        covariance = self.get_covariance()
        return get_array_backend(covariance).xp.linalg.inv(covariance)

    def _resolve_n_components(self, max_components: int) -> float | None:
        if isinstance(self.n_components, Integral) and self.n_components > max_components:
            raise UsageError(
                f"n_components={self.n_components} must be at most "
                f"min(n_samples, n_features)={max_components}."
            )
        if self.n_components is None and self.svd_solver == "arpack":
            return max_components - 1  # scikit-learn's ARPACK cannot compute the last component
        return self.n_components

    def _resolve_seed(self) -> int | None:
        if isinstance(self.random_state, np.random.RandomState):
            return self.random_state.randint(1 << 31)
        return self.random_state

    def _set_fitted_attributes(self, subspace: Subspace, samples: Array, backend: Backend) -> None:
        """Store `subspace` with the dtype and on the device of the training `samples`."""
        xp = backend.xp
        dtype = get_float_dtype(samples, backend)
        signs = compute_sign_flips(subspace.components, backend)
        components = subspace.components * signs[:, None]
        variances = xp.astype(subspace.variances, dtype)
        self.n_samples_: int = samples.shape[0]
        self.n_components_ = subspace.count
        self.mean_ = move_like(xp.astype(subspace.scaling.mean, dtype), samples)
        self.components_ = move_like(xp.astype(components, dtype, copy=False), samples)
        self.explained_variance_ = move_like(variances, samples)
        self.explained_variance_ratio_ = self.explained_variance_ / (subspace.total_variance or 1)
        self.singular_values_ = move_like(xp.sqrt(variances * (self.n_samples_ - 1)), samples)

        residual_variance = max(subspace.total_variance - float(xp.sum(subspace.variances)), 0.0)
        discarded_count: int = min(samples.shape) - subspace.count
        self.noise_variance_ = residual_variance / discarded_count if discarded_count else 0.0

    def _compute_signal_variances(self, variances: Array, xp: Any) -> Array:
        """Return each component's variance in excess of `noise_variance_`."""
        signal_variances = xp.maximum(variances - self.noise_variance_, 0.0)
        if self.whiten:  # scikit-learn applies this scaling
            return signal_variances * variances
        return signal_variances

    def _build_subspace(self, dtype: Any, backend: Backend) -> Subspace:
        mean = move_to_backend(self.mean_, backend, dtype)
        components = move_to_backend(self.components_, backend, dtype)
        variances = move_to_backend(self.explained_variance_, backend, dtype)
        return Subspace(Scaling(mean, None), components, variances, total_variance=np.nan)
