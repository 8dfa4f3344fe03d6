"""A frozen DINOv2 as a fitted extractor. It needs no torch."""

from dataclasses import dataclass
from functools import cached_property

from gpuad.backend import Array, get_backend
from gpuad.features.dinov2.architecture import PATCH_SIZE, PatchEmbedding
from gpuad.features.dinov2.runners import create_runner
from gpuad.features.network_cache import get_or_create_runner, share_weights
from gpuad.interfaces import (
    ExecutionContext,
    FeatureMap,
    FeatureMaps,
    Shape,
    register_serializable,
)

# The activations' peak on a device, in multiples of the float32 tokens.
_ACTIVATION_FACTOR = 8
# A core for each image is faster than all cores on one, from this many images a core.
_MIN_IMAGES_PER_THREAD = 4


@register_serializable("dinov2")
@dataclass(frozen=True)
class Dinov2Backbone:
    """Several feature maps from one pass.

    Attributes:
        feature_names: A name for each layer group.
        layer_groups: For each feature map, the blocks whose normalized tokens it averages.
        shape: The network's input shape, in whole patches. Pixels are resized to it.
        weights: By timm's names, up to the last block in use, with positions for that shape.
    """

    feature_names: tuple[str, ...]
    layer_groups: tuple[tuple[int, ...], ...]
    shape: Shape
    weights: dict[str, Array]

    def __post_init__(self) -> None:
        share_weights(self.weights)

    @cached_property
    def _embedding(self) -> PatchEmbedding:
        return PatchEmbedding(self.weights, self.shape)

    @cached_property
    def _transformer_weights(self) -> dict[str, Array]:
        prefixes = "model.blocks.", "model.norm."
        return {name: array for name, array in self.weights.items() if name.startswith(prefixes)}

    def extract(self, pixels: Array, context: ExecutionContext) -> FeatureMaps:
        """Return a (n, rows, columns, width) map for each layer group."""
        backend = context.backend
        xp = backend.xp
        weights = self._transformer_weights
        run = get_or_create_runner(
            self,
            ("dinov2", self.layer_groups),
            weights,
            context,
            lambda: create_runner(weights, self.layer_groups, context.precision, backend),
        )
        image_count = pixels.shape[0]
        grid_shape = self.shape[0] // PATCH_SIZE, self.shape[1] // PATCH_SIZE
        thread_count = 1 if backend.is_tracing else get_backend("cpu").get_thread_count()
        is_parallel = (
            not backend.is_device
            and context.precision in ("float32", "int8")
            and image_count >= _MIN_IMAGES_PER_THREAD * thread_count
        )

        def extract_chunk(rows: slice) -> list[Array]:
            with backend.limit_threads(0):  # BLAS's threads would spin while the network runs.
                tokens = self._embedding.embed(pixels[rows, ...], backend)
            outputs = run(tokens, backend, 1 if is_parallel else thread_count)
            return [xp.reshape(out[:, 1:, :], (out.shape[0], *grid_shape, -1)) for out in outputs]

        token_bytes = self.weights["model.pos_embed"].nbytes
        slices = backend.get_chunk_slices(image_count, _ACTIVATION_FACTOR * token_bytes)
        chunks = backend.map(extract_chunk, slices) if is_parallel else map(extract_chunk, slices)
        stride = pixels.shape[1] / grid_shape[0]
        return {
            name: FeatureMap(xp.concat(arrays) if len(arrays) > 1 else arrays[0], stride)
            for name, arrays in zip(self.feature_names, zip(*chunks, strict=True), strict=True)
        }
