"""Kernel functions, as scikit-learn defines them."""

from dataclasses import dataclass

from gpuad.backend import Array, Backend
from gpuad.interfaces import register_serializable
from gpuad.numerics.standardize import get_column_chunks
from gpuad.progress import log


@register_serializable("kernel")
@dataclass(frozen=True)
class Kernel:
    """A kernel function and its parameters.

    With `name="precomputed"`, each point is its row of the kernel matrix. In a sweep, the points
    are batches (g, n, d), and `gamma` is an array (g, 1, 1).
    """

    name: str
    gamma: float
    degree: int = 3
    coef0: float = 0.0

    def warn_if_indefinite(self) -> None:
        """Log a warning for a polynomial kernel that is not positive semidefinite."""
        if self.name == "poly" and self.coef0 < 0 and self.degree > 1:
            log.warning(
                "A poly kernel with coef0=%g is indefinite: kernel PCA drops its negative "
                "eigenvalues, and an SVM finds only a local optimum. Use coef0 >= 0.",
                self.coef0,
            )

    def compute_pairwise_terms(self, left: Array, right: Array, backend: Backend) -> Array:
        """Return the float64 terms (m, n) of `left` (m, d) and `right` (n, d) that omit `gamma`.

        They are squared distances for the RBF kernel, and inner products for the others.
        """
        if self.name == "precomputed":
            return backend.asarray(left, backend.xp.float64)
        if self.name == "rbf":
            return _compute_squared_distances(left, right, backend)
        return _compute_inner_products(left, right, backend)

    def evaluate(self, pairwise_terms: Array, backend: Backend) -> Array:
        """Convert the result of `compute_pairwise_terms` to kernel values, element by element."""
        if self.name == "rbf":
            return backend.xp.exp(-self.gamma * pairwise_terms)
        if self.name == "poly":
            return (self.gamma * pairwise_terms + self.coef0) ** self.degree
        if self.name == "sigmoid":
            return backend.xp.tanh(self.gamma * pairwise_terms + self.coef0)
        return pairwise_terms

    def __call__(self, left: Array, right: Array, backend: Backend) -> Array:
        """Return the float64 kernel matrix (m, n) of `left` (m, d) and `right` (n, d)."""
        return self.evaluate(self.compute_pairwise_terms(left, right, backend), backend)

    def multiply(self, left: Array, right: Array, weights: Array, backend: Backend) -> Array:
        """Return `kernel(left, right) @ weights`, without materializing the kernel matrix."""

        def multiply_chunk(rows: slice) -> Array:
            return self(left[rows, :], right, backend) @ weights

        row_chunks = backend.get_chunk_slices(left.shape[0], 8 * right.shape[0], 128)
        return backend.xp.concat(backend.map(multiply_chunk, row_chunks))


def _compute_inner_products(left: Array, right: Array, backend: Backend) -> Array:
    xp = backend.xp

    def compute_chunk_products(columns: slice) -> Array:
        right_chunk = backend.asarray(right[..., columns], xp.float64)
        if left is right:
            return right_chunk @ right_chunk.mT
        return backend.asarray(left[..., columns], xp.float64) @ right_chunk.mT

    return backend.sum_chunks(compute_chunk_products, _get_feature_chunks(left, right, backend))


def _compute_squared_distances(left: Array, right: Array, backend: Backend) -> Array:
    xp = backend.xp

    def compute_chunk_distances(columns: slice) -> Array:
        # Centering avoids cancellation for data that is far from the origin.
        right_chunk = backend.asarray(right[..., columns], xp.float64)
        mean = xp.mean(right_chunk, axis=-2, keepdims=True)
        right_chunk = right_chunk - mean
        left_chunk = right_chunk
        if left is not right:
            left_chunk = backend.asarray(left[..., columns], xp.float64) - mean
        squared_distances = left_chunk @ right_chunk.mT
        squared_distances *= -2
        squared_distances += backend.compute_squared_norms(left_chunk)[..., None]
        squared_distances += backend.compute_squared_norms(right_chunk)[..., None, :]
        return squared_distances

    column_chunks = _get_feature_chunks(left, right, backend)
    return xp.maximum(backend.sum_chunks(compute_chunk_distances, column_chunks), 0.0)


def _get_feature_chunks(left: Array, right: Array, backend: Backend) -> list[slice]:
    """Split columns only if they outnumber rows, as each chunk costs a pass over the result."""
    if left.ndim > 2 or left.shape[1] <= max(left.shape[0], right.shape[0]):
        return [slice(None)]
    return get_column_chunks(right, backend)
