"""PCA, KernelPCA and OneClassSVM for 2-D arrays, with scikit-learn's API and sign conventions.

Results and fitted attributes are on the input's device: NumPy for host input, CuPy for CuPy input.
"""

from gpuad.estimators.kernel_pca import KernelPCA
from gpuad.estimators.pca import PCA
from gpuad.estimators.svm import OneClassSVM

__all__ = ["PCA", "KernelPCA", "OneClassSVM"]
