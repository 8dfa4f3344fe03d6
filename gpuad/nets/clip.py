"""A frozen CLIP model that embeds prompts, images and windows of image tokens."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuad.backend import Backend
from gpuad.backend.pytorch import enforce_determinism
from gpuad.errors import BackendError, UsageError, make_unknown_name_error, require_extra
from gpuad.hub import describe_load_error, find_cached_checkpoint
from gpuad.nets.running import (
    convert_memory_errors,
    get_torch_device,
    normalize_images,
    resize_images,
    seed_torch,
)

with require_extra("deep", "WinCLIP's networks"):
    import open_clip

_WINDOW_SIZES = 2, 3
# (y, x) of the four corner crops and the center crop, in units of the margin.
_FIVE_CROP_OFFSETS = (0, 0), (0, 2), (1, 1), (2, 0), (2, 2)


def load_clip(name: str, weights: str) -> Any:
    """Load a pretrained open_clip model in eval mode. It never falls back to random weights.

    Args:
        name: open_clip model name.
        weights: Path of a checkpoint, or one of open_clip's pretrained tags for `name`.

    Raises:
        UsageError: If `name` or `weights` is unknown, or the model is not a plain CLIP ViT.
        BackendError: If the weights cannot be downloaded or read.
    """
    if name not in open_clip.list_models():
        raise make_unknown_name_error("open_clip model", name, open_clip.list_models())
    tags = open_clip.list_pretrained_tags_by_model(name)
    if weights not in tags:
        weights = str(Path(weights).expanduser())
        if not Path(weights).is_file():
            raise UsageError(
                f"weights: {weights} is neither a file nor a tag of {name} ({', '.join(tags)}). "
                "Set weights to one of those tags, or to the checkpoint's path."
            )
    config = open_clip.get_pretrained_cfg(name, weights)
    repository, _, filename = config.get("hf_hub", "").rpartition("/")
    checkpoint = weights
    if repository:  # Given a tag, open_clip sends a request even if the file is in the cache.
        filename = filename or "open_clip_pytorch_model.bin"
        checkpoint = find_cached_checkpoint(repository, filename) or weights
    try:
        with seed_torch(0):
            clip = open_clip.create_model(
                name, checkpoint, force_preprocess_cfg=config, require_pretrained=True
            )
    except Exception as error:  # the hub client and the loaders raise many exception types
        cause = describe_load_error(error, is_download=checkpoint in tags)
        remedy = "Copy"
        if repository:
            remedy = f"With network access, run: hf download {repository}. Otherwise, copy"
        raise BackendError(
            f"The weights {weights} of {name} could not be loaded ({cause}). {remedy} that "
            "model's checkpoint to this machine, and set weights=FILE."
        ) from error
    has_class_token = getattr(clip.visual, "pool_type", "") == "tok" and not clip.visual.attn_pool
    if not has_class_token or getattr(clip, "attn_mask", None) is None:
        raise UsageError(f"WinCLIP needs a plain CLIP ViT, such as ViT-B-16; got model={name}.")
    return clip.eval()


def compute_weights_digest(clip: nn.Module) -> str:
    """Return the SHA-256 of the tensor values, which is independent of the checkpoint format."""
    digest = hashlib.sha256()
    for _, tensor in sorted(clip.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().reshape(-1).data)
    return f"sha256:{digest.hexdigest()}"


@torch.no_grad()
@convert_memory_errors()
@enforce_determinism()
def compute_prototype(clip: Any, name: str, prompts: Sequence[str], backend: Backend) -> np.ndarray:
    """Return the L2-normalized mean embedding (d,) of `prompts`. `name` selects the tokenizer."""
    tokenizer = open_clip.get_tokenizer(name)
    tokens = tokenizer(list(prompts)).to(get_torch_device(backend))
    clip.to(tokens.device)
    # Attention is causal, so the padding, which is most of the computation, can be truncated.
    sequence_length = int(tokens.argmax(1).max()) + 1
    positional_embedding = clip.positional_embedding
    attention_mask = clip.attn_mask
    clip.positional_embedding = nn.Parameter(positional_embedding[:sequence_length])
    clip.attn_mask = attention_mask[:sequence_length, :sequence_length]
    try:
        mean_embedding = clip.encode_text(tokens[:, :sequence_length]).mean(dim=0)
    finally:
        clip.positional_embedding = positional_embedding
        clip.attn_mask = attention_mask
    prototype: np.ndarray = functional.normalize(mean_embedding, dim=0).cpu().numpy()
    return prototype


class WindowEncoder(nn.Module):
    """WinCLIP's image encoder.

    Args:
        clip: Model from `load_clip`.
        crops: Whether to embed five crops in addition to the full image.
    """

    def __init__(self, clip: Any, crops: bool) -> None:
        super().__init__()
        self.visual = clip.visual
        self.use_crops = crops
        # The largest windows contain each token nine times, and an MLP is four times as wide.
        # The resulting batches also stay below CUDA attention's limit of 65,535 sequences.
        token_copies = _WINDOW_SIZES[-1] ** 2 + 1
        self.bytes_per_image = token_copies * 16 * clip.visual.positional_embedding.numel()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return four L2-normalized feature maps, each of shape (n, d, rows, columns).

        They are: one row with the embeddings of the image and its crops; the final patch tokens;
        and the embeddings of all 2 x 2 and of all 3 x 3 token windows. Each window passes through
        every transformer block together with the class token.
        """
        visual = self.visual
        tokens = self._compute_input_tokens(resize_images(pixels, tuple(visual.image_size)))
        output_tokens = visual.ln_post(visual.transformer(tokens))
        view_embeddings = [output_tokens[:, 0] @ visual.proj]
        if self.use_crops:
            view_embeddings += self._embed_five_crops(pixels)
        feature_maps = [
            torch.stack(view_embeddings, dim=1)[:, None],
            output_tokens[:, 1:].unflatten(1, visual.grid_size),
        ]
        token_grid = tokens[:, 1:].unflatten(1, visual.grid_size)
        for size in _WINDOW_SIZES:
            windows = token_grid.unfold(1, size, 1).unfold(2, size, 1).flatten(4).mT
            sequences = windows.flatten(0, 2)
            class_tokens = tokens[:1, :1].expand(len(sequences), 1, -1)
            sequences = torch.cat([class_tokens, sequences], dim=1)
            feature_maps.append(self._embed_tokens(sequences).unflatten(0, windows.shape[:3]))
        return [
            functional.normalize(feature_map.float(), dim=3).permute(0, 3, 1, 2)
            for feature_map in feature_maps
        ]

    def _embed_five_crops(self, pixels: Tensor) -> Sequence[Tensor]:
        """Embed the corner and center crops of the image resized to 17/15 of the input size."""
        height, width = self.visual.image_size
        margin_y = height // 15
        margin_x = width // 15
        enlarged = resize_images(pixels, (height + 2 * margin_y, width + 2 * margin_x))
        origins = [(y * margin_y, x * margin_x) for y, x in _FIVE_CROP_OFFSETS]
        crops = torch.cat([enlarged[..., y : y + height, x : x + width] for y, x in origins])
        return self._embed_tokens(self._compute_input_tokens(crops)).chunk(len(origins))

    def _compute_input_tokens(self, pixels: Tensor) -> Tensor:
        visual = self.visual
        patch_tokens = visual.conv1(normalize_images(pixels, visual.preprocess_cfg))
        patch_tokens = patch_tokens.flatten(2).mT.float()
        class_tokens = visual.class_embedding.expand(len(pixels), 1, -1)
        tokens = torch.cat([class_tokens, patch_tokens], dim=1)
        normalized_tokens: Tensor = visual.ln_pre(tokens + visual.positional_embedding)
        return normalized_tokens

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the projected class token. The other tokens skip the last block's MLP."""
        *blocks, last_block = self.visual.transformer.resblocks
        for block in blocks:
            tokens = block(tokens)
        attention_output = last_block.attention(last_block.ln_1(tokens))[:, 0]
        class_token = tokens[:, 0] + last_block.ls_1(attention_output)
        class_token = class_token + last_block.ls_2(last_block.mlp(last_block.ln_2(class_token)))
        embeddings: Tensor = self.visual.ln_post(class_token) @ self.visual.proj
        return embeddings
