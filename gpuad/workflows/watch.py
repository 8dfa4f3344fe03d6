"""Continuous inference on the image files that appear in watched directories."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpuad.detectors.base import Detector
from gpuad.detectors.loading import load
from gpuad.errors import UsageError
from gpuad.io.directory_watcher import DirectoryWatcher
from gpuad.io.file_versions import VersionIndex
from gpuad.io.sources import ImageSource
from gpuad.postprocessing.result import Result
from gpuad.progress import log
from gpuad.reporting.image_files import ImageFileWriter
from gpuad.reporting.journal import Journal, get_version
from gpuad.reporting.records import WATCH_COLUMNS, Record, build_record, open_record_writer
from gpuad.storage.outputs import ANY_KIND, PathLike, check_outputs, lock_output
from gpuad.storage.streams import is_stdout

_MAX_FILES_PER_POLL = 16


def watch(
    model: Detector | PathLike,
    folders: PathLike | Sequence[PathLike],
    *,
    csv: PathLike | None = None,
    json: PathLike | None = None,
    heatmaps: PathLike | None = None,
    masks: PathLike | None = None,
    on_batch: Callable[[Result], object] | None = None,
    stop: threading.Event | None = None,
) -> Counter[str]:
    """Score each existing and new image file once it is complete, until Ctrl-C or `stop`.

    A later call with the same `csv` and `json` resumes: it skips the files that have a record,
    unless their content or modification time has changed. The path "-" means stdout, from which a
    watch cannot resume. A file that is overwritten or deleted before it is scored is logged.

    Args:
        model: A fitted detector, or the path of a model file.
        folders: The path of a directory to watch recursively, or a sequence of such paths.
        csv: Path of a CSV file to append to, with one row per image. Default: None.
        json: Path of a JSON Lines file to append to, with one line per image, including its
            defects. Default: None.
        heatmaps: Output directory for PNG overlays of the anomaly maps, each at its image's size.
            Default: None.
        masks: Output directory for PNG masks of the defect regions, white on black, each at its
            image's size. Default: None.
        on_batch: Called with each batch's `Result` as soon as the batch is written. Default: None.
        stop: An event that ends the watch when it is set. The default, None, runs until Ctrl-C.

    Returns:
        The number of images that this call scored, by verdict: "pass", "fail", "error", or "" if
        the model has no threshold.

    Raises:
        UsageError: If a path in `folders` is not a directory, or `model` is not fitted.
        DataError: If `csv` or `json` is locked by another watch, or was not written by a watch.
    """
    detector = model if isinstance(model, Detector) else load(model)
    predictor = detector.predictor
    directories = _resolve_directories(folders)
    if all(not path or is_stdout(path) for path in (csv, json)):
        log.warning("Without a CSV or JSON file, a later watch will score these files again.")
    image_writer = ImageFileWriter.from_detector(detector, heatmaps, masks)
    # Each journal checks the content of its own file.
    check_outputs((csv, ANY_KIND), (json, ANY_KIND), *image_writer.outputs, inputs=[model])
    with_maps = bool(image_writer.heatmaps)
    verdict_counts = Counter[str]()

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        record_store = stack.enter_context(_open_record_store(csv, json))
        watcher = DirectoryWatcher(directories, record_store.indexes)
        stack.enter_context(watcher.run_observer())
        log.info("Watching %s. Press Ctrl-C to stop.", ", ".join(map(str, directories)))
        while stop is None or not stop.is_set():
            versions = watcher.poll_ready_files(_MAX_FILES_PER_POLL)
            if not versions:
                continue
            source = ImageSource.from_items(list(versions))
            batches = predictor.read(source, keep_originals=with_maps)
            predictions = predictor.predict(batches, with_maps=with_maps, is_continuation=True)
            for batch, result, *_ in predictions:
                paths = [image.item for image in batch.images]
                # The watcher retries the other files, which may still be incomplete.
                committed_versions = {}
                for index, (path, error) in enumerate(zip(paths, result.errors, strict=True)):
                    if watcher.commit_result(path, is_readable=not error):
                        committed_versions[index] = versions[path]

                version_names = {
                    index: version.stamp + version.digest
                    for index, version in committed_versions.items()
                }
                output_paths = image_writer.write(batch, result, 0, version_names)
                records = []
                for index, version in committed_versions.items():
                    record = build_record(result, index, 0) | output_paths[index]
                    record["stamp"] = version.stamp
                    record["fingerprint"] = version.fingerprint
                    records.append(record)
                if records:
                    record_store.append(records)

                committed_result = result.select_rows(list(committed_versions))
                for error in filter(None, committed_result.errors):
                    log.warning("%s", error)
                verdict_counts.update(committed_result.verdicts.tolist())
                if records and on_batch is not None:
                    on_batch(committed_result)
    return verdict_counts


def _resolve_directories(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """Return absolute paths, so that a file's record does not depend on the working directory."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    directories = [Path(path) for path in paths]
    for directory in directories:
        if not directory.is_dir():
            raise UsageError(
                f"{directory} is not a directory. Pass the directory that receives the images."
            )
    return [directory.absolute() for directory in directories]


class _RecordStore:
    """Writes records, and tracks their files in the journals, or in memory if there are none."""

    def __init__(
        self, journals: list[Journal], write_stdout: Callable[[Sequence[Record]], None]
    ) -> None:
        self._journals = journals
        self._write_stdout = write_stdout
        self.indexes = [journal.index for journal in journals] or [VersionIndex()]

    def append(self, records: list[Record]) -> None:
        """Store records that each have a "path", a "stamp" and a "fingerprint"."""
        for journal in self._journals:
            journal.append(records)
        if not self._journals:
            for record in records:
                self.indexes[0].add(get_version(record))
        self._write_stdout(records)


@contextmanager
def _open_record_store(
    csv_path: PathLike | None, json_path: PathLike | None
) -> Iterator[_RecordStore]:
    """Yield a store whose output files are locked against other watches."""
    with ExitStack() as stack:
        journals = []
        for path, is_csv in (csv_path, True), (json_path, False):
            if path and not is_stdout(path):
                locked_path = stack.enter_context(lock_output(path, "watch"))
                journals.append(Journal(locked_path, is_csv))
        stdout_writer = open_record_writer(
            csv_path if csv_path and is_stdout(csv_path) else None,
            json_path if json_path and is_stdout(json_path) else None,
            WATCH_COLUMNS,
        )
        yield _RecordStore(journals, stack.enter_context(stdout_writer))
