"""Image decoding: file formats, bit depths, EXIF orientation and size limits."""

import struct
import zlib
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, UnidentifiedImageError

import gpuad
from gpuad.errors import DataError, ImageError
from gpuad.io.decoding import decode_file
from gpuad.io.discovery import find_images
from gpuad.io.reading import read_all
from gpuad.io.sources import resolve_images
from gpuad.io.training_images import read_training_images
from gpuad.preprocessing.config import PreprocessingConfig

# By EXIF orientation, the transform from stored to displayed pixels, as the standard defines it.
ORIENTATION_TRANSFORMS = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels.swapaxes(0, 1)[:, ::-1],
    7: lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda pixels: pixels.swapaxes(0, 1)[::-1],
}
# The signature and the IHDR chunk.
PNG_HEADER_BYTES = 33


@pytest.fixture(scope="module")
def detector(parts):
    return gpuad.create("pca", size=32, n_components=5).fit(parts.train)


def fit_preprocessor(path):
    """Return the preprocessor that `path` determines as the only training image."""
    return read_training_images(resolve_images([path]), PreprocessingConfig(64)).preprocessor


def read_pixels(path, preprocessor):
    """Return the preprocessed pixels of one file, shape (1, h, w, c)."""
    return read_all(resolve_images(path), preprocessor).pixels


def read_training_pixels(images):
    """Return `images` as they are preprocessed for a fit, shape (n, h, w, c)."""
    return read_training_images(resolve_images(images), PreprocessingConfig(32)).pixels


def decode_with_imagecodecs(path):
    """Return the reference pixels of `path`, oriented and without alpha, shape (h, w, 1 or 3)."""
    codec = {".png": "png", ".jpg": "jpeg8", ".tif": "tiff", ".bmp": "png"}[path.suffix]
    reference_path = path
    if path.suffix == ".bmp":
        reference_path = path.parents[1] / "pngsuite" / f"{path.stem}.png"
    options = {"asrgb": True} if "palette" in path.name else {}
    decode = getattr(imagecodecs, f"{codec}_decode")
    pixels = np.atleast_3d(decode(reference_path.read_bytes(), **options))
    if "planar" in path.name:
        pixels = np.moveaxis(pixels, 0, -1)
    channel_count = 3 if pixels.shape[2] >= 3 else 1
    pixels = pixels[:, :, :channel_count]
    orientation = None
    with suppress(UnidentifiedImageError), Image.open(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    return ORIENTATION_TRANSFORMS.get(orientation, np.asarray)(pixels)


def to_unit_range(pixels):
    """Scale unsigned integers to [0, 1]. Other values are unchanged."""
    return pixels / (np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1)


def make_png_chunk(chunk_type, data):
    """Return a PNG chunk with its length and CRC."""
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def test_every_variant_matches_the_8_bit_png(shared_data):
    directory = shared_data / "variants"
    color_preprocessor = fit_preprocessor(directory / "rgb8.png")
    gray_preprocessor = fit_preprocessor(directory / "grey8.png")
    lossy_tolerances = {"jpg": 1.5, "palette": 4, "onebit": 45, "size640x480": 1.5}
    paths = [path for path in directory.glob("*.*") if path.stem != "multipage"]
    assert len(paths) > 30
    for path in paths:
        is_gray = path.stem.startswith(("grey", "la", "onebit", "float"))
        preprocessor = gray_preprocessor if is_gray else color_preprocessor
        reference_path = directory / ("grey8.png" if is_gray else "rgb8.png")
        expected = read_pixels(reference_path, preprocessor).astype(float)
        if "12in16" in path.name:
            preprocessor = fit_preprocessor(path)
        tolerances = [value for key, value in lossy_tolerances.items() if key in path.name.lower()]
        mean_error = np.abs(read_pixels(path, preprocessor) - expected).mean()
        assert mean_error < max(tolerances, default=0.6), path.name


def test_unreadable_variants_raise_with_file_name_and_cause(shared_data):
    directory = shared_data / "variants"
    preprocessor = fit_preprocessor(directory / "rgb8.png")
    causes = dict.fromkeys((directory / "broken").iterdir(), "damaged")
    causes[directory / "multipage.tif"] = "2 pages"
    causes[directory / "rgb12in16.png"] = "bit depth"
    for path, cause in causes.items():
        with pytest.raises(ImageError, match=f"{path.name}.*{cause}"):
            read_pixels(path, preprocessor)


def test_every_format_matches_an_independent_decoder(shared_data):
    paths = find_images(shared_data / "formats")
    rejected_names = []
    for path in paths:
        try:
            actual = to_unit_range(decode_file(path, None, grayscale=False).pixels)
        except DataError:
            rejected_names.append(path.name)
            continue
        expected = to_unit_range(decode_with_imagecodecs(path))
        tolerance = 0.004 if "jpg" in path.name else 1e-6
        assert actual.shape[:2] == expected.shape[:2], path.name
        assert np.abs(actual - expected).mean() < tolerance, path.name
    assert len(paths) > 180
    assert rejected_names == []


@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_exif_orientation_is_applied_at_any_bit_depth(orientation, dtype):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (6, 9, 3), dtype=dtype)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif_chunk = make_png_chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    content = imagecodecs.png_encode(pixels)
    content = content[:PNG_HEADER_BYTES] + exif_chunk + content[PNG_HEADER_BYTES:]
    expected = ORIENTATION_TRANSFORMS[orientation](pixels)
    assert_array_equal(decode_file(content, None, grayscale=False).pixels, expected)


def test_directory_is_read_recursively_and_other_files_are_ignored(detector, parts, tmp_path):
    image_names = ["A.PNG", "b.webp", "sub/größe 日本.Tiff", "sub/deeper/z.bmp"]
    (tmp_path / "sub/deeper").mkdir(parents=True)
    for name in image_names:
        Image.fromarray(parts.test[0]).save(tmp_path / name, lossless=True)
    for name in "Thumbs.db", ".DS_Store", "._A.PNG", "notes.txt":
        (tmp_path / name).write_bytes(b"\0" * 10)
    result = detector.inspect(tmp_path)
    assert set(result.paths) == {tmp_path / name for name in image_names}
    assert_allclose(result.scores, detector.anomaly_score(parts.test[0])[0], rtol=1e-4)


def test_training_images_determine_the_intensity_scale(parts):
    detector = gpuad.create("pca", size=32, n_components=5).fit(parts.train.astype(np.uint16) * 16)
    dark_images = parts.test[:1].astype(np.uint16) * 10
    assert detector.inspect(dark_images).verdicts.tolist() == ["fail"]
    full_range_images = parts.test[:1].astype(np.uint16) * 257
    assert "bit depth" in detector.inspect(full_range_images).errors[0]


def test_rotated_or_strongly_stretched_image_is_an_error(parts):
    detector = gpuad.create("pca", size=24).fit(parts.train[:, :20])
    assert detector.describe()["shape"] == [19, 30, 3]
    result = detector.inspect([parts.test[0, :20], parts.test[0, :, :20], parts.test[0, :5]])
    assert ["Turn or crop" in error for error in result.errors] == [False, True, True]


def test_nan_pixel_is_an_error(detector, parts):
    images = parts.test[:3].astype(np.float32)
    images[1, 3, 3] = np.nan
    result = detector.inspect(images)
    assert result.verdicts[1] == "error"
    assert "NaN" in result.errors[1]
    assert_allclose(result.scores[::2], detector.anomaly_score(parts.test[:3:2]), rtol=1e-3)
    with pytest.raises(ImageError, match=r"image 1.*NaN"):
        detector.anomaly_score(images)


@pytest.mark.parametrize("side_length", [16_000, 60_000])
def test_image_above_the_pixel_limit_is_rejected_from_its_header(detector, tmp_path, side_length):
    header_fields = struct.pack(">IIBBBBB", side_length, side_length, 8, 0, 0, 0, 0)
    chunks = make_png_chunk(b"IHDR", header_fields) + make_png_chunk(b"IDAT", b"")
    (tmp_path / "large.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    assert "250 megapixels" in detector.inspect(tmp_path).errors[0]


def test_pillow_pixel_limit_is_restored(detector, parts, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for index in range(20):
        Image.fromarray(parts.test[index]).save(tmp_path / f"{index}.tif")
        Image.fromarray(parts.test[index]).save(tmp_path / f"{index}.png")
    assert len(detector.anomaly_score(tmp_path)) == 40
    assert Image.MAX_IMAGE_PIXELS == 100


def test_grayscale_training_set_stays_grayscale_if_an_image_is_saved_as_rgb(parts, caplog):
    gray_images = [Image.fromarray(pixels).convert("L") for pixels in parts.train[:4]]
    expected = read_training_pixels(gray_images)
    actual = read_training_pixels([gray_images[0].convert("RGB"), *gray_images[1:]])
    assert_array_equal(actual, expected)
    assert not caplog.text
    assert read_training_pixels([parts.train[0], *gray_images[1:]]).shape[3] == 3
