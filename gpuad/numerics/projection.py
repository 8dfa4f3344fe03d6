"""Centering, dimensionality reduction and whitening of feature vectors, as one affine map."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuad.backend import Array, Backend
from gpuad.interfaces import register_serializable
from gpuad.numerics.pca import compute_mean_and_scatter, fit_pca_from_scatter
from gpuad.numerics.standardize import get_row_chunks

# Prevents division by 0 along a direction with zero variance.
_MIN_SHRINKAGE = 1e-5


@register_serializable("projection")
@dataclass(frozen=True)
class Projection:
    """The map `(vectors - mean) @ matrix`, with `mean` (d,) and `matrix` (d, k) in float32."""

    mean: Array
    matrix: Array

    def __call__(self, features: Array, backend: Backend) -> Array:
        """Project `features` (..., d) to embeddings (..., k)."""
        xp = backend.xp
        vectors = as_vectors(features, backend)

        def project_chunk(rows: slice) -> Array:
            return (vectors[rows, :] - self.mean) @ self.matrix

        chunks = backend.map(project_chunk, get_row_chunks(vectors, backend))
        embeddings = chunks[0] if len(chunks) == 1 else xp.concat(chunks)
        return xp.reshape(embeddings, (*features.shape[:-1], self.matrix.shape[1]))


def as_vectors(features: Array, backend: Backend) -> Array:
    """Reshape `features` (..., d) to (m, d)."""
    return backend.xp.reshape(features, (-1, features.shape[-1]))


def fit_projection(
    vectors: Array, n_components: float | None, backend: Backend, *, whiten: bool
) -> Projection:
    """Fit a PCA projection. Zero-variance components are kept, since anomalies may vary there.

    Args:
        vectors: Training vectors, shape (m, d).
        n_components: Component count (int), fraction of the variance (float), or None for all.
        backend: Backend that holds the arrays.
        whiten: Whether to scale each component by its shrunk standard deviation.
    """
    xp = backend.xp
    vector_count, feature_count = vectors.shape
    keeps_all_components = n_components is None or n_components >= feature_count > 1
    if keeps_all_components and not whiten:
        # A rotation would change no distance, and computing it would synchronize the device.
        identity = xp.eye(feature_count, dtype=xp.float32, device=backend.device)
        return Projection(xp.mean(vectors, axis=0), identity)
    mean, scatter = compute_mean_and_scatter(vectors, xp.float32, backend)
    subspace = fit_pca_from_scatter(
        mean,
        scatter,
        vector_count,
        n_components,
        standardize=False,
        dtype=xp.float32,
        backend=backend,
    )
    matrix = subspace.components.T
    if whiten:
        identity = xp.eye(subspace.count, dtype=xp.float64, device=backend.device)
        covariance = shrink_covariance(subspace.variances * identity, vector_count, backend)
        variances = xp.linalg.diagonal(covariance)
        matrix = matrix * xp.astype(variances**-0.5, xp.float32)
    return Projection(subspace.scaling.mean, matrix)


def concatenate_projections(projections: Sequence[Projection], backend: Backend) -> Projection:
    """Return the block-diagonal projection that applies `projections` to consecutive features."""
    xp = backend.xp
    input_size = sum(projection.matrix.shape[0] for projection in projections)
    output_size = sum(projection.matrix.shape[1] for projection in projections)
    matrix = backend.zeros((input_size, output_size), xp.float32)
    row = 0
    column = 0
    for projection in projections:
        row_count, column_count = projection.matrix.shape
        matrix[row : row + row_count, column : column + column_count] = projection.matrix
        row += row_count
        column += column_count
    return Projection(xp.concat([projection.mean for projection in projections]), matrix)


def shrink_covariance(covariance: Array, sample_count: Array, backend: Backend) -> Array:
    """Shrink `covariance` (d, d) towards the identity times its mean variance.

    This is oracle approximating shrinkage (Chen, Wiesel, Eldar and Hero, 2010), which decreases as
    `sample_count` grows. A zero covariance gives the identity.
    """
    xp = backend.xp
    feature_count = covariance.shape[0]
    identity = xp.eye(feature_count, dtype=covariance.dtype, device=backend.device)
    mean_variance = xp.linalg.trace(covariance) / feature_count
    mean_square = xp.mean(covariance**2)
    numerator = mean_square + mean_variance**2
    denominator = (sample_count + 1) * (mean_square - mean_variance**2 / feature_count)
    shrinkage = numerator / xp.maximum(xp.maximum(denominator, numerator), 1e-300)
    shrinkage = xp.maximum(shrinkage, _MIN_SHRINKAGE)
    shrunk_covariance = covariance + shrinkage * (mean_variance * identity - covariance)
    return xp.where(mean_variance > 0, shrunk_covariance, identity)
