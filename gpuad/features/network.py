"""A torch network as plain data. torch is imported only when it runs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from gpuad import param_validation
from gpuad.backend import Array, Backend
from gpuad.features.network_cache import get_or_create_runner, share_weights
from gpuad.interfaces import ExecutionContext, FeatureMap, FeatureMaps, register_serializable

PRECISION = param_validation.make_choice_constraint("auto", "float32", "float16", "bfloat16")


@register_serializable("network")
@dataclass(frozen=True)
class Network:
    """A fitted extractor that runs a module of `gpuad.nets`.

    Attributes:
        architecture: A key of `gpuad.nets.ARCHITECTURES`.
        options: The module's constructor arguments.
        weights: Its state dict, on the host.
        feature_names: A name for each of its outputs.
        history: The steps, losses and pretext accuracy of its training.
    """

    architecture: str
    options: dict[str, Any]
    weights: dict[str, Array]
    feature_names: tuple[str, ...]
    history: dict[str, int | float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        share_weights(self.weights)

    @classmethod
    def from_module(
        cls,
        module: Any,
        feature_names: Sequence[str],
        history: dict[str, float],
        context: ExecutionContext,
    ) -> Self:
        """Return the network of a module, which then serves `context` without being rebuilt."""
        weights = {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}
        network = cls(module.architecture, module.options, weights, tuple(feature_names), history)
        network._get_runner(context, module)
        return network

    def extract(self, pixels: Array, context: ExecutionContext) -> FeatureMaps:
        """Return the module's outputs."""
        outputs = self._get_runner(context)(pixels, context.backend)
        features = {}
        for name, values in zip(self.feature_names, outputs, strict=True):
            is_global = tuple(values.shape[1:3]) == (1, 1)
            features[name] = FeatureMap(
                values, None if is_global else pixels.shape[1] / values.shape[1]
            )
        return features

    def describe(self) -> dict[str, Any]:
        """Return the training history, if it was trained."""
        return {"training": self.history} if self.history else {}

    def _get_runner(self, context: ExecutionContext, module: Any = None) -> Any:
        def create_runner() -> Any:
            check_torch(context.backend)
            from gpuad.nets.running import Runner, build_network

            network = module
            if network is None:
                network = build_network(self.architecture, self.options, self.weights)
            if not context.backend.is_tracing:
                return Runner(network, context.precision, context.backend)
            from gpuad.nets.exporting import trace_network

            return partial(trace_network, network)

        key = self.architecture, json.dumps(self.options, default=str)
        return get_or_create_runner(self, key, self.weights, context, create_runner)


def check_torch(backend: Backend) -> None:
    """Raise, with the remedy, unless torch networks can run beside `backend`."""
    from gpuad.nets import check_packages

    check_packages()
    from gpuad.nets.running import get_torch_device

    get_torch_device(backend)
