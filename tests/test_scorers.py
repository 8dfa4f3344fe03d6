"""The shared scorers, compared with scikit-learn, SciPy and brute-force references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.covariance import OAS
from sklearn.decomposition import PCA
from sklearn.neighbors import KernelDensity

from gpuad.backend import get_backend
from gpuad.detectors.patches import SCORER, create_scorer
from gpuad.numerics.coreset import select_coreset_indices
from gpuad.numerics.gaussians import Moments, compute_positional_variance_ratio
from gpuad.scorers import sampling

CPU_BACKEND = get_backend("cpu")


def generate_features(image_count, seed, channel_count=6, grid_shape=(3, 2), position_scale=0.0):
    """Sample correlated Gaussian features. `position_scale` scales each position's own mean."""
    distribution_rng = np.random.default_rng(99)
    mixing_matrix = distribution_rng.normal(size=(channel_count, channel_count))
    position_means = distribution_rng.normal(size=(*grid_shape, channel_count))
    noise = np.random.default_rng(seed).normal(size=(image_count, *grid_shape, channel_count))
    return (noise @ mixing_matrix + position_scale * position_means + 50).astype(np.float32)


def flatten_patches(features):
    return features.reshape(-1, features.shape[-1]).astype(float)


def fit_and_score(backend, train, test, scorer_name, chunk_count=1, **params):
    chunks = [backend.asarray(chunk) for chunk in np.array_split(train, chunk_count)]
    fitted_scorer = create_scorer(scorer_name, **params).fit(chunks, backend).fitted_scorer
    return backend.to_numpy(fitted_scorer.compute_patch_scores(backend.asarray(test), backend))


@pytest.mark.parametrize(("image_count", "channel_count", "rtol"), [(200, 6, 2e-3), (8, 80, 0.03)])
def test_gaussian_scorer_matches_sklearn_oas(backend, image_count, channel_count, rtol):
    train = generate_features(image_count, 0, channel_count)
    test = generate_features(5, 1, channel_count)
    expected = np.sqrt(OAS().fit(flatten_patches(train)).mahalanobis(flatten_patches(test)))
    actual = fit_and_score(backend, train, test, "gaussian", chunk_count=2)
    assert_allclose(actual.ravel(), expected, rtol=rtol)


def test_positional_scorer_fits_one_gaussian_per_position(backend):
    train = generate_features(4000, 0, channel_count=20, position_scale=5)
    test = generate_features(4, 1, channel_count=20, position_scale=5)
    train[:, 0, 0] *= 2
    actual = fit_and_score(backend, train, test, "position", chunk_count=3, shrinkage=0.2)
    pooled_covariance = OAS().fit(flatten_patches(train - train.mean(axis=0))).covariance_
    for position in np.ndindex(3, 2):
        mean = train[:, *position].mean(axis=0)
        scatter = np.cov(train[:, *position].T) * 3999
        covariance = (scatter + 10 * pooled_covariance) / 4009 + 0.2 * pooled_covariance
        expected = cdist(test[:, *position], [mean], "mahalanobis", VI=np.linalg.inv(covariance))
        assert_allclose(actual[:, *position], expected[:, 0], rtol=5e-3)


def test_residual_scorer_matches_pca_reconstruction_error(backend):
    train = generate_features(50, 0)
    test = generate_features(5, 1)
    pca = PCA(3).fit(flatten_patches(train))
    test_vectors = flatten_patches(test)
    reconstruction = pca.inverse_transform(pca.transform(test_vectors))
    expected = np.linalg.norm(test_vectors - reconstruction, axis=1)
    actual = fit_and_score(backend, train, test, "residual", chunk_count=3, n_components=3)
    assert_allclose(actual.ravel(), expected, rtol=1e-3)


def test_nearest_neighbor_scorer_matches_brute_force(backend):
    train = generate_features(50, 0)
    test = generate_features(120, 1)
    backend.block_bytes = 1 << 16
    expected = cdist(flatten_patches(test), flatten_patches(train)).min(axis=1)
    actual = fit_and_score(backend, train, test, "neighbours", chunk_count=2, whiten=False)
    assert_allclose(actual.ravel(), expected, rtol=1e-3)


def test_density_scorer_matches_sklearn_kernel_density(backend):
    train = generate_features(50, 0)
    test = generate_features(120, 1)
    backend.block_bytes = 1 << 16
    distances = fit_and_score(
        backend, train, test, "density", chunk_count=2, whiten=False, bandwidth=0.7
    )
    # The log density of a single 6-dimensional kernel with variance 0.49, at those distances.
    log_density = -(distances.ravel() ** 2) / (2 * 0.49) - 3 * np.log(2 * np.pi * 0.49)
    reference = KernelDensity(bandwidth=0.7).fit(flatten_patches(train))
    assert_allclose(log_density, reference.score_samples(flatten_patches(test)), rtol=1e-3)


@pytest.mark.parametrize("vector_count", [1, 128, 1000])
def test_cluster_moments_match_per_cluster_loop(backend, vector_count):
    vectors = flatten_patches(generate_features(200, 0)).astype(np.float32)[:vector_count]
    centers = np.concatenate([flatten_patches(generate_features(1, 1)), np.full((2, 6), 1e3)])
    centers = centers[[0, 6, 1, 2, 3, 7]]  # the second and the last cluster stay empty
    moments = Moments(backend.asarray(centers.astype(np.float32)), backend)
    moments.add_to_nearest(backend.asarray(vectors))
    labels = cdist(vectors, centers).argmin(axis=1)
    counts = backend.to_numpy(moments.counts)
    sums = backend.to_numpy(moments.sums)
    products = backend.to_numpy(moments.products)
    for label, center in enumerate(centers):
        deviations = vectors[labels == label] - center
        assert counts[label] == len(deviations)
        assert_allclose(sums[label], deviations.sum(axis=0), atol=1e-2)
        assert_allclose(products[label], deviations.T @ deviations, atol=1e-2)


def test_mixture_scorer_detects_samples_between_two_modes(backend):
    train = generate_features(300, 0)
    train[::2] += 40
    anomalous = generate_features(5, 1) + 20
    normal = np.concatenate([anomalous - 20, anomalous + 20])
    normal_scores = fit_and_score(backend, train, normal, "mixture")
    anomalous_scores = fit_and_score(backend, train, anomalous, "mixture")
    assert anomalous_scores.min() > 2 * normal_scores.max()


@pytest.mark.parametrize("seed", range(3))
def test_coreset_radius_is_close_to_sequential_k_center_greedy(backend, seed):
    vectors = np.random.default_rng(seed).standard_t(4, (3000, 8)).astype(np.float32)
    indices = backend.to_numpy(select_coreset_indices(backend.asarray(vectors), 300, backend))
    min_distances = np.full(len(vectors), np.inf)
    for _ in range(300):
        farthest_vector = vectors[min_distances.argmax()]
        min_distances = np.minimum(min_distances, np.linalg.norm(vectors - farthest_vector, axis=1))
    assert len(set(indices)) == 300
    assert cdist(vectors, vectors[indices]).min(axis=1).max() < 1.15 * min_distances.max()


@pytest.mark.parametrize("scorer_name", ["neighbours", "density"])
def test_bank_size_limits_memory_bank(scorer_name):
    chunks = (generate_features(40, seed) for seed in range(5))
    fit_result = create_scorer(scorer_name, bank_size=50).fit(chunks, CPU_BACKEND)
    assert fit_result.fitted_scorer.memory_bank.shape == (50, 6)


@pytest.mark.parametrize("scorer_name", ["position", "neighbours", "density"])
def test_out_of_fold_scores_match_refit(backend, scorer_name, monkeypatch):
    monkeypatch.setattr(sampling, "_SMALL_SAMPLE_VECTOR_COUNT", 0)
    train = generate_features(40, 0, channel_count=10, grid_shape=(8, 8), position_scale=3)
    params = {"whiten": False, "bandwidth": 1.0}
    device_train = backend.asarray(train)
    fit_result = create_scorer(scorer_name, **params).fit([device_train], backend)
    fold_indices = slice(7, None, 10) if scorer_name == "neighbours" else 7
    refit_train = np.delete(train, fold_indices, 0)
    refit_scores = fit_and_score(backend, refit_train, train[7:8], scorer_name, **params)

    out_of_fold_scores = fit_result.score_out_of_fold(device_train[7:8, ...], 7, False)
    assert_allclose(backend.to_numpy(out_of_fold_scores), refit_scores, rtol=0.05)
    in_sample_scores = fit_result.fitted_scorer.compute_patch_scores(
        device_train[7:8, ...], backend
    )
    assert np.mean(backend.to_numpy(in_sample_scores) / refit_scores) < 0.9


@pytest.mark.parametrize(("position_scale", "expected_name"), [(0, "mixture"), (9, "position")])
def test_auto_scorer_selects_by_alignment(position_scale, expected_name):
    features = generate_features(20, 0, grid_shape=(8, 8), position_scale=position_scale)
    assert create_scorer("auto").fit([features], CPU_BACKEND).fitted_scorer.name == expected_name


def test_positional_variance_ratio_is_near_zero_for_two_unaligned_images():
    features = generate_features(2, 0, grid_shape=(30, 30)).reshape(2, -1, 6)
    assert compute_positional_variance_ratio(features, CPU_BACKEND) < 0.05


@pytest.mark.parametrize("scorer_name", SCORER.choices)
def test_scorer_detects_deviation_from_constant_features(backend, scorer_name):
    train = np.ones((5, 2, 2, 4), np.float32)
    test = np.stack([train[0], train[0] + 1])
    normal_scores, anomalous_scores = fit_and_score(backend, train, test, scorer_name)
    assert normal_scores.max() < 1e-3 < anomalous_scores.min() < np.inf
