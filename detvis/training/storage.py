"""How many checkpoints an experiment writes on a cluster, which deletes none until it ends.

detvis cannot delete them itself: one may be a registered model, or another trial's start.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from detvis.config.experiment import Experiment
from detvis.config.plan import Plan

# With the time to write and upload one, a crash then loses under half an hour.
SECONDS_BETWEEN_CHECKPOINTS = 25 * 60
# A tenth under 20 GB and 50 GB, which leaves room for pauses.
_BYTES_FOR_A_TRIAL = 18e9
_BYTES_FOR_A_SEARCH = 45e9
_BYTES_OF_CODE = 1e6


def checkpoint_bytes(network: torch.nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> int:
    """The weights are there twice: in Determined's state, and in the model folder."""
    size = _BYTES_OF_CODE + 2 * sum(value.nbytes for value in network.state_dict().values())
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        moments = 2 if "betas" in group else bool(group.get("momentum"))
        moments -= group.get("orthogonal", 0)
        size += moments * sum(weight.nbytes for weight in group["params"])
    return round(size)


@dataclass(frozen=True)
class Storage:
    experiment: Experiment[Any, Any]
    checkpoint_bytes: int
    trials: int
    policy: str

    def fitted(self, plan: Plan, on_cluster: bool) -> Plan:
        """With only those periodic checkpoints that were asked for, if nothing deletes them.

        Any validation may be the best and so be saved. A long run gets fewer of them, on one
        machine too, so that both keep the same best model.
        """
        hparams, keys = self.experiment.hparams, self.experiment.determined
        if on_cluster and not (hparams.checkpoint_every or keys.min_checkpoint_period):
            plan = replace(plan, checkpoint_period=plan.schedule_steps)
        if hparams.validate_every or keys.min_validation_period or self.policy == "none":
            return plan
        budget = _BYTES_FOR_A_SEARCH if self.trials > 1 else _BYTES_FOR_A_TRIAL
        affordable = budget // (self.checkpoint_bytes * max(1, self.trials))
        steps, period = plan.schedule_steps, plan.validation_period
        while period < steps and _count(steps, period, plan.rungs) > affordable:
            period += plan.validation_period
        return replace(plan, validation_period=period)

    def most_checkpoints(self, plan: Plan) -> int:
        """Of one trial, if every validation is the best so far."""
        plan = self.fitted(plan, on_cluster=True)
        periodic = range(plan.checkpoint_period, plan.steps, plan.checkpoint_period)
        if self.policy == "none":
            return len(periodic) + 1
        return _count(plan.steps, plan.validation_period, [*plan.rungs, *periodic])

    def total_bytes(self, plan: Plan) -> int:
        return self.trials * self.most_checkpoints(plan) * self.checkpoint_bytes

    def summary(self, plan: Plan) -> str:
        count = self.most_checkpoints(plan)
        each = f"up to {count} checkpoints" if count > 1 else "1 checkpoint"
        trials = f"{self.trials} trials, each with " if self.trials > 1 else ""
        return (
            f"{_size(self.total_bytes(plan))} on a cluster: {trials}{each} of "
            f"{_size(self.checkpoint_bytes)}. A pause adds one, and so do "
            f"{SECONDS_BETWEEN_CHECKPOINTS // 60} minutes without one"
        )


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _count(steps: int, period: int, others: Iterable[int]) -> int:
    """The multiples of `period`, the `others` and the last step, each once."""
    between = {step for step in (*others, steps) if step <= steps and step % period}
    return steps // period + len(between)
