"""Frozen batch norm, folded into the convolution before it.

A frozen norm scales and shifts each channel by constants. Scaling the kernel instead gives the same
output and gradients without a pass over the activations.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from detvis.nn.convolutions import Conv2d


def fold_frozen_norms(network: nn.Module, kinds: tuple[type, ...] = (FrozenBatchNorm2d,)) -> None:
    """Fold in place. Weights and their names stay as they are.

    Only for a network that registers each norm right after the convolution that feeds it alone.
    """
    for parent in list(network.modules()):
        for (_, convolution), (name, norm) in list(pairwise(parent.named_children())):
            if type(convolution) is nn.Conv2d and isinstance(norm, kinds):
                parent.add_module(name, folded := FoldedNorm(norm))
                convolution.__class__ = FoldedConv2d
                vars(convolution)["norm"] = folded  # Not as a child: it has a parent already.


def hold_constants(network: nn.Module) -> list["_Constants"]:
    """Fold what is frozen once, and not at every call. It must not be edited in place afterwards.

    A copy of the network holds nothing, and loading weights or moving it drops the constants.
    """
    return [layer.hold() for layer in network.modules() if isinstance(layer, FoldedConv2d)]


@contextmanager
def folded_at_once(network: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For one pass, scale and cast all trained kernels in a few launches, and not in four each.

    Their gradients are then ready only at the end of the backward pass.
    """
    layers: list[Any] = [
        layer
        for layer in network.modules()
        if isinstance(layer, FoldedConv2d) and layer.held and layer.weight.requires_grad
        if layer.bias is None
    ]
    if layers:
        weights = [layer.weight.permute(0, 2, 3, 1) for layer in layers]
        flat = torch.cat([weight.flatten() for weight in weights])
        flat = (flat * torch.cat([layer.held.scale_of_each_weight for layer in layers])).to(dtype)
        shifts = torch.cat([layer.held.shift for layer in layers]).to(dtype)
        kernels = flat.split([weight.numel() for weight in weights])
        biases = shifts.split([len(weight) for weight in weights])
        for layer, weight, kernel, bias in zip(layers, weights, kernels, biases, strict=True):
            layer.folded = kernel.view(weight.shape).permute(0, 3, 1, 2), bias
    try:
        yield
    finally:
        for layer in layers:
            layer.folded = None


class FoldedNorm(FrozenBatchNorm2d):  # type: ignore[misc]
    """Keeps a norm's constants, and leaves applying them to the convolution."""

    def __init__(self, norm: Any) -> None:
        super().__init__(len(norm.weight), norm.eps)
        for name, _ in self.named_buffers():
            setattr(self, name, getattr(norm, name).detach())
        self.act = getattr(norm, "act", None)  # timm keeps the activation inside the norm.

    def forward(self, x: Tensor) -> Any:
        return x if self.act is None else self.act(x)


@dataclass
class _Constants:
    scale: Tensor  # [O, 1, 1, 1]
    shift: Tensor  # [O]
    fan_in: int
    kernel: Tensor | None = None  # scaled already, if it does not train

    @cached_property
    def scale_of_each_weight(self) -> Tensor:
        return self.scale.expand(-1, self.fan_in, 1, 1).flatten()


class FoldedConv2d(Conv2d):
    norm: FoldedNorm
    held: _Constants | None = None
    folded: tuple[Tensor, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, *self.folded or self.kernel_and_bias())

    def kernel_and_bias(self) -> tuple[Tensor, Tensor]:
        held = self.held or self._constants()
        scale, shift, kernel = held.scale, held.shift, held.kernel
        if kernel is None or self.weight.requires_grad:
            kernel = self.weight * scale
        return kernel, shift if self.bias is None else shift + self.bias * scale.flatten()

    def _constants(self) -> _Constants:
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - norm.running_mean * scale
        return _Constants(scale[:, None, None, None], shift, self.weight.shape[1:].numel())

    @torch.no_grad()
    def hold(self) -> _Constants:
        self.held = held = self._constants()
        held.kernel = None if self.weight.requires_grad else self.weight * held.scale
        return held

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), held=None)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.held = None
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.held = None
        super()._load_from_state_dict(*args, **kwargs)
