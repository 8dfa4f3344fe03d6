"""The registry of methods. A new method is one module and one entry in `_METHODS`."""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuad.errors import make_unknown_name_error

if TYPE_CHECKING:
    from gpuad.detectors.base import Detector

# A string is the name of a class in the method's module, which is imported on first use.
_METHODS: "dict[str, str | type[Detector]]" = {
    "dino": "DinoDetector",
    "patch-pca": "PatchPCADetector",
    "pca": "PCADetector",
    "ocsvm": "OCSVMDetector",
    "autoencoder": "AutoencoderDetector",
    "cutpaste": "CutPasteDetector",
    "deep-svdd": "DeepSVDDDetector",
    "patch-svdd": "PatchSVDDDetector",
    "winclip": "WinCLIPDetector",
}
DEFAULT_METHOD = "dino"


def methods() -> list[str]:
    """List the method names that `create` accepts.

    Returns:
        The built-in methods, starting with the default, then those added by `register`.
    """
    return list(_METHODS)


def register[T: Detector](detector: type[T]) -> type[T]:
    """Make a custom method available to `create`, `load` and the workflows, in this process.

    Args:
        detector: A dataclass that subclasses `Detector` and implements `build_spec`. Its class
            attribute `method` is the method's name, and replaces any method of that name.

    Returns:
        The same class, so that `register` works as a class decorator.
    """
    _METHODS[detector.method] = detector
    return detector


def get_detector_class(method: str) -> "type[Detector]":
    """Return the class of `method`, or raise a UsageError that suggests the closest name."""
    if method not in _METHODS:
        raise make_unknown_name_error("method", method, _METHODS)
    entry = _METHODS[method]
    if isinstance(entry, str):
        module = import_module(f"gpuad.detectors.{method.replace('-', '_')}")
        entry = getattr(module, entry)
    assert isinstance(entry, type)
    return entry


def create(method: str = DEFAULT_METHOD, /, **params: Any) -> "Detector":
    """Create an unfitted detector, and validate its parameters.

    Args:
        method: One of `methods()`. Default "dino".
        **params: The method's parameters. `help()` of its class, such as `gpuad.DinoDetector`,
            explains each.

    Returns:
        The detector, ready for `fit`.

    Raises:
        UsageError: The method or a parameter name is unknown, a value is invalid, or two values
            conflict.
    """
    return get_detector_class(method)().set_params(**params)


def create_detectors(names: Sequence[str], params: dict[str, Any]) -> "list[Detector]":
    """Create a detector for each method in `names`, with those of `params` that it accepts.

    Raises:
        UsageError: No method accepts one of `params`, or a value is invalid.
    """
    accepted_names = {
        method: get_detector_class(method).get_param_constraints() for method in names
    }
    unknown_names = set(params).difference(*accepted_names.values())
    detectors = []
    for method, param_names in accepted_names.items():
        # Unknown names are passed on, so that `create` reports them with a suggestion.
        method_params = {
            name: value
            for name, value in params.items()
            if name in param_names or name in unknown_names
        }
        detectors.append(create(method, **method_params))
    return detectors
