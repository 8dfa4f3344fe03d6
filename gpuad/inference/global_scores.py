"""The forward pass for `min_area`, which must not excuse what no region shows."""

from dataclasses import replace

from gpuad.backend import Array
from gpuad.inference.forward import aggregate_scores, compute_patch_scores, extract_features
from gpuad.inference.model import Model
from gpuad.interfaces import ExecutionContext


def forward_with_global_scores(
    model: Model, pixels: Array, context: ExecutionContext
) -> list[Array]:
    """Return the scores, the maps, and the scores of the whole-image branches, which maps omit."""
    backend = context.backend
    features = extract_features(model.extractor, pixels, context)
    patch_scores = compute_patch_scores(model, features, backend)
    scores, maps = aggregate_scores(model, patch_scores, features, True, backend)
    global_patch_scores = [
        values if tuple(values.shape[1:]) == (1, 1) else backend.xp.zeros_like(values)
        for values in patch_scores
    ]
    plain_model = replace(model, feedback=None)
    global_scores, _ = aggregate_scores(plain_model, global_patch_scores, features, False, backend)
    return [scores, maps, global_scores]
