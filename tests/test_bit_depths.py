"""Images of more than 8 bits: their containers, and their export."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import gpuad
from gpuad.errors import DataError
from gpuad.io.decoding import decode_file
from tests.sample_images import create_sample_arrays
from tests.test_export import create_disk_mask, create_runners, set_threshold_in_largest_gap


def encode_pnm(samples, bit_depth, is_plain=False):
    height, width, channel_count = samples.shape
    kind = (2 if is_plain else 5) + channel_count // 3
    header = b"P%d\n# comment\n%d %d\n%d\n" % (kind, width, height, 2**bit_depth - 1)
    if is_plain:
        return header + " ".join(map(str, samples.ravel())).encode()
    return header + samples.astype(">u2").tobytes()


def encode_sgi(samples, _):
    height, width, channel_count = samples.shape
    dimension_count = 2 if channel_count == 1 else 3
    header = struct.pack(">HBBHHHH", 474, 0, 2, dimension_count, width, height, channel_count)
    return header.ljust(512, b"\0") + samples[::-1].transpose(2, 0, 1).astype(">u2").tobytes()


ENCODERS = {
    "pnm": encode_pnm,
    "plain pnm": lambda samples, depth: encode_pnm(samples, depth, is_plain=True),
    "sgi": encode_sgi,
    "png": lambda samples, _: imagecodecs.png_encode(samples),
    "jpeg 2000": lambda samples, depth: imagecodecs.jpeg2k_encode(samples, bitspersample=depth),
    "lossless jpeg": lambda samples, depth: imagecodecs.jpeg8_encode(
        samples, lossless=True, bitspersample=depth
    ),
}


@pytest.mark.parametrize("container", ENCODERS)
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_every_container_keeps_the_sample_values(container, bit_depth, channel_count):
    samples = np.random.default_rng(0).integers(0, 2**bit_depth, (20, 30, channel_count), np.uint16)
    content = bytes(ENCODERS[container](samples, bit_depth))
    assert_array_equal(decode_file(content, None, grayscale=False).pixels, samples, strict=True)
    with pytest.raises(DataError, match="truncated"):
        decode_file(content[: len(content) * 3 // 4], None, grayscale=False)


@pytest.mark.parametrize("encode", [imagecodecs.avif_encode, imagecodecs.jpeg8_encode])
def test_lossy_12_bit_container_keeps_the_scale(encode):
    samples = np.linspace(0, 4095, 32 * 48).astype(np.uint16).reshape(32, 48)
    content = bytes(encode(samples, level=100, bitspersample=12))
    assert_allclose(decode_file(content, None, grayscale=False).pixels[..., 0], samples, atol=2)


@pytest.mark.parametrize(
    ("convert", "params"),
    [
        (lambda images: images[..., :1] * np.uint16(16), {}),
        (lambda images: images * np.uint16(257), {"roi": create_disk_mask((64, 64))}),
        (lambda images: images * np.uint16(4), {"grayscale": True}),
        (lambda images: images[..., :1] * np.uint16(2) + np.uint16(29500), {}),
        (lambda images: images / np.float32(255), {"channel_order": "bgr"}),
        (lambda images: images[..., :1] - np.float32(100), {}),
    ],
    ids=["12-bit gray", "16-bit color", "10-bit to gray", "thermal", "float", "signed"],
)
def test_export_takes_the_type_of_the_source_files(convert, params, tmp_path):
    samples = create_sample_arrays(size=64, train=20, test=6)
    frames = convert(samples.test)
    paths = [tmp_path / f"{index}.tif" for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        tifffile.imwrite(path, frame.squeeze(), photometric="rgb" if frame.shape[2] == 3 else None)
    detector = gpuad.create("pca", size=24, **params).fit(convert(samples.train))
    set_threshold_in_largest_gap(detector, paths)
    expected = detector.inspect(paths)
    onnx_path = tmp_path / "part.onnx"
    agreement = gpuad.export(detector, onnx_path, paths)
    assert (agreement.dtype, agreement.channels) == (frames.dtype.name, frames.shape[3])
    for run in create_runners(onnx_path):
        outputs = [run(frame) for frame in frames]
        assert_allclose([output[0] for output in outputs], expected.scores, rtol=5e-3)
        assert [output[1] for output in outputs] == list(expected.verdicts == "fail")


def test_exported_float_model_fails_a_frame_with_a_nan_pixel(parts, tmp_path):
    images = parts.train[..., :1] / np.float32(255)
    detector = gpuad.create("pca", size=16, threshold=1e9).fit(images)
    assert gpuad.export(detector, tmp_path / "part.onnx").dtype == "float32"
    frame = images[0].copy()
    frame[5, 5] = np.nan
    for run in create_runners(tmp_path / "part.onnx"):
        assert not run(images[0])[1]
        assert run(frame)[1]
