"""Layers that compute what their stock namesakes do, from the same weights, with less work."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detvis.nn import norms
from detvis.nn.compiler import is_compiling
from detvis.nn.convolutions import Conv2d
from detvis.nn.precision import widen

_EPSILON = 1e-5
# Batch norm sums a channel in one float32, which is fine beside bfloat16 up to this many pixels.
_BATCH_NORM_PIXELS = 1024 * 1024


class InstanceNorm(nn.Module):
    """`nn.InstanceNorm2d`, which copies every channels_last tensor back and forth.

    A leaky ReLU of that `slope` follows it, then a reflected border, and then a residual.
    """

    def __init__(self, slope: float = 1, pad: int = 0) -> None:
        super().__init__()
        self.finish = norms.Finish(slope, pad)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if norms.can_fuse(x, 1, self.finish):
            return norms.fused(x, None, None, residual, 1, _EPSILON, self.finish)
        return self.finish(self._standardised(x), residual)

    @staticmethod
    def _standardised(x: Tensor) -> Tensor:
        if is_compiling():
            centred, scale = _centred_with_scale(widen(x))
            return (centred * scale).to(x.dtype)
        if not x.is_cpu:
            return F.instance_norm(x)
        if x.dtype == torch.bfloat16 and 1 < x.shape[2] * x.shape[3] <= _BATCH_NORM_PIXELS:
            return torch.cat(
                [F.batch_norm(image, None, None, training=True) for image in x.split(1)]
            )
        output: Tensor = _Standardise.apply(x)
        return output


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        centred, scale = _centred_with_scale(x)
        ctx.save_for_backward(output := centred * scale, scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        output, scale = ctx.saved_tensors
        along_output = _mean(gradient * output)
        centred = torch.addcmul(-scale * _mean(gradient), gradient, scale)
        return centred.addcmul_(output, -scale * along_output)


def _centred_with_scale(x: Tensor) -> tuple[Tensor, Tensor]:
    centred = x - _mean(x)
    return centred, (_mean(centred.square()) + _EPSILON).rsqrt()


def _mean(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


class NormedConv(Conv2d):
    """A convolution that feeds an instance norm, which cancels its bias.

    The bias is neither added nor trained. It is kept so that the stock networks load these weights.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int, stride: int = 1, padding: int = 0
    ) -> None:
        super().__init__(in_channels, out_channels, kernel, stride, padding)
        assert self.bias is not None
        self.bias.requires_grad_(False)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, None)


class UpsampleConv(NormedConv):
    """Nearest x2 upsampling, then a 3x3 convolution, at 4/9 of the work.

    Neighbouring taps read copies of one pixel, so their weights can be summed first. What is left
    is a 4x4 transposed convolution with stride 2.
    """

    sums: Tensor  # [16, 9]: the taps of the 3x3 kernel that make each of the 4x4

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)
        along_an_axis = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
        self.register_buffer("sums", torch.kron(along_an_axis, along_an_axis), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        taps = F.linear(self.weight.permute(1, 0, 2, 3).flatten(2), self.sums)
        return F.conv_transpose2d(input, taps.unflatten(2, (4, 4)), stride=2, padding=1)


class NormedConvTranspose(nn.ConvTranspose2d):
    """The paper's x2 upsampling, with its bias left out as in `NormedConv`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)
        assert self.bias is not None
        self.bias.requires_grad_(False)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return F.conv_transpose2d(input, self.weight, stride=2, padding=1, output_padding=1)
