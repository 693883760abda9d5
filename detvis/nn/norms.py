"""Norms that also do what follows them, so that a GPU passes over each map once.

PyTorch's own would make float32 and NCHW copies there.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from detvis.nn import kernels
from detvis.nn.compiler import is_compiling


class Finish(NamedTuple):
    """What follows a norm: an activation, and then a reflected border."""

    slope: float = 1  # below zero: 0 is ReLU, and 1 is no activation
    pad: int = 0

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.slope != 1:
            x = F.leaky_relu(x, self.slope) if self.slope else F.relu(x)
        if self.pad:
            x = reflect(x, self.pad)
        return x if residual is None else residual + x


def reflect(x: Tensor, pad: int) -> Tensor:
    # A CPU's autocast would widen `x` to float32, and a GPU's does not.
    with torch.autocast("cpu", enabled=False):
        return F.pad(x, [pad] * 4, "reflect")


def can_fuse(x: Tensor, group: int, finish: Finish) -> bool:
    """`group` is the number of channels in a group."""
    if not x.is_cuda or is_compiling() or x.dtype == torch.float64 or kernels.NORM_TILE % group:
        return False
    # The kernel indexes an image in 32 bits, and a pixel has one reflection along each axis.
    fits = x[0].numel() < 2**30 and min(x.shape[2:]) > (finish.pad and 2 * finish.pad + 1)
    return fits and kernels.works("norm kernel", agrees, x.device, x.dtype)


def fused(*arguments: Any) -> Tensor:
    """Of `x`, weight, bias, residual, the channels of a group, epsilon and a `Finish`."""
    from detvis.nn.norm_kernel import Normalise

    result: Tensor = Normalise.apply(*arguments)
    return result


def agrees(device: torch.device, dtype: torch.dtype) -> bool:
    rng, finish = torch.Generator().manual_seed(0), Finish(slope=0.2, pad=1)
    shapes = [(2, 48, 19, 23), (48,), (48,), (2, 48, 21, 25), (2, 48, 21, 25)]
    *inputs, gradient = (torch.randn(shape, generator=rng).to(dtype).float() for shape in shapes)
    x, weight, bias, residual = (tensor.requires_grad_() for tensor in inputs)
    maps = x.to(device, dtype), residual.to(device, dtype)
    # Once with every part, and once with none.
    found = fused(maps[0], weight.to(device), bias.to(device), maps[1], 4, 1e-5, finish).cpu()
    found = found.float() + fused(maps[0], None, None, None, 1, 1e-5, finish).cpu()
    expected = finish(F.group_norm(x, 12, weight, bias), residual) + finish(F.instance_norm(x))
    return kernels.are_close(
        *([output, *torch.autograd.grad(output, inputs, gradient)] for output in (found, expected))
    )
