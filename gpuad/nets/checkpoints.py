"""Checkpoints of unfinished training runs, in the safetensors format."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from gpuad.errors import DataError
from gpuad.progress import log
from gpuad.storage.outputs import write_atomically


def save_checkpoint(
    path: Path, module: nn.Module, optimizer: torch.optim.Optimizer, history: Tensor
) -> None:
    """Save the weights, the optimizer state and the `history` of the completed steps.

    A write failure is only logged, so that it never aborts training.
    """
    tensors = {"history": history}
    tensors |= {f"weights/{name}": tensor for name, tensor in module.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    content = safetensors.torch.save(
        {name: tensor.contiguous() for name, tensor in tensors.items()}
    )
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.chmod(0o600)  # weights can leak private training images
            temporary_path.write_bytes(content)
    except DataError as error:
        log.warning("The checkpoint was not saved: %s", error)


def load_checkpoint(
    path: Path | None, module: nn.Module, optimizer: torch.optim.Optimizer, history: Tensor
) -> int:
    """Restore `module`, `optimizer` and the leading rows of `history` in place.

    Returns:
        The number of completed steps, or 0 if the checkpoint is missing or corrupt.
    """
    if path is None or not path.is_file():
        return 0
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError:
        log.warning("The checkpoint %s is corrupt, so training restarts from step 0.", path)
        return 0
    saved_history = tensors.pop("history")
    completed_steps = len(saved_history)
    history[:completed_steps] = saved_history

    groups: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        group, _, key = name.partition("/")
        groups.setdefault(group, {})[key] = tensor
    module.load_state_dict(groups.pop("weights"))
    optimizer_state = {int(index): state for index, state in groups.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
    # A fused optimizer requires each state tensor in its parameter's memory format.
    for parameter, state in optimizer.state.items():
        for key, tensor in state.items():
            if tensor.ndim:
                state[key] = torch.empty_like(parameter).copy_(tensor)
    log.info("Resuming from step %d of %d, from %s", completed_steps, len(history), path)
    return completed_steps
