"""An exponential average of the weights, which is what is validated, drawn and saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from detvis.runtime.harness import Callback

# Early in a run, the average reaches back over this share of it, as the first weights are poor.
_SHARE_OF_THE_PAST = 0.1


class Average(Callback):
    def __init__(self, network: nn.Module, horizon: float) -> None:
        """`horizon` is in steps. Values are swapped in place, where CUDA graphs expect them."""
        norms = (
            layer
            for layer in network.modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        )
        statistics = [value for norm in norms for value in norm.buffers() if value.dim()]
        self.live = [w.detach() for w in network.parameters() if w.requires_grad] + statistics
        self.kept = [value.clone() for value in self.live]
        self.horizon = horizon

    def on_step_end(self, steps: int) -> None:
        reach = min(self.horizon, _SHARE_OF_THE_PAST * steps)
        torch._foreach_lerp_(self.kept, self.live, 1 / max(1, reach))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def on_validation_start(self) -> None:
        self._swap()

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        self._swap()

    def _swap(self) -> None:
        for live, kept in zip(self.live, self.kept, strict=True):
            before = live.clone()
            live.copy_(kept)
            kept.copy_(before)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for kept, saved in zip(self.kept, state_dict["average"], strict=True):
            kept.copy_(saved)
