"""The fraction of images that a detector rejects."""

import numpy as np

from gpuad.verdicts import Verdict


def compute_rejection_rate(detector, images):
    """Return the fraction of `images` whose verdict is "fail"."""
    return np.mean(detector.inspect(images, maps=False).verdicts == Verdict.FAIL)
