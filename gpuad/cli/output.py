"""The text that the commands print to stdout."""

from pathlib import Path

from gpuad import __version__
from gpuad.backend import GPU_BACKENDS, get_backend, get_unavailable_reason, resolve_backend_name
from gpuad.detectors.base import Detector
from gpuad.postprocessing.result import Result
from gpuad.reporting.tables import format_table
from gpuad.values import escape_undecodable
from gpuad.verdicts import Verdict


def print_escaped(text: str) -> None:
    """Print text that may contain a file name with undecodable bytes."""
    print(escape_undecodable(text))


def print_backend_info(requested_backend: str | None) -> None:
    """Print each backend's availability, and the selection for `--backend requested_backend`."""
    rows = []
    for name in (*GPU_BACKENDS, "cpu"):
        if reason := get_unavailable_reason(name):
            rows.append([name, "no", reason])
        else:
            rows.append([name, "yes", get_backend(name).describe()])
    print(f"gpuad {__version__}\n")
    print(format_table(["backend", "usable", "detail"], rows, left_aligned_count=3))

    selected_name = get_backend(requested_backend).name
    if resolve_backend_name(requested_backend) != "auto":
        setting = "--backend" if requested_backend else "GPUAD_BACKEND"
        print(f"\nChosen: {selected_name} for all methods, because {setting} specifies it.")
        return
    network_backend_name = get_backend(requested_backend, uses_network=True).name
    print("\nFor methods with a neural network, such as dino:")
    print(
        f"  Chosen: {network_backend_name}, because auto takes the first usable one of "
        "torch (only on a GPU), cupy and cpu."
    )
    print("For the other methods, and for precision=int8:")
    print(f"  Chosen: {selected_name}, because auto takes the first usable one of cupy and cpu.")
    print("auto never selects cuml, and selects cpu when `gpuad predict` has only a few images.")


def print_fit_summary(detector: Detector, model_path: str | Path) -> None:
    """Print the training image count, the input shape and the smallest detectable defect."""
    description = detector.describe()
    input_shape = "{} x {} x {}".format(*description["shape"])
    image_count = len(detector.training_ or ()) - len(detector.suspects_)
    print_escaped(f"{model_path}: {detector.method}, {image_count} good images at {input_shape}.")
    if min_defect_width := description.get("smallest_defect_seen"):
        print(
            f"It should detect defects from {min_defect_width:.0f} px wide. "
            "For smaller ones, set smallest_defect."
        )


def print_threshold_summary(detector: Detector) -> None:
    """Print the threshold, and the out-of-fold recall if the model has known defects."""
    print(detector.describe_threshold())
    recall_at_fpr = detector.catch_rates_
    if not recall_at_fpr:
        return
    defect_count = len(detector.model_.defect_scores)
    rows = [
        [f"{false_alarm_rate:.1%}", f"{round(recall * defect_count)} of {defect_count}"]
        for false_alarm_rate, recall in recall_at_fpr.items()
    ]
    print("Each known defect is scored as if it had been held out of the model:")
    print(format_table(["false alarms", "defects caught"], rows, left_aligned_count=0))


class VerdictPrinter:
    """Prints a table with one row per image, a batch at a time."""

    def __init__(self) -> None:
        self._has_printed_header = False

    def print_batch(self, result: Result) -> None:
        """Print and flush the rows of `result`, after the header if this is the first batch."""
        lines = [] if self._has_printed_header else ["verdict  score        path"]
        for verdict, score, path, quality_error in zip(
            result.verdicts, result.scores, result.paths, result.quality_errors, strict=True
        ):
            score_text = "" if verdict == Verdict.ERROR else f"{score:.6g}"
            line = f"{verdict:7}  {score_text:11}  {escape_undecodable(path)}"
            if quality_error:
                line += f"  ({quality_error})"
            lines.append(line)
        print("\n".join(lines), flush=True)
        self._has_printed_header = True
