"""`detvis profile`: where the time of a training step goes, and which setting to change."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detvis.commands.check import one_trial
from detvis.commands.in_project import in_project
from detvis.commands.train import make_job
from detvis.config.determined_keys import refuse_unknown_keys, whole_number
from detvis.config.files import read_config
from detvis.system.project_files import project_of_config

if TYPE_CHECKING:
    from detvis.runtime.local.stopwatch import Timings

_NOTABLE_SHARE = 0.15


@dataclass(frozen=True)
class ProfileResult:
    timings: "Timings"
    # For the config's own slots, with no time for validation or for exchanging gradients.
    epoch_seconds: float
    epochs: float
    slots: int
    advice: list[str]


@in_project(project_of_config)
def profile(
    config: str | os.PathLike[str],
    overrides: Mapping[str, object] | None = None,
    *,
    steps: int = 20,
) -> ProfileResult:
    """Time one slot on its share of the batch, for `steps` or half a minute. Nothing is saved."""
    path, settings = Path(config), read_config(Path(config), overrides)
    refuse_unknown_keys(settings)
    slots = whole_number(settings, "resources.slots_per_trial")
    job = make_job(one_trial(settings), path, 0 if slots == 0 else 1, None)
    from detvis.config.plan import make_plan
    from detvis.runtime.local.run import scratch_context
    from detvis.runtime.local.stopwatch import time_steps
    from detvis.runtime.project import load_trial_class

    trial_class, hparams = load_trial_class(job.spec, job.project), job.config["hyperparameters"]
    whole = trial_class.task.schema.read(job.config, hparams, slots or 1)
    share = {"global_batch_size": whole.hparams.global_batch_size // (slots or 1)}
    share |= {"compile": hparams["compile"] is True}  # `auto` could compile for minutes.
    share |= {"cuda_graphs": False}  # A replay has no parts to time.
    job = replace(job, config=job.config | {"hyperparameters": hparams | share})
    with scratch_context(job) as context:
        trial = trial_class(context)
        timings = time_steps(trial, steps)
    plan = make_plan(whole, len(trial.splits))
    epoch_seconds = plan.steps_per_epoch * timings.step_seconds
    epochs = plan.steps / plan.steps_per_epoch
    return ProfileResult(timings, epoch_seconds, epochs, slots or 1, _advice(timings, trial))


def _advice(timings: "Timings", trial: Any) -> list[str]:
    from detvis.nn.precision import fastest_precision

    shares = {part: spent / timings.step_seconds for part, spent in timings.seconds.items()}
    tuning, fastest = timings.tuning, fastest_precision(trial.context.device)
    network = shares["forward"] + shares["backward"]
    sizes = ("min_size", "backbone", "image_size", "trainable", "filters", "n_residual_blocks")
    keys = " or ".join(f"hyperparameters.{key}" for key in sizes if hasattr(trial.hparams, key))
    findings = {
        f"{shares['loading']:.0%} of a step waits for images: raise data.n_cpu from "
        f"{timings.workers} if there are cores to spare, or store the images smaller": (
            shares["loading"] > _NOTABLE_SHARE
        ),
        f"{timings.padding:.0%} of the pixels are padding: a smaller "
        "hyperparameters.global_batch_size or .max_size groups the shapes more tightly": (
            timings.padding > _NOTABLE_SHARE
        ),
        f"the optimizer takes {shares['optimizer']:.0%} of a step: raise "
        "hyperparameters.global_batch_size": shares["optimizer"] > _NOTABLE_SHARE,
        f"this device is faster in {fastest}: set hyperparameters.precision to auto": (
            tuning.precision in ("fp32", "fp64") and tuning.precision != fastest
        ),
        f"the network takes {network:.0%} of a step: add slots, or make it cheaper with {keys}": (
            network > 0.5
        ),
    }
    enlarged = [note for note in trial.notes() if "enlarged" in note]
    return enlarged + [text for text, applies in findings.items() if applies]
