"""The patches that a model keeps of its images, so that it can be updated without them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.interfaces import register_serializable

#: The number of each image's highest-scoring patches that feedback rescores.
TOP_K = 32
_BACKGROUND_PATCH_COUNT = 8
_MAX_IMAGE_COUNT = 400


@register_serializable("patch-samples")
@dataclass(frozen=True)
class PatchSampleStore:
    """Each image's `TOP_K` patches in descending order, followed by a few evenly ranked others.

    Attributes:
        patch_count: The number of patches in a whole image.
        scores: Each image's score, before any feedback.
        arrays: Host arrays: "patch_scores" (n, k) and float16 "embeddings" (n, k, d).
    """

    patch_count: int
    scores: tuple[float, ...]
    arrays: dict[str, Array]

    @classmethod
    def from_features(
        cls, scores: np.ndarray, patch_scores: Array, chunks: Iterable[Array], backend: Backend
    ) -> "PatchSampleStore":
        """Sample the primary branch's patch scores, and its features, which come in chunks."""
        samples = []
        start = 0
        for chunk in chunks:
            stop = min(start + chunk.shape[0], _MAX_IMAGE_COUNT)
            features = chunk[: stop - start, ...]
            samples.append(_sample_patches(patch_scores[start:stop, ...], features, backend))
            start = stop
            if stop == _MAX_IMAGE_COUNT:
                break
        rows = backend.to_numpy(backend.xp.concat(samples))
        arrays = {
            "patch_scores": rows[..., 0].copy(),
            "embeddings": rows[..., 1:].astype(np.float16),
        }
        patch_count = patch_scores.shape[1] * patch_scores.shape[2]
        return cls(patch_count, tuple(scores[: len(rows)].tolist()), arrays)

    @classmethod
    def concatenate(cls, stores: Sequence["PatchSampleStore"]) -> "PatchSampleStore":
        """Return one store with the images of one or more."""
        arrays = {
            name: np.concatenate([store.arrays[name] for store in stores])
            for name in stores[0].arrays
        }
        scores = tuple(score for store in stores for score in store.scores)
        return cls(stores[0].patch_count, scores, arrays)

    def select_rows(self, is_selected: np.ndarray) -> "PatchSampleStore":
        """Return the store of the images that a boolean mask selects."""
        arrays = {name: array[is_selected] for name, array in self.arrays.items()}
        scores = tuple(np.array(self.scores)[is_selected].tolist())
        return PatchSampleStore(self.patch_count, scores, arrays)

    @property
    def top_k(self) -> int:
        """The number of leading patches that are each image's highest."""
        return min(TOP_K, self.patch_count)

    def upload_embeddings(self, backend: Backend) -> Array:
        """Return the float32 embeddings on the device."""
        return backend.asarray(self.arrays["embeddings"].astype(np.float32))


def _sample_patches(patch_scores: Array, features: Array, backend: Backend) -> Array:
    """Return (n, k, 1 + d): each sampled patch's score, followed by its features."""
    xp = backend.xp
    image_count, row_count, column_count, dimension = features.shape
    patch_count = row_count * column_count
    background_ranks = np.linspace(
        min(TOP_K, patch_count - 1), patch_count - 1, _BACKGROUND_PATCH_COUNT
    )
    ranks = np.append(np.arange(min(TOP_K, patch_count)), background_ranks.astype(int))
    flat_scores = xp.reshape(patch_scores, (image_count, -1))
    indices = xp.take(xp.argsort(-flat_scores, axis=1), backend.asarray(ranks), axis=1)
    offsets = patch_count * xp.arange(image_count, device=backend.device)[:, None]
    indices = xp.reshape(indices + offsets, (-1,))
    columns = [
        xp.take(xp.reshape(array, (image_count * patch_count, -1)), indices, axis=0)
        for array in (flat_scores, features)
    ]
    return xp.reshape(xp.concat(columns, axis=1), (image_count, -1, 1 + dimension))
