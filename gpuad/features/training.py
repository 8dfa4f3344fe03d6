"""A feature extractor whose network is trained on normal images, with presets and checkpoints."""

import hashlib
import math
import secrets
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gpuad import __version__
from gpuad.backend import Array, Backend, take_rows, to_numpy
from gpuad.features.network import Network, check_torch
from gpuad.interfaces import MIN_CALIBRATION_COUNT, ExecutionContext, FeatureExtractor
from gpuad.io.cache import get_configured_cache
from gpuad.storage.outputs import ANY_KIND, check_outputs

_MAX_CALIBRATION_COUNT = 128


@dataclass(frozen=True)
class TrainedExtractor(FeatureExtractor):
    """Trains a network. An interrupted fit resumes from its checkpoint when it is repeated.

    Attributes:
        architecture: Key of `gpuad.nets.ARCHITECTURES`.
        plan: Hyperparameters that the architecture's `train` function reads.
        precision: Floating-point precision of the training.
        checkpoint_directory: Directory for the checkpoints of unfinished runs. None uses the cache
            directory, if one is configured.
        random_state: Training seed; None draws a random one.
        feature_names: A name for each of the network's outputs.
    """

    architecture: str
    plan: dict[str, Any]
    precision: str
    checkpoint_directory: str | None
    random_state: int | None
    feature_names: tuple[str, ...]

    @property
    def trains_network(self) -> bool:
        return True

    @classmethod
    def from_preset(
        cls,
        method: str,
        preset: dict[str, Any],
        params: dict[str, Any],
        feature_names: tuple[str, ...],
    ) -> "TrainedExtractor":
        """Create the extractor of `method`. Detector `params` override `preset`, unless None."""
        plan = preset | {"preset": params["preset"]}
        plan |= {name: params[name] for name in (*plan, "steps") if params.get(name) is not None}
        if "pretrained" in plan:
            # As in `create_timm`: "" selects the default weights, and None random initialization.
            default_weights = "" if plan["pretrained"] else None
            plan["weights"] = params["weights"] or default_weights
            uses_backbone = plan["weights"] is not None or method == "cutpaste"
            plan["backbone"] = params["backbone"] if uses_backbone else None
        return cls(
            method,
            plan,
            params["precision"],
            params["checkpoints"],
            params["random_state"],
            feature_names,
        )

    def check_installed(self, backend: Backend) -> None:
        """Raise if PyTorch is unavailable for `backend`."""
        check_torch(backend)

    def estimate_working_bytes(self, shape: tuple[int, ...]) -> float:
        """Return the bytes needed for pixels of `shape`, including a copy of the training split."""
        return super().estimate_working_bytes(shape) + 0.8 * math.prod(shape)

    def get_calibration_indices(self, image_count: int) -> range:
        """Return the indices held out from training: about 20%, or none if images are too few."""
        if image_count < 2 * MIN_CALIBRATION_COUNT:
            return range(0)
        return range(min(max(image_count // 5, MIN_CALIBRATION_COUNT), _MAX_CALIBRATION_COUNT))

    def fit(self, pixels: Array, order: np.ndarray, context: ExecutionContext) -> Network:
        """Train on the images in `order` that are not held out, then delete the checkpoint."""
        from gpuad.backend.pytorch import enforce_determinism
        from gpuad.nets import ARCHITECTURES
        from gpuad.nets.running import (
            as_tensor,
            convert_memory_errors,
            seed_torch,
        )
        from gpuad.nets.training import Trainer

        backend = context.backend
        calibration_count = len(self.get_calibration_indices(len(order)))
        images = take_rows(pixels, order[calibration_count:])
        plan = dict(self.plan)
        samples_per_image = plan.pop("samples_per_image", None)
        if samples_per_image:
            sample_count = samples_per_image * images.shape[0]
            plan.setdefault("steps", math.ceil(sample_count / plan["batch_size"]))
        seed = secrets.randbits(62) if self.random_state is None else self.random_state
        checkpoint_path = self._get_checkpoint_path(images, seed)
        module_name = ARCHITECTURES[self.architecture][0]
        train = import_module(f"gpuad.nets.{module_name}").train
        with seed_torch(seed), convert_memory_errors(), enforce_determinism():
            device_images = as_tensor(images, backend)
            network, history = train(
                Trainer(device_images, plan, seed, self.precision, checkpoint_path, backend)
            )
        if checkpoint_path:
            for path in checkpoint_path.parent.glob(f"{checkpoint_path.stem}.*"):
                path.unlink(missing_ok=True)
        return Network.from_module(network, self.feature_names, history, context)

    def _get_checkpoint_path(self, images: Array, seed: int) -> Path | None:
        """Return the run's checkpoint path, or None if no directory is configured.

        The file name is a digest of all inputs of the run, so no other run can resume from it.
        """
        if self.checkpoint_directory:
            directory = Path(self.checkpoint_directory)
            check_outputs((directory / "checkpoint", ANY_KIND))
        elif cache := get_configured_cache():
            directory = cache.directory / "checkpoints"
        else:
            return None
        run_key = __version__, sorted(self.plan.items()), seed, images.shape
        digest = hashlib.sha256(repr(run_key).encode())
        digest.update(np.ascontiguousarray(to_numpy(images)).data)
        return directory / f"{self.architecture}-{digest.hexdigest()[:24]}.checkpoint"
