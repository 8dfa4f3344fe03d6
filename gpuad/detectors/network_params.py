"""Factories for the parameters that the methods with a neural network share."""

from typing import Any, Literal, get_args

from gpuad import param_validation as constraints
from gpuad.detectors.params import param
from gpuad.features.network import PRECISION

Precision = Literal["auto", "float32", "float16", "bfloat16"]
PresetName = Literal["quick", "paper"]
#: Each preset's hyperparameters, by name.
Presets = dict[PresetName, dict[str, Any]]

PRECISION_DOC = (
    "Number format that the network computes in. With 'auto', the threshold is set in float32, "
    "and scoring on a GPU tries float16. Training uses bfloat16 if the hardware has it."
)


def make_precision_param(default: Precision = "auto") -> Any:
    """Return the field of `precision`."""
    return param(default, PRECISION, PRECISION_DOC, adjustable=True)


def make_preset_param() -> Any:
    """Return the field of `preset`."""
    return param(
        "quick",
        constraints.make_choice_constraint(*get_args(PresetName)),
        "Set of hyperparameters. 'quick' suits two CPU cores; 'paper' is the published "
        "configuration, for a GPU.",
    )


def make_override_param(
    presets: Presets, name: str, constraint: constraints.Constraint, doc: str
) -> Any:
    """Return the field of a parameter that overrides the preset's value unless it is None.

    Args:
        presets: The method's presets, whose values are appended to `doc`.
        name: The parameter's name, and its key in each preset.
        constraint: The accepted values other than None.
        doc: The parameter's meaning and unit.
    """
    values = ", ".join(
        f"{_format_preset_value(preset, name)} for {preset_name!r}"
        for preset_name, preset in presets.items()
    )
    return param(None, constraint | constraints.NONE, f"{doc} None uses the preset's: {values}.")


def _format_preset_value(preset: dict[str, Any], name: str) -> str:
    if name == "steps" and "samples_per_image" in preset:
        return f"{preset['samples_per_image']} * image count / batch_size"
    return repr(preset[name])


def make_steps_param(presets: Presets) -> Any:
    """Return the field of `steps`."""
    constraint = constraints.make_integer_constraint(0, 10**8)
    return make_override_param(presets, "steps", constraint, "Number of optimizer steps.")


def make_batch_size_param(presets: Presets, doc: str) -> Any:
    """Return the field of `batch_size`. `doc` says what the method's batches consist of."""
    return make_override_param(presets, "batch_size", constraints.make_integer_constraint(2), doc)


def make_learning_rate_param(presets: Presets) -> Any:
    """Return the field of `learning_rate`."""
    doc = "Initial learning rate."
    return make_override_param(presets, "learning_rate", constraints.POSITIVE, doc)


def make_checkpoints_param() -> Any:
    """Return the field of `checkpoints`."""
    return param(
        None,
        constraints.PATH | constraints.NONE,
        "Directory where training saves its state every minute, so that an interrupted fit resumes "
        "when it is repeated. None uses checkpoints/ in gpuad's cache directory.",
    )


def make_backbone_param() -> Any:
    """Return the field of `backbone`, for a method that trains a network."""
    return param("resnet18.a1_in1k", constraints.STRING, "Name of the timm model to build on.")


def make_weights_param() -> Any:
    """Return the field of `weights`, for a method with a timm backbone."""
    return param(
        None,
        constraints.PATH | constraints.NONE,
        "Local file with the weights of `backbone`. None downloads the published weights, if any "
        "are needed.",
    )
