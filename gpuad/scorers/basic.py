"""Scorers without a statistical model: identity and few-shot reference matching."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from gpuad.backend import Array, Backend
from gpuad.errors import DataError
from gpuad.interfaces import Scorer, ScorerFitResult, register_serializable
from gpuad.numerics.neighbors import GroupIds, compute_nn_residuals
from gpuad.numerics.projection import as_vectors
from gpuad.scorers.memory_bank import compute_image_indices

DEFAULT_SHOT_COUNT = 4


@register_serializable("identity")
@dataclass(frozen=True)
class IdentityScorer(Scorer):
    """For features that already are patch scores."""

    needs_features: ClassVar = False

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult:
        """Return this scorer, which has no learned state."""
        return ScorerFitResult(
            self, self, lambda features, *_: self.compute_patch_scores(features, backend)
        )

    def compute_patch_scores(
        self, features: Array, backend: Backend, mean_only: bool = False
    ) -> Array:
        """Return channel 0 of `features`, shape (n, rows, columns)."""
        return features[..., 0]


@register_serializable("references")
@dataclass(frozen=True)
class FittedReferenceScorer:
    """`memory_bank` holds L2-normalized reference embeddings, shape (shots, rows, columns, d)."""

    memory_bank: Array

    def compute_patch_scores(
        self,
        features: Array,
        backend: Backend,
        mean_only: bool = False,
        group_ids: GroupIds | None = None,
    ) -> Array:
        """Return (1 - cosine similarity) / 2 to the nearest reference, shape (n, rows, columns).

        With `group_ids`, each patch ignores the references in its own group.
        """
        queries = as_vectors(features, backend)
        references = as_vectors(self.memory_bank, backend)
        residuals = compute_nn_residuals(queries, references, backend, group_ids)
        squared_distances = backend.compute_squared_norms(residuals)
        return backend.xp.reshape(squared_distances, features.shape[:3]) / 4

    def describe(self) -> dict[str, Any]:
        """Return this scorer's entries of the model summary."""
        return {"shots": self.memory_bank.shape[0]}


@dataclass(frozen=True)
class ReferenceScorer(Scorer):
    """Stores all patch embeddings of the first `shots` images; None stores up to 4 images."""

    shots: int | None

    def fit(self, chunks: Iterable[Array], backend: Backend) -> ScorerFitResult | None:
        """Store the references, or return None if there are no images.

        Raises:
            DataError: The first chunk has fewer than `shots` images.
        """
        first_chunk = next(iter(chunks), None)
        image_count = 0 if first_chunk is None else first_chunk.shape[0]
        if image_count < (self.shots or 0):
            raise DataError(
                f"shots={self.shots} requires at least {self.shots} distinct normal images; "
                f"got {image_count}."
            )
        if first_chunk is None:
            return None
        shot_count = min(self.shots or DEFAULT_SHOT_COUNT, image_count)
        memory_bank = backend.xp.asarray(first_chunk[:shot_count, ...], copy=True)
        fitted_scorer = FittedReferenceScorer(memory_bank)
        bank_image_indices = compute_image_indices(memory_bank, 0, backend)

        def score_out_of_fold(features: Array, start_index: int, mean_only: bool) -> Array:
            query_image_indices = compute_image_indices(features, start_index, backend)
            group_ids = query_image_indices, bank_image_indices
            return fitted_scorer.compute_patch_scores(features, backend, group_ids=group_ids)

        return ScorerFitResult(self, fitted_scorer, score_out_of_fold)
