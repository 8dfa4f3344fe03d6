"""The trained methods and their shared training loop."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import gpuad
from gpuad.errors import SolverError
from gpuad.features.training import TrainedExtractor
from gpuad.inference.predictor import Predictor
from gpuad.metrics.image import compute_auroc
from gpuad.nets import augment, training
from gpuad.nets.autoencoder import compute_ssim
from gpuad.nets.patch_svdd import PatchSVDD
from tests.sample_images import create_sample_arrays
from tests.small_detectors import create_small_detector, create_timm_weights, get_small_params

LONG_TRAINING_PARAMS = {
    "autoencoder": {"steps": 150, "batch_size": 8, "width": 8},
    "cutpaste": {"steps": 120, "batch_size": 8, "learning_rate": 0.02, "n_components": 32},
    "deep-svdd": {"steps": 100, "batch_size": 16, "learning_rate": 1e-3, "latent": 32},
    "patch-svdd": {"steps": 150, "batch_size": 16, "learning_rate": 2e-3, "width": 8, "latent": 16},
}
CHANCE_ACCURACY = {"cutpaste": 1 / 3, "patch-svdd": 1 / 8}
# The top-level module of each weight that is trained on top of a frozen backbone.
TRAINED_HEAD_MODULES = {"cutpaste": ["judge", "judge"], "patch-svdd": ["small", "large", "large"]}


def get_network(detector):
    return detector.model_.extractor


@pytest.mark.parametrize(
    ("method", "overrides"),
    [
        *((name, {}) for name in LONG_TRAINING_PARAMS),
        ("cutpaste", {"frozen": False}),
        ("patch-svdd", {"stages": False}),
    ],
)
def test_training_reduces_loss_and_detects_synthetic_anomaly(method, overrides):
    dataset = create_sample_arrays("flange", size=64, train=20, test=16)
    params = LONG_TRAINING_PARAMS[method] | overrides
    if method == "patch-svdd":
        params = params | {"weights": create_timm_weights("resnet18")}
    detector = create_small_detector(method, size=64, **params).fit(dataset.train)
    summary = detector.describe()["training"]
    assert summary["last_loss"] < 0.92 * summary["first_loss"]
    if method in CHANCE_ACCURACY:
        assert summary["pretext_accuracy"] > CHANCE_ACCURACY[method] + 0.1

    untrained = create_small_detector(method, size=64, **params | {"steps": 0}).fit(dataset.train)
    trained_weights = get_network(detector).weights
    changed_names = [
        name
        for name, initial_weight in get_network(untrained).weights.items()
        if name.endswith("weight") and (initial_weight != trained_weights[name]).any()
    ]
    if method in TRAINED_HEAD_MODULES and not overrides:
        assert [name.partition(".")[0] for name in changed_names] == TRAINED_HEAD_MODULES[method]
    else:
        assert len(changed_names) >= 4

    normal = dataset.test[~dataset.defective]
    anomalous = normal.copy()
    anomalous[:, 12:22, 36:46] = 255, 40, 40
    result = detector.inspect(np.concatenate([normal, anomalous]))
    assert result.scores[:8].std() > 1e-3 * result.scores.mean()
    assert compute_auroc(np.arange(16) >= 8, result.scores) > 0.9
    if detector.has_maps:
        for anomaly_map in result.maps[8:]:
            assert anomaly_map[12:22, 36:46].mean() > np.quantile(anomaly_map, 0.8)


def test_untrained_patch_classifier_scales_all_scores_equally(parts):
    def compute_scores(frozen):
        detector = create_small_detector("cutpaste", steps=0, frozen=frozen)
        return detector.fit(parts.train).anomaly_score(parts.test)

    score_ratios = compute_scores(frozen=True) / compute_scores(frozen=False)
    assert_allclose(score_ratios, 1 + 0.2 * np.log(3), rtol=1e-4)


@pytest.mark.parametrize("shape", ["64x300", "200x70"])
@pytest.mark.parametrize("method", ["cutpaste", "patch-svdd"])
def test_frozen_backbone_accepts_elongated_and_uniform_images(method, shape, parts, tmp_path):
    params = {
        "backbone": "test_resnet",
        "weights": create_timm_weights("test_resnet"),
        "pretrained": True,
    }
    for train_images in parts.train[:3], np.full_like(parts.train[:3], 90):
        detector = create_small_detector(method, size=shape, false_alarm_rate=None, **params)
        detector.fit(train_images)
        detector.save(tmp_path / "model")
        scores = gpuad.load(tmp_path / "model").anomaly_score(parts.test[:2])
        assert_allclose(scores, detector.anomaly_score(parts.test[:2]), rtol=1e-3)


@pytest.mark.parametrize("method", LONG_TRAINING_PARAMS)
def test_paper_preset_fits_saves_and_loads(method, parts, tmp_path, device):
    overrides = {"backbone": "test_resnet"} if method == "cutpaste" else {}
    detector = gpuad.create(
        method,
        preset="paper",
        size="32x48",
        grayscale=True,
        steps=2,
        batch_size=2,
        backend=device,
        **overrides,
    ).fit(parts.train[:4])
    detector.save(tmp_path / "model")
    scores = gpuad.load(tmp_path / "model", device).anomaly_score(parts.test[:2])
    assert_allclose(scores, detector.anomaly_score(parts.test[:2]), rtol=1e-3)
    assert scores[0] != scores[1]
    if method == "patch-svdd":
        assert detector.describe()["bank_size"] == 4 * (25 * 25 + 5 * 5)


@pytest.mark.parametrize("method", ["autoencoder", "cutpaste"])
def test_interrupted_training_resumes_to_identical_weights(method, parts, tmp_path, monkeypatch):
    detector = create_small_detector(method, steps=6, checkpoints=tmp_path)
    expected = get_network(detector.fit(parts.train))
    monkeypatch.setattr(training, "_LOSS_CHECK_INTERVAL_STEPS", 2)
    monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    # CutPaste creates one sampler for its dataset before the first step.
    setup_sampler_count = 1 if method == "cutpaste" else 0
    sampler_count = 0

    def create_sampler_or_interrupt(*arguments):
        nonlocal sampler_count
        sampler_count += 1
        if sampler_count == setup_sampler_count + 5:
            raise KeyboardInterrupt
        return augment.RandomSampler(*arguments)

    monkeypatch.setattr(training, "RandomSampler", create_sampler_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        detector.fit(parts.train)
    assert len(list(tmp_path.iterdir())) == 1
    resumed = get_network(detector.fit(parts.train))
    assert sampler_count == 2 * setup_sampler_count + 5 + 2
    assert resumed.history == expected.history
    for name, weight in expected.weights.items():
        assert_array_equal(resumed.weights[name], weight)
    assert not list(tmp_path.iterdir())


def test_non_finite_loss_raises_solver_error(parts):
    with pytest.raises(SolverError, match=r"not finite at step \d.*learning_rate"):
        create_small_detector("autoencoder", learning_rate=1e30, loss="l2").fit(parts.train)


def test_tf32_setting_is_overridden_and_restored(parts, request):
    configs = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    for config in configs:
        request.addfinalizer(partial(setattr, config, "fp32_precision", config.fp32_precision))
        config.fp32_precision = "tf32"
    recorded_settings = set()

    def record_settings(*_):
        precisions = [config.fp32_precision for config in configs]
        recorded_settings.add((*precisions, torch.backends.cudnn.deterministic))

    with torch.nn.modules.module.register_module_forward_hook(record_settings):
        create_small_detector("autoencoder").fit(parts.train).anomaly_score(parts.test)
    assert recorded_settings == {("ieee", "ieee", True)}
    assert [config.fp32_precision for config in configs] == ["tf32", "tf32"]


def test_training_preserves_global_torch_rng_state(parts):
    state = torch.get_rng_state()
    create_small_detector("cutpaste").fit(parts.train)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("image_count", "held_out_count"), [(8, 0), (9, 9), (18, 9), (40, 9)])
def test_threshold_is_calibrated_on_held_out_images(
    parts, monkeypatch, image_count, held_out_count
):
    fit_calls = []
    original_fit = TrainedExtractor.fit

    def record_fit(self, pixels, order, context):
        network = original_fit(self, pixels, order, context)
        fit_calls.append((network, order[len(self.get_calibration_indices(len(order))) :]))
        return network

    monkeypatch.setattr(TrainedExtractor, "fit", record_fit)
    train = parts.train[:image_count]
    detector = create_small_detector("autoencoder").fit(train)
    expected = []
    for network, train_indices in fit_calls[1:] or fit_calls:
        model = replace(detector.model_, extractor=network)
        predictor = Predictor.from_model(model, detector.predictor.context)
        held_out_images = np.delete(train, train_indices, 0)
        if len(held_out_images):
            expected += list(predictor.score_pixels(held_out_images).scores)
    assert len(expected) == held_out_count
    assert_allclose(detector.model_.calibration.scores, sorted(expected), rtol=1e-4)


def test_trained_method_passes_parity_check(parts_root, device):
    params = get_small_params("cutpaste")
    assert gpuad.parity(parts_root / "board", "cutpaste", backend=device, **params).passed


@pytest.mark.parametrize("backbone", [None, "resnet18"])
def test_patch_svdd_dense_pass_matches_per_patch_embeddings(backbone):
    torch.manual_seed(0)
    network = PatchSVDD((128, 144), 3, 4, 8, 4, backbone).eval()
    network.mean = torch.rand(3, 128, 144)
    pixels = torch.rand(1, 3, 128, 144)
    with torch.no_grad():
        for feature_map, size, stride in zip(network(pixels), (32, 64), (4, 16), strict=True):
            patches = (pixels - network.mean)[0].unfold(1, size, stride).unfold(2, size, stride)
            expected = network.embed_patches(patches.flatten(1, 2).transpose(0, 1))
            tolerance = 0.01 * float(expected.std(dim=0).mean())
            assert_allclose(feature_map[0].flatten(1).T, expected, atol=tolerance)


def test_deep_svdd_has_no_bias_and_fixed_nonzero_center(parts):
    weights = get_network(create_small_detector("deep-svdd").fit(parts.train)).weights
    assert not any(name.endswith("bias") for name in weights)
    assert np.abs(weights["centre"]).min() >= np.float32(0.1)
    untrained = create_small_detector("deep-svdd", steps=0).fit(parts.train)
    assert_array_equal(weights["centre"], get_network(untrained).weights["centre"])


@pytest.mark.parametrize("variant", ["patch", "cutout", "scar", "plain-scar"])
def test_cutpaste_anomaly_areas_match_paper(variant):
    images = torch.rand(200, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    rng = augment.RandomSampler(np.random.default_rng(0), torch.device("cpu"))
    augmented = augment.apply_cutpaste(images, variant, rng)
    masks = (augmented != images).any(dim=1)
    areas = masks.sum(dim=(1, 2))
    is_scar = variant in ("scar", "plain-scar")
    min_area = 20 if is_scar else 0.02 * 128**2
    max_area = 400 if is_scar else 0.15 * 128**2
    assert 0.7 * min_area < areas.min() < 1.8 * min_area
    assert 0.85 * max_area < areas.max() < 1.1 * max_area
    is_uniform = augmented[0][:, masks[0]].std(dim=1).max() < 1e-6
    assert is_uniform == (variant in ("cutout", "plain-scar"))


def test_ssim_matches_reference_formula():
    x, noise = np.random.default_rng(0).random((2, 30, 40))
    y = (x + noise) / 2
    compute_local_mean = partial(ndimage.uniform_filter, size=11)
    mean_x = compute_local_mean(x)
    mean_y = compute_local_mean(y)
    variance_x = compute_local_mean(x**2) - mean_x**2
    variance_y = compute_local_mean(y**2) - mean_y**2
    covariance = compute_local_mean(x * y) - mean_x * mean_y
    expected = (2 * mean_x * mean_y + 1e-4) * (2 * covariance + 9e-4)
    expected /= (mean_x**2 + mean_y**2 + 1e-4) * (variance_x + variance_y + 9e-4)
    actual = compute_ssim(torch.tensor(x[None, None]).float(), torch.tensor(y[None, None]).float())
    assert_allclose(actual[0, 0, 5:-5, 5:-5], expected[5:-5, 5:-5], atol=1e-4)


def test_autoencoder_reconstructs_input(parts):
    reconstruction = create_small_detector("autoencoder").fit(parts.train).reconstruct(parts.test)
    assert reconstruction.shape == parts.test.shape
    assert np.abs(reconstruction - parts.test).mean() < 15
