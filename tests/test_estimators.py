"""The public estimators, compared with scikit-learn's."""

import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition, svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuad import PCA, KernelPCA, OneClassSVM
from gpuad.backend import get_array_backend_name, get_backend, to_numpy
from gpuad.backend.cpu import fallbacks

RNG = np.random.default_rng(0)
TALL_DATA = RNG.normal(1, 1, (60, 6)) * np.arange(1, 7)
WIDE_DATA = RNG.normal(1, 1, (12, 40))


def get_expected_failed_checks(estimator):
    if not isinstance(estimator, OneClassSVM):
        return {}
    reason = "gamma='scale' ignores sample_weight; scikit-learn's OneClassSVM also fails this check"
    return {"check_sample_weight_equivalence_on_dense_data": reason}


@parametrize_with_checks(
    [PCA(), PCA(1, whiten=True), KernelPCA(kernel="rbf"), OneClassSVM()],
    expected_failed_checks=get_expected_failed_checks,
)
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("data", [TALL_DATA, WIDE_DATA], ids=["tall", "wide"])
@pytest.mark.parametrize("whiten", [False, True])
def test_pca_matches_sklearn_values_and_signs(backend, data, whiten):
    estimator = PCA(4, whiten=whiten, backend=backend.name).fit(data)
    reference = decomposition.PCA(4, whiten=whiten, svd_solver="full").fit(data)
    for name in "components_", "mean_", "explained_variance_ratio_", "singular_values_":
        assert_allclose(getattr(estimator, name), getattr(reference, name), atol=1e-8)
    embeddings = reference.transform(data + 1)
    assert_allclose(estimator.transform(data + 1), embeddings, atol=1e-8)
    assert_allclose(estimator.transform(data[:1] + 1), embeddings[:1], atol=1e-8)
    assert_allclose(
        estimator.inverse_transform(embeddings), reference.inverse_transform(embeddings), atol=1e-8
    )


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
@pytest.mark.parametrize("data", [TALL_DATA, WIDE_DATA], ids=["tall", "wide"])
def test_kernel_pca_matches_sklearn_values_and_signs(backend, kernel, data):
    estimator = KernelPCA(3, kernel=kernel, backend=backend.name)
    reference = decomposition.KernelPCA(3, kernel=kernel, eigen_solver="dense")
    assert_allclose(estimator.fit_transform(data), reference.fit_transform(data), atol=1e-7)
    assert_allclose(estimator.transform(data + 0.2), reference.transform(data + 0.2), atol=1e-7)
    assert_allclose(estimator.eigenvectors_, reference.eigenvectors_, atol=1e-7)


def test_pipeline_matches_sklearn(backend):
    estimator = make_pipeline(
        StandardScaler(), PCA(3, backend=backend.name), OneClassSVM(nu=0.2, backend=backend.name)
    )
    reference = make_pipeline(
        StandardScaler(), decomposition.PCA(3), svm.OneClassSVM(nu=0.2, tol=1e-9)
    ).fit(TALL_DATA)
    queries = TALL_DATA * 1.2
    assert_allclose(
        estimator.fit(TALL_DATA).decision_function(queries),
        reference.decision_function(queries),
        atol=1e-4,
    )
    assert (estimator.predict(queries) == reference.predict(queries)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_device_input_stays_on_the_device(device, dtype):
    host_data = (TALL_DATA * 10).astype(dtype)
    data = get_backend(device).asarray(host_data)

    def compute_outputs(X, backend_name):
        pca = PCA(3, backend=backend_name)
        detector = OneClassSVM(backend=backend_name).fit(X)
        embeddings = pca.fit_transform(X)
        return [
            embeddings,
            pca.components_,
            pca.inverse_transform(embeddings),
            KernelPCA(2, backend=backend_name).fit(X).transform(X),
            detector.decision_function(X),
            detector.predict(X * 2),
        ]

    device_outputs = compute_outputs(data, "auto")
    host_outputs = compute_outputs(host_data, "cpu")
    for result, expected in zip(device_outputs, host_outputs, strict=True):
        assert get_array_backend_name(result) == get_array_backend_name(data) != "cpu"
        assert_allclose(to_numpy(result), expected, atol=1e-3)


def test_invalid_device_input_raises(device):
    upload = get_backend(device).asarray
    with pytest.raises(ValueError, match="NaN"):
        PCA(backend=device).fit(upload(TALL_DATA * np.nan))
    with pytest.raises(ValueError, match="features"):
        PCA(backend=device).fit(upload(TALL_DATA)).transform(upload(WIDE_DATA))


def test_pandas_output_preserves_the_index():
    frame = pd.DataFrame(TALL_DATA, index=range(100, 160), columns=list("abcdef"))
    embeddings = PCA(2).set_output(transform="pandas").fit_transform(frame)
    assert list(embeddings.columns) == ["pca0", "pca1"]
    assert embeddings.index[0] == 100


@pytest.mark.parametrize(("n_components", "gamma"), [(3, 0.1), (40, 0.1), (3, 1e4), (40, 1e4)])
def test_truncated_kernel_pca_matches_the_leading_eigenvalues(n_components, gamma):
    points = np.random.default_rng(0).normal(size=(500, 6))
    full_model = KernelPCA(kernel="rbf", gamma=gamma).fit(points)
    truncated_model = KernelPCA(n_components, kernel="rbf", gamma=gamma).fit(points)
    assert_allclose(truncated_model.eigenvalues_, full_model.eigenvalues_[:n_components], rtol=1e-9)


@pytest.mark.parametrize("solver", ["full", "arpack", "covariance_eigh", "randomized"])
@pytest.mark.parametrize(
    ("data", "whiten"), [(TALL_DATA, False), (TALL_DATA, True), (WIDE_DATA, False)]
)
def test_pca_log_likelihood_matches_sklearn(backend, solver, data, whiten):
    random_state = np.random.RandomState(0)
    estimator = PCA(
        3, whiten=whiten, svd_solver=solver, random_state=random_state, backend=backend.name
    )
    estimator.fit(data)
    reference = decomposition.PCA(3, whiten=whiten, svd_solver="full").fit(data)
    assert estimator.noise_variance_ == pytest.approx(reference.noise_variance_)
    assert_allclose(estimator.score_samples(data + 1), reference.score_samples(data + 1), rtol=1e-6)
    assert estimator.score(data) == pytest.approx(reference.score(data))
    assert_allclose(estimator.get_covariance(), reference.get_covariance(), atol=1e-6)
    assert_allclose(estimator.get_precision(), reference.get_precision(), atol=1e-6)


@pytest.mark.parametrize("kernel", ["rbf", "sigmoid", "poly"])
def test_kernel_pca_inverse_transform_matches_sklearn(backend, kernel):
    params = {"kernel": kernel, "gamma": 0.002, "alpha": 0.1, "fit_inverse_transform": True}
    estimator = KernelPCA(3, **params, backend=backend.name).fit(TALL_DATA)
    reference = decomposition.KernelPCA(3, **params, eigen_solver="dense").fit(TALL_DATA)
    embeddings = reference.transform(TALL_DATA + 1)
    assert_allclose(estimator.transform(TALL_DATA + 1), embeddings, atol=1e-7)
    assert_allclose(
        estimator.inverse_transform(embeddings), reference.inverse_transform(embeddings), atol=1e-6
    )


@pytest.mark.parametrize("kernel", ["linear", "rbf", "sigmoid", "precomputed"])
@pytest.mark.parametrize("weights", [None, np.arange(60) % 4 * 0.7], ids=["unweighted", "weighted"])
def test_svm_matches_sklearn_for_each_kernel_and_sample_weight(backend, kernel, weights):
    train = TALL_DATA
    queries = TALL_DATA[:20] * 1.2
    params = {"kernel": kernel, "gamma": 0.001, "nu": 0.3, "tol": 1e-8}
    reference_kernel = "linear" if kernel == "precomputed" else kernel
    reference = svm.OneClassSVM(**params | {"kernel": reference_kernel})
    expected = reference.fit(train, sample_weight=weights).decision_function(queries)
    if kernel == "precomputed":
        queries = queries @ train.T
        train = train @ train.T
    estimator = OneClassSVM(**params, backend=backend.name).fit(train, sample_weight=weights)
    assert_allclose(
        estimator.decision_function(queries), expected, atol=1e-3 * np.abs(expected).max()
    )
    assert estimator.dual_coef_.sum() == pytest.approx(reference.dual_coef_.sum())
    assert estimator.n_support_.tolist() == [len(estimator.support_)]
    if kernel == "linear":
        assert_allclose(estimator.coef_, reference.coef_, atol=1e-2)
    assert hasattr(estimator, "coef_") == (kernel == "linear")


def test_kernel_pca_with_a_precomputed_kernel(backend):
    estimator = KernelPCA(2, kernel="precomputed", backend=backend.name).fit(
        TALL_DATA @ TALL_DATA.T
    )
    expected = decomposition.KernelPCA(2).fit(TALL_DATA).transform(TALL_DATA[:5] + 1)
    assert_allclose(estimator.transform((TALL_DATA[:5] + 1) @ TALL_DATA.T), expected, atol=1e-7)
    with pytest.raises(ValueError, match="symmetric"):
        KernelPCA(kernel="precomputed").fit(TALL_DATA[:6])


def fit_reference_dual_coef(data, sample_weight=None, **params):
    """Return the dense dual coefficients of scikit-learn's public OneClassSVM."""
    reference = svm.OneClassSVM(**params).fit(data, sample_weight=sample_weight)
    dual_coef = np.zeros(len(data))
    dual_coef[reference.support_] = reference.dual_coef_[0]
    return dual_coef


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid", "precomputed"])
@pytest.mark.parametrize("bounds", [None, np.linspace(0.5, 1.5, 60)], ids=["unit", "weighted"])
def test_private_libsvm_call_matches_the_public_estimator(kernel, bounds):
    data = TALL_DATA @ TALL_DATA.T if kernel == "precomputed" else TALL_DATA
    params = {"kernel": kernel, "gamma": 0.01, "degree": 2, "coef0": 0.5, "nu": 0.3, "tol": 1e-6}
    expected = fit_reference_dual_coef(data, bounds, **params)
    assert_allclose(fallbacks.solve_libsvm(data, bounds=bounds, **params), expected, atol=1e-12)


def test_libsvm_path_matches_separate_fits():
    kernel_matrix = rbf_kernel(TALL_DATA, gamma=0.05)
    nu_values = np.array([0.01, 0.8, 0.1, 0.01])
    expected = [
        fit_reference_dual_coef(kernel_matrix, kernel="precomputed", nu=nu, tol=1e-9)
        for nu in nu_values
    ]
    assert expected[2].max() < 1  # so the solution for nu=0.01 is a scaled copy of this one
    dual_coef = fallbacks.solve_libsvm_path(kernel_matrix, nu_values, 1e-9)
    assert_allclose(dual_coef, expected, atol=1e-6)


@pytest.mark.parametrize("estimator", [PCA(), KernelPCA(fit_inverse_transform=True), OneClassSVM()])
def test_docstrings_cover_every_parameter_attribute_and_method(estimator):
    estimator_class = type(estimator)
    for name in vars(estimator.fit(TALL_DATA)):
        if not name.startswith("_"):
            assert f"\n    {name} (" in inspect.getdoc(estimator_class), name
    for name, method in inspect.getmembers(estimator_class, inspect.isfunction):
        if not name.startswith("_"):
            assert method.__doc__, name
