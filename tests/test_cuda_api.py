"""Our calls against the real CuPy and cuML packages, which import without a GPU."""

import inspect
import re
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from gpuad.backend import get_backend

pytestmark = pytest.mark.cuda_packages
SOURCE = "\n".join(path.read_text() for path in Path(__file__).parents[1].glob("gpuad/**/*.py"))


def list_missing_names(root, prefix):
    names = set(re.findall(rf"(?<!backend\.)\b{prefix}\.([\w.]*\w)", SOURCE))
    assert names
    return [
        n for n in names if reduce(lambda o, a: getattr(o, a, None), n.split("."), root) is None
    ]


def test_every_name_in_use_exists():
    import_module("cupyx.jit")
    namespace = import_module("gpuad.backend.cuda_rapids").CumlBackend.xp
    assert list_missing_names(namespace, "xp") == []
    assert (
        list_missing_names(import_module("cupy._core._routines_linalg"), "_routines_linalg") == []
    )
    import_module("cupyx.scipy.special")
    for package in "cupy", "cupyx", "cuml":
        assert list_missing_names(import_module(package), package) == []


def test_cumls_estimators_take_our_arguments():
    cuml = import_module("cuml")
    cuml.PCA(output_type="cupy", n_components=3, svd_solver="full")
    index = cuml.NearestNeighbors(output_type="cupy", n_neighbors=1, algorithm="brute")
    assert "return_distance" in inspect.signature(index.kneighbors).parameters
    assert all(name in cuml.PCA.__doc__ for name in ("components_", "explained_variance_"))


def test_cupy_keeps_its_pool_beside_cuml():
    code = (
        "import cupy, gpuad.backend.cuda_rapids;"
        "assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def record_launches():
    """Each kernel's name and arguments, as a backend passes them."""
    backend = get_backend("strict")
    found = {}
    backend.launch = lambda name, _, __, *arguments: found.update({name: arguments})
    backend.solve_svms(backend.asarray(np.ones((1, 2, 2))), np.array([[0.5]]), 1e-6)
    backend.select_k_center_greedy(
        *(backend.asarray(np.ones(shape, np.float32)) for shape in [(2, 2), 2]), 1
    )
    return {k: [x if np.isscalar(x) else backend.to_numpy(x) for x in v] for k, v in found.items()}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", ["solve_smo", "select_k_centers"])
def test_the_kernels_compile(name, architecture):
    """By the compiler that CuPy uses. Without a GPU, only its private names give the source."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda.compiler import _NVRTCProgram
    from cupyx.jit import _compile, _cuda_typerules, _cuda_types

    kernel = import_module("gpuad.backend.cuda")._build_kernels()[name]
    types = [
        _cuda_typerules.get_ctype_from_scalar(kernel._mode, argument)
        if np.isscalar(argument)
        else _cuda_types.CArray(argument.dtype, 1, True, True)
        for argument in record_launches()[name]
    ]
    attributes = ['extern "C"', "__global__"]
    source = _compile.transpile(kernel._func, attributes, kernel._mode, types, _cuda_types.void)
    cupy_headers = Path(import_module("cupy._core").__file__).with_name("include")
    directories = (
        cupy_headers,
        *cupy_headers.glob("cupy/_cccl/*/"),
        find_nvidia_header_directory("cudart"),
    )
    options = (
        *source.options,
        f"-arch={architecture}",
        *(f"-I{directory}" for directory in directories),
    )
    program = _NVRTCProgram('#include "cupy/carray.cuh"\n' + source.code, method="cubin")
    binary, _ = program.compile((*options, "--device-as-default-execution-space"))
    assert binary.startswith(b"\x7fELF")
    assert source.func_name.encode() in binary


def test_auto_ends_on_a_backend_that_works():
    backend = get_backend("auto")
    assert float(backend.xp.sum(backend.asarray([1.0, 2.0]))) == 3
