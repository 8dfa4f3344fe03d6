"""Models with several named branches: shared backbone passes, feature unions and tiling."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pytest
import safetensors.numpy
import timm
import torch
from numpy.testing import assert_allclose

import gpuad
from gpuad import detectors
from gpuad.backend import get_backend
from gpuad.detectors.base import Detector
from gpuad.errors import UsageError
from gpuad.features.backbones import BackboneExtractor
from gpuad.features.dinov2 import backbone as dinov2_backbone
from gpuad.features.dinov2.weights import MODEL_NAME as DINOV2_NAME
from gpuad.features.filters import PCAFilterExtractor
from gpuad.features.tiling import FittedTiledExtractor
from gpuad.features.union import FeatureUnion
from gpuad.interfaces import Branch, ExecutionContext, ModelSpec
from gpuad.nets import training
from gpuad.postprocessing.aggregators import TopKMean
from gpuad.postprocessing.fusion import ScoreFusion
from gpuad.scorers.gaussians import AlignedOnlyScorer, GaussianScorer, PositionalGaussianScorer
from tests.small_detectors import create_small_detector, create_timm_weights
from tests.synthetic_images import create_gray_textures

CPU_CONTEXT = ExecutionContext(get_backend("cpu"))
LAYER_GROUPS = ("early", (0,)), ("late", (1, 2)), ("all", (0, 1, 2))
FILTER_EXTRACTOR = PCAFilterExtractor(filter_count=4, scale_count=2, random_state=0)
SCORER = GaussianScorer(n_components=8)


@pytest.fixture
def create_detector(monkeypatch):
    """A function that registers a method with an extractor and branches, and creates a detector."""
    monkeypatch.setattr(detectors, "_METHODS", detectors._METHODS.copy())

    def create_fusion_detector(extractor, branches, **params):
        @gpuad.register
        @dataclass(kw_only=True, eq=False)
        class FusionDetector(Detector):
            method = "fusion"

            def build_spec(self):
                return ModelSpec(extractor, tuple(branches), ScoreFusion(TopKMean(0.01, sigma=0.5)))

        return gpuad.create("fusion", **params)

    return create_fusion_detector


def create_branches(*feature_names):
    return [Branch(name, name, SCORER) for name in feature_names]


def create_backbone_extractor(backbone, layer_groups, scale=1.0):
    return BackboneExtractor(backbone, layer_groups, create_timm_weights(backbone), scale)


def extract_feature_maps(extractor, pixels, context):
    return extractor.fit(pixels, np.arange(len(pixels)), context).extract(pixels, context)


@pytest.mark.parametrize("backbone", [DINOV2_NAME, "test_vit", "test_resnet"])
def test_each_layer_group_matches_a_single_group_extractor(backbone, backend, parts):
    context = ExecutionContext(backend)
    pixels = parts.train[:2]
    extractor = create_backbone_extractor(backbone, LAYER_GROUPS)
    feature_maps = extract_feature_maps(extractor, pixels, context)
    assert list(feature_maps) == ["early", "late", "all"]
    for name, layers in LAYER_GROUPS:
        single_group_extractor = replace(extractor, layers=((name, layers),))
        expected = extract_feature_maps(single_group_extractor, pixels, context)[name]
        actual_values = backend.to_numpy(feature_maps[name].values)
        assert_allclose(actual_values, backend.to_numpy(expected.values), atol=1e-5)
        assert feature_maps[name].stride == expected.stride
    # If the groups gave equal maps, the comparison above could not detect a mix-up.
    host_maps = [backend.to_numpy(values) for values, _ in feature_maps.values()]
    for left, right in combinations(host_maps, 2):
        assert left.shape != right.shape or np.abs(left - right).max() > 0.01


def test_dinov2_runs_once_for_all_branches(create_detector, parts, monkeypatch):
    original_get_runner = dinov2_backbone.get_or_create_runner
    batch_sizes = []

    def get_recording_runner(*arguments):
        runner = original_get_runner(*arguments)

        def record_run(tokens, *options):
            batch_sizes.append(tokens.shape[0])
            return runner(tokens, *options)

        return record_run

    monkeypatch.setattr(dinov2_backbone, "get_or_create_runner", get_recording_runner)
    extractor = create_backbone_extractor(DINOV2_NAME, LAYER_GROUPS)
    detector = create_detector(extractor, create_branches("early", "late", "all"), size=28)
    detector.fit(parts.train[:10])
    assert len(detector.model_.branches) == 3
    assert sum(batch_sizes) == 10
    detector.inspect(parts.test[:3])
    assert sum(batch_sizes) == 10 + 3


def test_timm_backbone_runs_once_for_all_branches(create_detector, parts):
    batch_sizes = []

    def record_block(module, _, tokens):
        if isinstance(module, timm.models.vision_transformer.Block):
            batch_sizes.append(tokens.shape[0])

    extractor = create_backbone_extractor("test_vit", LAYER_GROUPS)
    detector = create_detector(extractor, create_branches("early", "late", "all"), size=32)
    block_count = 3
    with torch.nn.modules.module.register_module_forward_hook(record_block):
        detector.fit(parts.train[:10])
        assert len(detector.model_.branches) == 3
        assert sum(batch_sizes) == block_count * 10
        detector.inspect(parts.test[:3])
        assert sum(batch_sizes) == block_count * (10 + 3)


def assert_weights_are_shared(feature_union):
    """Check that both scales hold the same arrays, except for the position embedding."""
    fine_weights, coarse_weights = (extractor.weights for extractor in feature_union.extractors)
    unshared_names = [
        name for name in fine_weights if fine_weights[name] is not coarse_weights[name]
    ]
    assert unshared_names == ["model.pos_embed"]


@pytest.mark.parametrize(("backbone", "patch_size"), [(DINOV2_NAME, 14), ("test_vit", 16)])
def test_two_scales_share_weights_in_memory_and_in_the_model_file(
    create_detector, backbone, patch_size, parts, tmp_path
):
    fine_extractor = create_backbone_extractor(backbone, (("fine", (0,)), ("fine_late", (1,))))
    coarse_extractor = create_backbone_extractor(backbone, (("coarse", (0, 1)),), scale=0.5)
    size = 4 * patch_size
    detector = create_detector(
        FeatureUnion((fine_extractor, coarse_extractor)),
        create_branches("fine", "fine_late", "coarse"),
        size=size,
    )
    feature_union = detector.fit(parts.train[:10]).model_.extractor
    feature_maps = feature_union.extract(create_gray_textures(1, (size, size)), CPU_CONTEXT)
    geometry = {
        name: (values.shape[1:3], stride) for name, (values, stride) in feature_maps.items()
    }
    assert geometry == {
        "fine": ((4, 4), patch_size),
        "fine_late": ((4, 4), patch_size),
        "coarse": ((2, 2), 2 * patch_size),
    }
    assert_weights_are_shared(feature_union)

    model_path = tmp_path / "model"
    detector.save(model_path)
    tensor_names = list(safetensors.numpy.load_file(model_path))
    for weight_name in feature_union.extractors[0].weights:
        copy_count = sum(name.endswith(f".weights.{weight_name}") for name in tensor_names)
        assert copy_count == (2 if weight_name == "model.pos_embed" else 1), weight_name

    loaded = gpuad.load(model_path)
    assert_weights_are_shared(loaded.model_.extractor)
    assert [branch.name for branch in loaded.model_.branches] == ["fine", "fine_late", "coarse"]
    assert loaded.threshold_ == detector.threshold_
    expected = detector.inspect(parts.test[:3])
    actual = loaded.inspect(parts.test[:3])
    assert_allclose(actual.scores, expected.scores, rtol=1e-5)
    assert_allclose(actual.maps, expected.maps, rtol=1e-5)


@pytest.mark.parametrize("is_trained_first", [True, False])
def test_trained_extractor_in_a_union_does_not_train_on_calibration_images(
    create_detector, parts, monkeypatch, is_trained_first
):
    original_trainer = training.Trainer
    training_sets = []

    def record_trainer(images, *arguments):
        training_sets.append({image.tobytes() for image in images.permute(0, 2, 3, 1).numpy()})
        return original_trainer(images, *arguments)

    monkeypatch.setattr(training, "Trainer", record_trainer)
    autoencoder_spec = create_small_detector("autoencoder").build_spec()
    extractors = [autoencoder_spec.extractor, FILTER_EXTRACTOR]
    if not is_trained_first:
        extractors.reverse()
    branches = [*autoencoder_spec.branches, *create_branches("filters.patches")]
    detector = create_detector(
        FeatureUnion(tuple(extractors)), branches, size=32, keep_suspects=True
    )
    detector.fit(parts.train)

    [training_set] = training_sets
    is_held_out = np.array([image.tobytes() not in training_set for image in parts.train])
    assert is_held_out.sum() == 9
    held_out_scores = detector.training_.scores[is_held_out]
    assert_allclose(detector.model_.calibration.scores, np.sort(held_out_scores), rtol=1e-6)


def test_inapplicable_scorer_leaves_no_branch(create_detector, parts, tmp_path):
    aligned_branch = Branch(
        "aligned", "filters.patches", AlignedOnlyScorer(PositionalGaussianScorer())
    )
    other_branches = [
        Branch("primary", "filters.patches", SCORER),
        Branch("secondary", "filters.patches", GaussianScorer(n_components=2), weight=0.5),
    ]
    textures = create_gray_textures(24, (64, 64))
    without_branch = create_detector(FILTER_EXTRACTOR, other_branches, size=64)
    expected_scores = without_branch.fit(textures[:20]).anomaly_score(textures[20:])

    branches = [other_branches[0], aligned_branch, other_branches[1]]
    detector = create_detector(FILTER_EXTRACTOR, branches, size=64).fit(parts.train)
    assert [branch.name for branch in detector.model_.branches] == [
        "primary",
        "aligned",
        "secondary",
    ]
    detector.fit(textures[:20]).save(tmp_path / "model")
    loaded = gpuad.load(tmp_path / "model")
    assert [branch.name for branch in loaded.model_.branches] == ["primary", "secondary"]
    assert_allclose(loaded.anomaly_score(textures[20:]), expected_scores, rtol=1e-6)


def test_unknown_feature_name_raises_with_the_valid_names(create_detector, parts):
    detector = create_detector(FILTER_EXTRACTOR, create_branches("filters.patch"), size=32)
    expected_message = (
        r"Unknown feature map 'filters\.patch'\. Did you mean 'filters\.patches'\? "
        r"Choose from: filters\.patches\."
    )
    with pytest.raises(UsageError, match=expected_message):
        detector.fit(parts.train)


def test_duplicate_feature_name_in_a_union_raises(create_detector, parts):
    feature_union = FeatureUnion((FILTER_EXTRACTOR, FILTER_EXTRACTOR))
    detector = create_detector(feature_union, create_branches("filters.patches"), size=32)
    with pytest.raises(UsageError, match=r"name a feature map 'filters\.patches'"):
        detector.fit(parts.train)


@pytest.mark.parametrize(
    ("backbone", "patch_size"), [("vit_small_patch8_224", 8), ("vit_small_patch32_224", 32)]
)
def test_timm_transformer_is_tiled_by_its_patch_size(backbone, patch_size):
    detector = gpuad.create(
        "dino", backbone=backbone, weights=create_timm_weights(backbone), layers=0, blend=False
    )
    extractor = detector.build_spec().extractor
    order = np.arange(1)

    small_image = create_gray_textures(1, (28 * patch_size, 40 * patch_size))
    assert not isinstance(extractor.fit(small_image, order, CPU_CONTEXT), FittedTiledExtractor)

    # Two tiles of 28 patches that overlap by 2 cover 54 patches.
    large_image = create_gray_textures(1, (28 * patch_size, 54 * patch_size))
    tiled = extractor.fit(large_image, order, CPU_CONTEXT)
    assert tiled.describe()["tiles"] == 2
    values, stride = tiled.extract(large_image, CPU_CONTEXT)["backbone"]
    assert values.shape[1:3] == (28, 54)
    assert stride == patch_size
    left_tile = large_image[:, :, : 28 * patch_size]
    left_values = extract_feature_maps(extractor, left_tile, CPU_CONTEXT)["backbone"].values
    assert_allclose(values[:, :, :27], left_values[:, :, :27], atol=1e-4)
