"""Several extractors side by side."""

from dataclasses import dataclass

import numpy as np

from gpuad.backend import Array, Backend
from gpuad.errors import UsageError
from gpuad.interfaces import (
    ExecutionContext,
    FeatureExtractor,
    FeatureMaps,
    FittedFeatureExtractor,
    register_serializable,
)


@register_serializable("feature-union")
@dataclass(frozen=True)
class FittedFeatureUnion:
    """The feature maps of all `extractors`, whose names must differ."""

    extractors: tuple[FittedFeatureExtractor, ...]

    def extract(self, pixels: Array, context: ExecutionContext) -> FeatureMaps:
        """Return every extractor's feature maps. The pixels are uploaded once."""
        pixels = context.backend.upload_if_small(pixels)
        features: FeatureMaps = {}
        for extractor in self.extractors:
            added = extractor.extract(pixels, context)
            if repeated := sorted(features.keys() & added.keys()):
                raise UsageError(f"Two extractors name a feature map {repeated[0]!r}. Rename one.")
            features |= added
        return features

    def describe(self) -> dict[str, object]:
        """Return the extractors' descriptions, merged."""
        facts: dict[str, object] = {}
        for extractor in self.extractors:
            facts |= getattr(extractor, "describe", dict)()
        return facts


@dataclass(frozen=True)
class FeatureUnion(FeatureExtractor):
    """Fits each of `extractors` on the same images."""

    extractors: tuple[FeatureExtractor, ...]

    @property
    def trains_network(self) -> bool:
        return any(extractor.trains_network for extractor in self.extractors)

    def fit(
        self, pixels: Array, order: np.ndarray, context: ExecutionContext
    ) -> FittedFeatureUnion:
        return FittedFeatureUnion(
            tuple(extractor.fit(pixels, order, context) for extractor in self.extractors)
        )

    def get_calibration_indices(self, image_count: int) -> range:
        """Return the positions that every extractor allows."""
        ranges = [extractor.get_calibration_indices(image_count) for extractor in self.extractors]
        return range(max(each.start for each in ranges), min(each.stop for each in ranges))

    def check_installed(self, backend: Backend) -> None:
        for extractor in self.extractors:
            extractor.check_installed(backend)

    def estimate_working_bytes(self, shape: tuple[int, ...]) -> float:
        return sum(extractor.estimate_working_bytes(shape) for extractor in self.extractors)
