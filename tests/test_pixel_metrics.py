"""Pixel-level metrics, and the ground-truth masks that `evaluate` reads for them."""

import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from sklearn import metrics

import gpuad
from gpuad.errors import ImageError
from gpuad.metrics.pixel import MaskRegions, PixelMetricAccumulator, count_pixels


def compute_reference_aupro(maps, masks):
    region_scores = []
    for anomaly_map, mask in zip(maps, masks, strict=True):
        labels, region_count = ndimage.label(mask, np.ones((3, 3)))
        region_scores += [anomaly_map[labels == label] for label in range(1, region_count + 1)]
    thresholds = [np.inf, *np.unique(maps)[::-1]]
    fpr = [np.mean(maps[~masks] >= threshold) for threshold in thresholds]
    overlaps = [
        np.mean([np.mean(scores >= threshold) for scores in region_scores])
        for threshold in thresholds
    ]
    return np.interp(np.linspace(0, 0.3, 30_001), fpr, overlaps).mean()


@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 1e-9), (2, 1e12)])
def test_pixel_metrics_match_brute_force(seed, scale):
    rng = np.random.default_rng(seed)
    masks = ndimage.gaussian_filter(rng.normal(size=(4, 20, 24)), (0, 2, 2)) > 0.15
    masks[0] = False
    maps = (np.maximum(rng.normal(1 + masks), 0).round(1) * scale).astype(np.float32)
    accumulator = PixelMetricAccumulator()
    for anomaly_map, mask in zip(maps, masks, strict=True):
        accumulator.add(count_pixels(anomaly_map, MaskRegions.from_mask(mask)))
    assert accumulator.compute_metrics() == pytest.approx(
        {
            "pixel_auroc": metrics.roc_auc_score(masks.ravel(), maps.ravel()),
            "pixel_ap": metrics.average_precision_score(masks.ravel(), maps.ravel()),
            "aupro": compute_reference_aupro(maps, masks),
        },
        abs=1e-4,
    )


@pytest.fixture
def board(parts_root, tmp_path):
    return shutil.copytree(parts_root / "board", tmp_path / "board")


def evaluate_board(root, **options):
    return gpuad.evaluate(root, "pca", size=24, **options).categories["board"]


def test_evaluate_computes_pixel_metrics_at_mask_resolution(board):
    evaluation = evaluate_board(board)
    test_paths = evaluation.category.test
    labels = evaluation.category.defective
    maps = gpuad.create("pca", size=24).fit(evaluation.category.train).inspect(test_paths).maps
    maps = np.ravel(
        [Image.fromarray(anomaly_map).resize((48, 48), Image.BILINEAR) for anomaly_map in maps]
    )
    mask_paths = [
        board / "ground_truth" / path.parent.name / f"{path.stem}_mask.png" for path in test_paths
    ]
    masks = [Image.open(path) if path.exists() else np.zeros((48, 48)) for path in mask_paths]
    masks = np.ravel(masks) > 0
    precision, recall, _ = metrics.precision_recall_curve(labels, evaluation.scores)
    expected = {
        "pixel_auroc": metrics.roc_auc_score(masks, maps),
        "image_ap": metrics.average_precision_score(labels, evaluation.scores),
        "image_f1": np.max(2 * precision * recall / (precision + recall + 1e-12)),
    }
    assert {name: evaluation.metrics[name] for name in expected} == pytest.approx(
        expected, abs=1e-4
    )


def test_metrics_are_independent_of_the_mask_file_format(board):
    expected = evaluate_board(board).metrics
    mask_writers = [
        lambda mask, path: Image.fromarray(mask // 255).save(path),
        lambda mask, path: Image.fromarray(mask > 0).save(path.with_suffix(".BMP")),
        lambda mask, path: Image.fromarray(mask).save(path.with_suffix(".jpg"), quality=90),
        lambda mask, path: Image.fromarray(np.dstack([0 * mask, 0 * mask, mask])).save(path),
        lambda mask, path: Image.fromarray(mask).save(path.with_stem(path.stem[:3])),
    ]
    for index, path in enumerate(sorted(board.glob("ground_truth/*/*"))):
        mask = np.array(Image.open(path))
        path.unlink()
        mask_writers[index % len(mask_writers)](mask, path)
    assert evaluate_board(board).metrics == expected


def test_all_invalid_masks_are_reported_before_fitting(board, monkeypatch):
    missing_path, corrupt_path, wrong_shape_path, *_ = sorted(board.glob("ground_truth/chip/*"))
    missing_path.unlink()
    corrupt_path.write_bytes(b"x")
    Image.new("L", (48, 20)).save(wrong_shape_path)
    assert evaluate_board(board, pixel_metrics=False).metrics["pixel_auroc"] is None
    monkeypatch.delattr(gpuad.Detector, "fit")
    with pytest.raises(
        ImageError, match=r"(?s)000_mask.png.*and has 0.*001_mask.*002_mask.*20 x 48"
    ):
        evaluate_board(board)


def test_missing_masks_skip_pixel_metrics_with_a_message(board, cli):
    shutil.rmtree(board / "ground_truth")
    status, stdout, stderr = cli("evaluate", board, "--set", "size=32")
    assert status == 0
    assert "pixel AUROC" not in stdout
    assert "no pixel metrics" in stderr
