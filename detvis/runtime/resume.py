"""Checks that a checkpoint belongs to this run, and carries over what `auto` chose."""

import json
from collections.abc import Callable
from typing import Any

import torch

from detvis.errors import UserError
from detvis.runtime.harness import Callback
from detvis.runtime.stepper import Stepper
from detvis.tasks.task import Splits
from detvis.training.tuning import Tuning

_START_ANOTHER = "or start another run: locally, give it a new --out."


class Resume(Callback):
    def __init__(
        self,
        name: str,
        stepper: Stepper,
        splits: Splits,
        transforms: dict[str, Any],
        start: Callable[[Tuning | None], None],
    ) -> None:
        """`name` is the trial's. `start` is called before the first step, with the saved tuning."""
        self.stepper, self.transforms, self.start = stepper, transforms, start
        self.optimizers = stepper.context.optimizers
        self.earlier: dict[str, Any] = {}
        self.fixed = {"entrypoint": name, **stepper.experiment.fixed_on_resume(), **transforms}
        self.digests = {"data": splits.digest(), "content": list(splits.content_digests())}

    def state_dict(self) -> dict[str, Any]:
        tuning, scaler = vars(self.stepper.tuning), self.stepper.scaler.state_dict()
        return {"fixed": self.fixed, **self.digests, "tuning": tuning, "scaler": scaler}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.earlier = state_dict

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        self._require_same_training(checkpoint["callbacks"]["start"])
        for optimizer, saved in zip(
            self.optimizers, checkpoint["optimizers_state_dict"], strict=True
        ):
            # Options such as `fused` suit the machine that saved them.
            saved["param_groups"] = optimizer.state_dict()["param_groups"]

    def on_training_start(self) -> None:
        self.start(Tuning(**self.earlier["tuning"]) if self.earlier else None)
        if self.earlier.get("scaler"):
            self.stepper.scaler.load_state_dict(self.earlier["scaler"])
        for optimizer in self.optimizers:
            _match_layouts(optimizer)

    def _require_same_training(self, earlier: dict[str, Any]) -> None:
        for key, then in self.stepper.experiment.completed(earlier["fixed"]).items():
            if self.fixed.get(key, then) != then:
                was, now = json.dumps(then), json.dumps(self.fixed[key])
                origin = "code" if key in self.transforms else "config"
                raise UserError(
                    f"This run was trained with {key} {was}, and the {origin} now says {now}. "
                    f"Change it back to resume, {_START_ANOTHER}"
                )
        if any(earlier.get(key, digest) != digest for key, digest in self.digests.items()):
            raise UserError(
                "The images or labels in data.source or data.validation_source are not those that "
                f"this run was trained with. Go back to those to resume, {_START_ANOTHER}"
            )


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Fused kernels read a weight and its moments as flat memory, and another device saved them."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if getattr(value, "shape", None) == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight).copy_(value)
