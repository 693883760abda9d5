"""Who sees which sample when.

The global batch of a step depends on the seed, the step and the global batch size, and on nothing
else. Samplers yield it as consecutive slices, one a slot, which Determined deals round-robin.
"""

import enum
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Stream(enum.IntEnum):
    """Keeps the uses of one seed independent."""

    ORDER = enum.auto()
    SAMPLE = enum.auto()
    BATCH = enum.auto()
    PAIRING = enum.auto()
    GLOBAL = enum.auto()


class Draw(NamedTuple):
    """One place in the training order: the key that a training dataset is read by."""

    item: int
    bucket: int
    seed: int
    epoch: int  # passes over the images
    step: int  # within the pass
    position: int  # within the global batch
    steps_before: int = 0  # in the whole run
    global_items: Sequence[int] = ()  # of all slots at this step

    def sample_rng(self) -> np.random.Generator:
        """The randomness of this sample."""
        key = [self.seed, Stream.SAMPLE, self.epoch, self.step, self.position]
        return np.random.default_rng(key)

    def global_seed(self) -> int:
        """For the global generators, which other libraries' transforms draw from."""
        key = [self.seed, Stream.GLOBAL, self.epoch, self.step, self.position]
        return int(np.random.SeedSequence(key).generate_state(1)[0])

    def batch_rng(self) -> np.random.Generator:
        """Randomness that all samples of this global batch share."""
        return np.random.default_rng([self.seed, Stream.BATCH, self.epoch, self.step])

    def item_among(self, count: int, domain: int) -> int:
        """One of `count` items of a domain: a new pairing each epoch, which reaches them all."""
        return int(_permutation(count, self.seed, self.epoch, domain)[self.item % count])


@lru_cache(maxsize=4)
def _permutation(count: int, seed: int, epoch: int, domain: int) -> Indices:
    return np.random.default_rng([seed, Stream.PAIRING, epoch, domain]).permutation(count)


def repeat_factors(
    images: int, items: Indices, labels: Indices, threshold: float
) -> NDArray[np.float64] | None:
    """How often a pass draws each image, by its rarest class (Gupta et al., 2019).

    A class in fewer than the share `threshold` of the images counts as rare.
    """
    if not threshold:
        return None
    items, labels = np.unique(np.stack([items, labels]), axis=1)
    factors = np.ones(images)
    np.maximum.at(factors, items, np.sqrt(threshold * images / np.bincount(labels)[labels]))
    return factors


@dataclass(frozen=True)
class TrainingSampler:
    """Endless, shuffled, full batches, each from one bucket. Its length is that of an epoch.

    An epoch may be longer or shorter than a pass over the images, and does not change the order.
    """

    buckets: Sequence[Indices]
    global_batch_size: int
    slots: int
    seed: int
    steps_per_epoch: int | None = None
    repeats: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return self.slots * (self.steps_per_epoch or len(self._global_batches(0)))

    def __iter__(self) -> Iterator[list[Draw]]:
        per_slot, steps_before = self.global_batch_size // self.slots, itertools.count()
        for epoch in itertools.count():
            for step, (bucket, items) in enumerate(self._global_batches(epoch)):
                before, global_items = next(steps_before), tuple(items)
                draws = [
                    Draw(item, bucket, self.seed, epoch, step, position, before, global_items)
                    for position, item in enumerate(items)
                ]
                for start in range(0, len(draws), per_slot):
                    yield draws[start : start + per_slot]

    def _global_batches(self, epoch: int) -> list[tuple[int, list[int]]]:
        rng = np.random.default_rng([self.seed, Stream.ORDER, epoch])
        batches = []
        for bucket, items in enumerate(self.buckets):
            if self.repeats is not None:  # Rounded at random, up or down.
                items = items.repeat((self.repeats[items] + rng.random(len(items))).astype(int))
            # The last batch is filled by starting the shuffled order again.
            shape = (math.ceil(len(items) / self.global_batch_size), self.global_batch_size)
            rows = np.resize(rng.permutation(items), shape).tolist()
            batches += [(bucket, row) for row in rows]
        return [batches[index] for index in rng.permutation(len(batches))]


def spread(count: int, most: int) -> list[int]:
    """Up to `most` of `count` items, evenly apart."""
    taken = min(count, most)
    return [place * count // taken for place in range(taken)]


VALIDATION_PIXELS = 4_000_000
MAX_VALIDATION_BATCH = 16


def validation_batches(
    kinds: Sequence[Hashable],
    pixels: Sequence[int],
    slots: int,
    most_pixels: int = VALIDATION_PIXELS,
) -> list[list[int]]:
    """Batches of items of one kind, such as one padded shape. They do not depend on `slots`.

    Determined fails on a rank with no batch, so spare ranks repeat the first batch. Results are
    collected by item, so each still counts once.
    """
    groups: dict[Hashable, list[int]] = {}
    for item, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(item)
    batches = []
    for items in groups.values():
        size = min(max(most_pixels // pixels[items[0]], 1), MAX_VALIDATION_BATCH)
        batches += [items[start : start + size] for start in range(0, len(items), size)]
    return batches + [batches[0]] * (slots - len(batches))
