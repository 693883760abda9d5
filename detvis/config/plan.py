"""A run's lengths and periods, turned into optimizer steps."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from detvis.config.batch_rule import Stretch, stretch, stretch_lines
from detvis.config.determined_keys import Length
from detvis.errors import UserError

if TYPE_CHECKING:  # pydantic would slow `detvis --help` down.
    from detvis.config.experiment import Experiment

# On GPUs an epoch may take seconds. Whatever its size, a validation or a checkpoint then costs as
# much as this many steps: 2 s to start loaders, gather, score and copy, at 10 ms a step.
_PAUSE_STEPS = 200
_TRAINING_PER_PAUSE = 9  # So pauses take a tenth of the time.
_VALIDATION_SPEEDUP = 3  # So many images are validated in the time that one is trained on.
# A slot that trains on this many images between checkpoints needs minutes, whatever the steps.
_SLOT_IMAGES_PER_CHECKPOINT = 20_000


@dataclass(frozen=True)
class Plan:
    steps_per_epoch: int
    # The schedule spans these steps. A cap ends the run sooner, and does not change them.
    schedule_steps: int
    steps: int
    validation_period: int
    checkpoint_period: int
    report_period: int
    stretch: Stretch
    # ASHA stops a trial only when it validates.
    rungs: tuple[int, ...] = ()

    def validates_after(self, step: int) -> bool:
        # Determined's own final validation follows the checkpoint, which needs its threshold.
        return step % self.validation_period == 0 or step in (*self.rungs, self.steps)

    @property
    def epochs(self) -> float:
        return self.schedule_steps / self.steps_per_epoch


def make_plan(
    experiment: "Experiment[Any, Any]", images: int, validation_images: int = 0, gpus: int = 0
) -> Plan:
    """The number of `gpus` moves checkpoints, but no validation: it must not change the best."""
    hparams, keys = experiment.hparams, experiment.determined
    batch = hparams.global_batch_size
    epochs = Length(hparams.epochs, "epochs") if hparams.epochs else None
    length = epochs or keys.max_time
    epoch_count = length.amount if length and length.unit == "epochs" else None
    rule = stretch(hparams, images, epoch_count, experiment.data.reader_version)
    steps_per_epoch = rule.steps_per_epoch
    steps_in = {"batches": 1, "records": 1 / batch, "epochs": steps_per_epoch}

    def in_steps(*lengths: Length | None) -> list[int]:
        return [
            max(1, round(length.amount * steps_in[length.unit])) for length in lengths if length
        ]

    caps = in_steps(keys.max_length, hparams.max_batches and Length(hparams.max_batches, "batches"))
    stated = in_steps(epochs, keys.max_time)
    if len(set(stated)) > 1:
        raise UserError(
            "hyperparameters.epochs disagrees with searcher.max_time. "
            "Remove hyperparameters.epochs: max_time sets the length."
        )
    if not stated + caps:
        raise UserError("hyperparameters.epochs is missing. Add it to say how long to train.")
    schedule_steps = (stated + caps)[0]

    def period(ours: float | None, determined: Length | None, least_on_gpus: float) -> int:
        asked = in_steps(Length(ours, "epochs") if ours else None, determined)
        epochs = max(1, math.ceil(least_on_gpus / steps_per_epoch)) if gpus else 1
        return min(asked or [epochs * steps_per_epoch])

    validation_steps = _PAUSE_STEPS + validation_images / _VALIDATION_SPEEDUP / batch
    to_validate = 0 if keys.rungs else _TRAINING_PER_PAUSE * validation_steps
    validations = [period(hparams.validate_every, keys.min_validation_period, to_validate)]
    to_save = min(_TRAINING_PER_PAUSE * _PAUSE_STEPS, _SLOT_IMAGES_PER_CHECKPOINT * gpus / batch)
    # Each report waits for the device.
    to_report = max(steps_per_epoch // 4, schedule_steps // 20 if gpus else 0)
    return Plan(
        steps_per_epoch=steps_per_epoch,
        schedule_steps=schedule_steps,
        steps=min([schedule_steps, *caps]),
        validation_period=min(validations + in_steps(*keys.rungs)),
        checkpoint_period=period(hparams.checkpoint_every, keys.min_checkpoint_period, to_save),
        report_period=keys.scheduling_unit or min(max(to_report, 10), 100),
        rungs=tuple(in_steps(*keys.rungs)),
        stretch=rule,
    )


def plan_lines(hparams: Any, plan: Plan, lr: float, slots: int) -> dict[str, str]:
    """What does not depend on the machine."""
    capped = f" (capped, of {plan.schedule_steps})" if plan.steps < plan.schedule_steps else ""
    rungs = " and at the rungs" if any(step % plan.validation_period for step in plan.rungs) else ""
    saves = f", checkpoint every {plan.checkpoint_period}" * (plan.checkpoint_period < plan.steps)
    return {
        "batch": f"{hparams.global_batch_size}, {hparams.global_batch_size // slots} per slot",
        "lr": f"{lr:.3g} ({hparams.lr:g} at batch {hparams.reference_batch_size}, "
        f"scaling: {hparams.lr_scaling})",
        "steps": f"{plan.steps} updates{capped}, {plan.steps_per_epoch} an epoch; validation every "
        f"{plan.validation_period}{rungs}{saves}",
    } | stretch_lines(hparams, plan.stretch)
