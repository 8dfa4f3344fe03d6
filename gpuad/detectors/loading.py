"""Loading a saved detector."""

from pathlib import Path
from typing import Any

from gpuad.backend import resolve_backend_name
from gpuad.detectors import create, methods
from gpuad.detectors.base import Detector
from gpuad.errors import DataError
from gpuad.inference.model import Model
from gpuad.storage.model_files import deserialize, make_corrupt_file_error, read_model
from gpuad.storage.outputs import PathLike


def load(path: PathLike, backend: str | None = None, **params: Any) -> Detector:
    """Load a fitted detector from a model file. No code in the file is executed.

    Args:
        path: A file that `Detector.save` or `gpuad fit` wrote, in this version or an earlier one.
            A custom method must be registered first.
        backend: Where to compute, whichever backend the model was fitted on; see `Detector`. The
            default, None, reads the environment variable GPUAD_BACKEND, else uses "auto".
        **params: New values for the parameters that need no new fit: `false_alarm_rate`,
            `threshold`, `min_area`, `channel_order`, `precision` and `winclip`'s `weights`.

    Returns:
        The detector, ready for `inspect`.

    Raises:
        DataError: The file is missing or corrupt, or holds a method or a component that this
            process does not know.
        UsageError: A parameter is unknown or invalid, or needs a new fit.
        BackendError: `backend` is unavailable.
    """
    resolve_backend_name(backend)  # An invalid name must not be reported as a corrupt file.
    content, tensors = read_model(path)
    try:
        method = content["method"]
        if method not in methods():
            raise NotImplementedError(f"the unknown method {method!r}")
        detector = create(method, **content["params"], backend=backend)
        context = detector.create_context()
        model = deserialize(content["model"], tensors, context.backend)
        if not isinstance(model, Model):
            raise TypeError("it holds no model")
    except NotImplementedError as error:
        raise DataError(f"{path} holds {error}. Upgrade gpuad.") from None
    except (KeyError, TypeError, ValueError) as error:
        raise make_corrupt_file_error(path, error) from error
    roi = model.preprocessor.roi
    detector.roi = None if roi is None else roi.to_param()
    detector.set_model(model, context.backend)
    detector.set_params(**params)
    detector.describe()  # Raises if the model does not support the new `params`.
    detector.file_ = Path(path).absolute()
    return detector
