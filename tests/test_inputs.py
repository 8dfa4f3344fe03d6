"""Input types and layouts: each file, array or mask is read correctly, or reports an error."""

import shutil

import numpy as np
import pytest
import tifffile
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import gpuad
from gpuad.datasets.layouts import find_categories
from gpuad.datasets.masks import read_masks
from gpuad.errors import DataError
from gpuad.io.decoding import decode_file


@pytest.fixture(scope="module")
def detector(parts):
    return gpuad.create("pca", size=32, n_components=5).fit(parts.train)


def test_each_file_is_scored_reported_or_counted_as_skipped(detector, parts, tmp_path, caplog):
    image = Image.fromarray(parts.test[0])
    lossless_suffixes = ["tga", "dib", "pcx", "j2k", "jpf", "qoi", "sgi"]
    for suffix in *lossless_suffixes, "gif", "avif", "mpo":
        image.save(tmp_path / f"a.{suffix}")
    for name in "b.orf", "b.hif", "a.raf", "notes.txt":
        (tmp_path / name).write_bytes(b"?" * 99)
    result = detector.inspect(tmp_path)
    names = [path.name for path in result.paths]
    lossless_scores = [result.scores[names.index(f"a.{suffix}")] for suffix in lossless_suffixes]
    assert_allclose(lossless_scores, detector.anomaly_score(image)[0], rtol=1e-4)
    error_names = [name for name, error in zip(names, result.errors, strict=True) if error]
    assert error_names == ["b.hif", "b.orf"]
    assert len(result) == 12
    assert "passed over 2 files" in caplog.text


def test_file_deleted_during_predict_does_not_affect_the_others(detector, parts, tmp_path):
    for index in range(40):
        Image.fromarray(parts.train[index]).save(tmp_path / f"{index:02}.png")

    def remove_files(_):
        for name in "00.png", "39.png":
            (tmp_path / name).unlink(missing_ok=True)

    paths = iter(sorted(tmp_path.iterdir()))
    outputs = {"heatmaps": tmp_path / "maps", "report": tmp_path / "report.html"}
    result = gpuad.predict(detector, paths, **outputs, on_batch=remove_files)
    assert np.flatnonzero(result.verdicts == "error").tolist() == [39]


@pytest.mark.parametrize(
    ("subfile_type", "subifd_count"),
    [(1, 0), (1, 1), (0, 0)],
    ids=["preview first", "image in a SubIFD", "unmarked preview"],
)
def test_tiff_preview_is_skipped(parts, tmp_path, subfile_type, subifd_count):
    image = parts.test[0].repeat(4, 0).repeat(4, 1)
    preview = np.asarray(Image.fromarray(image).reduce(2))
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as writer:
        writer.write(preview, subfiletype=subfile_type, subifds=subifd_count, metadata=None)
        writer.write(image, metadata=None)
    assert_array_equal(decode_file(path, None, grayscale=False).pixels, image)


def test_tiff_with_a_smaller_second_page_is_rejected(parts, tmp_path):
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as writer:
        for page in parts.test[0], parts.test[1, :20, :20]:
            writer.write(page, metadata=None)
    with pytest.raises(DataError, match="2 pages"):
        decode_file(path, None, grayscale=False)


@pytest.mark.parametrize(
    ("encode_pixels", "tags", "channel_count"),
    [
        (lambda image: 65535 - image[..., 0] * np.uint16(257), {"photometric": "miniswhite"}, 1),
        (lambda image: (image / 255).astype(np.float32), {"photometric": "rgb"}, 3),
        (lambda image: image[..., 0] / 255, {}, 1),
    ],
)
def test_tiff_of_any_bit_depth_keeps_relative_intensities(
    parts, tmp_path, encode_pixels, tags, channel_count
):
    image = parts.test[0]
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, encode_pixels(image), **tags)
    actual = decode_file(path, None, grayscale=False).pixels
    expected = image[..., :channel_count]
    assert_allclose(actual / actual.max(), expected / expected.max(), atol=1e-6)


def test_arrays_of_any_layout_and_dtype_score_equally(detector, parts):
    images = parts.test[:2]
    expected = detector.anomaly_score(images)
    channels_first = images.transpose(0, 3, 1, 2)
    tensor = torch.tensor(channels_first / 255, requires_grad=True)
    integer_arrays = [images.astype(dtype) for dtype in ("int16", "int32", "uint32", "uint64")]
    for variant in channels_first, list(channels_first), tensor, iter(tensor), *integer_arrays:
        assert_allclose(detector.anomaly_score(variant), expected, rtol=1e-3, strict=True)
    assert_allclose(detector.anomaly_score(channels_first[0]), expected[:1], rtol=1e-3, strict=True)


def test_shape_3_h_w_is_a_batch_for_a_grayscale_source_and_otherwise_ambiguous(parts):
    gray_detector = gpuad.create("pca", size=32).fit(parts.train[..., 1])
    assert len(gray_detector.inspect(parts.test[:3, ..., 1])) == 3
    assert len(gray_detector.inspect(parts.test[0, ..., 1:2])) == 1
    converting_detector = gray_detector.clone_with_params(grayscale=True).fit(parts.train)
    with pytest.raises(DataError, match="one colour image or three grey"):
        converting_detector.inspect(parts.test[0].transpose(2, 0, 1))


def test_float_range_must_match_the_training_images(detector, parts):
    assert "none below 0" in detector.inspect(parts.test[0] / 127.5 - 1).errors[0]
    assert "unclear" in detector.inspect(parts.test[0] / 2.55).errors[0]
    signed_detector = detector.clone_with_params().fit(parts.train / 127.5 - 1)
    expected = detector.inspect(parts.test).verdicts
    assert_array_equal(signed_detector.inspect(parts.test / 127.5 - 1).verdicts, expected)


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
@pytest.mark.parametrize("attenuation", [16, 200, 10_000])
def test_dark_frame_from_a_12_bit_camera_fails(parts, dtype, attenuation):
    detector = gpuad.create("pca", size=32).fit(parts.train.astype(dtype) * 16)
    dark_frame = parts.test[0].astype(dtype) * 16 // attenuation
    assert detector.inspect(dark_frame).verdicts.tolist() == ["fail"]


def test_bgr_input_warns_and_channel_order_corrects_it(parts, caplog):
    detector = gpuad.create("pca", size=32).fit(parts.train)
    bgr_images = parts.test[..., ::-1]
    expected = detector.anomaly_score(parts.test)
    assert "channel_order=bgr" not in caplog.text
    detector.inspect(bgr_images)
    assert caplog.text.count("channel_order=bgr") == 1
    detector.set_params(channel_order="bgr")
    for variant in bgr_images, list(bgr_images), iter(bgr_images), map(Image.fromarray, parts.test):
        assert_allclose(gpuad.predict(detector, variant).scores, expected, rtol=1e-3)
    detector.fit(parts.train[..., ::-1])
    assert_allclose(detector.anomaly_score(bgr_images), expected, rtol=1e-3)


def test_closed_pil_image_does_not_affect_the_others(detector, parts_root):
    path = parts_root / "board/test/good/000.png"
    with Image.open(path) as closed_image:
        pass
    for make_iterable in list, iter:
        errors = detector.inspect(make_iterable([closed_image, path])).errors
        assert [bool(error) for error in errors] == [True, False]


ROWS, COLUMNS = np.mgrid[:48, :48]
LARGE_DISK = np.hypot(ROWS - 20, COLUMNS - 15) < 7
SMALL_DISK = np.hypot(ROWS - 38, COLUMNS - 38) < 5
BOTH_DISKS = LARGE_DISK | SMALL_DISK


@pytest.mark.parametrize(
    "masks",
    [
        {"000_mask.png": 255 * LARGE_DISK + 85 * SMALL_DISK},
        {"000_mask.png": LARGE_DISK + 2 * SMALL_DISK},
        {"000_mask.png": np.dstack([255 * LARGE_DISK, np.zeros((48, 48)), 100 * SMALL_DISK])},
        {"000_mask.png": 255 * ~BOTH_DISKS},
        {"000_mask.png": np.dstack([np.zeros((48, 48, 3)), 255 * BOTH_DISKS])},
        {"000_mask.jpg": 255 * BOTH_DISKS},
        {"000_mask.jpg": 230 * LARGE_DISK + 110 * SMALL_DISK},
        {"000/0.png": 255 * LARGE_DISK, "000/1.png": 255 * SMALL_DISK},
    ],
)
def test_every_mask_encoding_gives_the_same_pixels(parts_root, tmp_path, masks):
    category_directory = shutil.copytree(parts_root / "board", tmp_path / "board")
    mask_directory = category_directory / "ground_truth/chip"
    (mask_directory / "000_mask.png").unlink()
    for name, mask in masks.items():
        (mask_directory / name).parent.mkdir(exist_ok=True)
        Image.fromarray(mask.astype(np.uint8)).save(mask_directory / name)
    category = find_categories(tmp_path)[0]
    assert_array_equal(read_masks(category)[0].pixels, np.flatnonzero(BOTH_DISKS))


def test_empty_mask_logs_a_warning(parts_root, tmp_path, caplog):
    shutil.copytree(parts_root / "board", tmp_path / "board")
    Image.new("L", (48, 48)).save(tmp_path / "board/ground_truth/chip/001_mask.png")
    read_masks(find_categories(tmp_path)[0])
    assert "001_mask.png is empty" in caplog.text
