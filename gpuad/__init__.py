"""Visual anomaly detection: fit on images of normal parts, then detect and locate defects.

`create` makes a detector and `load` restores a saved one. See `help(gpuad.Detector)`.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# ONNX Runtime's telemetry starts when it is imported, which ndonnx and other dependencies do too.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from gpuad.detectors import create as create
    from gpuad.detectors import methods as methods
    from gpuad.detectors import register as register
    from gpuad.detectors.autoencoder import AutoencoderDetector as AutoencoderDetector
    from gpuad.detectors.base import Detector as Detector
    from gpuad.detectors.cutpaste import CutPasteDetector as CutPasteDetector
    from gpuad.detectors.deep_svdd import DeepSVDDDetector as DeepSVDDDetector
    from gpuad.detectors.dino import DinoDetector as DinoDetector
    from gpuad.detectors.loading import load as load
    from gpuad.detectors.ocsvm import OCSVMDetector as OCSVMDetector
    from gpuad.detectors.patch_pca import PatchPCADetector as PatchPCADetector
    from gpuad.detectors.patch_svdd import PatchSVDDDetector as PatchSVDDDetector
    from gpuad.detectors.pca import PCADetector as PCADetector
    from gpuad.detectors.winclip import WinCLIPDetector as WinCLIPDetector
    from gpuad.errors import GpuadError as GpuadError
    from gpuad.estimators import PCA as PCA
    from gpuad.estimators import KernelPCA as KernelPCA
    from gpuad.estimators import OneClassSVM as OneClassSVM
    from gpuad.postprocessing.regions import Defect as Defect
    from gpuad.postprocessing.result import Result as Result
    from gpuad.workflows.evaluate import evaluate as evaluate
    from gpuad.workflows.export import export as export
    from gpuad.workflows.parity import parity as parity
    from gpuad.workflows.predict import predict as predict
    from gpuad.workflows.sweep import sweep as sweep
    from gpuad.workflows.watch import watch as watch

# Each public name's module. It is imported lazily, to keep `import gpuad` and `gpuad --help` fast.
_MODULES_BY_NAME = {
    "create": "detectors",
    "methods": "detectors",
    "register": "detectors",
    "Detector": "detectors.base",
    "OCSVMDetector": "detectors.ocsvm",
    "PCADetector": "detectors.pca",
    "DinoDetector": "detectors.dino",
    "PatchPCADetector": "detectors.patch_pca",
    "AutoencoderDetector": "detectors.autoencoder",
    "CutPasteDetector": "detectors.cutpaste",
    "DeepSVDDDetector": "detectors.deep_svdd",
    "PatchSVDDDetector": "detectors.patch_svdd",
    "WinCLIPDetector": "detectors.winclip",
    "Defect": "postprocessing.regions",
    "Result": "postprocessing.result",
    "load": "detectors.loading",
    "predict": "workflows.predict",
    "GpuadError": "errors",
    "PCA": "estimators",
    "KernelPCA": "estimators",
    "OneClassSVM": "estimators",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "watch": "workflows.watch",
    "parity": "workflows.parity",
    "sweep": "workflows.sweep",
}
__all__ = sorted(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'gpuad' has no attribute {name!r}")
    return getattr(import_module(f"gpuad.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
