"""A trial's own steps, timed part by part. Each reading waits for the device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from detvis.runtime import harness
from detvis.runtime.trial import Trial
from detvis.system import hardware
from detvis.training.batches import DetectionBatch
from detvis.training.tuning import Tuning

_PARTS = ("loading", "copying", "forward", "backward", "optimizer")
_MOST_SECONDS = 30
_LEAST_STEPS = 2


@dataclass(frozen=True)
class Timings:
    seconds: dict[str, float]  # of a mean step, by part
    steps: int
    tuning: Tuning
    workers: int
    padding: float  # as a share of the pixels
    peak_bytes: int

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())


class _Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds = dict.fromkeys(_PARTS, 0.0)
        self.last = time.perf_counter()

    def lap(self, part: str) -> None:
        """Charge the time since the last reading to `part`."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now = time.perf_counter()
        self.seconds[part] += now - self.last
        self.last = now

    def timed(self, part: str, function: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            self.lap("forward")
            function(*arguments)
            self.lap(part)

        return call


def time_steps(trial: Trial[Any, Any], most: int) -> Timings:
    context, stepper = trial.context, trial.stepper
    stepper.configure(trial.network, trial.workload(), trial.plan.steps, earlier=None)
    watch = _Stopwatch(context.device)
    for part, method in (("backward", "backward"), ("optimizer", "step")):
        setattr(stepper, method, watch.timed(part, getattr(stepper, method)))
    loader = trial.build_training_data_loader()
    laps: list[dict[str, float]] = []
    padding, shapes = [], set()
    for step, batch in enumerate(loader):
        watch.lap("loading")
        on_device = context.to_device(batch)
        watch.lap("copying")
        harness.train_one_batch(trial, on_device, step)
        watch.lap("forward")
        shape = batch.images.shape if isinstance(batch, DetectionBatch) else None
        if shape in shapes:  # The first step of each shape also prepares its kernels.
            laps.append(watch.seconds)
        shapes.add(shape)
        padding.append(1 - float(batch.sizes.prod(1).sum() / shape[:3].numel()) if shape else 0)
        watch.seconds = dict.fromkeys(_PARTS, 0.0)
        spent = sum(sum(lap.values()) for lap in laps)
        if len(laps) == most or (spent > _MOST_SECONDS and len(laps) >= _LEAST_STEPS):
            break
    seconds = {part: fmean(lap[part] for lap in laps) for part in _PARTS}
    peak = hardware.peak_memory(context.device)
    return Timings(seconds, len(laps), stepper.tuning, loader.num_workers, fmean(padding), peak)
