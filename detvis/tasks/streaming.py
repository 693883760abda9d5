"""Any number of images through a network, in order, in batches and in bounded memory."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from detvis.errors import UserError
from detvis.system import hardware
from detvis.training.sampling import VALIDATION_PIXELS, validation_batches

R = TypeVar("R")
S = TypeVar("S")
T = TypeVar("T")

# Images wait for others of their shape until there are this many, or this many bytes of them.
WAITING_IMAGES = 64
_WAITING_BYTES = 200_000_000
_MOST_THREADS = 8
# A larger batch leaves a CPU's caches, and is slower.
_CPU_BATCH_PIXELS = 1_000_000


class Prepared(NamedTuple):
    position: int  # among the inputs
    image: Tensor  # uint8 [H, W, C], at the network's scale
    original: tuple[int, ...]  # height and width
    kind: Hashable  # what the images of a batch share
    source: Any = None  # what was read, where the result needs more of it than `image`


def in_threads(function: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
    """`map`, a few items ahead. An executor's own would take in all of them at once."""
    count = min(hardware.cores(), _MOST_THREADS)
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(count) as threads:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def in_batches(
    items: Iterable[S],
    read: Callable[[S], R],
    prepare: Callable[[int, R], Prepared],
    run: Callable[[list[Prepared]], Iterable[T]],
    device: torch.device,
    together: int = WAITING_IMAGES,
) -> Iterator[T | UserError]:
    """Each item's result, or the error that it met. No batch crosses a multiple of `together`."""
    # On a CPU, threads that resize would take the cores from the network's own.
    prepares_ahead = device.type != "cpu"

    def try_to_read(numbered: tuple[int, S]) -> R | Prepared | UserError:
        position, item = numbered
        try:
            return prepare(position, read(item)) if prepares_ahead else read(item)
        except UserError as error:
            return error.with_traceback(None)

    waiting: list[Prepared | UserError] = []
    running: Iterator[T | UserError] = iter(())
    for position, image in enumerate(in_threads(try_to_read, enumerate(items))):
        waiting.append(
            image if isinstance(image, Prepared | UserError) else prepare(position, image)
        )
        # A GPU works on the images before, while these are read and its results are handed out.
        yield from islice(running, 1)
        held = sum(entry.image.nbytes for entry in waiting if isinstance(entry, Prepared))
        if (position + 1) % together == 0 or held > _WAITING_BYTES:
            done, running, waiting = running, _run_all(waiting, run, device), []
            yield from done
    yield from chain(running, _run_all(waiting, run, device))


def batches_for(
    device: torch.device, kinds: Sequence[Hashable], pixels: Sequence[int]
) -> list[list[int]]:
    most = _CPU_BATCH_PIXELS if device.type == "cpu" else VALIDATION_PIXELS
    return validation_batches(kinds, pixels, 1, most) if kinds else []


def all_or_error(results: Iterable[T | UserError]) -> list[T]:
    kept = []
    for result in results:
        if isinstance(result, UserError):
            raise result
        kept.append(result)
    return kept


def _run_all(
    waiting: list[Prepared | UserError],
    run: Callable[[list[Prepared]], Iterable[T]],
    device: torch.device,
) -> Iterator[T | UserError]:
    ready = [entry for entry in waiting if isinstance(entry, Prepared)]
    pixels = [math.prod(entry.image.shape[:2]) for entry in ready]
    results: dict[int, Iterator[T]] = {}
    for items in batches_for(device, [entry.kind for entry in ready], pixels):
        batch = [ready[item] for item in items]
        results |= dict.fromkeys((entry.position for entry in batch), iter(run(batch)))
    # A batch keeps the order of its images, so each one's result is its batch's next.
    order = [results[entry.position] if isinstance(entry, Prepared) else entry for entry in waiting]
    return (entry if isinstance(entry, UserError) else next(entry) for entry in order)
