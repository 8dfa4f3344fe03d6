"""The operations that can be delegated to cuML: PCA of tall matrices and nearest neighbors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CumlAdapter:
    """An adapter for cuML's estimators. The callers in `gpuad.numerics` validate its results.

    Attributes:
        fit: `fit(estimator_name, data, **params)` returns that cuML estimator, fitted to `data`.
    """

    fit: Callable[..., Any]

    def fit_pca(self, centered_data: Any, n_components: int) -> tuple[Any, Any]:
        """Fit PCA to `centered_data` (n, d), which may be overwritten.

        Returns:
            The largest variances (n_components,) and their components (n_components, d).
        """
        # cuML's whitening stays disabled because its scale depends on the batch size.
        pca = self.fit("PCA", centered_data, n_components=n_components, svd_solver="full")
        return pca.explained_variance_, pca.components_

    def find_nearest_indices(self, queries: Any, memory_bank: Any) -> Any:
        """Return the index of the nearest row of `memory_bank` for each float32 query."""
        estimator = self.fit("NearestNeighbors", memory_bank, n_neighbors=1, algorithm="brute")
        return estimator.kneighbors(queries, return_distance=False)[:, 0]
