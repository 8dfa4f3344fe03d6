"""Labels as scikit-learn's tools pass them: 0 for normal and 1 for anomalous, or 1 and -1."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpuad.errors import UsageError
from gpuad.io.sources import ImageSource

#: The normal and the anomalous label if none were given, as in scikit-learn's outlier detectors.
DEFAULT_LABELS = 1, -1


def infer_label_pair(y: ArrayLike) -> tuple[int, int]:
    """Return the normal and the anomalous label."""
    labels = np.asarray(y)
    unique_labels = set(np.unique(labels).tolist())
    if unique_labels <= {1, -1} and labels.dtype != bool:
        return DEFAULT_LABELS
    if unique_labels <= {0, 1}:
        return 0, 1
    raise UsageError(
        f"y must be 0 for normal and 1 for anomalous, or 1 and -1; "
        f"got {sorted(unique_labels)[:4]}. Pass images of defects as defects=."
    )


def select_normal_images(source: ImageSource, y: ArrayLike) -> ImageSource:
    """Return the images whose label is the normal one."""
    if np.shape(y) != (source.count,):
        raise UsageError(
            f"y must have one label for each of {source.count} images. Pass images as defects=."
        )
    return source.select(np.flatnonzero(np.asarray(y) == infer_label_pair(y)[0]))


def build_classifier_tags() -> Any:
    """Return a classifier's tags, so that folds are stratified and each has defects to score."""
    from sklearn.utils import ClassifierTags, Tags, TargetTags

    return Tags("classifier", TargetTags(False), classifier_tags=ClassifierTags(multi_class=False))
