"""ResNet blocks with frozen norms, where cuDNN adds the bias and the residual and does the ReLU.

A GPU then writes each map once. Compiled kernels would still read and write it again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from detvis.nn import kernels
from detvis.nn.compiler import is_compiling
from detvis.nn.frozen_norm import FoldedConv2d
from detvis.nn.precision import computed_in


def fuse_blocks(network: nn.Module) -> None:
    """Those whose norms are folded. Weights and their names stay as they are."""
    for block in network.modules():
        fused = {BasicBlock: _BasicBlock, Bottleneck: _Bottleneck}.get(type(block))
        if fused and isinstance(block.conv2, FoldedConv2d) and block.conv2.groups == 1:
            block.__class__ = fused


class Fused(nn.Module):
    downsample: Any

    def forward(self, x: Tensor) -> Any:
        if not x.is_cuda or is_compiling() or type(self.relu) is not nn.ReLU:
            return super().forward(x)
        dtype = computed_in(x)
        if dtype.itemsize != 2 or not kernels.works("convolution", agrees, x.device, dtype):
            return super().forward(x)
        return self._in_one_pass(x.to(dtype))

    def _in_one_pass(self, x: Tensor) -> Any:
        *inner, last = (child for child in self.children() if isinstance(child, FoldedConv2d))
        residual, more_bias = x, None
        if self.downsample is not None:
            kernel, more_bias = self.downsample[0].kernel_and_bias()
            residual = F.conv2d(x, kernel, None, self.downsample[0].stride)
        for layer in inner:
            x = _activated(layer, x, None, None)
        return _activated(last, x, residual, more_bias)


class _BasicBlock(Fused, BasicBlock):  # type: ignore[misc]
    pass


class _Bottleneck(Fused, Bottleneck):  # type: ignore[misc]
    pass


def _activated(
    layer: FoldedConv2d, x: Tensor, residual: Tensor | None, more_bias: Tensor | None
) -> Any:
    kernel, bias = layer.kernel_and_bias()
    bias = bias if more_bias is None else bias + more_bias
    geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
    return _ConvReLU.apply(x, kernel.to(x.dtype), bias.to(x.dtype), residual, geometry)


class _ConvReLU(torch.autograd.Function):
    """The bias is a constant."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor, residual: Tensor | None, geometry: Any
    ) -> Tensor:
        if residual is None:
            y = torch.cudnn_convolution_relu(x, kernel, bias, *geometry)
        else:
            y = torch.cudnn_convolution_add_relu(x, kernel, residual, 1, bias, *geometry)
        ctx.save_for_backward(x, kernel, y)
        ctx.geometry = geometry
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, kernel, y), (*steps, groups) = ctx.saved_tensors, ctx.geometry
        gradient = torch.ops.aten.threshold_backward(gradient, y, 0)
        wanted = [*ctx.needs_input_grad[:2], False]
        of_x, of_kernel, _ = torch.ops.aten.convolution_backward(
            gradient, x, kernel, None, *steps, False, [0, 0], groups, wanted
        )
        return of_x, of_kernel, None, gradient if ctx.needs_input_grad[3] else None, None


def agrees(device: torch.device, dtype: torch.dtype) -> bool:
    rng = torch.Generator().manual_seed(0)
    x, kernel, residual = (
        torch.randn(shape, generator=rng).permute(0, 3, 1, 2)
        for shape in ((2, 9, 11, 16), (32, 3, 3, 16), (2, 9, 11, 32))
    )
    bias, geometry = torch.randn(32, generator=rng), ((1, 1), (1, 1), (1, 1), 1)
    plain = F.conv2d(x, kernel, bias, *geometry)
    *inputs, last = (tensor.to(device, dtype) for tensor in (x, kernel, bias, 10 * residual))
    found = [_ConvReLU.apply(*inputs, added, geometry) for added in (None, last)]
    return kernels.are_close(found, [plain.relu(), (plain + 10 * residual).relu()])
