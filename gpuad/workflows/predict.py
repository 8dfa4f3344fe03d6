"""Batch inference, with CSV, JSON Lines, image and HTML outputs."""

from collections.abc import Callable
from dataclasses import replace

from gpuad.detectors.base import Detector
from gpuad.detectors.loading import load
from gpuad.io.sources import Images
from gpuad.postprocessing.result import Result, concatenate_results
from gpuad.progress import log
from gpuad.quality.drift import DRIFT_MESSAGE
from gpuad.reporting.gallery import Gallery
from gpuad.reporting.image_files import ImageFileWriter, format_no_maps_message
from gpuad.reporting.records import COLUMNS, build_record, open_record_writer
from gpuad.reporting.slider import RejectionCollector
from gpuad.storage.file_kinds import VERDICT_CSV_KIND, VERDICT_JSON_KIND
from gpuad.storage.outputs import PathLike, check_not_inputs, check_outputs


def predict(
    model: Detector | PathLike,
    images: Images,
    *,
    csv: PathLike | None = None,
    json: PathLike | None = None,
    heatmaps: PathLike | None = None,
    masks: PathLike | None = None,
    report: PathLike | None = None,
    on_batch: Callable[[Result], object] | None = None,
    regions: bool = True,
) -> Result:
    """Score images a batch at a time, and write the requested outputs.

    An image that cannot be scored gets the verdict "error", and does not stop the run. The `csv`
    and `json` files appear at their paths, atomically, once all images are scored. The path "-"
    means stdout, which receives each batch at once.

    Args:
        model: A fitted detector, or the path of a model file.
        images: A directory, a file, encoded bytes, a PIL image or an array of shape (h, w[, c]); a
            list or a generator of those; or one array of shape (n, h, w[, c]). Each frame of a
            generator is scored before the next is requested.
        csv: Path of a CSV file to write, with one row per image. Default: None.
        json: Path of a JSON Lines file to write, with one line per image, including its defects.
            Default: None.
        heatmaps: Output directory for PNG overlays of the anomaly maps, each at its image's size.
            Default: None.
        masks: Output directory for PNG masks of the defect regions, white on black, each at its
            image's size. Default: None.
        report: Path of an HTML report to write. Default: None.
        on_batch: Called with each batch's `Result` as soon as the batch is written. Default: None.
        regions: Whether to locate defect regions even if no output requires them. False is faster.
            Default: True.

    Returns:
        The result for all n images, in input order. Its `maps` is None, to limit memory use.

    Raises:
        UsageError: If `model` is not fitted, or an output path is an input, a watch's file or a
            file of another kind.
        DataError: If the model file is invalid, or an output cannot be written.
    """
    detector = model if isinstance(model, Detector) else load(model)
    predictor = detector.predictor
    source = detector.resolve_images(images)
    image_writer = ImageFileWriter.from_detector(detector, heatmaps, masks)
    record_outputs = [(csv, VERDICT_CSV_KIND), (json, VERDICT_JSON_KIND)]
    check_outputs(
        *record_outputs,
        (report, "page"),
        *image_writer.outputs,
        inputs=[model, *source.list_paths()],
    )

    with_heatmaps = bool(image_writer.heatmaps)
    predictions = predictor.predict(
        predictor.read(source, low_latency=True, keep_originals=with_heatmaps),
        with_maps=with_heatmaps or bool(report),
        with_regions=regions or bool(csv or json or masks),
        low_latency=source.is_stream,
    )
    gallery = Gallery()
    collector = RejectionCollector(predictor.postprocessor, detector.false_alarm_rate)
    batch_results = []
    start_index = 0
    with open_record_writer(csv, json, COLUMNS) as write_records:
        for prediction in predictions:
            batch, batch_result, *_ = prediction
            if source.is_stream:  # A stream's paths are unknown until it yields them.
                check_not_inputs([csv, json, report], batch_result.paths)
            output_paths = image_writer.write(batch, batch_result, start_index)
            records = [
                build_record(batch_result, index, start_index) | output_paths[index]
                for index in range(len(batch_result))
            ]
            write_records(records)
            if report:
                gallery.add(batch, batch_result, start_index)
                collector.add(prediction, start_index)
            for error in filter(None, batch_result.errors):
                log.warning("%s", error)
            if on_batch is not None:
                on_batch(batch_result)
            batch_results.append(replace(batch_result, maps=None))
            start_index += len(batch_result)
        check_outputs(*record_outputs)  # A watch may have created one of them in the meantime.

    result = concatenate_results(batch_results)
    if report:
        from gpuad.workflows.predict_report import write_predict_report

        no_maps_message = "" if detector.has_maps else format_no_maps_message(detector.method)
        notes = [DRIFT_MESSAGE if result.drift.any() else "", no_maps_message]
        write_predict_report(report, detector, images, result, gallery, collector.rejections, notes)
    return result
