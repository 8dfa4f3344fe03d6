"""PyTorch networks, their augmentations and their training.

A network takes (n, c, h, w) pixels from 0 to 1, and returns a list of (n, d, rows, columns) maps.
"""

from importlib.util import find_spec

from gpuad.errors import require_extra

#: The architectures that a model file may name, and the module and class that build each.
ARCHITECTURES = {
    "backbone": ("backbone", "Backbone"),
    "autoencoder": ("autoencoder", "Autoencoder"),
    "cutpaste": ("cutpaste", "CutPaste"),
    "deep-svdd": ("deep_svdd", "DeepSVDD"),
    "patch-svdd": ("patch_svdd", "PatchSVDD"),
    "patch-svdd-stages": ("patch_svdd_stages", "PatchSVDDOnStages"),
}


def check_packages() -> None:
    """Raise, with the install command, unless the packages of the extra `deep` are present."""
    with require_extra("deep", "The methods with a network"):
        for package in ("torch", "torchvision", "timm"):
            if find_spec(package) is None:
                raise ModuleNotFoundError(name=package)
