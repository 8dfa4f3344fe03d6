"""The `cuml` backend: cuML's routines on CuPy's device."""

from typing import Any

import cupy

from gpuad.backend.base import Array
from gpuad.backend.cuda import CupyBackend
from gpuad.backend.rapids import CumlAdapter

# Importing cuML replaces CuPy's memory pool with an unpooled allocator, which blocks on every
# temporary array.
_allocator = cupy.cuda.get_allocator()
try:
    import cuml
finally:
    cupy.cuda.set_allocator(_allocator)


def _fit_estimator(estimator_name: str, data: Array, **params: Any) -> Any:
    return getattr(cuml, estimator_name)(output_type="cupy", **params).fit(data)


class CumlBackend(CupyBackend):
    """The CuPy backend, with PCA of tall matrices and nearest neighbors delegated to cuML."""

    name = "cuml"
    cuml = CumlAdapter(_fit_estimator)

    def describe(self) -> str:
        """Return the description of the GPU and the CuPy and cuML versions."""
        return f"{super().describe()}, cuML {cuml.__version__}"
