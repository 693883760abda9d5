"""Work that the chief hands to a thread, so that no rank waits for a disk or a bucket."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def in_new_thread(job: Callable[[], T]) -> Future[T]:
    """The thread ends with its job.

    One that has used PyTorch keeps a team of OpenMP threads. With more of them than cores, all
    sleep between operations, and training on a CPU is a quarter slower.
    """
    thread = ThreadPoolExecutor(1, "detvis-background")
    result = thread.submit(job)
    thread.shutdown(wait=False)
    return result


class Background:
    """Jobs run in order, and none runs after one that failed."""

    def __init__(self) -> None:
        self._last: Future[None] | None = None
        self._deferring = False

    @contextmanager
    def deferring(self, on: bool = True) -> Iterator[None]:
        self._deferring = on
        try:
            yield
        finally:
            self._deferring = False

    def run(self, job: Callable[[], object]) -> None:
        """At once, unless inside `deferring`. So `job` may read nothing that training changes."""
        before = self._last

        def in_turn() -> None:
            if before:
                before.result()
            job()

        if self._deferring:
            self._last = in_new_thread(in_turn)
        else:
            in_turn()

    @property
    def is_busy(self) -> bool:
        return bool(self._last and not self._last.done())

    def wait(self) -> None:
        """Raises what a job raised."""
        last, self._last = self._last, None
        if last:
            last.result()
