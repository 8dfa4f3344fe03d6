"""Kernel PCA, with scikit-learn's API."""

from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from gpuad import param_validation
from gpuad.backend import Array, Backend
from gpuad.errors import UsageError
from gpuad.estimators.base import (
    KERNEL_CONSTRAINTS,
    RANDOM_STATE_CONSTRAINT,
    KernelName,
    Transformer,
    get_float_dtype,
    move_like,
    move_to_backend,
)
from gpuad.numerics.kernel_pca import KernelSubspace, fit_kernel_pca
from gpuad.numerics.kernels import Kernel


class KernelPCA(Transformer):
    """Kernel principal component analysis (Schoelkopf, Smola and Mueller, 1998).

    Methods take dense host data or CuPy arrays, and return arrays on the input's device: float32
    for float32 input, and float64 otherwise. Array attributes are on the training data's device.

    Args:
        n_components (int | float | None): Number of components to keep, at most n_samples; or the
            fraction of the variance to explain, in (0, 1). The default, None, keeps every
            component with a nonzero eigenvalue.
        kernel (str): "linear" (default), "poly", "rbf", "sigmoid" or "precomputed". With
            "precomputed", `X` is a kernel matrix: symmetric of shape (n_samples, n_samples) in
            `fit`, and of shape (n_queries, n_samples) in `transform`.
        gamma (float | None): Coefficient of the "poly", "rbf" and "sigmoid" kernels, above 0. The
            default, None, means 1 / n_features.
        degree (int): Degree of the "poly" kernel, at least 1. Default 3.
        coef0 (float): Constant term of the "poly" and "sigmoid" kernels. Default 1.
        alpha (float): Regularization strength of the kernel ridge regression behind
            `inverse_transform`, at least 0. Default 1.0.
        fit_inverse_transform (bool): Whether `fit` also learns that regression. It cannot be
            combined with a precomputed kernel. Default False.
        eigen_solver (str): "auto" (default), "dense", "arpack" or "randomized". Accepted for
            compatibility with scikit-learn: all four select the same exact solver.
        random_state (int | numpy.random.RandomState | None): Accepted for compatibility with
            scikit-learn, and unused: the solver is deterministic. Default None.
        backend (str | None): Where to compute: "auto", "cpu", "cupy", "cuml" or "strict". The
            default, None, reads the environment variable GPUAD_BACKEND, else uses "auto".

    Attributes:
        eigenvalues_ (array): Eigenvalues of the centered kernel matrix in decreasing order, shape
            (n_components_,).
        eigenvectors_ (array): The matching eigenvectors, shape (n_samples, n_components_). The
            column of a zero eigenvalue is all zeros.
        n_components_ (int): Number of components kept.
        gamma_ (float): The kernel coefficient in use.
        X_fit_ (array): Copy of the training data, shape (n_samples, n_features).
        dual_coef_ (array): Coefficients of the kernel ridge regression, shape
            (n_samples, n_features). Set only with `fit_inverse_transform`.
        X_transformed_fit_ (array): Projection of the training data, shape
            (n_samples, n_components_). Set only with `fit_inverse_transform`.
        n_features_in_ (int): Number of columns of the training data.
        feature_names_in_ (numpy.ndarray): Column names, shape (n_features_in_,). Set only if the
            training data has string column names.
    """

    _param_constraints: ClassVar = {
        **KERNEL_CONSTRAINTS,
        "n_components": param_validation.COMPONENTS,
        "gamma": param_validation.POSITIVE | param_validation.NONE,
        "alpha": param_validation.NON_NEGATIVE,
        "fit_inverse_transform": param_validation.BOOLEAN,
        "eigen_solver": param_validation.make_choice_constraint(
            "auto", "dense", "arpack", "randomized"
        ),
        "random_state": RANDOM_STATE_CONSTRAINT,
    }

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        kernel: KernelName = "linear",
        gamma: float | None = None,
        degree: int = 3,
        coef0: float = 1,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: Literal["auto", "dense", "arpack", "randomized"] = "auto",
        random_state: int | np.random.RandomState | None = None,
        backend: str | None = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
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
        self.fit_transform(X)
        return self

    def fit_transform(self, X: ArrayLike, y: object = None) -> Array:
        """Fit the model, and project the training data without a second kernel evaluation.

        Args:
            X: Training data, shape (n_samples, n_features), with at least 2 samples.
            y: Ignored.

        Returns:
            The projection of `X`, shape (n_samples, n_components_).

        Raises:
            ValueError: A parameter or `X` is invalid.
        """
        samples = self._validate_for_fit(X, min_samples=2)
        if self.fit_inverse_transform and self._is_precomputed:
            raise UsageError("Cannot fit_inverse_transform with a precomputed kernel.")
        sample_count, feature_count = samples.shape
        self.gamma_: float = self.gamma or 1 / feature_count
        self._kernel = Kernel(self.kernel, self.gamma_, self.degree, self.coef0)

        def fit_subspace(data: Array, backend: Backend) -> Array:
            xp = backend.xp
            points = xp.asarray(backend.asarray(data), copy=True)
            subspace, embeddings, _ = fit_kernel_pca(
                points, self.n_components, self._kernel, backend, padded=True
            )
            eigenvectors = subspace.weights * xp.sqrt(subspace.eigenvalues)
            self.X_fit_ = move_like(points, samples)
            self.eigenvalues_ = move_like(subspace.eigenvalues, samples)
            self.eigenvectors_ = move_like(eigenvectors, samples)
            self.n_components_ = subspace.count
            self._weights = move_like(subspace.weights, samples)
            self._offset = move_like(subspace.offset, samples)
            if self.fit_inverse_transform:
                ridge = self.alpha * xp.eye(sample_count, dtype=xp.float64, device=backend.device)
                regularized_kernel = self._kernel(embeddings, embeddings, backend) + ridge
                dual_coef = xp.linalg.solve(regularized_kernel, xp.astype(points, xp.float64))
                self.dual_coef_ = move_like(dual_coef, samples)
                self.X_transformed_fit_ = move_like(embeddings, samples)
            return xp.astype(embeddings, get_float_dtype(samples, backend))

        return self._run_on_backend(samples, fit_subspace)

    def transform(self, X: ArrayLike) -> Array:
        """Project samples onto the components.

        Args:
            X: Samples, shape (n_queries, n_features).

        Returns:
            The projection, shape (n_queries, n_components_).
        """
        samples = self._validate_input(X)

        def project_samples(data: Array, backend: Backend) -> Array:
            points = move_to_backend(self.X_fit_, backend)
            weights = move_to_backend(self._weights, backend)
            offset = move_to_backend(self._offset, backend)
            eigenvalues = move_to_backend(self.eigenvalues_, backend)
            subspace = KernelSubspace(self._kernel, points, weights, offset, eigenvalues, np.nan)
            embeddings = subspace.project(data, backend)
            return backend.xp.astype(embeddings, get_float_dtype(samples, backend))

        return self._run_on_backend(samples, project_samples)

    def inverse_transform(self, X: ArrayLike) -> Array:
        """Map projections to approximate pre-images, by kernel ridge regression.

        Args:
            X: Projections, shape (n_queries, n_components_).

        Returns:
            The pre-images, shape (n_queries, n_features).

        Raises:
            sklearn.exceptions.NotFittedError: `fit` did not run with `fit_inverse_transform=True`.
        """
        check_is_fitted(self, "dual_coef_", msg="Fit %(name)s with fit_inverse_transform=True.")
        embeddings = self._validate_embeddings(X)

        def compute_preimages(data: Array, backend: Backend) -> Array:
            training_embeddings = move_to_backend(self.X_transformed_fit_, backend)
            dual_coef = move_to_backend(self.dual_coef_, backend)
            preimages = self._kernel.multiply(data, training_embeddings, dual_coef, backend)
            return backend.xp.astype(preimages, get_float_dtype(embeddings, backend))

        return self._run_on_backend(embeddings, compute_preimages)
