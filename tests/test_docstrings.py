"""`help()` explains every public class, function, method and parameter."""

import inspect
import pydoc
import re
from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

import pytest

import gpuad
from gpuad import param_validation
from gpuad.detectors import get_detector_class
from gpuad.detectors.params import param

DETECTOR_CLASSES = [gpuad.Detector, *map(get_detector_class, gpuad.methods())]


def list_public_members(cls):
    """Return the public methods and properties of `cls` that gpuad defines, as functions."""
    functions = []
    for name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else member
        if name.startswith("_") or not callable(function):
            continue
        if (getattr(function, "__module__", None) or "").startswith("gpuad."):
            functions.append(function)
    return functions


def list_documentation_errors(public_object):
    """Return one message for a missing docstring, or for each parameter that it does not name."""
    # `inspect.getdoc` would also accept an inherited docstring, or one that `@dataclass` made up.
    docstring = public_object.__doc__
    name = public_object.__qualname__
    if not docstring or docstring.startswith(f"{name}("):
        return [f"{name} has no docstring"]
    if inspect.isclass(public_object) and issubclass(public_object, Exception):
        return []
    errors = []
    for parameter in inspect.signature(public_object).parameters:
        # Either an entry of an Args or Attributes section, or a name in backticks.
        pattern = rf"(?m)^\s*\**{parameter}( \(.*|:)|`\**{parameter}`"
        if parameter != "self" and not re.search(pattern, docstring):
            errors.append(f"{name} does not document {parameter}")
    return errors


@pytest.mark.parametrize("name", gpuad.__all__)
def test_public_api_is_documented(name):
    public_object = getattr(gpuad, name)
    errors = list_documentation_errors(public_object)
    if inspect.isclass(public_object):
        for member in list_public_members(public_object):
            errors += list_documentation_errors(member)
    assert errors == []


@pytest.mark.parametrize("cls", DETECTOR_CLASSES)
def test_help_gives_type_meaning_and_default_of_each_parameter(cls):
    help_text = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    args_section = help_text.split("Args:")[1].split("Method resolution order")[0]
    text = " ".join(args_section.replace("\n |", " ").split())
    for field in fields(cls):
        entry = re.search(rf" {field.name} \((.+?)\): (.*?)Default (.+?)\.( |$)", f" {text}")
        assert entry, field.name
        type_text, meaning, default_text, _ = entry.groups()
        assert "Any" not in type_text
        assert meaning, field.name
        assert default_text == repr(field.default)


@pytest.mark.parametrize("cls", DETECTOR_CLASSES)
def test_literal_types_list_the_accepted_choices(cls):
    for field in fields(cls):
        literal_values = set()
        for annotation in (field.type, *get_args(field.type)):
            if get_origin(annotation) is Literal:
                literal_values.update(get_args(annotation))
        choices = set(field.metadata["constraint"].choices)
        if field.name == "kernel":
            choices.remove("linear")  # `build_spec` rejects it, with an explanation.
        if field.name != "backend":  # A backend's name is a `str` throughout the library.
            assert literal_values == choices, field.name


def test_custom_detector_needs_no_documentation():
    @dataclass(kw_only=True, eq=False)
    class CustomDetector(gpuad.PCADetector):
        min_area: float = param(5, param_validation.NON_NEGATIVE)
        radius: "int" = param(3, param_validation.POSITIVE_INTEGER)

    docstring = " ".join(inspect.getdoc(CustomDetector).split())
    assert docstring.endswith("radius (int): Default 3.")
    assert re.search(r"min_area \(float\): Defect regions [^:]* Default 5\.", docstring)
    assert CustomDetector(radius=4).get_params()["radius"] == 4
