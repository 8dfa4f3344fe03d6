"""Scorers that store a memory bank of normal patch embeddings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from gpuad.backend import Array, Backend, take_rows
from gpuad.interfaces import Scorer, ScorerFitResult, register_serializable
from gpuad.numerics.coreset import (
    compute_cluster_membership,
    fit_k_means,
    select_coreset_indices,
    subsample,
)
from gpuad.numerics.neighbors import (
    GroupIds,
    compute_density_distances,
    compute_nn_residuals,
    compute_norms,
    find_nearest,
)
from gpuad.numerics.projection import Projection, as_vectors, fit_projection
from gpuad.scorers import sampling

_MAX_FOLD_COUNT = 10
_MAX_CLUSTER_COUNT = 64
_VECTORS_PER_CLUSTER = 64
_CLUSTER_SAMPLE_VECTOR_COUNT = 20_000
# A cluster's mean distance is shrunk toward the global mean, which counts as this many vectors.
_PRIOR_COUNT = 5


@register_serializable("memory-bank")
@dataclass(frozen=True)
class MemoryBank:
    """Nearest-neighbor or kernel density distances to stored patch embeddings.

    Attributes:
        projection: Maps features to embeddings.
        memory_bank: Stored embeddings, shape (b, k).
        bandwidth: Bandwidth of the Gaussian kernel; None selects the nearest-neighbor distance.
        position_scale: If nonzero, embeddings also contain their patch coordinates, scaled so that
            the image's longer side has this length.
        cluster_centers: Centers in the unprojected feature space, shape (g, d), or None.
        cluster_offsets: Subtracted from the distance of each patch in a cluster, shape (g,).
    """

    projection: Projection
    memory_bank: Array
    bandwidth: float | None = None
    position_scale: float = 0.0
    cluster_centers: Array | None = None
    cluster_offsets: Array | None = None

    def encode(self, features: Array, backend: Backend) -> Array:
        """Map (n, rows, columns, d) features to (n * rows * columns, k) embeddings."""
        xp = backend.xp
        embeddings = self.projection(features, backend)
        if self.position_scale:
            coordinates = backend.upload_constant(_compute_coordinates(*embeddings.shape[1:3]))
            coordinates = self.position_scale * coordinates
            coordinates = xp.broadcast_to(coordinates, (*embeddings.shape[:3], 2))
            embeddings = xp.concat([embeddings, coordinates], axis=3)
        return as_vectors(embeddings, backend)

    def compute_patch_scores(
        self,
        features: Array,
        backend: Backend,
        mean_only: bool = False,
        group_ids: GroupIds | None = None,
    ) -> Array:
        """Return each patch's distance to the memory bank, shape (n, rows, columns).

        With `group_ids`, each patch ignores the memory bank entries in its own group.
        """
        queries = self.encode(features, backend)
        if self.bandwidth:
            distances = compute_density_distances(
                queries, self.memory_bank, self.bandwidth, backend, group_ids
            )
        else:
            distances = compute_norms(
                compute_nn_residuals(queries, self.memory_bank, backend, group_ids), backend
            )
        if self.cluster_centers is not None:
            labels = find_nearest(as_vectors(features, backend), self.cluster_centers, backend)
            distances = distances - backend.xp.take(self.cluster_offsets, labels)
        return backend.xp.reshape(distances, features.shape[:3])

    def describe(self) -> dict[str, Any]:
        """Return this scorer's entries of the model summary."""
        name = "density" if self.bandwidth else "neighbours"
        return {"scorer": name, "bank_size": self.memory_bank.shape[0]}


@dataclass(frozen=True)
class NearestNeighborScorer(Scorer):
    """The distance to the nearest entry of a coreset memory bank, as in PatchCore.

    The images are split into 10 folds. Each fold has its own greedy coreset and is held out as a
    unit. In one shared coreset, masking an image would also remove the entries that represent
    patches of other images.

    Attributes:
        n_components: PCA component count, explained variance fraction, or None for all.
        whiten: Whether to whiten the embeddings, by PCA and then by nearest-neighbor residuals.
        bank_size: Maximum number of entries; None stores all patches.
        locality: For aligned images, the distance across the image, as a multiple of the median
            nearest-neighbor distance. None or 0 ignores patch positions.
        discount: Multiple of a cluster's mean excess distance to subtract from its patches' scores.
        random_state: Seed for subsampling.
    """

    n_components: float | None = None
    whiten: bool = True
    bank_size: int | None = None
    locality: float | None = None
    discount: float = 0.0
    random_state: int | None = 0

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Update each fold's coreset chunk by chunk. Image i belongs to fold i % fold_count."""
        xp = backend.xp
        first_chunk, chunks = sampling.peek_first_chunk(chunks)
        bank = _create_empty_bank(self, first_chunk, backend, whiten_residuals=self.whiten)
        fold_count = min(_MAX_FOLD_COUNT, first_chunk.shape[0], self.bank_size or _MAX_FOLD_COUNT)
        coresets = [bank.memory_bank] * fold_count
        image_count = 0
        for chunk in chunks:
            for fold_index, coreset in enumerate(coresets):
                start = (fold_index - image_count) % fold_count
                if start < chunk.shape[0]:
                    fold_features = chunk[start::fold_count, ...]
                    coreset = xp.concat([coreset, bank.encode(fold_features, backend)])
                if self.bank_size:
                    coreset_size = (self.bank_size + fold_index) // fold_count
                    indices = select_coreset_indices(coreset, coreset_size, backend)
                    coreset = xp.take(coreset, indices, axis=0)
                coresets[fold_index] = coreset
            image_count += chunk.shape[0]
        coreset_sizes = [coreset.shape[0] for coreset in coresets]
        bank_folds = backend.asarray(np.arange(fold_count, dtype=np.int32).repeat(coreset_sizes))
        bank = replace(bank, memory_bank=xp.concat(coresets))

        def score_out_of_fold(features: Array, start_index: int, mean_only: bool) -> Array:
            query_folds = compute_image_indices(features, start_index, backend) % fold_count
            return bank.compute_patch_scores(features, backend, group_ids=(query_folds, bank_folds))

        if self.discount and fold_count > 1:
            patches_per_image = math.prod(first_chunk.shape[1:3])
            sample_size = max(_CLUSTER_SAMPLE_VECTOR_COUNT // patches_per_image, 2)
            sample = first_chunk[: min(sample_size, first_chunk.shape[0]), ...]
            patch_scores = score_out_of_fold(sample, 0, mean_only=False)
            bank = self._fit_cluster_offsets(bank, sample, patch_scores, backend)
        if sampling.has_many_images(first_chunk) or sampling.is_representative(first_chunk):
            return ScorerFitResult(self, bank, score_out_of_fold)
        return ScorerFitResult(self, bank)

    def _fit_cluster_offsets(
        self, bank: MemoryBank, features: Array, patch_scores: Array, backend: Backend
    ) -> MemoryBank:
        """Return `bank` with clusters of `features`, and offsets from their `patch_scores`.

        Some patch types, such as edges, vary more between normal images than others do.
        """
        xp = backend.xp
        vectors = as_vectors(features, backend)
        cluster_count = min(_MAX_CLUSTER_COUNT, vectors.shape[0] // _VECTORS_PER_CLUSTER + 1)
        # Random initialization: if each training outlier had its own cluster, that cluster's offset
        # would suppress similar anomalies.
        initial_centers = subsample(vectors, cluster_count, self.random_state, backend)
        centers = fit_k_means(vectors, initial_centers, backend)
        membership = compute_cluster_membership(vectors, centers, backend)
        excess_sums = membership @ xp.reshape(patch_scores - xp.mean(patch_scores), (-1,))
        offsets = self.discount * excess_sums / (xp.sum(membership, axis=1) + _PRIOR_COUNT)
        return replace(bank, cluster_centers=centers, cluster_offsets=offsets)


@dataclass(frozen=True)
class KernelDensityScorer(Scorer):
    """A Gaussian kernel density estimate on a uniform sample, since a coreset flattens the density.

    Attributes:
        n_components: PCA component count, explained variance fraction, or None for all.
        whiten: Whether to whiten the embeddings by PCA.
        bank_size: Maximum number of entries; None stores all patches.
        locality: As in `NearestNeighborScorer`.
        bandwidth: Kernel bandwidth; None is a quarter of the median nearest-neighbor distance.
        random_state: Seed for subsampling.
    """

    n_components: float | None = None
    whiten: bool = True
    bank_size: int | None = None
    locality: float | None = None
    bandwidth: float | None = None
    random_state: int | None = 0

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Fill the memory bank by reservoir sampling: keep the smallest random sort keys."""
        xp = backend.xp
        first_chunk, chunks = sampling.peek_first_chunk(chunks)
        rng = np.random.default_rng(self.random_state)
        bank = _create_empty_bank(self, first_chunk, backend, whiten_residuals=False)
        embeddings = bank.memory_bank
        bank_image_indices = backend.zeros(0, xp.int32)
        sort_keys = np.empty(0)
        image_count = 0
        for chunk in chunks:
            embeddings = xp.concat([embeddings, bank.encode(chunk, backend)])
            chunk_image_indices = compute_image_indices(chunk, image_count, backend)
            bank_image_indices = xp.concat([bank_image_indices, chunk_image_indices])
            image_count += chunk.shape[0]
            if self.bank_size:
                sort_keys = np.append(sort_keys, rng.random(embeddings.shape[0] - len(sort_keys)))
                selected_indices = np.argsort(sort_keys)[: self.bank_size]
                embeddings = take_rows(embeddings, selected_indices)
                bank_image_indices = take_rows(bank_image_indices, selected_indices)
                sort_keys = sort_keys[selected_indices]
        bandwidth = self.bandwidth or _estimate_median_nn_distance(embeddings, backend) / 4
        bank = replace(bank, memory_bank=embeddings, bandwidth=bandwidth)

        def score_out_of_fold(features: Array, start_index: int, mean_only: bool) -> Array:
            query_image_indices = compute_image_indices(features, start_index, backend)
            group_ids = query_image_indices, bank_image_indices
            return bank.compute_patch_scores(features, backend, group_ids=group_ids)

        if sampling.has_many_images(first_chunk):
            return ScorerFitResult(self, bank, score_out_of_fold)
        return ScorerFitResult(self, bank)


def _create_empty_bank(
    scorer: NearestNeighborScorer | KernelDensityScorer,
    features: Array,
    backend: Backend,
    *,
    whiten_residuals: bool,
) -> MemoryBank:
    """Return a memory bank without entries, with its projection and position scale fitted."""
    sample = sampling.sample_vectors(features, scorer.random_state, backend)
    projection = fit_projection(sample, scorer.n_components, backend, whiten=scorer.whiten)
    if whiten_residuals and features.shape[0] > 1:
        projection = _whiten_nn_residuals(projection, features, scorer.random_state, backend)
    embedding_size = projection.matrix.shape[1]
    position_scale = 0.0
    if scorer.locality and sampling.is_aligned(features, backend):
        median_distance = _estimate_median_nn_distance(projection(sample, backend), backend)
        position_scale = scorer.locality * median_distance
    if position_scale:
        embedding_size += 2  # the patch's row and column
    embeddings = backend.zeros((0, embedding_size), backend.xp.float32)
    return MemoryBank(projection, embeddings, position_scale=position_scale)


def _whiten_nn_residuals(
    projection: Projection, features: Array, seed: int | None, backend: Backend
) -> Projection:
    """Compose `projection` with a whitening of nearest-neighbor residuals between normal images.

    That down-weights the directions along which normal images vary continuously, such as pose.
    """

    def embed_sample(split_features: Array) -> Array:
        vectors = as_vectors(split_features, backend)
        sample = subsample(vectors, sampling.MAX_SAMPLE_VECTOR_COUNT // 4, seed, backend)
        return projection(sample, backend)

    split_index = features.shape[0] // 2
    references = embed_sample(features[:split_index, ...])
    queries = embed_sample(features[split_index:, ...])
    residuals = compute_nn_residuals(queries, references, backend)
    whitening = fit_projection(residuals, None, backend, whiten=True)
    return Projection(projection.mean, projection.matrix @ whitening.matrix)


def compute_image_indices(features: Array, start_index: int, backend: Backend) -> Array:
    """Return each patch's image index, counting from `start_index`, shape (n * rows * columns,)."""
    xp = backend.xp
    image_count, row_count, column_count, _ = features.shape
    patches_per_image = row_count * column_count
    patch_count = image_count * patches_per_image
    patch_indices = xp.arange(patch_count, dtype=xp.int32, device=backend.device)
    return start_index + patch_indices // patches_per_image


@cache
def _compute_coordinates(row_count: int, column_count: int) -> np.ndarray:
    """Return each patch's (row, column) divided by the longer side, shape (rows, columns, 2)."""
    indices = np.indices((row_count, column_count), np.float32)
    return np.moveaxis(indices, 0, 2) / max(row_count, column_count)


def _estimate_median_nn_distance(vectors: Array, backend: Backend) -> float:
    """Return the median nearest-neighbor distance from one half of `vectors` to the other half.

    The result is 1.0 where that median is zero or undefined.
    """
    split_index = vectors.shape[0] // 2
    if split_index == 0:
        return 1.0
    queries = subsample(vectors[:split_index, :], 512, 0, backend)
    residuals = compute_nn_residuals(queries, vectors[split_index:, :], backend)
    distances = compute_norms(residuals, backend)
    return float(np.median(backend.to_numpy(distances))) or 1.0
