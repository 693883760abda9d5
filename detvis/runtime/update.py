"""Clipping and the optimizers' step as one CUDA graph. Their Python is slower than their kernels.

The first update makes the optimizers' state, and is then captured. The second compares the replay
with the plain update.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from detvis.errors import first_line, warn
from detvis.runtime.graphs import Recorder
from detvis.runtime.parity import restoring
from detvis.training.muon import Muon
from detvis.training.optimizers import set_lr


class ReplayedUpdate:
    def __init__(self, recorder: Recorder, optimizers: Sequence[Optimizer], like: Tensor) -> None:
        self.recorder = recorder
        self.optimizers = optimizers
        self.groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        # CUDA's fused optimizers read the learning rate as float32.
        self.lr = like.new_zeros((), dtype=torch.float64 if like.is_cpu else torch.float32)
        self.replay: Callable[[], None] | None = None
        self.captured: list[Any] | None = None
        self.replays = 0
        self.is_off = self.is_trusted = False

    def run(
        self, update: Callable[[Any], None], lr: float, key: object, changes: Sequence[Tensor]
    ) -> None:
        """`update` takes the learning rate, depends on `key`, and writes to `changes` too."""
        settings = self._settings(key)
        self.is_off |= settings is None or self.captured not in (None, settings)
        if self.is_off:
            return update(lr)
        self.lr.fill_(lr)
        set_lr(self.optimizers, lr)  # For whoever reads it there.
        if self.replay and self.is_trusted:
            self.replays += 1
            return self.replay()
        with self.recorder.on_stream():
            if self.replay:
                return self._check(self.replay, lambda: self._plain(update), changes)
            self._plain(update)
            try:
                self.replay = self.recorder.record(lambda: self._plain(update))[0]
                self.captured = settings
            except RuntimeError as error:
                self._turn_off(f"it cannot be captured: {first_line(error)}")

    def _settings(self, key: object) -> list[Any] | None:
        """All that a graph would hold fixed. None if a step may depend on Python code."""
        for optimizer in self.optimizers:
            has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
            if (
                type(optimizer) not in (SGD, Adam, AdamW, Muon)
                or not optimizer.defaults.get("fused")
                or has_hooks
            ):
                return None
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [key, *(group | {"lr": None, "params": id(group)} for group in groups)]

    def _plain(self, update: Callable[[Any], None]) -> dict[str, Tensor]:
        """It leaves the groups as a checkpoint should have them."""
        before = [dict(group) for group in self.groups]
        for group in self.groups:
            group["capturable"] = True
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")
                update(self.lr)
        finally:
            for group, options in zip(self.groups, before, strict=True):
                group.clear()
                group.update(options)
        return {}

    def _check(
        self, replay: Callable[[], None], plain: Callable[[], object], changes: Sequence[Tensor]
    ) -> None:
        weights = [weight for group in self.groups for weight in group["params"]]
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        moments = [value for state in states for value in state.values() if value is not None]

        def outcome() -> Tensor:
            return torch.cat([weight.detach().flatten() for weight in weights]).nan_to_num()

        with restoring([*weights, *moments, *changes]):
            replay()
            replayed = outcome()
        plain()
        self.is_trusted = replayed.equal(outcome())
        if not self.is_trusted:
            self._turn_off("its replay differs from the plain one")

    def _turn_off(self, reason: str) -> None:
        warn(f"training goes on without a CUDA graph of the optimizer's step, because {reason}.")
        self.is_off = True
