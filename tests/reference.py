"""Reference implementations of the detectors in float64 scikit-learn, independent of gpuad."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM


def flatten_images(images):
    """Convert `images` (n, ...) to float64 rows (n, d)."""
    return images.reshape(len(images), -1).astype(np.float64)


def reconstruct_images(train_images, test_images, n_components):
    """Reconstruct `test_images` with a PCA fitted on the standardized `train_images`."""
    scaler = StandardScaler().fit(flatten_images(train_images))
    pca = PCA(n_components, svd_solver="full").fit(scaler.transform(flatten_images(train_images)))
    embeddings = pca.transform(scaler.transform(flatten_images(test_images)))
    return scaler.inverse_transform(pca.inverse_transform(embeddings)).reshape(test_images.shape)


def compute_pca_scores(train_images, test_images, n_components):
    """Return the mean squared reconstruction error of each test image."""
    residuals = test_images - reconstruct_images(train_images, test_images, n_components)
    return flatten_images(residuals**2).mean(axis=1)


def compute_embeddings(train_images, test_images, pca):
    """Fit `pca` on the standardized `train_images`, and return the train and test embeddings."""
    scaler = StandardScaler().fit(flatten_images(train_images))
    train_rows = scaler.transform(flatten_images(train_images))
    test_rows = scaler.transform(flatten_images(test_images))
    pca.fit(train_rows)
    return pca.transform(train_rows), pca.transform(test_rows)


def compute_svm_scores(train_embeddings, test_embeddings, gamma, nu):
    """Return the negative log density of `test_embeddings` under an RBF One-Class SVM."""
    svm = OneClassSVM(gamma=gamma, nu=nu, tol=1e-9).fit(train_embeddings)
    exponents = -gamma * cdist(test_embeddings, svm.support_vectors_, "sqeuclidean")
    return -logsumexp(exponents, b=svm.dual_coef_ / svm.dual_coef_.sum(), axis=1)


def compute_ocsvm_scores(
    train_images, test_images, n_components, whiten=True, gamma=0.001, nu=0.01
):
    """Return the scores of the `ocsvm` method: PCA, then a One-Class SVM."""
    pca = PCA(n_components, whiten=whiten, svd_solver="full")
    train_embeddings, test_embeddings = compute_embeddings(train_images, test_images, pca)
    return compute_svm_scores(train_embeddings, test_embeddings, gamma, nu)
