"""Ends a run that has stopped improving. It then counts as finished."""

import math
from typing import Any

from detvis.config.determined_keys import DeterminedKeys
from detvis.config.plan import Plan
from detvis.runtime.harness import Callback


class EarlyStop(Callback):
    """It keeps count without a `patience` too, which a resumed run may add, change or remove."""

    name = "patience"

    def __init__(
        self, keys: DeterminedKeys, plan: Plan, patience: float | None, steps: int
    ) -> None:
        self.keys, self.plan, self.steps = keys, plan, steps
        self.most_steps = patience * plan.steps_per_epoch if patience else math.inf
        self.state = {"lowest": math.inf, "best_step": steps, "last_step": steps}

    @property
    def has_ended(self) -> bool:
        return self.state["last_step"] - self.state["best_step"] >= self.most_steps

    def on_step_end(self, steps: int) -> None:
        self.steps = steps

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        if not self.plan.validates_after(self.steps):  # As at a cap, which must change nothing.
            return
        value = float(metrics[self.keys.metric]) * (1 if self.keys.smaller_is_better else -1)
        self.state["last_step"] = self.steps
        if value < self.state["lowest"]:
            self.state |= {"lowest": value, "best_step": self.steps}

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["callbacks"].setdefault(self.name, self.state)  # Older ones have none.

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = dict(state_dict)
