"""The predictor: precision as an argument, thread safety and shared weights."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuad
from gpuad.backend.strict import StrictBackend
from gpuad.features.dinov2 import backbone
from gpuad.features.dinov2.weights import MODEL_NAME
from gpuad.features.network import Network
from tests.small_detectors import create_small_detector, create_timm_weights


def create_dinov2_detector(**params):
    defaults = {"size": 28, "layers": 1, "n_components": 8, "blend": False}
    return gpuad.create(weights=create_timm_weights(MODEL_NAME), **defaults | params)


@pytest.fixture
def inject_float16_error(monkeypatch):
    """Make float16 differ from float32 by a chosen amount, and record each precision in use."""
    extract = Network.extract
    precisions = []

    def inject(error):
        def extract_with_error(self, pixels, context):
            precisions.append(context.precision)
            [(name, feature_map)] = extract(
                self, pixels, replace(context, precision="float32")
            ).items()
            values = feature_map.values
            if context.precision == "float16":
                values = values + error * context.backend.xp.sin(1e3 * values)
            return {name: feature_map._replace(values=values)}

        monkeypatch.setattr(Network, "extract", extract_with_error)
        return precisions

    return inject


def test_a_model_keeps_the_precision_of_its_threshold(parts, tmp_path):
    detector = create_small_detector("dino", precision="bfloat16").fit(parts.train[:10])
    detector.save(tmp_path / "m")
    loaded = gpuad.load(tmp_path / "m", precision="auto")
    assert_array_equal(loaded.anomaly_score(parts.test), detector.anomaly_score(parts.test))
    automatic = create_small_detector("dino", precision="auto").fit(parts.train[:1])
    assert automatic.model_.precision == "float32"


@pytest.mark.parametrize(("error", "is_used"), [(1e-4, True), (0.1, False)])
def test_another_precision_is_used_only_if_it_agrees(
    parts, inject_float16_error, caplog, error, is_used
):
    detector = create_small_detector("dino").fit(parts.train)
    expected = detector.anomaly_score(parts.test)
    inject_float16_error(error)
    scores = detector.set_params(precision="float16").anomaly_score(parts.test)
    assert_allclose(scores, expected, rtol=0.01)
    assert np.array_equal(scores, expected) != is_used
    assert ("so it runs in float32" in caplog.text) != is_used


@pytest.mark.parametrize(("error", "expected"), [(1e-4, "float16"), (0.1, "float32")])
def test_a_gpu_fit_extracts_in_float16_only_if_it_agrees(
    parts, inject_float16_error, monkeypatch, error, expected
):
    monkeypatch.setattr(StrictBackend, "is_gpu", True)
    precisions = inject_float16_error(error)
    detector = create_small_detector("dino", backend="strict", precision="auto", blend=False)
    detector.fit(parts.train[:10])
    assert precisions[-1] == expected
    assert detector.model_.precision == "float32"


def test_eight_threads_in_mixed_precisions_give_the_scores_of_one(parts):
    shared = create_dinov2_detector(precision="int8", blend=True).fit(parts.train[:12])
    images = parts.test[:8]
    # float32 fails this model's check, so the detector tries it and goes on in int8. The
    # predictor that is built directly has no check, and runs the same model in float32.
    fallback = copy(shared).set_params(precision="float32")
    context = shared.predictor.context.with_precision("float32")
    direct = type(shared.predictor).from_model(shared.model_, context)
    jobs = [
        shared.anomaly_score,
        lambda image: shared.inspect(image).scores,
        fallback.anomaly_score,
        lambda image: direct.score_batches(direct.read(shared.resolve_images(image))),
    ]
    tasks = [(job, image) for image in images for job in jobs]
    fallback.anomaly_score(images)
    expected = [job(image) for job, image in tasks]
    assert not np.allclose(expected[0], expected[3], rtol=1e-4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            scores = list(pool.map(lambda task: task[0](task[1]), tasks * 10))
    finally:
        sys.setswitchinterval(interval)
    assert_allclose(scores, expected * 10, rtol=2e-5)


def test_models_share_a_backbone_until_the_last_is_freed(parts, tmp_path, monkeypatch):
    for size in 28, 42:
        create_dinov2_detector(size=size, layers=2).fit(parts.train[:2]).save(tmp_path / str(size))
    gc.collect()
    runners = []
    create_runner = backbone.create_runner

    def record_runner(*arguments):
        runner = create_runner(*arguments)
        runners.append(weakref.ref(runner))
        return runner

    monkeypatch.setattr(backbone, "create_runner", record_runner)
    first = gpuad.load(tmp_path / "28")
    second = gpuad.load(tmp_path / "42")
    name = "model.blocks.2.mlp.fc1.weight"
    assert first.model_.extractor.weights[name] is second.model_.extractor.weights[name]
    first.anomaly_score(parts.test[0])
    expected = second.anomaly_score(parts.test[0])
    del first
    gc.collect()
    assert_array_equal(second.anomaly_score(parts.test[0]), expected)
    assert len(runners) == 1
    del second
    gc.collect()
    assert runners[0]() is None


def test_weights_that_differ_in_one_value_are_not_shared(parts):
    extractor = create_dinov2_detector().fit(parts.train[:2]).model_.extractor
    name = "model.blocks.1.mlp.fc2.weight"
    changed = extractor.weights[name].copy()
    changed[-1, -1] += 1
    other = replace(extractor, weights=extractor.weights | {name: changed})
    assert other.weights[name] is changed


def test_a_used_detector_can_be_pickled(parts):
    detector = create_dinov2_detector().fit(parts.train[:10])
    expected = detector.anomaly_score(parts.test)
    assert_array_equal(pickle.loads(pickle.dumps(detector)).anomaly_score(parts.test), expected)
