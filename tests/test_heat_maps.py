"""The overlay of heat maps, and the contrast of high-depth images."""

import base64
import io
import re
from functools import partial

import numpy as np
import pytest
from PIL import Image

import gpuad
from gpuad.reporting import gallery
from gpuad.reporting.contrast import stretch_contrast
from gpuad.reporting.heat_maps import overlay_heat_map, to_rgb_image

ENCODERS = {
    "centikelvin": lambda levels: (29500 + levels).astype(np.uint16),
    "celsius": lambda levels: (20 + levels / 50).astype(np.float32),
    "meters": lambda levels: (1.2 + levels / 1e5).astype(np.float32),
    "below zero": lambda levels: (-30 + levels / 50).astype(np.float32),
}


def encode_depth_with_dropouts(levels, marker, dtype):
    """Return depths near 800, of which a random 3% are `marker`."""
    is_dropout = np.random.default_rng(1).random(levels.shape) < 0.03
    return np.where(is_dropout, marker, 800 + levels / 5).astype(dtype)


ENCODERS["65535 dropouts"] = partial(encode_depth_with_dropouts, marker=65535, dtype=np.uint16)
ENCODERS["NaN dropouts"] = partial(encode_depth_with_dropouts, marker=np.nan, dtype=np.float32)


def create_gradients(image_count):
    """Return noisy horizontal gradients from 0 to 200, shape (image_count, 32, 32)."""
    noise = np.random.default_rng(0).uniform(0, 14, (image_count, 32, 32))
    return 6 * np.arange(32) + noise


def measure_contrast(image):
    """Return the difference in gray level between the right and the left quarter."""
    pixels = np.asarray(image.convert("L"), float)
    return np.median(pixels[:, -8:]) - np.median(pixels[:, :8])


def test_overlay_leaves_the_defect_visible(parts):
    model = gpuad.create("pca", size=32).fit(parts.train).model_
    pixels = np.full((32, 32, 3), 100, np.uint8)
    pixels[14:18, 14:18] = 200
    anomaly_map = np.zeros((32, 32), np.float32)
    anomaly_map[10:22, 10:22] = 10 * model.calibration.map_range[1]
    overlay = np.asarray(overlay_heat_map(Image.fromarray(pixels), anomaly_map, model, "fail"), int)
    assert (overlay[15, 15] - overlay[11, 11] >= 85).all()
    assert overlay[7, 15].tolist() == [235, 0, 20]
    assert overlay[8, 15].tolist() == [100, 100, 100]


@pytest.mark.parametrize("unit", ENCODERS)
def test_narrow_range_has_contrast_in_every_output(unit, tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_PREVIEW_COUNT", 1)
    frames = list(ENCODERS[unit](create_gradients(14)))
    detector = gpuad.create("pca", size=32, threshold=1e30).fit(frames[:12])
    report_path = tmp_path / "report.html"
    gpuad.predict(detector, frames[12:], heatmaps=tmp_path, report=report_path)
    encoded_images = re.findall(r"data:image/jpeg;base64,([^\"]+)", report_path.read_text())
    files = [io.BytesIO(base64.b64decode(text)) for text in encoded_images]
    files.extend(tmp_path.glob("*.png"))
    assert len(files) == 4
    for file in files:
        assert measure_contrast(Image.open(file)) > 100


@pytest.mark.parametrize("marker", [0, 255, 500, -9999])
def test_unmeasured_pixels_do_not_widen_the_range(marker):
    levels = 100 + create_gradients(1)[0, :, :, None] / 100
    levels[:6] = marker
    assert measure_contrast(Image.fromarray(stretch_contrast(levels)[:, :, 0])) > 100


def test_wide_range_and_black_frames_are_not_stretched():
    frames = list((16 * create_gradients(12)).astype(np.uint16)[..., None])
    model = gpuad.create("pca", size=32).fit(frames).model_
    displayed = np.asarray(to_rgb_image(frames[0], model))
    assert np.abs(displayed - 255 / 4095 * frames[0]).max() <= 0.51
    assert np.asarray(to_rgb_image(frames[0] // 200, model)).max() <= 1
