"""A convolution that takes a faster way to the same result, where its device has one."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

from detvis.nn.compiler import is_compiling

Kernel = Callable[[Any, Tensor, Tensor, Tensor | None], Tensor]

# Tensor cores take channels by eights, so a picture's three leave most of them idle.
_THIN_CHANNELS = 4
_BLOCK = 8


class Conv2d(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        kernel: Kernel | None = None
        if input.is_cpu and input.dtype == torch.bfloat16 and self.padding_mode == "zeros":
            kernel = _StridedGroups.apply if self.groups > 1 and self.stride != (1, 1) else None
        elif input.is_cuda and not is_compiling() and torch.is_autocast_enabled():
            kernel = self._gpu_kernel()
        return (kernel or nn.Conv2d._conv_forward)(self, input, weight, bias)

    def _gpu_kernel(self) -> Kernel | None:
        if (self.groups, self.dilation, self.padding_mode) != (1, (1, 1), "zeros"):
            return None
        if (self.kernel_size, self.stride, self.padding) == ((1, 1), (1, 1), (0, 0)):
            return as_matrix_product  # It adds the bias in the same pass.
        is_thin = min(self.in_channels, self.out_channels) <= _THIN_CHANNELS
        is_usual = self.stride[1] <= 2 and self.padding in ((0, 0), (3, 3))
        return in_blocks if self.kernel_size == (7, 7) and is_thin and is_usual else None


class _StridedGroups(torch.autograd.Function):
    """oneDNN's bfloat16 kernel for this input gradient is 10 to 100 times slower than float32's."""

    @staticmethod
    def forward(ctx: Any, layer: Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
        return F.conv2d(x, weight, bias, *ctx.geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        of_x = conv2d_input(x.shape, weight, gradient.to(weight.dtype), *ctx.geometry)
        is_trained = ctx.needs_input_grad[2]
        of_weight = conv2d_weight(x, weight.shape, gradient, *ctx.geometry) if is_trained else None
        return None, of_x, of_weight, gradient.sum((0, 2, 3)) if ctx.needs_input_grad[3] else None


def as_matrix_product(_layer: Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _as_maps(F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias))


def in_blocks(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Takes 8 pixels of a row for one pixel of 8 times the channels, as channels_last has them.

    The kernel becomes two blocks wide. That is more arithmetic, in less than half the time.
    """
    (count, _, height, width), (down, across) = x.shape, layer.stride
    margin, taps, made = layer.padding[1], weight.shape[3], _BLOCK // across
    columns = (width + 2 * margin - taps) // across + 1
    blocks = -(-columns // made) + 1
    x = F.pad(x.permute(0, 2, 3, 1), (0, 0, margin, blocks * _BLOCK - margin - width))
    x = x.reshape(count, height, blocks, -1).permute(0, 3, 1, 2)

    placed = torch.einsum("ocyx,mbix->moybic", weight, _places(taps, across, x.device, x.dtype))
    kernel = placed.reshape(made * len(weight), weight.shape[2], 2, -1).permute(0, 3, 1, 2)
    bias = None if bias is None else bias.repeat(made)
    y = F.conv2d(x, kernel, bias, (down, 1), (layer.padding[0], 0))
    y = y.permute(0, 2, 3, 1).reshape(count, y.shape[2], -1, len(weight))
    return _as_maps(y if y.shape[2] == columns else y[:, :, :columns])


def _as_maps(by_pixel: Tensor) -> Tensor:
    maps: Tensor = by_pixel.permute(0, 3, 1, 2)
    return _NoView.apply(maps) if maps.requires_grad and not is_compiling() else maps


class _NoView(torch.autograd.Function):
    """Autograd would answer an in-place activation on a view with three copies of its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient


@cache  # For good: a CUDA graph goes on reading the memory that it was captured with.
def _places(taps: int, stride: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """One-hot [outputs of a block, 2 blocks, their pixels, taps]: the pixel that each tap reads."""
    with torch.inference_mode(False):
        read = torch.arange(0, _BLOCK, stride)[:, None] + torch.arange(taps)
        chosen: Tensor = F.one_hot(read, 2 * _BLOCK).transpose(1, 2).unflatten(1, (2, _BLOCK))
        return chosen.contiguous().to(device, dtype)
