"""A fast configuration of each method. Networks are tiny, with seeded weights and no download."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

import gpuad


@cache
def _get_temporary_directory():
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def _write_seeded_weights(module, name):
    rng = np.random.default_rng(0)
    weights = {}
    for key, tensor in sorted(module.state_dict().items()):
        if tensor.ndim > 1:
            scale = tensor[0].numel() ** -0.5
            weights[key] = np.float32(scale) * rng.standard_normal(tensor.shape, np.float32)
        else:
            # Normalization layers are the identity, and biases are 0.
            fill_value = 1 if key.endswith(("weight", "var", "gamma")) else 0
            weights[key] = np.full_like(tensor.numpy(), fill_value)
    path = _get_temporary_directory() / f"{name}.safetensors"
    safetensors.numpy.save_file(weights, path)
    return str(path)


@cache
def create_timm_weights(name):
    """Write seeded random weights for the timm model `name`, and return the file's path."""
    import timm

    return _write_seeded_weights(timm.create_model(name), name)


@cache
def create_clip_weights():
    """Register "tiny-clip" with open_clip, write seeded weights, and return the file's path."""
    import open_clip

    encoder_config = {"layers": 2, "width": 16}
    config = {
        "embed_dim": 16,
        "vision_cfg": encoder_config | {"image_size": 32, "patch_size": 4, "head_width": 8},
        "text_cfg": encoder_config | {"context_length": 77, "vocab_size": 49408, "heads": 2},
    }
    config_path = _get_temporary_directory() / "tiny-clip.json"
    config_path.write_text(json.dumps(config))
    open_clip.add_model_config(config_path)
    return _write_seeded_weights(open_clip.create_model("tiny-clip"), "tiny-clip")


def get_small_params(method):
    """Return parameters with which `method` fits quickly."""
    return {"size": 32, **_PARAM_FACTORIES[method]()}


def _get_dino_params():
    return {
        "backbone": "test_vit",
        "weights": create_timm_weights("test_vit"),
        "layers": 0,
        "n_components": 16,
        "precision": "float32",
    }


def _get_training_params(**overrides):
    return {"steps": 4, "batch_size": 4, "precision": "float32", **overrides}


def _get_resnet_params(**overrides):
    return _get_training_params(
        backbone="test_resnet", weights=create_timm_weights("test_resnet"), **overrides
    )


# Factories defer writing weights, and importing torch, until a test uses the method.
_PARAM_FACTORIES = {
    "pca": lambda: {"n_components": 5},
    "ocsvm": lambda: {"n_components": 10},
    "patch-pca": lambda: {"n_components": 16, "filters": 8, "scales": 2},
    "dino": _get_dino_params,
    "autoencoder": lambda: _get_training_params(width=4, latent=8),
    "cutpaste": lambda: _get_resnet_params(n_components=8),
    "deep-svdd": lambda: _get_training_params(pretrained=False, width=4, latent=8),
    "patch-svdd": lambda: _get_training_params(pretrained=False, width=4, latent=4, bank_size=200),
    "winclip": lambda: {
        "model": "tiny-clip",
        "weights": create_clip_weights(),
        "precision": "float32",
    },
}


def create_small_detector(method, **params):
    """Create an unfitted detector from `get_small_params(method)`, overridden by `params`."""
    return gpuad.create(method, **get_small_params(method) | params)
