"""Decoding the images of a local sweep's next task while the current task runs."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextvars import copy_context
from itertools import pairwise
from threading import Event, Thread
from typing import Self

from gpuad.io.sources import ImageSource
from gpuad.io.training_images import estimate_pixels
from gpuad.memory import get_available_bytes
from gpuad.workflows.loading import CategoryImages, load_category
from gpuad.workflows.sweep_tasks import ImagesKey, Task

# Prefetching precedes a task's memory check, and competes with the current fit for memory.
_MAX_MEMORY_FRACTION = 1 / 8
# On Windows, Ctrl-C does not interrupt a wait that has no timeout.
_POLL_INTERVAL_SECONDS = 0.1


class ImagePrefetcher:
    """Loads the images of `tasks`, in that order, at most one `images_key` ahead.

    Entering the context starts decoding the first task's images. Exiting it cancels any decoding,
    and does not wait for it.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._first_task = tasks[0] if tasks else None
        self._next_tasks = {
            task.images_key: next_task
            for task, next_task in pairwise(tasks)
            if next_task.images_key != task.images_key
        }
        self._current: tuple[ImagesKey, CategoryImages] | None = None
        self._pending: _BackgroundLoad | None = None

    def __enter__(self) -> Self:
        self._start_load(self._first_task)
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel_load()

    def load_images(self, task: Task) -> CategoryImages:
        """Return the task's images, or raise the error that decoding them caused."""
        images_key = task.images_key
        if self._current and self._current[0] == images_key:
            return self._current[1]
        self._current = None  # Free the previous images first.
        images = None
        # The keys differ if a task failed its memory check, and never requested its images.
        if self._pending and self._pending.images_key == images_key:
            images = self._pending.wait_for_images()
        self._cancel_load()
        if images is None:
            images = load_category(task.category, task.preprocessing_config)
        self._current = images_key, images
        self._start_load(self._next_tasks.get(images_key))
        return images

    def _start_load(self, task: Task | None) -> None:
        self._pending = _BackgroundLoad(task) if task else None

    def _cancel_load(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._pending = None


class _BackgroundLoad:
    """Decodes one task's images on a daemon thread, since an executor's would delay the exit."""

    def __init__(self, task: Task) -> None:
        self.images_key = task.images_key
        self._task = task
        self._cancel_event = Event()
        self._future: Future[CategoryImages | None] = Future()
        # The image caches are context variables, which a new thread does not inherit.
        context = copy_context()
        Thread(target=context.run, args=[self._load], name="gpuad-prefetch", daemon=True).start()

    def wait_for_images(self) -> CategoryImages | None:
        """Return the images, or None if they were not prefetched. Raise the thread's error."""
        while not self._future.done():
            wait([self._future], timeout=_POLL_INTERVAL_SECONDS)
        return self._future.result()

    def cancel(self) -> None:
        """Stop decoding before the next image."""
        self._cancel_event.set()

    def _load(self) -> None:
        task = self._task
        try:
            images = None
            if _is_small_enough(task):
                images = load_category(
                    task.category, task.preprocessing_config, cancel_event=self._cancel_event
                )
            self._future.set_result(images)
        except BaseException as error:  # An unset future would block the sweep forever.
            self._future.set_exception(error)


def _is_small_enough(task: Task) -> bool:
    source = ImageSource.from_items(task.category.train + task.category.test)
    estimate = estimate_pixels(source, task.preprocessing_config)
    if estimate is None:
        return False
    _, pixel_bytes = estimate
    return pixel_bytes <= _MAX_MEMORY_FRACTION * get_available_bytes()
