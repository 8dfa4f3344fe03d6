"""The meaning of a directory name or a label: normal, anomalous, masks or a test split."""

import re

_DEFECT_STEMS = "defect|fault|anomal|damage|flaw|scratch|crack|dent|contaminat|broken"
# The negation must adjoin the defect: "defect_free" is normal, and "lead_free_defects" is not.
_NEGATED_DEFECT_PATTERN = re.compile(
    rf"\b((no|non|not|un|without|zero|free of|free from) ?(visible )?({_DEFECT_STEMS})\w*"
    rf"|({_DEFECT_STEMS})\w*? ?(free|less))\b"
)
_NEGATED_NORMAL_PATTERN = re.compile(r"\b(no|non|not|nicht|n) ?(ok|okay|good|normal|io|i o)\b")
_ANOMALY_PATTERN = re.compile(
    r"\b(bad|ng|ko|defect(s|ive|ives)?|fault(s|y)?|reject(s|ed)?|"
    r"fail(s|ed|ures?)?|anomal(y|ies|ous)|abnormal|broken|damaged?|flaw(s|ed)?|scrap|escapes?|"
    r"scratch(es|ed)?|dent(s|ed)?|crack(s|ed)?|stain(s|ed)?|contaminat(ion|ed))\b"
)
_MASK_WORDS = "ground ?truths?|gt|masks?|annotations?"
_MASK_PATTERN = re.compile(rf"\b({_MASK_WORDS})\b")
_NORMAL_WORDS = frozenset(["good", "goods", "ok", "okay", "normal", "pass", "passed", "io"])
# These words qualify a label without changing its meaning, as in "normal_test" and "ok_cam2".
_QUALIFIER_PATTERN = re.compile(
    r"\b((part|image|img|photo|picture|sample|frame|set|lot|day|line|case)s?|data|class|batch|"
    r"test|testing|train|training|val|valid|validation|public|private|cam|camera|shift|new|old|"
    r"extra|more|additional|copy|checked|verified|[a-z])\b"
)
_TEST_SPLIT_PATTERN = re.compile(
    r"(test|testing|val|valid|validation)( (set|data|images|public|private))*"
)


def split_words(name: str) -> str:
    """Return the words of `name` in lowercase, separated by spaces: "goodParts_2" has two."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+", spaced_name.lower()))


def _resolve_negations(name: str) -> str:
    """Return the words of `name`, with "no defect" replaced by "good" and "not ok" by "bad"."""
    words = _NEGATED_DEFECT_PATTERN.sub("good", split_words(name))
    return _NEGATED_NORMAL_PATTERN.sub("bad", words)


def _get_label_words(name: str) -> list[str]:
    return _QUALIFIER_PATTERN.sub("", _resolve_negations(name)).split()


def is_qualifier_name(name: str) -> bool:
    """Return whether `name` holds no label, as "images" and "batch_2" do."""
    return not _get_label_words(name)


def is_test_split_name(name: str) -> bool:
    """Return whether `name` denotes a test or validation split."""
    return bool(_TEST_SPLIT_PATTERN.fullmatch(split_words(name)))


def is_normal_name(name: str) -> bool:
    """Return whether `name` denotes normal images, as "OK", "normal_test" and "no defect" do."""
    if is_anomalous_name(name) or is_mask_name(name):
        return False
    words = _get_label_words(name)
    if not words:
        return False
    # The other normal words also begin the names of defects, as in "ok_button_missing".
    return "good" in words or words[-1] in ("ok", "normal") or _NORMAL_WORDS.issuperset(words)


def is_anomalous_name(name: str) -> bool:
    """Return whether `name` denotes anomalous images, as "bad", "NG" and "scratches" do."""
    return bool(_ANOMALY_PATTERN.search(_resolve_negations(name))) and not is_mask_name(name)


def is_ambiguous_name(name: str) -> bool:
    """Return whether `name` may denote either class, as "ok_button" and "good_and_bad" do."""
    has_normal_word = not {"good", "ok", "normal"}.isdisjoint(_get_label_words(name))
    return has_normal_word and not is_normal_name(name)


def is_mask_name(name: str) -> bool:
    """Return whether `name` denotes masks, as "gt" and "bad_masks" do, and "mask_defects" not."""
    words = _resolve_negations(name)
    mask_matches = list(_MASK_PATTERN.finditer(words))
    return bool(mask_matches) and not _ANOMALY_PATTERN.search(words, mask_matches[-1].end())


def remove_mask_words(name: str) -> str:
    """Return `name` in lowercase, without a prefix or suffix such as "mask_" or "_gt"."""
    mask_word = _MASK_WORDS.replace(" ", "[ _-]") + "|labels?|seg"
    return re.sub(rf"^({mask_word})([ _.-]+|$)|[ _.-]+({mask_word})$", "", name.lower())


def is_only_anomalous_or_mask_name(name: str) -> bool:
    """Return whether `name` denotes anomalous images or masks, and has no other word."""
    words = _resolve_negations(name)
    return bool(_ANOMALY_PATTERN.fullmatch(words) or _MASK_PATTERN.fullmatch(words))
