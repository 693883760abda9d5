"""The learning rate as a function of the step alone, so that there is no state to restore.

All lengths are in epochs: a larger batch passes through the same schedule in fewer steps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from detvis.config.plan import Plan
from detvis.settings import CycleGANHyperparameters, OptimizerHyperparameters

_BATCH_EXPONENT = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}
_MOST_WARMUP = 0.1  # of a run, for the batch rule
# Epochs 16 and 22 of the published 26.
_DEFAULT_DECAY_POINTS = (16 / 26, 22 / 26)


@dataclass(frozen=True)
class Schedule:
    peak: float
    factor: Callable[[int], float]

    def lr(self, step: int) -> float:
        """The learning rate of the step with this index, counted from 0."""
        return self.peak * self.factor(step)


def peak_lr(hparams: OptimizerHyperparameters | CycleGANHyperparameters, plan: Plan) -> float:
    return hparams.lr * math.pow(plan.stretch.gain, _BATCH_EXPONENT[hparams.lr_scaling])


def warmup_then_decay(hparams: OptimizerHyperparameters, plan: Plan) -> Schedule:
    """Linear warm-up, then a cosine to zero or a drop to a tenth at each decay epoch."""
    warmup_steps = max(1.0, hparams.warmup_epochs * plan.steps_per_epoch)
    if plan.stretch.saves_updates:  # A higher rate needs no shorter warm-up.
        as_before = hparams.warmup_epochs * plan.stretch.reference_steps
        warmup_steps = max(warmup_steps, min(as_before, _MOST_WARMUP * plan.schedule_steps))
    decay_epochs = hparams.decay_epochs
    if decay_epochs is None:
        decay_epochs = [point * plan.epochs for point in _DEFAULT_DECAY_POINTS]
    decay_steps = [max(1, round(epoch * plan.steps_per_epoch)) for epoch in decay_epochs]

    def factor(step: int) -> float:
        warmup = min(1.0, (step + 1) / warmup_steps)
        if hparams.lr_decay == "cosine":
            return warmup * (1 + math.cos(math.pi * step / plan.schedule_steps)) / 2
        return warmup * 0.1 ** sum(step >= decay_step for decay_step in decay_steps)

    return Schedule(peak_lr(hparams, plan), factor)


def flat_then_linear(hparams: CycleGANHyperparameters, plan: Plan) -> Schedule:
    """Flat until `decay_epoch`, then lower each epoch, on a line that ends at zero."""
    start = plan.epochs // 2 if hparams.decay_epoch is None else hparams.decay_epoch

    def factor(step: int) -> float:
        epochs_past = step // plan.steps_per_epoch - start
        return 1 - epochs_past / (plan.epochs - start) if epochs_past > 0 else 1.0

    return Schedule(peak_lr(hparams, plan), factor)
