"""WinCLIP, on a tiny CLIP with seeded weights."""

import shutil

import numpy as np
import open_clip
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose
from scipy.stats import hmean
from torch.nn.functional import cosine_similarity, interpolate

import gpuad
from gpuad.errors import BackendError, DataError, UsageError
from gpuad.features.prompts import ANOMALOUS_STATES, NORMAL_STATES, build_prompts
from gpuad.nets.clip import WindowEncoder
from tests.small_detectors import create_clip_weights, create_small_detector, get_small_params


def test_prompt_ensemble_combines_states_and_templates():
    normal_prompts = build_prompts(NORMAL_STATES, "nut")
    anomalous_prompts = build_prompts(ANOMALOUS_STATES, "nut")
    assert len(set(normal_prompts)) == 154
    assert len(set(anomalous_prompts)) == 88
    assert "a blurry photo of the nut with flaw." in anomalous_prompts
    assert build_prompts(["rusty", "{} with a {dent}"], "nut")[::22] == [
        "a photo of a rusty nut.",
        "a photo of a nut with a {dent}.",
    ]


def compute_reference_embeddings(clip, image):
    """Run each window through open_clip's forward pass, with the other tokens dropped.

    Returns:
        The image embedding, and a dict from window size to embeddings. Size 1 is the patch tokens.
    """
    visual = clip.visual
    visual.output_tokens = True
    config = visual.preprocess_cfg
    pixels = torch.tensor((image / 255 - config["mean"]) / config["std"]).float().permute(2, 0, 1)

    def encode_tokens(indices):
        hook = visual.patch_dropout.register_forward_hook(lambda _, __, x: x[:, [0, *indices]])
        pooled, tokens = visual(pixels[None])
        hook.remove()
        return pooled[0], tokens[0]

    token_indices = np.arange(1, 65).reshape(8, 8)
    image_embedding, patch_tokens = encode_tokens(token_indices.flat)
    window_embeddings = {1: patch_tokens}
    for size in 2, 3:
        origins = np.ndindex(9 - size, 9 - size)
        windows = [token_indices[y : y + size, x : x + size] for y, x in origins]
        window_embeddings[size] = torch.stack([encode_tokens(window.flat)[0] for window in windows])
    return image_embedding, window_embeddings


def aggregate_window_scores(scores, size):
    """Return, for each of the 8 x 8 patches, the harmonic mean over the windows that contain it."""
    grid = scores.reshape(9 - size, 9 - size).numpy()
    patch_scores = np.empty((8, 8), grid.dtype)
    for y, x in np.ndindex(8, 8):
        overlapping = grid[max(y - size + 1, 0) : y + 1, max(x - size + 1, 0) : x + 1]
        patch_scores[y, x] = hmean(overlapping, axis=None)
    return patch_scores


@pytest.mark.parametrize("shots", [0, 1])
@torch.no_grad()
def test_scores_and_maps_match_reference_implementation(parts, backend, shots):
    clip = open_clip.create_model("tiny-clip", create_clip_weights()).eval()
    prompt_groups = (
        build_prompts(NORMAL_STATES, "board"),
        build_prompts([*ANOMALOUS_STATES, "bent", "torn"], "board"),
    )
    prototypes = torch.stack(
        [clip.encode_text(open_clip.tokenize(prompts)).mean(dim=0) for prompts in prompt_groups]
    )

    def score_zero_shot(embeddings):
        logits = cosine_similarity(embeddings[..., None, :], prototypes, dim=-1) / 0.07
        return logits.softmax(-1)[..., 1]

    image_embedding, window_embeddings = compute_reference_embeddings(clip, parts.test[-1])
    image = torch.tensor(parts.test[-1:] * 1.0).permute(0, 3, 1, 2)
    enlarged = interpolate(image, (36, 36), mode="bicubic", antialias=True)
    enlarged = enlarged[0].permute(1, 2, 0).numpy()
    crops = [enlarged[y : y + 32, x : x + 32] for y, x in ((0, 0), (0, 4), (2, 2), (4, 0), (4, 4))]
    crop_embeddings = [compute_reference_embeddings(clip, crop)[0] for crop in crops]
    expected_score = float(score_zero_shot(torch.stack([image_embedding, *crop_embeddings])).mean())
    zero_shot_maps = [np.full((8, 8), float(score_zero_shot(image_embedding)))]
    for size in 2, 3:
        window_scores = score_zero_shot(window_embeddings[size])
        zero_shot_maps.append(aggregate_window_scores(window_scores, size))
    patch_scores = hmean(zero_shot_maps)
    if shots:
        _, memory_banks = compute_reference_embeddings(clip, parts.train[0])
        few_shot_maps = []
        for size in 1, 2, 3:
            queries = window_embeddings[size][:, None].double()
            max_similarity = cosine_similarity(queries, memory_banks[size], dim=-1).amax(dim=1)
            few_shot_maps.append(aggregate_window_scores((1 - max_similarity) / 2, size))
        few_shot_scores = np.mean(few_shot_maps, axis=0)
        patch_scores = (patch_scores + few_shot_scores) / 2
        expected_score = (expected_score + few_shot_scores.max()) / 2

    detector = create_small_detector(
        "winclip", object_name="board", faulty_states="bent; torn", crops=True, backend=backend.name
    )
    result = detector.fit(parts.train[:shots]).inspect(parts.test[-1])
    assert result.scores[0] == pytest.approx(expected_score, rel=1e-3)
    expected_maps = interpolate(torch.tensor(patch_scores)[None, None], (32, 32), mode="bilinear")
    assert_allclose(result.maps, expected_maps[0], rtol=1e-3)


@pytest.mark.parametrize("model_name", ["ViT-B-16-plus-240", "ViT-L-14-336"])
def test_gpu_batch_size_stays_within_attention_sequence_limit(model_name):
    with torch.device("meta"):
        clip = open_clip.CLIP(**open_clip.get_model_config(model_name))
        network = WindowEncoder(clip, crops=False)
    batch_size = (1 << 30) // network.bytes_per_image
    windows_per_image = (network.visual.grid_size[0] - 1) ** 2
    assert 4 <= batch_size <= 65_535 // windows_per_image // 4


def test_zero_shot_needs_no_training_images(parts_root, tmp_path, cli):
    shutil.copytree(parts_root / "board" / "test", tmp_path / "board" / "test")
    params = get_small_params("winclip")
    options = ["--method", "winclip", *(f"--set={name}={value}" for name, value in params.items())]
    assert cli("fit", "-o", tmp_path / "model", *options, "--set", "object_name=board")[0] == 0
    result = gpuad.evaluate(tmp_path / "board", "winclip", **params).categories["board"]
    scores = gpuad.load(tmp_path / "model").anomaly_score(result.category.test)
    assert_allclose(scores, result.scores, rtol=1e-5)
    assert result.model["shots"] == 0


def test_shots_limits_reference_images_and_nine_images_calibrate_threshold(parts):
    detector = create_small_detector("winclip", shots=2).fit(parts.train[:9])
    assert detector.describe()["shots"] == 2
    assert detector.model_.calibration.sample_count == 9
    assert np.isfinite(detector.inspect(parts.train[:9]).maps).all()
    with pytest.raises(DataError, match="shots=2"):
        detector.fit(parts.train[:1])


def test_model_file_omits_weights_and_verifies_their_digest(parts, tmp_path):
    create_small_detector("winclip").fit().save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 10_000
    modified_weights = safetensors.numpy.load_file(create_clip_weights())
    modified_weights["visual.proj"] *= 2
    weights_path = tmp_path / "modified.safetensors"
    safetensors.numpy.save_file(modified_weights, weights_path)
    with pytest.raises(UsageError, match="other weights"):
        gpuad.load(tmp_path / "model", weights=weights_path).inspect(parts.test)


def test_missing_weights_raise_instead_of_using_random_weights(monkeypatch):
    def fail_download(*_, **__):
        raise OSError("no route")

    with pytest.raises(UsageError, match="neither a file nor a tag"):
        create_small_detector("winclip", weights="missing.pt").fit()
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("open_clip.factory.download_pretrained", fail_download)
    with pytest.raises(BackendError, match=r"hf download timm/vit_base.*weights=FILE"):
        gpuad.create("winclip").fit()
