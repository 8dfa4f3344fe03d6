"""The training loop that all trained methods share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpuad.backend import Backend
from gpuad.errors import SolverError
from gpuad.nets.augment import RandomSampler
from gpuad.nets.checkpoints import load_checkpoint, save_checkpoint
from gpuad.nets.running import Net, get_torch_device
from gpuad.progress import track_progress

# Reading the loss synchronizes the device, so it is not checked at every step.
_LOSS_CHECK_INTERVAL_STEPS = 25
_CHECKPOINT_INTERVAL_SECONDS = 60.0


class StepOutput(NamedTuple):
    """The scalar loss of one training step, and the pretext task's accuracy in [0, 1], if any."""

    loss: Tensor
    accuracy: Tensor | None = None


#: A trained network and its summary from `Trainer.fit`.
TrainingResult = tuple[Net, dict[str, float]]


def get_constant_lr_factor(_progress: float) -> float:
    """Return 1, which keeps the learning rate constant."""
    return 1.0


def compute_cosine_lr_factor(progress: float) -> float:
    """Return the cosine annealing factor, which falls from 1 to 0 as `progress` goes to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Trainer:
    """The data and configuration of one training run.

    Attributes:
        images: Training images in [0, 255] on the device, shape (n, c, h, w).
        plan: The method's hyperparameters, including "steps" and "learning_rate".
        seed: Seed of the batches and augmentations.
        precision: Name of the torch dtype for autocast, or "auto".
        checkpoint: Path of the checkpoint to resume from and save to, or None.
        backend: Backend that selects the torch device.
    """

    images: Tensor
    plan: dict[str, Any]
    seed: int
    precision: str
    checkpoint: Path | None
    backend: Backend

    def create_adam(self, module: nn.Module, weight_decay: float = 0.0) -> torch.optim.Optimizer:
        """Move `module` to the device, and create a fused Adam for its trainable parameters."""
        module.to(self.images.device)
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        learning_rate = self.plan["learning_rate"]
        return torch.optim.Adam(trainable, learning_rate, weight_decay=weight_decay, fused=True)

    def create_sampler(self, step: int) -> RandomSampler:
        """Create a sampler seeded by `step`, so that a resumed run samples the same batches."""
        host_rng = np.random.default_rng([self.seed, step])
        return RandomSampler(host_rng, get_torch_device(self.backend))

    def fit(
        self,
        module: nn.Module,
        compute_loss: Callable[[RandomSampler], StepOutput],
        optimizer: torch.optim.Optimizer,
        schedule: Callable[[float], float] = get_constant_lr_factor,
    ) -> dict[str, float]:
        """Train `module` for `plan["steps"]` steps, resuming from the checkpoint if it exists.

        Args:
            module: Holds every weight that `compute_loss` uses. It is left in eval mode.
            compute_loss: Samples one batch and runs the forward pass.
            optimizer: Optimizer of `module`'s parameters.
            schedule: Maps the progress in [0, 1) to a factor on `plan["learning_rate"]`.

        Returns:
            "steps" and, where they exist, "first_loss", "last_loss" and "pretext_accuracy".

        Raises:
            SolverError: If the loss becomes NaN or infinite.
        """
        device = get_torch_device(self.backend)
        step_count = self.plan["steps"]
        dtype = _resolve_dtype(self.precision, device)
        scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        history = torch.zeros(step_count, 2, device=device)  # columns: loss, accuracy
        start_step = load_checkpoint(self.checkpoint, module, optimizer, history)
        saved_at = monotonic()
        remaining_steps = range(start_step, step_count)
        with torch.enable_grad():
            for step in track_progress(remaining_steps, "training", len(remaining_steps)):
                for group in optimizer.param_groups:
                    group["lr"] = self.plan["learning_rate"] * schedule(step / step_count)
                rng = self.create_sampler(step)
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss, accuracy = compute_loss(rng)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                history[step, 0] = loss.detach()
                history[step, 1] = math.nan if accuracy is None else accuracy

                completed_steps = step + 1
                is_last_step = completed_steps == step_count
                if completed_steps % _LOSS_CHECK_INTERVAL_STEPS == 0 or is_last_step:
                    self._check_losses_finite(history[:completed_steps, 0])
                    if self.checkpoint and monotonic() - saved_at >= _CHECKPOINT_INTERVAL_SECONDS:
                        save_checkpoint(
                            self.checkpoint, module, optimizer, history[:completed_steps]
                        )
                        saved_at = monotonic()
        module.eval()
        return _summarize_history(history.cpu().numpy())

    def _check_losses_finite(self, losses: Tensor) -> None:
        is_finite = losses.isfinite()
        if not is_finite.all():
            failed_step = int(is_finite.int().argmin()) + 1
            raise SolverError(
                f"The training loss is not finite at step {failed_step}. Lower "
                f"learning_rate={self.plan['learning_rate']}, or set precision=float32."
            )


def _resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve "auto" to 16 bits where supported, preferring bfloat16: it needs no loss scaling."""
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _summarize_history(history: np.ndarray) -> dict[str, float]:
    """Average the (loss, accuracy) rows of `history` over the first 2% and last 10% of steps."""
    step_count = len(history)
    if step_count == 0:
        return {"steps": 0}
    first_steps = history[: math.ceil(step_count / 50)]
    last_steps = history[-math.ceil(step_count / 10) :]
    means = {
        "first_loss": first_steps[:, 0].mean(),
        "last_loss": last_steps[:, 0].mean(),
        "pretext_accuracy": last_steps[:, 1].mean(),
    }
    finite_means = {name: float(mean) for name, mean in means.items() if np.isfinite(mean)}
    return {"steps": step_count} | finite_means
