"""Image AUROC with the defaults on solar cells and a texture. Needs `pip install elpv-dataset`.

ELPV (Buerhop-Lutz et al., 2018; Deitsch et al., 2019 and 2021; CC BY-NC-SA 4.0) holds solar cells.
Cells with an annotated defect probability of 0 count as normal, and those with 1 as anomalous.
"""

import numpy as np
from elpv_dataset.utils import load_dataset
from scipy import ndimage

import gpuad
from gpuad.metrics.image import compute_auroc
from gpuad.reporting.tables import format_fraction, format_table

_METHODS = "pca", "patch-pca", "dino"
_TRAIN_COUNT = 200
# Of each class.
_TEST_COUNT = 100
_NORMAL_COUNT = _TRAIN_COUNT + _TEST_COUNT


def load_solar_cells(cell_type: str) -> tuple[np.ndarray, np.ndarray]:
    """Return ELPV's normal and anomalous images of `cell_type`, which is "mono" or "poly"."""
    images, defect_probabilities, cell_types = load_dataset()
    rng = np.random.default_rng(0)
    is_selected = cell_types == cell_type
    normal_images = rng.permutation(images[is_selected & (defect_probabilities == 0)])
    anomalous_images = rng.permutation(images[is_selected & (defect_probabilities == 1)])
    return normal_images[:_NORMAL_COUNT], anomalous_images[:_TEST_COUNT]


def generate_woven_textures() -> tuple[np.ndarray, np.ndarray]:
    """Return normal and anomalous images. An anomaly is a darkened, blurred or shifted disk."""
    rng = np.random.default_rng(0)
    y, x = np.indices((256, 256))

    def sample_smooth_noise(sigma: float) -> np.ndarray:
        return ndimage.gaussian_filter(rng.normal(size=x.shape), sigma)

    images = []
    for index in range(_NORMAL_COUNT + _TEST_COUNT):
        warped_y = y + 20 * sample_smooth_noise(8) + rng.uniform(0, 12)
        warped_x = x + 20 * sample_smooth_noise(8) + rng.uniform(0, 12)
        image = 120 + 45 * np.sin(warped_y * 0.52) * np.sin(warped_x * 0.52)
        image += 40 * sample_smooth_noise(1) + rng.normal(0, 5)
        if index >= _NORMAL_COUNT:
            center_y = rng.uniform(20, 236)
            center_x = rng.uniform(20, 236)
            radius = rng.uniform(5, 12)
            mask = np.hypot(y - center_y, x - center_x) < radius
            anomalies = [image - 20, ndimage.gaussian_filter(image, 2), np.roll(image, 4, axis=1)]
            image = np.where(mask, anomalies[index % len(anomalies)], image)
        images.append(image.clip(0, 255).astype(np.uint8))
    return np.stack(images[:_NORMAL_COUNT]), np.stack(images[_NORMAL_COUNT:])


def main() -> None:
    """Print a table with a row for each data set, and a column for each method."""
    datasets = {
        "ELPV mono": load_solar_cells("mono"),
        "ELPV poly": load_solar_cells("poly"),
        "weave": generate_woven_textures(),
    }
    is_anomalous = np.arange(2 * _TEST_COUNT) >= _TEST_COUNT
    rows = []
    for name, (normal_images, anomalous_images) in datasets.items():
        train = normal_images[:_TRAIN_COUNT]
        test = np.concatenate([normal_images[_TRAIN_COUNT:], anomalous_images])
        row = [name]
        for method in _METHODS:
            detector = gpuad.create(method, false_alarm_rate=None).fit(train)
            row.append(format_fraction(compute_auroc(is_anomalous, detector.anomaly_score(test))))
        rows.append(row)
    print(format_table(["data", *_METHODS], rows))


if __name__ == "__main__":
    main()
