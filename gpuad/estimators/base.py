"""Base classes of the estimators: validation, and array transfers to and from the backend."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from gpuad import param_validation
from gpuad.backend import (
    Array,
    Backend,
    get_array_backend_name,
    get_backend,
    iterate_oom_attempts,
    resolve_backend_name,
    to_backend,
)
from gpuad.errors import DataError

KernelName = Literal["linear", "poly", "rbf", "sigmoid", "precomputed"]

KERNEL_CONSTRAINTS = {
    "kernel": param_validation.KERNEL
    | param_validation.make_choice_constraint("sigmoid", "precomputed"),
    "degree": param_validation.POSITIVE_INTEGER,
    "coef0": param_validation.NUMBER,
}
RANDOM_STATE_CONSTRAINT = param_validation.SEED | param_validation.Constraint(
    "a RandomState", lambda value: isinstance(value, np.random.RandomState)
)
# Relative to the kernel matrix's largest absolute value.
_SYMMETRY_TOLERANCE = 1e-5


class Estimator(BaseEstimator):
    """A scikit-learn estimator that computes on a gpuad backend."""

    backend: str | None
    _param_constraints: ClassVar[dict[str, param_validation.Constraint]]

    def _run_on_backend(self, X: Array, operation: Callable[[Array, Backend], Array]) -> Array:
        """Return `operation(X, backend)`, transferred to the device of `X`."""
        backend_name = resolve_backend_name(self.backend)
        if backend_name == "auto" and get_array_backend_name(X) == "strict":
            backend_name = "strict"
        description = f"{type(self).__name__} of a {X.shape[0]} x {X.shape[1]} array"
        for attempt in iterate_oom_attempts(description, get_backend(backend_name)):
            with attempt as backend:
                result = operation(to_backend(X, backend), backend)
        return None if result is None else move_like(result, X)

    def _validate_for_fit(self, X: Any, min_samples: int) -> Array:
        """Validate the parameters and the training data, and return `X` as a float array."""
        for name, constraint in self._param_constraints.items():
            constraint.check(name, getattr(self, name))
        X = self._validate_input(X, reset=True, min_samples=min_samples)
        if self._is_precomputed and not _is_symmetric(X):
            raise DataError(
                f"A precomputed kernel must be square and symmetric; X of shape {X.shape} is not. "
                "If the asymmetry is rounding error, pass (X + X.T) / 2."
            )
        return X

    @property
    def _is_precomputed(self) -> bool:
        return bool(getattr(self, "kernel", None) == "precomputed")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed
        return tags

    def _validate_input(self, X: Any, *, reset: bool = False, min_samples: int = 1) -> Array:
        """Return `X` as a finite 2-D float32 or float64 array on its own device.

        With `reset`, record `n_features_in_` and `feature_names_in_`; otherwise check against them.
        """
        if not reset:
            check_is_fitted(self)
        if get_array_backend_name(X) == "cpu":
            return self._validate_host_input(X, reset, min_samples)
        return self._validate_device_input(X, reset, min_samples)

    def _validate_host_input(self, X: Any, reset: bool, min_samples: int) -> Array:
        X = validate_data(
            self,
            X,
            reset=reset,
            dtype=[np.float64, np.float32],
            ensure_min_samples=min_samples,
            ensure_all_finite=False,
        )
        # Column sums through BLAS are three times as fast as `assert_all_finite`.
        with np.errstate(all="ignore"):
            column_sums = np.ones(len(X), X.dtype) @ X
        if not np.isfinite(column_sums).all():
            assert_all_finite(X, input_name="X")
        return X

    def _validate_device_input(self, X: Array, reset: bool, min_samples: int) -> Array:
        """Validate in place of scikit-learn's `check_array`, which would copy `X` to the host."""
        xp = get_array_backend(X).xp
        if X.ndim != 2 or X.shape[0] < min_samples or X.shape[1] < 1:
            raise DataError(
                f"X must be a 2-D array with at least {min_samples} row(s) and 1 column; "
                f"got shape {X.shape}."
            )
        if xp.isdtype(X.dtype, "complex floating") or not bool(xp.all(xp.isfinite(X))):
            raise DataError("Input X contains NaN, infinity or complex numbers.")
        validate_data(self, X, reset=reset, skip_check_array=True)
        return X if X.dtype == xp.float32 else xp.astype(X, xp.float64, copy=False)


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """An estimator that projects samples onto `n_components_` components."""

    n_components_: int

    def _validate_embeddings(self, X: Any) -> Array:
        """Return the input of `inverse_transform` as an array of shape (n, n_components_)."""
        if get_array_backend_name(X) == "cpu":
            X = np.asarray(X)
        if X.ndim != 2 or X.shape[1] != self.n_components_:
            raise DataError(f"X must have shape (n_samples, {self.n_components_}); got {X.shape}.")
        return X

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _is_symmetric(matrix: Array) -> bool:
    if matrix.shape[0] != matrix.shape[1]:
        return False
    xp = get_array_backend(matrix).xp
    asymmetry = xp.max(xp.abs(matrix - matrix.T))
    return bool(asymmetry <= _SYMMETRY_TOLERANCE * xp.max(xp.abs(matrix)))


def get_array_backend(array: Array) -> Backend:
    """Return the backend whose device holds `array`."""
    return get_backend(get_array_backend_name(array))


def move_like(array: Array, reference: Array) -> Array:
    """Return `array` on the device that holds `reference`."""
    return move_to_backend(array, get_array_backend(reference))


def move_to_backend(array: Array, backend: Backend, dtype: Any = None) -> Array:
    """Return `array` on the device of `backend`, cast to `dtype` unless that is None."""
    return backend.asarray(to_backend(array, backend), dtype)


def get_float_dtype(array: Array, backend: Backend) -> Any:
    """Return the float32 dtype of `backend` if `array` is float32, and its float64 otherwise."""
    is_float32 = array.dtype == get_array_backend(array).xp.float32
    return backend.xp.float32 if is_float32 else backend.xp.float64
