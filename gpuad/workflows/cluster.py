"""Running a sweep's tasks on Dask: on local worker processes, or on an existing cluster."""

import logging
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from gpuad import __version__
from gpuad.backend import list_gpu_ids
from gpuad.backend.cpu import get_core_count
from gpuad.errors import BackendError, DataError, require_extra
from gpuad.progress import log
from gpuad.workflows.loading import CategoryImages, load_category
from gpuad.workflows.sweep_file import Row
from gpuad.workflows.sweep_tasks import ImagesKey, Task, run_task

with require_extra("dask", "Workers and clusters"):
    import distributed

_LOOPBACK_HOST = "127.0.0.1"
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Dask sets this to 65536, so glibc returns each large temporary array to the kernel. That made a
# patch-pca job 2.5 times as slow.
_MALLOC_TRIM_VARIABLE = "MALLOC_TRIM_THRESHOLD_"
# Dask's `distributed.nanny.pre-spawn-environ` setting. A value of None unsets a variable.
_DASK_PRE_SPAWN_VARIABLE = "DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON"
_POLL_INTERVAL_SECONDS = 0.02


class _WorkerImageCache:
    """Keeps the images of a worker's last task. `digests` are the client's, by category name."""

    def __init__(self, digests: dict[str, str]) -> None:
        self._digests = digests
        self._entry: tuple[ImagesKey, CategoryImages] | None = None

    def load_images(self, task: Task) -> CategoryImages:
        """Return the task's images, or raise if this worker's files differ from the client's."""
        entry = self._entry
        if entry and entry[0] == task.images_key:
            return entry[1]
        entry = self._entry = None  # Free the previous images first.
        category = task.category
        if category.compute_digest() != self._digests[category.name]:
            raise DataError(
                f"A worker's images in {category.directory} differ from the client's. Copy them "
                "again."
            )
        images = load_category(category, task.preprocessing_config)
        self._entry = task.images_key, images
        return images


# In a worker process: the cache of the current sweep only, by its ID.
_image_caches: dict[str, _WorkerImageCache] = {}


@contextmanager
def connect(worker_count: int | None, scheduler: str | None, backend: str | None) -> Iterator[Any]:
    """Yield a Dask client.

    Args:
        worker_count: Number of local workers to start, or None to connect to `scheduler`.
        scheduler: Address of a running scheduler.
        backend: Name of the backend whose GPUs are assigned to the local workers.

    Raises:
        BackendError: The scheduler is unreachable, or a local worker failed to start.
    """
    with ExitStack() as stack:
        if worker_count is None:
            try:
                client = distributed.Client(scheduler, set_as_default=False)
            except (OSError, ValueError) as error:
                raise BackendError(
                    f"Cannot reach a Dask scheduler at {scheduler} ({error}). Check the address."
                ) from error
        else:
            cluster = stack.enter_context(_start_local_cluster(worker_count, backend))
            client = distributed.Client(cluster, set_as_default=False)
        yield stack.enter_context(client)


def count_workers(client: Any) -> int:
    """Return the number of workers to plan for, which is at least 1."""
    worker_count = len(client.nthreads())
    if worker_count == 0:
        log.warning("The scheduler has no workers yet. Waiting for one.")
    return max(worker_count, 1)


def run_tasks(client: Any, tasks: Sequence[Task], digests: dict[str, str]) -> Iterator[list[Row]]:
    """Yield each task's rows as it finishes. Dask reschedules the tasks of a lost worker."""
    sweep_id = secrets.token_hex(8)
    tasks_by_future = {}
    for index, task in enumerate(tasks):
        future = client.submit(
            _run_on_worker, task, sweep_id, digests, __version__, pure=False, priority=-index
        )
        tasks_by_future[future] = task
    for future in distributed.as_completed(tasks_by_future, loop=client.loop):
        task = tasks_by_future.pop(future)
        try:
            yield future.result()
        except distributed.KilledWorker:
            failure = "Every worker that ran this setting was killed. It may need more memory."
            yield task.build_failed_rows(task.candidates, failure)
        except distributed.client.FutureCancelledError as error:
            raise BackendError(
                "The connection to the Dask scheduler was lost. Run the same command to resume."
            ) from error


def _run_on_worker(
    task: Task, sweep_id: str, digests: dict[str, str], client_version: str
) -> list[Row]:
    if client_version != __version__:
        raise BackendError(f"A worker has gpuad {__version__}. Install {client_version} on it.")
    image_cache = _image_caches.get(sweep_id) or _WorkerImageCache(digests)
    _image_caches.clear()
    _image_caches[sweep_id] = image_cache
    return [row for rows in run_task(task, image_cache.load_images) for row in rows]


@contextmanager
def _start_local_cluster(worker_count: int, backend: str | None) -> Iterator[Any]:
    """Yield a cluster on the loopback interface, once all of its workers have connected.

    Each worker is a separate program. So it sees only its GPU from the start, never imports the
    user's script, and does not modify this process's environment.
    """
    # Even without a dashboard Dask serves HTTP, by default on every interface.
    http_address = f"{_LOOPBACK_HOST}:0"
    scheduler_options = {
        "host": _LOOPBACK_HOST,
        "port": 0,
        "dashboard": False,
        "dashboard_address": http_address,
    }
    scheduler_spec = {"cls": distributed.Scheduler, "options": scheduler_options}
    with ExitStack() as stack:
        temporary_directory = stack.enter_context(TemporaryDirectory())
        log_path = Path(temporary_directory, "workers.log")
        log_file = stack.enter_context(log_path.open("w"))
        cluster = distributed.SpecCluster({}, scheduler_spec, silence_logs=logging.CRITICAL)
        stack.enter_context(cluster)
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host", _LOOPBACK_HOST, "--no-dashboard", "--dashboard-address", http_address]
        command += ["--nthreads=1", "--memory-limit=0", "--death-timeout=60"]
        command += ["--local-directory", temporary_directory]
        processes = []
        for environment in _build_worker_environments(worker_count, list_gpu_ids(backend)):
            process = psutil.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,  # So that Ctrl-C reaches only this process.
            )
            stack.callback(_kill_process_tree, process)
            processes.append(process)
        while len(cluster.scheduler.workers) < worker_count:
            if any(process.poll() is not None for process in processes):
                last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                raise BackendError(f"The workers did not start ({last_line}). Run without workers.")
            time.sleep(_POLL_INTERVAL_SECONDS)
        yield cluster


def _build_worker_environments(worker_count: int, gpu_ids: Sequence[str]) -> list[dict[str, str]]:
    """Return each worker's environment. Cores are divided evenly, and GPUs assigned round-robin."""
    thread_count = max(get_core_count() // worker_count, 1)
    environment = os.environ | dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count))
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    environment[_DASK_PRE_SPAWN_VARIABLE] = repr({_MALLOC_TRIM_VARIABLE: None})
    # A `distributed.LocalCluster` also sets it in the process that starts the cluster.
    environment.pop(_MALLOC_TRIM_VARIABLE, None)
    if not gpu_ids:
        return [environment] * worker_count
    return [
        environment | {"CUDA_VISIBLE_DEVICES": gpu_ids[index % len(gpu_ids)]}
        for index in range(worker_count)
    ]


def _kill_process_tree(root_process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [root_process, *root_process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    root_process.wait()
