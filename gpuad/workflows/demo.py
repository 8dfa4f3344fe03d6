"""A demonstration on generated images, which needs no download."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuad.backend import to_numpy
from gpuad.datasets.layouts import GOOD
from gpuad.datasets.samples import DEFECTS, write_samples
from gpuad.detectors.pca import PCADetector
from gpuad.io.sources import ImageSource
from gpuad.progress import log
from gpuad.reporting.reconstructions import write_reconstructions
from gpuad.storage.outputs import PathLike, check_outputs
from gpuad.workflows.evaluate import evaluate
from gpuad.workflows.evaluation import Report


class DemoResult(NamedTuple):
    """The outputs of `run_demo`.

    Attributes:
        report: The evaluation of `patch-pca`.
        plot_path: Path of the plot of PCA reconstructions.
        report_path: Path of the HTML report.
    """

    report: Report
    plot_path: Path
    report_path: Path


def run_demo(output_directory: PathLike, backend: str | None = None) -> DemoResult:
    """Generate a sample dataset, evaluate `patch-pca` on it, and plot `pca`'s reconstructions."""
    dataset_directory = Path(output_directory, "sample-parts")
    plot_path = Path(output_directory, "reconstruction.png")
    report_path = Path(output_directory, "report.html")
    detector = PCADetector(backend=backend)
    check_outputs((plot_path, "plot"), (report_path, "page"))
    log.info("Generating sample images in %s", dataset_directory)
    write_samples(dataset_directory)
    report = evaluate(dataset_directory, "patch-pca", report=report_path, backend=backend)

    defect_types = (GOOD, *DEFECTS)
    titles = []
    inputs = []
    reconstructions = []
    error_maps = []
    for category_name, category_result in report.categories.items():
        category = category_result.category
        paths = [category.test[category.defect_types.index(name)] for name in defect_types]
        predictor = detector.fit(category.train).predictor
        batches = predictor.read(ImageSource.from_items(paths))
        [prediction] = predictor.predict(batches, with_maps=True)
        assert prediction.result.maps is not None
        titles += [f"{category_name}: {name}" for name in defect_types]
        inputs.append(to_numpy(prediction.batch.pixels))
        reconstructions.append(detector.reconstruct(paths))
        error_maps.append(prediction.result.maps)
    write_reconstructions(
        plot_path,
        titles,
        np.concatenate(inputs),
        np.concatenate(reconstructions),
        np.concatenate(error_maps),
    )
    return DemoResult(report, plot_path, report_path)
