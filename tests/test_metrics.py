"""Image-level metrics, compared with scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from gpuad.metrics.image import compute_auroc


@pytest.mark.parametrize("seed", range(20))
def test_batched_auroc_matches_sklearn_with_ties(seed):
    rng = np.random.default_rng(seed)
    is_anomalous = np.array([True, False, *(rng.random(rng.integers(0, 40)) < 0.4)])
    scores = rng.integers(0, rng.integers(1, 30), (5, len(is_anomalous))).astype(float)
    assert_allclose(
        compute_auroc(is_anomalous, scores), [roc_auc_score(is_anomalous, row) for row in scores]
    )
