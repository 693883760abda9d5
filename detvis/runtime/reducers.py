"""Metrics that come out the same on any number of slots."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from determined import pytorch
from torch import Tensor

T = TypeVar("T")


class BadStep(NamedTuple):
    step: int  # counted from 1
    files: list[str]


class _SlotLosses(NamedTuple):
    means: dict[str, float]
    images_per_second: float
    share_waiting: float
    first_bad: BadStep | None


class TrainingLosses(pytorch.MetricReducer):
    """Keeps losses on the device until a report. Determined would fetch each one at every step."""

    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        # Of the last report's time, on the slot that waited longest for its batches.
        self.share_waiting = 0.0
        self.reset()

    def reset(self) -> None:
        self.names: list[str] = []
        self.values: list[Tensor] = []
        self.origins: list[BadStep] = []
        self.first_bad: BadStep | None = None
        self.started = time.perf_counter()
        self.waited = 0.0

    def update(self, losses: Mapping[str, Tensor], files: list[str]) -> None:
        """Add the mean losses of one micro-batch."""
        self.names = list(losses)
        self.values.append(torch.stack([loss.detach() for loss in losses.values()]))
        self.origins.append(BadStep(self.context.current_train_batch() + 1, files))

    def per_slot_reduce(self) -> _SlotLosses:
        values = torch.stack(self.values).cpu().double()
        images = sum(len(origin.files) for origin in self.origins)
        finite = values.isfinite().all(1).tolist()
        seconds = time.perf_counter() - self.started
        return _SlotLosses(
            means=dict(zip(self.names, values.mean(0).tolist(), strict=True)),
            images_per_second=images / seconds,
            share_waiting=self.waited / seconds,
            first_bad=None if all(finite) else self.origins[finite.index(False)],
        )

    def cross_slot_reduce(self, per_slot_metrics: list[_SlotLosses]) -> dict[str, float]:
        slots = per_slot_metrics
        self.share_waiting = max(slot.share_waiting for slot in slots)
        if bad := [slot.first_bad for slot in slots if slot.first_bad]:
            step = min(entry.step for entry in bad)
            files = [file for entry in bad if entry.step == step for file in entry.files]
            self.first_bad = BadStep(step, files)
        means = {name: sum(slot.means[name] for slot in slots) / len(slots) for name in self.names}
        return means | {"images_per_second": sum(slot.images_per_second for slot in slots)}


class PerImage(pytorch.MetricReducer, Generic[T]):
    """Collects one result for each validation image, and has the chief score them, in order."""

    def __init__(
        self, context: pytorch.PyTorchTrialContext, score: Callable[[list[T]], dict[str, float]]
    ) -> None:
        self.context = context
        self.score = score
        self.reset()

    def reset(self) -> None:
        self.results: dict[int, T] = {}
        self.unread: Iterable[tuple[int, T]] = ()

    def update(self, items: Iterable[int], results: Iterable[T]) -> None:
        """`results` are read when the next batch is under way, so that a GPU has work meanwhile."""
        self.results.update(self.unread)
        self.unread = zip(items, results, strict=True)

    def per_slot_reduce(self) -> dict[str, float]:
        self.update((), ())
        # Determined sends what this returns to every rank, so the results take another way.
        gathered = self.context.distributed.gather(self.results)
        if gathered is None:
            return {}
        results = {item: result for slot in gathered for item, result in slot.items()}
        return self.score([results[item] for item in sorted(results)])

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        return per_slot_metrics[0]
