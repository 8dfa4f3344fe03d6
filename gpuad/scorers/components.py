"""PCA of flattened, standardized images, shared by the `pca` and `ocsvm` methods."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.errors import DataError, UsageError
from gpuad.numerics.pca import Decomposition, check_solver, fit_pca, is_randomized
from gpuad.numerics.spectrum import compute_rank, count_components


def flatten_pixels(pixels: Array, backend: Backend) -> Array:
    """Flatten (n, h, w, c) pixels to (n, d), and upload them if they fit in one memory block."""
    pixels = backend.upload_if_small(pixels)
    shape = pixels.shape[0], math.prod(pixels.shape[1:])
    if hasattr(pixels, "reshape"):
        return pixels.reshape(shape)
    return backend.xp.reshape(pixels, shape)


@dataclass(frozen=True)
class PCAConfig:
    """Options of a PCA on flattened images.

    Attributes:
        n_components: Component count, explained variance fraction, or None for all components.
        is_explicit: Whether the user set `n_components`. If the data supports fewer components, an
            explicit count is an error, whereas a default count is reduced.
        solver: SVD solver name.
        seed: Seed of the randomized solver.
    """

    n_components: float | None
    is_explicit: bool
    solver: str
    seed: int | None

    def __post_init__(self) -> None:
        check_solver(self.n_components, self.solver)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise UsageError if pixels of `shape` cannot support an explicit `n_components`."""
        image_count = shape[0]
        feature_count = math.prod(shape[1:])
        max_components = min(image_count, feature_count)
        if self.is_explicit and self.n_components and self.n_components > max_components:
            raise UsageError(
                f"n_components={self.n_components} exceeds the maximum rank of {image_count} "
                f"images with {feature_count} values each. Use at most {max_components}, or leave "
                "it unset."
            )

    def estimate_working_bytes(self, shape: tuple[int, ...]) -> float:
        """Return the bytes that decomposing pixels of `shape` needs, excluding the pixels."""
        image_count = shape[0]
        feature_count = math.prod(shape[1:])
        component_count = min(image_count, self.n_components or image_count)
        component_bytes = 4 * feature_count * (component_count + 4)
        if is_randomized((image_count, feature_count), self.n_components, self.solver):
            # Calibration refits on half of the images.
            return component_bytes + 0.5 * image_count * feature_count
        return component_bytes + 32 * min(image_count, feature_count) ** 2

    def decompose(self, rows: Array, backend: Backend) -> Decomposition:
        """Standardize the (n, d) `rows`, and fit a float32 PCA."""
        return fit_pca(
            rows,
            self.n_components,
            backend,
            standardize=True,
            dtype=backend.xp.float32,
            solver=self.solver,
            seed=self.seed,
        )

    def resolve_component_count(self, variances: np.ndarray, total_variance: float) -> int:
        """Return the number of components to keep, excluding those with zero variance.

        Raises:
            DataError: All `variances` are zero.
        """
        requested_count = count_components(variances, self.n_components, total_variance)
        component_count = min(requested_count, compute_rank(variances))
        if component_count == 0:
            raise DataError(
                "The training images are all identical (zero variance). Provide images of "
                "different parts."
            )
        return component_count


def group_by_decomposition(
    configs: Sequence[PCAConfig], rows: Array
) -> Iterator[tuple[PCAConfig, list[int]]]:
    """Yield each decomposition of `rows` to compute, with the indices of the `configs` using it."""
    # A randomized decomposition depends on its n_components, so other configs cannot reuse it.
    randomized_configs = {
        config
        for config in set(configs)
        if is_randomized(rows.shape, config.n_components, config.solver)
    }
    groups: dict[PCAConfig | None, list[int]] = {}
    for index, config in enumerate(configs):
        groups.setdefault(config if config in randomized_configs else None, []).append(index)
    for randomized_config, indices in groups.items():
        if randomized_config is not None:
            yield randomized_config, indices
            continue
        requested = {configs[index].n_components or 0 for index in indices}
        has_counts_and_fractions = len({isinstance(value, Integral) for value in requested}) > 1
        n_components = None if has_counts_and_fractions else max(requested)
        yield replace(configs[indices[0]], n_components=n_components, solver="exact"), indices
