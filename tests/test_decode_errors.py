"""Valid files with unusual metadata are decoded, and every other failure names its cause."""

import io
import os
import socket
import struct
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import tifffile
import torch
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, PngImagePlugin

from gpuad.errors import DataError
from gpuad.features.dinov2.weights import MODEL_NAME as DINOV2_MODEL_NAME
from gpuad.io import cache
from gpuad.io.decoding import decode_file, decode_image, read_image_shape
from gpuad.nets import clip
from gpuad.nets.backbone import create_timm
from tests.small_detectors import create_timm_weights

PIXELS = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
END_OF_IMAGE = b"\xff\xd9"
JPEG_VARIANTS = {
    "baseline": ("RGB", {}),
    "gray": ("L", {}),
    "cmyk": ("CMYK", {}),
    "untransformed": ("RGB", {"keep_rgb": True, "subsampling": 0}),
    "optimized": ("RGB", {"optimize": True}),
    "restart markers": ("RGB", {"restart_marker_blocks": 2}),
    "progressive": ("RGB", {"progressive": True}),
}


def encode_image(image_format, mode="RGB", pixels=PIXELS, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(buffer, image_format, **options)
    return buffer.getvalue()


def decode_pixels(source):
    return decode_file(source, None, grayscale=False).pixels


def decode_with_pillow(content):
    return decode_image(Image.open(io.BytesIO(content)), None, grayscale=False).pixels


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_complete_jpeg_has_the_pixels_that_pillow_decodes(variant):
    mode, options = JPEG_VARIANTS[variant]
    # A flat image ends in mid-gray, and optimized tables encode it as zeros.
    for pixels in PIXELS, np.full((640, 640, 3), 128, np.uint8):
        content = encode_image("JPEG", mode, pixels, **options)
        expected = decode_with_pillow(content)
        assert_array_equal(decode_pixels(content), expected)
        assert_array_equal(decode_pixels(content + b"trailer\xff\xd8"), expected)
        assert_array_equal(decode_pixels(content[:-2] + bytes(2000) + END_OF_IMAGE), expected)


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
@pytest.mark.parametrize("kept_fraction", [0.3, 0.5, 0.97])
@pytest.mark.parametrize("ending", [b"", END_OF_IMAGE], ids=["no end marker", "end marker"])
def test_truncated_jpeg_is_an_error(variant, kept_fraction, ending):
    mode, options = JPEG_VARIANTS[variant]
    content = encode_image("JPEG", mode, **options)
    with pytest.raises(DataError, match="truncated or damaged"):
        decode_pixels(content[: int(len(content) * kept_fraction)] + ending)


@pytest.mark.parametrize("variant", ["baseline", "restart markers"])
@pytest.mark.parametrize("replacement", [b"", bytes(4096)], ids=["dropped", "zeroed"])
def test_jpeg_that_lost_a_block_is_an_error(variant, replacement):
    pixels = np.asarray(Image.fromarray(PIXELS).resize((512, 384)))
    content = encode_image("JPEG", pixels=pixels, **JPEG_VARIANTS[variant][1])
    with pytest.raises(DataError, match="truncated or damaged"):
        decode_pixels(content[:4096] + replacement + content[8192:])


def test_jpeg_that_ends_before_a_restart_marker_is_an_error():
    content = encode_image("JPEG", restart_marker_rows=1)
    with pytest.raises(DataError, match="truncated or damaged"):
        decode_pixels(content[: content.index(b"\xff\xd2")] + END_OF_IMAGE)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0lot=17;line=2", b"Exif\0\0II*\0\x08"])
def test_unparsable_exif_is_ignored(image_format, exif, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(encode_image(image_format, exif=exif, dpi=(96, 96)))
    expected = decode_pixels(encode_image(image_format))
    assert_array_equal(decode_pixels(path), expected)
    assert_array_equal(decode_with_pillow(path.read_bytes()), expected)
    assert read_image_shape(path) == PIXELS.shape[:2]


def test_invalid_tiff_orientation_is_ignored(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", PIXELS, extratags=[(ExifTags.Base.Orientation, "s", 0, "up")]
    )
    assert_array_equal(decode_pixels(tmp_path / "a.tif"), PIXELS)


def test_png_with_large_xmp_is_decoded_with_its_orientation(tmp_path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", " " * 3_000_000 + 'tiff:Orientation="8"', zip=True)
    path = tmp_path / "a.png"
    path.write_bytes(encode_image("PNG", pnginfo=metadata, icc_profile=bytes(3_000_000)))
    assert_array_equal(decode_pixels(path), np.rot90(PIXELS))
    assert read_image_shape(path) == (128, 96)


@pytest.mark.parametrize("shifts", [(0, 8, 16), (8, 16, 24), (16, 8, 0)])
def test_bit_field_bmp_is_decoded_unless_it_is_truncated(shifts):
    height, width, _ = PIXELS.shape
    words = (PIXELS[::-1].astype("<u4") << np.array(shifts, "<u4")).sum(axis=2, dtype="<u4")
    info = struct.pack("<IiiHHI20x", 56, width, height, 1, 32, 3)
    info += struct.pack("<4I", *(0xFF << shift for shift in shifts), 0)
    content = struct.pack("<2sI4xI", b"BM", 70 + words.nbytes, 70) + info + words.tobytes()
    assert_array_equal(decode_pixels(content), PIXELS)
    with pytest.raises(DataError, match="truncated or damaged"):
        decode_pixels(content[:-1000])


@pytest.mark.parametrize(
    ("signature", "expected_cause"),
    [
        (b"\0\0\0\x20ftypisom", "video"),
        (b"\0\0\0\x14ftypqt  ", "video"),
        (b"RIFF\0\1\0\0AVI LIST", "video"),
        (b"\x1a\x45\xdf\xa3", "video"),
        (b"\0\0\1\xba", "video"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
    ],
)
def test_file_of_another_kind_is_named(signature, expected_cause):
    with pytest.raises(DataError, match=expected_cause) as error_info:
        decode_pixels(signature + bytes(500))
    assert "damaged" not in str(error_info.value)


def test_animated_png_is_an_error():
    content = encode_image("PNG", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    with pytest.raises(DataError, match="2 frames"):
        decode_pixels(content)


def test_cache_entry_of_another_decoder_version_is_not_reused(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    path.write_bytes(encode_image("PNG"))
    pixel_cache = cache.PixelCache(tmp_path / "cache", 1 << 20)
    pixel_cache.decode(path, (8, 8), grayscale=False)
    monkeypatch.setattr(cache, "DECODER_VERSION", cache.DECODER_VERSION + 1)
    pixel_cache.decode(path, (8, 8), grayscale=False)
    assert len(pixel_cache.list_entries()) == 2


def run_read_weights(path, **environment):
    """Read the weights in a process that has not imported a package that defines bfloat16."""
    code = (
        "from gpuad.features.dinov2.weights import read_weights; "
        f"print(read_weights({path!r}, [0], (2, 2))['model.norm.weight'][:2].tolist())"
    )
    inherited = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    inherited.pop("HF_HUB_OFFLINE", None)
    return subprocess.run(
        [sys.executable, "-c", code], env=inherited | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("variable", "value", "expected_cause"),
    [
        ("HF_HUB_OFFLINE", "1", "unset HF_HUB_OFFLINE"),
        ("ALL_PROXY", "socks://{address}", "check the proxy in ALL_PROXY"),
        ("HTTP_PROXY", "http://{address}", "check the proxy in HTTP_PROXY"),
    ],
)
def test_download_error_names_the_client_setting(variable, value, expected_cause, tmp_path):
    with socket.socket() as server:  # It does not listen, so it refuses connections.
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        setting = {variable: value.format(address=address)}
        process = run_read_weights(
            None, HF_ENDPOINT=f"http://{address}", HF_HUB_CACHE=str(tmp_path), **setting
        )
    assert expected_cause in process.stderr.splitlines()[-1]


def test_bfloat16_weights_are_read(tmp_path):
    tensors = safetensors.torch.load_file(create_timm_weights(DINOV2_MODEL_NAME))
    tensors["norm.weight"][:2] = torch.tensor([1.5, -0.25])
    path = str(tmp_path / "model.safetensors")
    safetensors.torch.save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path)
    process = run_read_weights(path)
    assert process.stdout.strip() == "[1.5, -0.25]", process.stderr


@pytest.fixture
def create_cache_entry(tmp_path, monkeypatch):
    """A function that returns a file's path in an empty hub cache. Any download fails."""

    def fail_download(*_, **__):
        raise AssertionError("A download was attempted.")

    def create_entry(repository, filename):
        directory = tmp_path / f"models--{repository.replace('/', '--')}"
        (directory / "snapshots/revision").mkdir(parents=True)
        (directory / "refs").mkdir()
        (directory / "refs/main").write_text("revision")
        return directory / "snapshots/revision" / filename

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail_download)
    monkeypatch.setattr("open_clip.factory.download_pretrained", fail_download)
    return create_entry


def test_cached_timm_weights_need_no_request(create_cache_entry):
    expected = create_timm("test_resnet", None)
    path = create_cache_entry(expected.pretrained_cfg["hf_hub_id"], "model.safetensors")
    safetensors.torch.save_file(expected.state_dict(), path)
    assert torch.equal(create_timm("test_resnet", "").fc.weight, expected.fc.weight)


def test_cached_clip_weights_need_no_request_and_keep_their_normalization(
    create_cache_entry, monkeypatch
):
    config = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16},
        "text_cfg": {"context_length": 4, "vocab_size": 9, "width": 8, "heads": 1, "layers": 1},
    }
    tags = {"tag": {"hf_hub": "owner/tiny/", "mean": (0.1, 0.2, 0.3)}}
    monkeypatch.setitem(clip.open_clip.factory._MODEL_CONFIGS, "tiny", config)
    monkeypatch.setitem(clip.open_clip.pretrained._PRETRAINED, "tiny", tags)
    expected = clip.open_clip.create_model("tiny")
    path = create_cache_entry("owner/tiny", "open_clip_model.safetensors")
    safetensors.torch.save_file(expected.state_dict(), path)
    actual = clip.load_clip("tiny", "tag")
    assert torch.equal(actual.visual.proj, expected.visual.proj)
    assert actual.visual.preprocess_cfg["mean"] == (0.1, 0.2, 0.3)
