"""Depth maps whose unmeasured pixels hold a marker value."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuad
from gpuad.preprocessing.invalid_pixels import InvalidPixels

SIDE = 64


def create_depth_maps(count, seed, dtype=np.uint16):
    """Return a slope with sensor noise, shape (count, SIDE, SIDE, 1)."""
    noise = np.random.default_rng(seed).normal(0, 2, (count, SIDE, SIDE, 1))
    return (800 + np.arange(SIDE)[:, None] + noise).astype(dtype)


def add_dropouts(images, marker, seed=0):
    rng = np.random.default_rng(seed)
    images = np.where(rng.random(images.shape) < 0.01, images.dtype.type(marker), images)
    for image in images:
        y, x = rng.integers(4, SIDE - 8, 2)
        image[y : y + 4, x : x + 4] = marker
    return images


@pytest.mark.parametrize(
    ("dtype", "marker"), [("uint16", 65535), ("uint16", 0), ("float32", np.nan), ("int16", -32768)]
)
def test_dropouts_neither_fail_a_part_nor_hide_a_defect(dtype, marker, tmp_path, caplog):
    train = add_dropouts(create_depth_maps(20, 0, dtype), marker)
    gpuad.create("pca", size=32).fit(train).save(tmp_path / "part.gpuad")
    assert "invalid pixels" in caplog.text
    detector = gpuad.load(tmp_path / "part.gpuad")
    complete = create_depth_maps(6, 1, dtype)
    complete[4, 20:30, 20:30] += 30
    frames = add_dropouts(complete, marker, seed=1)
    frames[5, :, : SIDE // 2] = marker
    result = detector.inspect(frames)
    assert_allclose(result.scores[:5], detector.anomaly_score(complete[:5]), rtol=0.15)
    assert result.scores[4:].min() > 3 * result.scores[:4].max()


def test_holes_of_the_part_are_not_filled():
    images = create_depth_maps(4, 0)
    images[:, 30:34, 30:34] = 65535
    replaced = InvalidPixels.fit(list(images)).replace_in_image(images[0])
    assert_array_equal(replaced, np.where(images[0] == 65535, 0, images[0]))


def test_outline_against_an_invalid_background_is_kept():
    [image] = create_depth_maps(1, 0)
    image[:, :20] = 65535
    replaced = InvalidPixels((65535.0,)).replace_in_image(image)
    assert_array_equal(replaced, np.where(image == 65535, 0, image))


def test_saturation_masking_and_one_faulty_image_are_not_markers():
    saturated = np.random.default_rng(0).integers(0, 256, (4, SIDE, SIDE, 1), np.uint16) * 257
    masked = create_depth_maps(4, 0)
    masked[:, :20] = 0
    faulty = create_depth_maps(4, 0, np.float32)
    faulty[0, 0, 0] = np.nan
    for images in saturated, masked, faulty:
        assert InvalidPixels.fit(list(images)) is None


@pytest.mark.parametrize(("dtype", "marker"), [("uint16", 65535), ("float32", np.nan)])
def test_export_replaces_invalid_pixels(dtype, marker, tmp_path):
    frames = add_dropouts(create_depth_maps(24, 0, dtype), marker)
    detector = gpuad.create("pca", size=32).fit(frames[:20])
    gpuad.export(detector, tmp_path / "part.onnx", frames[20:])
    session = onnxruntime.InferenceSession(tmp_path / "part.onnx")
    scores = [session.run(["score"], {"image": frame})[0] for frame in frames[20:]]
    assert_allclose(scores, detector.anomaly_score(frames[20:]), rtol=0.02)
