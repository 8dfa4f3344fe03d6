"""Principal component analysis, with the cheapest solver for the data's shape."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import numpy as np

from gpuad.backend import Array, Backend, run_with_fallback
from gpuad.errors import UsageError
from gpuad.interfaces import register_serializable
from gpuad.numerics.spectrum import (
    Spectrum,
    center_gram_matrix,
    compute_inverse_sqrt,
    compute_spectrum,
    count_components,
)
from gpuad.numerics.standardize import (
    Scaling,
    allocate_scaling,
    compute_scale,
    fit_scaling,
    fit_transform_columns,
    get_column_chunks,
    get_gram_chunks,
    get_row_chunks,
)

#: The "auto" solver is exact if `min(data.shape)` is at most this.
MAX_EXACT_SIZE = 4096
_POWER_ITERATIONS = 5
_OVERSAMPLING = 20


@runtime_checkable
class Basis(Protocol):
    """A fitted linear or kernel PCA."""

    @property
    def variances(self) -> Array:
        """The variance along each component, shape (k,)."""

    @property
    def total_variance(self) -> float:
        """The variance of the training data, summed over all directions."""

    def truncate(self, component_count: int) -> "Basis":
        """Return a copy with only the first `component_count` components."""

    def project(self, data: Array, backend: Backend) -> Array:
        """Project `data` (n, d) to embeddings (n, k)."""


@register_serializable("subspace")
@dataclass(frozen=True)
class Subspace:
    """A fitted linear PCA.

    Attributes:
        scaling: Standardization that is applied before the projection.
        components: Orthonormal rows, shape (k, d). A component beyond the data's rank has variance
            0, and may be all zeros.
        variances: Variance along each component, shape (k,).
        total_variance: Variance of the scaled training data, summed over all features.
    """

    scaling: Scaling
    components: Array
    variances: Array
    total_variance: float

    @property
    def count(self) -> int:
        """The number of components."""
        return int(self.components.shape[0])

    def truncate(self, component_count: int) -> "Subspace":
        """Return a copy with only the first `component_count` components."""
        return replace(
            self,
            components=self.components[:component_count, :],
            variances=self.variances[:component_count],
        )

    def project(self, data: Array, backend: Backend) -> Array:
        """Project `data` (n, d) to embeddings (n, k)."""
        xp = backend.xp
        data = backend.upload_if_small(data)

        def project_rows(rows: slice) -> Array:
            return self.scaling.apply(data[rows, :], backend) @ self.components.T

        def project_columns(columns: slice) -> Array:
            return self.scaling.apply(data, backend, columns) @ self.components[:, columns].T

        if data.shape[0] <= data.shape[1]:
            embeddings = backend.sum_chunks(project_columns, get_column_chunks(data, backend))
            return xp.astype(embeddings, self.components.dtype)
        is_on_device = isinstance(data, type(self.components))
        if is_on_device and self.scaling.scale is None and data.dtype == xp.float64:
            # float64 is precise enough to center the embeddings, which saves a pass over `data`.
            embeddings = data @ self.components.T
            embeddings -= self.components @ self.scaling.mean
            return xp.astype(embeddings, self.components.dtype, copy=False)
        return xp.concat(backend.map(project_rows, get_row_chunks(data, backend)))

    def reconstruct(self, embeddings: Array) -> Array:
        """Map `embeddings` (n, k) back to data (n, d) in its original units."""
        return self.scaling.apply_inverse(embeddings @ self.components)


@dataclass(frozen=True)
class Decomposition:
    """A subspace, and the by-products of fitting it.

    Attributes:
        subspace: The fitted PCA.
        embeddings: Embeddings (n, k) of the training data, if the solver computed them.
        gram_spectrum: Full spectrum of the centered Gram matrix, if the solver computed it.
    """

    subspace: Subspace
    embeddings: Array | None = None
    gram_spectrum: Spectrum | None = None

    def get_training_embeddings(self, data: Array, backend: Backend) -> Array:
        """Return the embeddings of the training `data`, projecting it only if necessary."""
        if self.embeddings is None:
            return self.subspace.project(data, backend)
        return self.embeddings


def fit_pca(
    data: Array,
    n_components: float | None,
    backend: Backend,
    *,
    dtype: Any,
    standardize: bool = False,
    solver: str = "auto",
    seed: int | None = 0,
) -> Decomposition:
    """Fit PCA.

    Args:
        data: Shape (n, d), of any real dtype, on the host or the device.
        n_components: Component count (int), fraction of the variance (float), or None for all.
        backend: Backend that runs the computation.
        dtype: Dtype of the matrix products. Sums over chunks and the eigendecomposition use
            float64.
        standardize: Whether to scale each feature to unit variance.
        solver: "auto", "exact" or "randomized".
        seed: Seed of the randomized solver.

    Raises:
        UsageError: If `solver` is "randomized" and `n_components` is not an integer.
    """
    data = backend.upload_if_small(data)
    sample_count, feature_count = data.shape
    if is_randomized(data.shape, n_components, solver):
        assert n_components is not None
        scaling = fit_scaling(data, standardize, dtype, backend)
        gram_spectrum = _approximate_gram_spectrum(data, scaling, int(n_components), seed, backend)
        subspace = _build_subspace(data, scaling, gram_spectrum, n_components, backend)
        return _refine_subspace(subspace, data, backend)
    if sample_count > feature_count:
        return Decomposition(_fit_from_covariance(data, n_components, standardize, dtype, backend))
    return _fit_from_gram_matrix(data, n_components, standardize, dtype, backend)


def check_solver(n_components: float | None, solver: str) -> None:
    """Raise `UsageError` if `solver` does not support `n_components`."""
    if solver == "randomized" and not isinstance(n_components, Integral):
        raise UsageError(
            "svd_solver='randomized' requires an integer n_components, got "
            f"n_components={n_components}. Pass an integer, or use svd_solver='exact'."
        )


def is_randomized(shape: tuple[int, ...], n_components: float | None, solver: str) -> bool:
    """Return whether `fit_pca` uses the randomized solver for data of this `shape`."""
    check_solver(n_components, solver)
    if solver == "auto":
        return isinstance(n_components, Integral) and min(shape) > MAX_EXACT_SIZE
    return solver == "randomized"


def _fit_from_gram_matrix(
    data: Array, n_components: float | None, standardize: bool, dtype: Any, backend: Backend
) -> Decomposition:
    """Fit PCA for n <= d. The (n, n) Gram matrix's eigenvalues give every component's variance."""
    xp = backend.xp
    scaling = allocate_scaling(data.shape[1], standardize, dtype, backend)

    def compute_chunk_gram(columns: slice) -> Array:
        chunk = fit_transform_columns(scaling, data, columns, backend)
        return chunk @ chunk.T

    gram_matrix = backend.sum_chunks(compute_chunk_gram, get_gram_chunks(data, backend))
    # Centering again removes the offset that the mean's rounding error leaves in every row.
    gram_matrix = center_gram_matrix(gram_matrix, backend)
    gram_spectrum = compute_spectrum(gram_matrix, dtype, backend)
    subspace = _build_subspace(data, scaling, gram_spectrum, n_components, backend)
    singular_values = backend.asarray(np.sqrt(gram_spectrum.values[: subspace.count]))
    embeddings = xp.astype(gram_spectrum.vectors[:, : subspace.count] * singular_values, dtype)
    return Decomposition(subspace, embeddings, gram_spectrum)


def _build_subspace(
    data: Array,
    scaling: Scaling,
    gram_spectrum: Spectrum,
    n_components: float | None,
    backend: Backend,
) -> Subspace:
    """Compute each component as a sum of the scaled rows, weighted by a left singular vector."""
    xp = backend.xp
    dtype = scaling.mean.dtype
    component_count = count_components(gram_spectrum.values, n_components, gram_spectrum.trace)
    eigenvalues = gram_spectrum.values[:component_count]
    left_vectors = gram_spectrum.vectors[:, :component_count]
    row_weights = left_vectors * backend.asarray(compute_inverse_sqrt(eigenvalues))
    row_weights = xp.astype(row_weights, dtype).T
    components = backend.zeros((component_count, data.shape[1]), dtype)

    def fill_components(columns: slice) -> None:
        chunk = row_weights @ scaling.center(data, backend, columns)
        if scaling.scale is not None:  # scale the product, which has fewer rows than `data`
            chunk *= 1 / scaling.scale[columns]
        components[:, columns] = chunk

    backend.map(fill_components, get_gram_chunks(data, backend))
    degrees_of_freedom = max(data.shape[0] - 1, 1)
    variances = backend.asarray(eigenvalues / degrees_of_freedom)
    return Subspace(scaling, components, variances, gram_spectrum.trace / degrees_of_freedom)


def _refine_subspace(subspace: Subspace, data: Array, backend: Backend) -> Decomposition:
    """Rotate `subspace` to the principal axes of its embeddings, and use their variances.

    The randomized solver's eigenvalues underestimate the variances.
    """
    xp = backend.xp
    dtype = subspace.components.dtype
    embeddings = xp.astype(subspace.project(data, backend), xp.float64)
    covariance = embeddings.T @ embeddings / max(data.shape[0] - 1, 1)
    variances, rotation, _ = compute_spectrum(covariance, dtype, backend)
    components = xp.astype(rotation.T, dtype) @ subspace.components
    refined = replace(subspace, components=components, variances=backend.asarray(variances))
    return Decomposition(refined, xp.astype(embeddings @ rotation, dtype))


def _approximate_gram_spectrum(
    data: Array, scaling: Scaling, component_count: int, seed: int | None, backend: Backend
) -> Spectrum:
    """Compute the Gram matrix's leading eigenpairs and its trace, without forming the matrix.

    Uses subspace iteration (Halko, Martinsson and Tropp, 2011).
    """
    xp = backend.xp
    dtype = scaling.mean.dtype
    column_chunks = get_column_chunks(data, backend)

    def multiply_by_gram(basis: Array) -> Array:
        basis = xp.astype(basis, dtype)

        def compute_chunk_product(columns: slice) -> Array:
            chunk = scaling.apply(data, backend, columns)
            return chunk @ (chunk.T @ basis)

        return backend.sum_chunks(compute_chunk_product, column_chunks)

    def compute_chunk_trace(columns: slice) -> Array:
        return xp.sum(backend.compute_squared_column_norms(scaling.apply(data, backend, columns)))

    # Sampled on the host, so that every backend starts from the same basis.
    rng = np.random.default_rng(seed)
    basis_size = min(component_count + _OVERSAMPLING, *data.shape)
    basis = backend.asarray(rng.standard_normal((data.shape[0], basis_size)))
    product = multiply_by_gram(basis)
    for _ in range(_POWER_ITERATIONS):
        basis = xp.linalg.qr(product)[0]
        product = multiply_by_gram(basis)
    projected_gram = basis.T @ product
    projected_gram = (projected_gram + projected_gram.T) / 2
    eigenvalues, eigenvectors, _ = compute_spectrum(projected_gram, dtype, backend)
    trace = backend.sum_chunks(compute_chunk_trace, column_chunks)
    # The error of these products scales with the largest eigenvalue, not with each eigenvector's.
    noise_floor = float(xp.finfo(dtype).eps) * eigenvalues[0]
    eigenvalues = np.where(eigenvalues > noise_floor, eigenvalues, 0)
    return Spectrum(eigenvalues, basis @ eigenvectors, float(trace))


def _fit_from_covariance(
    data: Array, n_components: float | None, standardize: bool, dtype: Any, backend: Backend
) -> Subspace:
    """Fit PCA for n > d, with cuML if the backend has it."""
    sample_count, feature_count = data.shape

    def fit_with_array_api() -> Subspace:
        if _can_skip_centering(data, dtype, backend):  # saves one pass over `data`
            mean = np.ones(sample_count) @ data / sample_count
            scatter = data.T @ data - sample_count * np.outer(mean, mean)
        else:
            mean, scatter = compute_mean_and_scatter(data, dtype, backend)
        return fit_pca_from_scatter(
            mean, scatter, sample_count, n_components, standardize, dtype, backend
        )

    fits_in_one_chunk = 8 * sample_count * feature_count <= backend.block_bytes
    if backend.cuml and fits_in_one_chunk and feature_count > 1:  # cuML rejects a single feature
        fit_with_cuml = partial(_fit_with_cuml, data, n_components, standardize, dtype, backend)
        return run_with_fallback("cuML's PCA", fit_with_cuml, fit_with_array_api, backend)
    return fit_with_array_api()


def _can_skip_centering(data: Array, dtype: Any, backend: Backend) -> bool:
    """Return whether `data` is host float64 whose uncentered products lose less than one digit."""
    if backend.xp is not np or not data.dtype == dtype == np.float64:
        return False
    sample = _sample_rows(data)
    squared_sums = sample.sum(axis=0) ** 2
    sums_of_squares = backend.compute_squared_column_norms(sample)
    return bool(np.all(squared_sums <= 0.9 * len(sample) * sums_of_squares))


def _sample_rows(data: Array) -> Array:
    return data[:: max(data.shape[0] // 256, 1), :]


def compute_mean_and_scatter(data: Array, dtype: Any, backend: Backend) -> tuple[Array, Array]:
    """Return the float64 mean (d,) and scatter matrix (d, d) of `data` (n, d), in one pass.

    The scatter matrix is the sum of the centered rows' outer products, each computed in `dtype`.
    """
    xp = backend.xp
    sample_count, feature_count = data.shape
    # Shifting by an approximate mean avoids cancellation, and makes a constant column exactly 0.
    shift = fit_scaling(_sample_rows(data), standardize=False, dtype=dtype, backend=backend)

    def compute_chunk_moments(rows: slice) -> Array:
        chunk = shift.center(data[rows, :], backend)
        ones = xp.ones((1, chunk.shape[0]), dtype=dtype, device=backend.device)
        return xp.concat([chunk.T @ chunk, ones @ chunk])

    row_step = max(5 * feature_count, 1024)
    row_chunks = backend.get_chunk_slices(sample_count, 4 * feature_count, row_step)
    moments = backend.sum_chunks(compute_chunk_moments, row_chunks)
    mean_offset = moments[feature_count, :] / sample_count
    scatter = (
        moments[:feature_count, :] - sample_count * mean_offset[:, None] * mean_offset[None, :]
    )
    return xp.astype(shift.mean, xp.float64) + mean_offset, scatter


def fit_pca_from_scatter(
    mean: Array,
    scatter: Array,
    sample_count: int,
    n_components: float | None,
    standardize: bool,
    dtype: Any,
    backend: Backend,
) -> Subspace:
    """Fit PCA by eigendecomposition of the covariance matrix.

    `mean` (d,) and `scatter` (d, d) are from `compute_mean_and_scatter` on `sample_count` rows.
    The other parameters are those of `fit_pca`.
    """
    xp = backend.xp
    scale = None
    if standardize:
        scale = compute_scale(xp.linalg.diagonal(scatter) / sample_count, backend)
        scatter = scatter / (scale[:, None] * scale[None, :])
    covariance = scatter / max(sample_count - 1, 1)
    eigenvalues, eigenvectors, total_variance = compute_spectrum(covariance, dtype, backend)
    component_count = count_components(eigenvalues, n_components, total_variance)
    return Subspace(
        Scaling(xp.astype(mean, dtype), None if scale is None else xp.astype(scale, dtype)),
        xp.astype(eigenvectors[:, :component_count].T, dtype),
        backend.asarray(eigenvalues[:component_count]),
        total_variance,
    )


def _fit_with_cuml(
    data: Array, n_components: float | None, standardize: bool, dtype: Any, backend: Backend
) -> Subspace:
    """Fit PCA with cuML, and verify that it returned unit eigenvectors of the covariance."""
    assert backend.cuml
    xp = backend.xp
    sample_count, feature_count = data.shape
    scaling = fit_scaling(data, standardize, dtype, backend)
    centered = xp.astype(scaling.apply(data, backend), xp.float64)
    requested_count = feature_count
    if isinstance(n_components, Integral):
        requested_count = min(int(n_components), feature_count)
    cuml_arrays = backend.cuml.fit_pca(xp.asarray(centered, copy=True), requested_count)
    variances, components = map(backend.asarray, cuml_arrays)
    sum_of_squares = float(xp.sum(backend.compute_squared_column_norms(centered)))
    total_variance = sum_of_squares / (sample_count - 1)

    covariance_product = (components @ centered.T) @ centered / (sample_count - 1)
    max_residual = float(xp.max(xp.abs(covariance_product - variances[:, None] * components)))
    max_norm_error = float(xp.max(xp.abs(xp.vecdot(components, components) - 1)))
    if not (max_residual <= 1e-6 * total_variance and max_norm_error <= 1e-6):
        raise ArithmeticError(
            "the returned components are not unit eigenvectors of the covariance "
            f"(residual {max_residual:.3g}, squared norm error {max_norm_error:.3g})."
        )

    eigenvalues = backend.to_numpy(variances)
    noise_floor = np.finfo(np.float64).eps * feature_count * eigenvalues[0]
    eigenvalues = np.where(eigenvalues > noise_floor, eigenvalues, 0)
    component_count = count_components(eigenvalues, n_components, total_variance)
    return Subspace(
        scaling,
        xp.astype(components[:component_count, :], dtype),
        backend.asarray(eigenvalues[:component_count]),
        total_variance,
    )
