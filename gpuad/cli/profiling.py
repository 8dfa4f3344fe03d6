"""`--profile`: where a command's wall time went, and how long each GPU was idle."""

import shutil
import subprocess
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType

_SAMPLE_INTERVAL_SECONDS = 0.005
# A module belongs to the stage of its first prefix here. Unlisted modules, such as the backends,
# work for their caller's stage.
_STAGE_BY_MODULE_PREFIX = {
    "importlib.": "import",
    "gpuad.io.": "read and decode",
    "gpuad.datasets.": "read and decode",
    "gpuad.preprocessing.": "preprocess",
    "gpuad.quality.": "check quality",
    "gpuad.features.": "extract features",
    "gpuad.nets.": "extract features",
    "gpuad.scorers.": "fit and score",
    "gpuad.training.": "fit and score",
    "gpuad.inference.": "fit and score",
    "gpuad.postprocessing.": "postprocess",
    "gpuad.metrics.": "compute metrics",
    "gpuad.reporting.": "write outputs",
    "gpuad.storage.": "load and save",
}
# The driver's own counters need no CUDA call, which would disturb the capture of a CUDA graph.
_GPU_QUERY = "--query-gpu=index,utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"


@contextmanager
def print_profile() -> Iterator[None]:
    """Sample the calling thread during the `with` block, then print a profile to stderr."""
    start_time = perf_counter()
    with _sample_gpus() as utilizations_by_gpu, _sample_stages() as seconds_by_stage:
        yield
    total_seconds = perf_counter() - start_time
    lines = [f"Profile of {total_seconds:.2f} s, by what the main thread ran or waited for:"]
    for stage, seconds in sorted(seconds_by_stage.items(), key=lambda item: -item[1]):
        lines.append(f"  {stage:17}{seconds:8.2f} s{seconds / total_seconds:6.0%}")
    for gpu_index, utilizations in utilizations_by_gpu.items():
        idle_fraction = 1 - sum(utilizations) / len(utilizations)
        idle_seconds = idle_fraction * total_seconds
        lines.append(f"GPU {gpu_index} was idle for {idle_seconds:.2f} s ({idle_fraction:.0%}).")
    print("\n".join(lines), file=sys.stderr)


@contextmanager
def _sample_stages() -> Iterator[dict[str, float]]:
    """Yield the calling thread's seconds in each stage, which are complete after the block."""
    thread_id = threading.get_ident()
    seconds_by_stage: dict[str, float] = defaultdict(float)
    stop_event = threading.Event()

    def sample_until_stopped() -> None:
        previous_time = perf_counter()
        while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
            stage = _get_stage(sys._current_frames()[thread_id])
            current_time = perf_counter()
            seconds_by_stage[stage] += current_time - previous_time
            previous_time = current_time

    sampler = threading.Thread(target=sample_until_stopped, daemon=True)
    sampler.start()
    try:
        yield seconds_by_stage
    finally:
        stop_event.set()
        sampler.join()


def _get_stage(innermost_frame: FrameType) -> str:
    """Return the stage of the innermost frame that has one."""
    for frame, _ in traceback.walk_stack(innermost_frame):
        module_name = frame.f_globals.get("__name__", "")
        for prefix, stage in _STAGE_BY_MODULE_PREFIX.items():
            if module_name.startswith(prefix):
                return stage
    return "other"


@contextmanager
def _sample_gpus() -> Iterator[dict[str, list[float]]]:
    """Yield each GPU's utilization samples in [0, 1], which are complete after the block."""
    utilizations_by_gpu: dict[str, list[float]] = defaultdict(list)
    program = shutil.which("nvidia-smi")
    if program is None:
        yield utilizations_by_gpu
        return

    def read_samples(lines: Iterable[str]) -> None:
        for line in lines:
            gpu_index, _, percentage = line.strip().partition(", ")
            if percentage.isdigit():  # A MIG device reports "[N/A]".
                utilizations_by_gpu[gpu_index].append(int(percentage) / 100)

    with subprocess.Popen([program, *_GPU_QUERY], stdout=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=read_samples, args=(process.stdout,), daemon=True)
        reader.start()
        try:
            yield utilizations_by_gpu
        finally:
            process.terminate()
            reader.join()
