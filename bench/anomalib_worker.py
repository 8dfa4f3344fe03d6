"""The anomalib half of each comparison. It runs in a separate environment, without gpuad.

    python bench/anomalib_worker.py TASK DIRECTORY

reads DIRECTORY/in.npz, writes arrays to DIRECTORY/out.npz, and prints its measurements as JSON. It
calls anomalib's torch models directly, on decoded images in anomalib's default batches of 32, so
the timings exclude Lightning's overhead.
"""

import json
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_TIMED_CORESET_STEPS = 100

# Not `type` statements: anomalib's environment may have an older Python.
Arrays = dict[str, np.ndarray]
#: The measurements to print, and the arrays to save.
TaskResult = tuple[dict[str, Any], Arrays]


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the duration of one call in seconds, and its result."""
    start = perf_counter()
    result = function()
    return perf_counter() - start, result


def run_model(model: torch.nn.Module, images: np.ndarray) -> list[Any]:
    """Return the model's output for each batch of (n, h, w, 3) uint8 images."""
    mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    std = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(32)
    return [model((batch / 255 - mean) / std) for batch in batches]


def time_scoring(model: torch.nn.Module, images: np.ndarray, fit_seconds: float) -> TaskResult:
    """Score `images`, and return the timings, including `fit_seconds`, and the scores."""
    run_model(model.eval(), images[:2])  # A warm-up, as gpuad has.
    seconds, outputs = time_call(lambda: run_model(model, images))
    scores = torch.cat([output.pred_score.flatten() for output in outputs])
    measurements = {"fit_seconds": fit_seconds, "seconds_per_image": seconds / len(scores)}
    return measurements, {"scores": scores.numpy()}


def run_padim(inputs: Arrays) -> TaskResult:
    """Time PaDiM's fit on `inputs["train"]`, and its scoring of `inputs["test"]`."""
    from anomalib.models.image.padim.torch_model import PadimModel

    run_model(PadimModel().train(), inputs["train"][:2])  # A warm-up, as gpuad has.
    model = PadimModel().train()

    def fit_model() -> list[Any]:
        outputs = run_model(model, inputs["train"])
        model.fit()
        return outputs

    fit_seconds, _ = time_call(fit_model)
    return time_scoring(model, inputs["test"], fit_seconds)


def run_patchcore(inputs: Arrays) -> TaskResult:
    """Time PatchCore's fit on `inputs["train"]`, and its scoring of `inputs["test"]`.

    The fit time is extrapolated from the first coreset steps. Scoring uses a random memory bank of
    the coreset's size.
    """
    from anomalib.models.components import KCenterGreedy
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    model = PatchcoreModel(["layer2", "layer3"]).train()
    run_model(model, inputs["train"][:2])  # A warm-up, as gpuad has.
    model.embedding_store.clear()

    def extract_embeddings() -> None:
        run_model(model, inputs["train"])

    extraction_seconds, _ = time_call(extract_embeddings)
    embeddings = torch.vstack(model.embedding_store)
    model.embedding_store.clear()

    sampler = KCenterGreedy(embeddings, 0.1)
    coreset_size = sampler.coreset_size
    sampler.coreset_size = 1
    setup_seconds, _ = time_call(sampler.select_coreset_idxs)
    sampler.coreset_size = 1 + _TIMED_CORESET_STEPS
    selection_seconds, _ = time_call(sampler.select_coreset_idxs)
    step_seconds = (selection_seconds - setup_seconds) / _TIMED_CORESET_STEPS
    fit_seconds = extraction_seconds + setup_seconds + step_seconds * coreset_size

    model.memory_bank = embeddings[torch.randperm(len(embeddings))[:coreset_size]]
    del embeddings, sampler
    return time_scoring(model, inputs["test"], fit_seconds)


def run_pixel_metrics(inputs: Arrays) -> TaskResult:
    """Time pixel AUROC, AUPRO and average precision on `inputs["maps"]` and `inputs["masks"]`."""
    from anomalib.metrics import AUPR, AUPRO, AUROC

    maps = torch.from_numpy(inputs["maps"])
    masks = torch.from_numpy(inputs["masks"])

    def compute_metric(metric_class: type) -> float:
        metric = metric_class(fields=["map", "mask"])
        metric.update(SimpleNamespace(map=maps, mask=masks.int()))
        return float(metric.compute())

    def compute_metrics() -> dict[str, float]:
        return {
            "pixel_auroc": compute_metric(AUROC),
            "aupro": compute_metric(AUPRO),
            "pixel_ap": compute_metric(AUPR),
        }

    seconds, metrics = time_call(compute_metrics)
    return {"seconds": seconds, "metrics": metrics}, {}


def run_winclip(inputs: Arrays) -> TaskResult:
    """Time zero-shot WinCLIP. The first of `inputs["images"]` is the one-shot reference.

    It uses gpuad's text prototypes, since anomalib's prompt templates differ from the paper's.
    """
    from anomalib.models.image.winclip import torch_model

    torch_model.PRETRAINED = str(inputs["weights"])
    model = torch_model.WinClipModel().eval()
    model._text_embeddings = torch.from_numpy(inputs["prototypes"])
    config = model.clip.visual.preprocess_cfg
    normalized = (inputs["images"] / 255 - config["mean"]) / config["std"]
    reference, images = torch.tensor(normalized).float().permute(0, 3, 1, 2).tensor_split([1])
    model(reference)  # A warm-up, as gpuad has.
    seconds, zero_shot = time_call(lambda: model(images))
    window_embeddings = torch.cat(model.encode_image(images)[1], 1)
    window_embeddings = torch.nn.functional.normalize(window_embeddings, dim=-1)
    model.setup(reference_images=reference)
    arrays = {
        "window_embeddings": window_embeddings.numpy(),
        "zero_shot_maps": zero_shot.anomaly_map.numpy(),
        "one_shot_maps": model(images).anomaly_map.numpy(),
    }
    return {"seconds_per_image": seconds / len(images)}, arrays


_TASKS = {
    "padim": run_padim,
    "patchcore": run_patchcore,
    "pixel_metrics": run_pixel_metrics,
    "winclip": run_winclip,
}


def main(task: str, directory: str) -> None:
    """Run `task` on the arrays in `directory`, and print its measurements and peak memory."""
    torch.manual_seed(0)
    inputs = dict(np.load(Path(directory, "in.npz")))
    with torch.no_grad():
        measurements, arrays = _TASKS[task](inputs)
    np.savez(Path(directory, "out.npz"), **arrays)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(json.dumps(measurements | {"megabytes": megabytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
