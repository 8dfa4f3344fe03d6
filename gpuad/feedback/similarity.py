"""Comparing patches with exemplars. Embeddings are whitened and L2-normalized."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gpuad.backend import Array, Backend
from gpuad.interfaces import register_serializable
from gpuad.numerics.pca import compute_mean_and_scatter
from gpuad.numerics.projection import Projection, as_vectors

# The ratio test accepts fully below the first distance ratio, and not at all above the second.
_ACCEPT_RATIO = 0.65
_REJECT_RATIO = 0.9
# Unrelated patches have a cosine similarity below this.
_MIN_SIMILARITY = 0.45
_INVERSE_TEMPERATURE = 6.0
_WHITENING_SHRINKAGE = 0.01


def fit_whitening(features: Array, backend: Backend) -> Projection:
    """Return the projection that whitens (..., d) features."""
    xp = backend.xp
    vectors = as_vectors(features, backend)
    mean, scatter = compute_mean_and_scatter(vectors, xp.float32, backend)
    variances, axes = backend.eigh(xp.astype(scatter, xp.float64) / vectors.shape[0])
    matrix = axes / xp.sqrt(xp.abs(variances) + _WHITENING_SHRINKAGE * xp.mean(variances) + 1e-12)
    return Projection(xp.astype(mean, xp.float32), xp.astype(matrix, xp.float32))


def embed_patches(features: Array, whitening: Projection, backend: Backend) -> Array:
    """Return (..., d) features as whitened unit vectors of shape (m, d)."""
    whitened = as_vectors(whitening(features, backend), backend)
    return whitened / backend.xp.sqrt(backend.compute_squared_norms(whitened) + 1e-12)[:, None]


def compute_kernel(embeddings: Array, exemplars: Array, backend: Backend) -> Array:
    """Return the exponential of each pair's scaled cosine similarity, shape (n, m)."""
    return backend.xp.exp(_INVERSE_TEMPERATURE * (embeddings @ exemplars.T))


def compute_match_confidence(
    embeddings: Array, positives: Array, negatives: Array, backend: Backend
) -> Array:
    """Apply a soft nearest-neighbor ratio test on cosine distances.

    Args:
        embeddings: The patches to test, shape (n, d).
        positives: Exemplars to match, shape (p, d).
        negatives: Competing exemplars, shape (q, d).
        backend: The backend that holds the arrays.

    Returns:
        Confidence in [0, 1], shape (n,).
    """
    xp = backend.xp
    positive_similarity = xp.max(embeddings @ positives.T, axis=1)
    negative_similarity = xp.maximum(xp.max(embeddings @ negatives.T, axis=1), _MIN_SIMILARITY)
    distance_ratio = (1 - positive_similarity) / (1.001 - negative_similarity)
    confidence = (_REJECT_RATIO - distance_ratio) / (_REJECT_RATIO - _ACCEPT_RATIO)
    return xp.minimum(xp.maximum(confidence, 0.0), 1.0)  # xp.clip would wait for the device.


@register_serializable("defect-similarity")
@dataclass(frozen=True)
class DefectSimilarity:
    """One update's stage: a weighted log-sum-exp of the similarities to known defects' patches.

    The sum includes the exemplars of all earlier stages; see `iter_kernel_sums`.

    Attributes:
        exemplars: The embeddings of the patches that this update added, shape (m, d).
        weights: Shape (m,).
        center: The mean similarity of the normal images' top patches.
        scale: Its standard deviation.
        offset_weight: The score's standard deviations that one of the similarity adds to a patch.
        margin: The largest increase that the offsets cause in a held-out normal image's score. Only
            the excess over it is added, so no calibration score changes and every threshold holds.
    """

    exemplars: Array
    weights: Array
    center: float
    scale: float
    offset_weight: float
    margin: float = 0.0

    def compute_score_offset(
        self, kernel_sum: Array, score_scale: float, backend: Backend
    ) -> Array:
        """Return what is added to each patch's score, given the normal scores' deviation."""
        z_scores = (backend.xp.log(kernel_sum) - self.center) / self.scale
        return self.offset_weight * score_scale * backend.xp.maximum(z_scores, 0.0)


def iter_kernel_sums(
    stages: Sequence[DefectSimilarity], embeddings: Array, backend: Backend
) -> Iterator[Array]:
    """Yield each stage's weighted kernel sum (n,) over its own and all earlier exemplars."""
    return accumulate(
        compute_kernel(embeddings, stage.exemplars, backend) @ stage.weights for stage in stages
    )
