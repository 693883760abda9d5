"""A process for each slot of this machine. They end together, and the cause is reported once.

This imports no torch, which a process that only watches the others can do without.
"""

import gc
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, Generic, TypeVar

from tqdm import tqdm

from detvis.runtime import failures

T = TypeVar("T")

TERMINATED = 128 + signal.SIGTERM
# Not detvis itself: the fork server would take a copy in the working folder for it.
_LIBRARIES = [
    *("determined.pytorch", "torch.utils.tensorboard", "torchvision.transforms.v2", "timm"),
    *("distutils.version", "pyarrow", "pydantic.main"),  # Determined imports distutils late.
]
# When one slot dies the rest fail too, and a moment's wait tells cause from effect.
_SECONDS_FOR_ERRORS = 0.5
_SECONDS_FOR_OUTPUT = 3

_received: list[int] = []


class SlotProcesses(Generic[T]):
    """Runs `work(rank)` for each rank. No process ends before the `with` block does.

    With `label_output`, each line that they print starts with its rank, as a master expects.
    """

    def __init__(
        self, work: Callable[[int], T], ranks: range, use_gpu: bool, label_output: bool = False
    ) -> None:
        self.work, self.ranks, self.label_output = work, ranks, label_output
        # Forking from a server imports the libraries once, but CUDA does not survive a fork.
        self.starter: Any = multiprocessing.get_context("spawn" if use_gpu else "forkserver")
        self.running: dict[Any, BaseProcess] = {}
        self.copiers: list[threading.Thread] = []
        self.signalled = False

    def __enter__(self) -> "SlotProcesses[T]":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.running.values():
            process.kill()
            process.join()
        for copier in self.copiers:
            copier.join(_SECONDS_FOR_OUTPUT)

    def run(self) -> list[T]:
        """Each rank's result. SIGTERM and Ctrl-C are passed on as SIGTERM."""
        multiprocessing.set_forkserver_preload(_LIBRARIES)
        with _starting_processes():
            for rank in self.ranks:
                self._start(rank)
        with stop_signals(self._forward_stop):
            reports = self._reports()
        if errors := [report for report in reports if isinstance(report, Exception)]:
            raise failures.likeliest_cause(errors)
        return reports

    def _start(self, rank: int) -> None:
        ours, theirs = self.starter.Pipe(duplex=False)
        lines, output = self.starter.Pipe(duplex=False) if self.label_output else (None, None)
        arguments = (self.work, rank, dict(os.environ), theirs, output)
        process = self.starter.Process(target=_slot, args=arguments, name=f"Slot {rank}")
        process.start()
        self.running[ours] = process
        theirs.close()
        if output:
            output.close()
            self.copiers.append(threading.Thread(target=_copy, args=[lines, rank], daemon=True))
            self.copiers[-1].start()

    def _forward_stop(self) -> None:
        self.signalled = True
        for process in self.running.values():
            process.terminate()

    def _reports(self) -> list[Any]:
        reports: dict[Any, object] = {}
        oom_kills = failures.oom_kills()
        while waiting := [pipe for pipe in self.running if pipe not in reports]:
            failed = any(isinstance(report, Exception) for report in reports.values())
            ready: list[Any] = wait(waiting, _SECONDS_FOR_ERRORS if failed else None)
            if not ready:
                break
            for pipe in ready:
                try:
                    reports[pipe] = pipe.recv()
                except EOFError:
                    if self.signalled:  # Slots that are still starting have nothing to save.
                        raise KeyboardInterrupt from None
                    process = self.running[pipe]
                    process.join(1)
                    for_memory = failures.oom_kills() > oom_kills
                    reports[pipe] = failures.death(process.name, process.exitcode, for_memory)
        return [reports[pipe] for pipe in self.running if pipe in reports]


def stop_status(otherwise: int = signal.SIGTERM) -> int:
    """What a shell expects of a command that a signal has stopped."""
    return 128 + (_received[0] if _received else otherwise)


@contextmanager
def stop_signals(note: Callable[[], None]) -> Iterator[None]:
    """SIGTERM and Ctrl-C ask for a stop. A second Ctrl-C does not wait for it."""

    def handle(number: int, _frame: object) -> None:
        _received.append(number)
        note()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGINT):
            on_main_thread = threading.current_thread() is threading.main_thread()
            if on_main_thread and signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, handle))
        yield


@contextmanager
def _starting_processes() -> Iterator[None]:
    # With no `__main__` to import again, a script needs no guard around `detvis.train`. The fork
    # server inherits the blocked signals, and so outlives one that is sent to the whole group.
    multiprocessing.resource_tracker.ensure_running()  # Starting it would unblock them.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _copy(lines: Connection, rank: int) -> None:
    with lines, open(lines.fileno(), errors="replace", closefd=False) as text:
        for line in text:
            print(f"[rank={rank}] {line.rstrip()}\n", end="", flush=True)


def _slot(
    work: Callable[[int], object],
    rank: int,
    environment: dict[str, str],
    pipe: Connection,
    output: Connection | None,
) -> None:
    # A collection would write to, and so copy, each page that is shared with the fork server.
    # It must precede the trial's import: `seeded_objects` does not see frozen objects.
    gc.freeze()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent passes Ctrl-C on as SIGTERM.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])
    os.environ.clear()  # The fork server has the variables of the first job.
    os.environ.update(environment)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed slot would leak.
    if output:
        redirect_output(output.fileno())
    try:
        report = work(rank)
    except Exception as error:
        report = failures.portable(error, f"Slot {rank}")
    sys.stdout.flush()
    # The parent ends all slots together: one that left early would break the others' connections.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe.send(report)
    threading.Event().wait()


def redirect_output(file: int) -> None:
    for stream in (1, 2):
        os.dup2(file, stream)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
