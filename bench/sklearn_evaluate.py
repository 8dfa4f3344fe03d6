"""The baseline for `gpuad evaluate`: python sklearn_evaluate.py CATEGORY_DIRECTORY pca|ocsvm"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM


def read_image(path: Path) -> np.ndarray:
    """Return the image in grayscale, shape (86, 86)."""
    return np.asarray(Image.open(path).convert("L").resize((86, 86)))


def read_images(paths: list[Path]) -> np.ndarray:
    """Decode on all cores, and return one float32 row for each image."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        images = list(pool.map(read_image, paths))
    return np.stack(images).reshape(len(paths), -1).astype(np.float32)


def main(directory: str, method: str) -> None:
    """Print the image AUROC of `method` on the category in `directory`."""
    train_paths = sorted(Path(directory).glob("train/good/*"))
    test_paths = sorted(Path(directory).glob("test/*/*"))
    train = read_images(train_paths)
    test = read_images(test_paths)
    max_components = 50 if method == "pca" else 180
    scaler = StandardScaler()
    pca = PCA(min(max_components, len(train) - 1), whiten=True, random_state=0)
    train_embeddings = pca.fit_transform(scaler.fit_transform(train))
    test_embeddings = pca.transform(scaler.transform(test))
    if method == "pca":
        reconstructions = scaler.inverse_transform(pca.inverse_transform(test_embeddings))
        scores = ((test - reconstructions) ** 2).mean(axis=1)
    else:
        svm = OneClassSVM(gamma=0.001, nu=0.01, tol=1e-6).fit(train_embeddings)
        scores = -svm.score_samples(test_embeddings)
    is_anomalous = [path.parent.name != "good" for path in test_paths]
    print(roc_auc_score(is_anomalous, scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
