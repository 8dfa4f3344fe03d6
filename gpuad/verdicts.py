"""The outcomes of an inspection. Their values are the texts that output files hold."""

from enum import StrEnum


class Verdict(StrEnum):
    """The decision on one image."""

    PASS = "pass"
    FAIL = "fail"
    ERROR = "error"
    #: The model has no threshold.
    NONE = ""


class Reason(StrEnum):
    """Why an image failed without a defect region, or was excluded from training."""

    NONE = ""
    BLACK_FRAME = "the frame is black"
    WHITE_FRAME = "the frame is white"
    BLURRED_FRAME = "the frame is blurred or empty"
    FROZEN_FRAME = "the camera is frozen"
    COLOR_FRAME = "the frame has colour, but the model is grey"
    GLOBAL_ANOMALY = "it is unusual as a whole"
    TRAINING_OUTLIER = "it is far outside the rest"
