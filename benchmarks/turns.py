"""Training loops in processes of their own, which take turns at being measured.

A shared machine's speed drifts within minutes, and this way it drifts for all alike. Every loop is
timed by one clock, which it tells of each step.
"""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil
import torch

from benchmarks.meters import Meter, Reading, stopwatch
from detvis.errors import first_line

Tick = Callable[[], object]
Loop = Callable[[Tick], object]


class Turn(NamedTuple):
    steps: int
    # Steps before the meter starts. They use up what a loader read while its loop was waiting.
    lead_in: int = 0
    meter: Meter = stopwatch


class Contender:
    """Its loop starts with its first turn. After a failure it has an `error`, and takes no more."""

    def __init__(self, loop: Loop) -> None:
        context = multiprocessing.get_context("spawn")
        self.log = tempfile.NamedTemporaryFile("r", suffix=".log")  # noqa: SIM115
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_contend, args=(loop, theirs, self.log.name))
        self.process.start()
        theirs.close()
        self.error: str | None = None

    def begin(self, turn: Turn) -> None:
        if not self.error:
            with suppress(OSError):  # If it has died, `reading` says so.
                self.pipe.send(turn)

    def take(self, turn: Turn, deadline: float | None = None) -> Reading | None:
        self.begin(turn)
        return self.reading(deadline)

    def reading(self, deadline: float | None = None) -> Reading | None:
        """Of the turn under way. `deadline` is on `time.monotonic`."""
        if self.error:
            return None
        try:
            in_time = self.pipe.poll(deadline and max(0, deadline - time.monotonic()))
            answer = self.pipe.recv() if in_time else "out of time"
        except (EOFError, OSError):
            answer = "its process died"
        if isinstance(answer, dict):
            return answer
        self.error = answer
        self.stop()
        return None

    def output(self) -> str:
        self.log.seek(0)
        return self.log.read()

    def stop(self) -> None:
        if self.process.is_alive():
            end_with_children(self.process.pid)
        self.process.join()


def end_with_children(pid: int | None) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _contend(loop: Loop, pipe: Connection, log: str) -> None:
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    turns = _turns(pipe)
    next(turns)
    try:
        loop(turns.__next__)
        pipe.send("its loop ended")
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {first_line(error)}")


def _turns(pipe: Connection) -> Iterator[object]:
    """Each item lets the loop take one more step."""
    while True:
        turn: Turn = pipe.recv()
        yield from range(turn.lead_in)
        meter: AbstractContextManager[Reading] = turn.meter()
        with meter as reading:
            yield from range(turn.steps)
        torch.cuda.empty_cache()  # The others need the memory meanwhile.
        pipe.send(reading)
