"""`nn.GroupNorm`, without the float32 and NCHW copies that a GPU makes for it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detvis.nn import norms
from detvis.nn.compiler import is_compiling
from detvis.nn.precision import widen


class GroupNorm(nn.GroupNorm):
    def fused(self, x: Tensor, finish: norms.Finish) -> Tensor | None:
        """With what follows it, if the device has a kernel for that."""
        group = self.num_channels // self.num_groups
        if not norms.can_fuse(x, group, finish):
            return None
        return norms.fused(x, self.weight, self.bias, None, group, self.eps, finish)

    def forward(self, input: Tensor) -> Tensor:
        if (fused := self.fused(input, norms.Finish())) is not None:
            return fused
        if is_compiling():
            return self._by_channel(input)
        if input.is_cpu:
            return super().forward(input)
        # The kernel sums in float32 whatever it is given.
        with torch.autocast("cuda", enabled=False):
            weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
            return F.group_norm(input, self.num_groups, weight, bias, self.eps)

    def _by_channel(self, x: Tensor) -> Tensor:
        """Sums each channel first, which reads a channels_last map in the order that it is."""
        wide, groups = widen(x), (self.num_groups, -1)
        mean, mean_square = (
            values.mean((2, 3)).unflatten(1, groups).mean(2, keepdim=True)
            for values in (wide, wide * wide)
        )
        variance = (mean_square - mean * mean).clamp(min=0)
        scale = self.weight.view(groups) * (variance + self.eps).rsqrt()
        shift = self.bias.view(groups) - mean * scale
        per_channel = (-1, self.num_channels, 1, 1)
        return torch.addcmul(shift.view(per_channel), wide, scale.view(per_channel)).to(x.dtype)


class ConvNormReLU(nn.Sequential):
    def forward(self, input: Tensor) -> Any:
        convolution, norm, activation = self
        x = convolution(input)
        fused = None
        if type(norm) is GroupNorm and type(activation) is nn.ReLU:
            fused = norm.fused(x, norms.Finish(slope=0))
        return activation(norm(x)) if fused is None else fused
