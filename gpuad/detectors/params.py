"""Declaring a detector's parameters, and building its class docstring from them."""

import inspect
import re
import textwrap
from dataclasses import Field, field, fields
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from gpuad.param_validation import Constraint

_MODULE_PREFIX_PATTERN = re.compile(r"\b(?:typing|collections\.abc|gpuad[a-z_.]*)\.")
_DOCSTRING_WIDTH = 92


def param(
    default: object, constraint: Constraint, doc: str = "", *, adjustable: bool = False
) -> Any:
    """Return the dataclass field of a detector parameter.

    Args:
        default: The default value.
        constraint: The accepted values.
        doc: The meaning and the unit, for `help()`, which adds the type and the default. If it
            is empty, the text of the base class's parameter of the same name is used.
        adjustable: Whether the parameter can change without a new fit.
    """
    metadata = {"constraint": constraint, "doc": doc, "adjustable": adjustable}
    return field(default=default, metadata=metadata)


class _ParamsDocstring:
    """A descriptor for `__doc__`. It is lazy because `@dataclass` runs after the class is made."""

    def __init__(self, summary: str) -> None:
        self.summary = summary

    def __get__(self, instance: object, owner: type) -> str:
        entries = [_format_param(owner, param_field) for param_field in fields(owner)]
        return "\n".join([self.summary, "", "Args:", *entries, ""])


def add_params_to_docstring(detector_class: type) -> None:
    """Append an Args section with every parameter, inherited ones too, to the class docstring."""
    docstring = vars(detector_class).get("__doc__") or "An anomaly detector."
    if isinstance(docstring, str):  # `@dataclass(slots=True)` copies a class, descriptor included.
        detector_class.__doc__ = _ParamsDocstring(inspect.cleandoc(docstring))  # type: ignore[assignment]


def _format_param(detector_class: type, param_field: Field[Any]) -> str:
    """Return the parameter's entry in the Args section."""
    sentences = [
        f"{param_field.name} ({_format_type(param_field.type)}):",
        _find_param_doc(detector_class, param_field.name),
        f"Default {param_field.default!r}.",
    ]
    if param_field.metadata.get("adjustable"):
        sentences.append("Adjustable without a new fit.")
    return textwrap.fill(
        " ".join(filter(None, sentences)),
        _DOCSTRING_WIDTH,
        initial_indent="    ",
        subsequent_indent="        ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _find_param_doc(detector_class: type, name: str) -> str:
    """Return the first non-empty `doc` of the parameter `name` along the MRO, or ""."""
    for base in detector_class.__mro__:
        param_field = getattr(base, "__dataclass_fields__", {}).get(name)
        if param_field is not None and param_field.metadata.get("doc"):
            return str(param_field.metadata["doc"])
    return ""


def _format_type(annotation: object) -> str:
    if isinstance(annotation, str):
        return annotation
    if annotation is NoneType:
        return "None"
    if get_origin(annotation) in (Union, UnionType):
        return " | ".join(map(_format_type, get_args(annotation)))
    return _MODULE_PREFIX_PATTERN.sub("", inspect.formatannotation(annotation))
