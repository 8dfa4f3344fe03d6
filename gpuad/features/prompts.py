"""WinCLIP's prompt ensemble: each state in each template. "{}" is the object name's placeholder."""

from collections.abc import Sequence

_DEFECT_NOUNS = "flaw", "defect", "damage"
NORMAL_STATES = (
    *("{}", "flawless {}", "perfect {}", "unblemished {}"),
    *(f"{{}} without {noun}" for noun in _DEFECT_NOUNS),
)
ANOMALOUS_STATES = ("damaged {}", *(f"{{}} with {noun}" for noun in _DEFECT_NOUNS))

_IMAGE_MODIFIERS = "", "cropped ", "close-up ", "bright ", "dark ", "blurry ", "jpeg corrupted "
_BASE_TEMPLATES = (
    *(f"a {modifier}photo of ARTICLE {{}}." for modifier in _IMAGE_MODIFIERS),
    *(f"a photo of ARTICLE {size} {{}}." for size in ("small", "large")),
    *(
        f"a photo of ARTICLE {{}} for {task}."
        for task in ("visual inspection", "anomaly detection")
    ),
)
TEMPLATES = tuple(
    template.replace("ARTICLE", article) for template in _BASE_TEMPLATES for article in ("a", "the")
)


def build_prompts(states: Sequence[str], object_name: str) -> list[str]:
    """Return each state in each template. A state without "{}" is prefixed to `object_name`."""
    state_templates = [state if "{}" in state else state + " {}" for state in states]
    phrases = [template.replace("{}", object_name) for template in state_templates]
    return [template.replace("{}", phrase) for phrase in phrases for template in TEMPLATES]
