"""The PCA solvers, compared with scikit-learn's full SVD."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from gpuad.numerics.pca import MAX_EXACT_SIZE, fit_pca, is_randomized
from gpuad.numerics.spectrum import whiten_embeddings


def create_data_with_decaying_spectrum(sample_count, feature_count):
    """Return noisy data with mean 50, whose singular values decay geometrically."""
    rng = np.random.default_rng(0)
    rank = min(sample_count, feature_count)
    embeddings = rng.normal(size=(sample_count, rank)) * 0.8 ** np.arange(rank)
    components = rng.normal(size=(rank, feature_count))
    noise = 0.01 * rng.normal(size=(sample_count, feature_count))
    return embeddings @ components + noise + 50


@pytest.mark.parametrize("shape", [(20, 900), (3000, 12), (25, 25)], ids=str)
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(
    ("n_components", "solver"), [(5, "exact"), (0.9, "auto"), (5, "randomized")]
)
def test_every_solver_matches_full_svd(backend, shape, standardize, n_components, solver):
    backend.block_bytes = 1 << 12  # forces several chunks
    data = create_data_with_decaying_spectrum(*shape)
    scaler = StandardScaler(with_std=standardize).fit(data)
    expected_pca = PCA(n_components, svd_solver="full", whiten=True).fit(scaler.transform(data))
    expected_embeddings = expected_pca.transform(scaler.transform(data))

    decomposition = fit_pca(
        data,
        n_components,
        backend,
        dtype=backend.xp.float64,
        standardize=standardize,
        solver=solver,
    )
    subspace = decomposition.subspace
    embeddings = subspace.project(data, backend)
    training_embeddings = decomposition.get_training_embeddings(data, backend)
    whitened_embeddings = whiten_embeddings(embeddings, subspace.variances, backend)

    to_numpy = backend.to_numpy
    assert_allclose(to_numpy(subspace.variances), expected_pca.explained_variance_, rtol=1e-7)
    assert_allclose(to_numpy(training_embeddings), to_numpy(embeddings), atol=1e-7)
    assert_allclose(abs(to_numpy(whitened_embeddings)), abs(expected_embeddings), atol=1e-5)
    assert_allclose(
        to_numpy(subspace.reconstruct(embeddings)),
        scaler.inverse_transform(expected_pca.inverse_transform(expected_embeddings)),
        atol=1e-5,
    )


@pytest.mark.parametrize("seed", range(12))
def test_rank_is_exact_with_duplicate_rows_and_constant_columns(backend, seed):
    rng = np.random.default_rng(seed)
    unique_row_count = rng.integers(2, 15)
    feature_count = rng.choice([20, 700])
    data = rng.uniform(0, 255, (unique_row_count, feature_count)).astype(np.float32)
    data[:, :3] = np.float32(0.1)
    data = np.repeat(data, rng.integers(2, 5, unique_row_count), axis=0)

    subspace = fit_pca(data, None, backend, dtype=backend.xp.float32, standardize=True).subspace
    embeddings = subspace.project(data, backend)
    whitened_embeddings = whiten_embeddings(embeddings, subspace.variances, backend)
    assert np.count_nonzero(backend.to_numpy(subspace.variances)) == unique_row_count - 1
    assert (backend.to_numpy(subspace.scaling.scale)[:3] == 1).all()
    assert abs(backend.to_numpy(whitened_embeddings)).max() < np.sqrt(len(data))
    assert_allclose(backend.to_numpy(subspace.reconstruct(embeddings)), data, atol=0.01)


def test_variances_are_accurate_when_feature_scales_differ_widely(backend):
    data = (np.random.default_rng(0).normal(size=(500, 3)) * [1e4, 1, 1e-2]).astype(np.float32)
    subspace = fit_pca(data, None, backend, dtype=backend.xp.float32).subspace
    expected_variances = PCA(svd_solver="full").fit(data.astype(float)).explained_variance_
    assert_allclose(backend.to_numpy(subspace.variances), expected_variances, rtol=1e-3)


def test_auto_solver_is_randomized_only_above_max_exact_size():
    assert not is_randomized((MAX_EXACT_SIZE, 10**5), 50, "auto")
    assert is_randomized((MAX_EXACT_SIZE + 1, 10**5), 50, "auto")
    assert not is_randomized((MAX_EXACT_SIZE + 1, 10**5), 50, "exact")
    assert not is_randomized((MAX_EXACT_SIZE + 1, 10**5), 0.9, "auto")
