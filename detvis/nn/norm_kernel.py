"""Instance and group norm in Triton, fused with what follows them. Maps are channels_last.

Each way takes two launches. The first sums parts of each channel, and the second adds up the parts
and writes the result. There are no atomics, so a pass gives the same bits every time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from detvis.nn.kernels import NORM_TILE

_TILE = {"PIXELS": 128, "WIDTH": NORM_TILE, "num_warps": 8}
_MOST_PARTS = 64
_PROGRAMS = 1024  # Enough to fill the largest GPU.
_SIZES = ["height", "width", "parts"]  # Triton would build a kernel for each kind of number.


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        group: int,
        eps: float,
        finish: Any,
    ) -> Tensor:
        x, residual = _by_pixel(x), None if residual is None else _by_pixel(residual)
        (count, height, width, channels), border = x.shape, 2 * finish.pad
        # Autograd rejects an in-place activation on an output that is a view.
        shape = (count, channels, height + border, width + border)
        output = torch.empty(
            shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last
        )
        y = output.permute(0, 2, 3, 1)
        moments = x.new_empty(count, 2, channels, dtype=torch.float32)
        ctx.design = {"channels": channels, "GROUP": group, **_TILE}
        ctx.slope, ctx.pad = float(finish.slope), finish.pad
        grid, sums = _grid(x, _MOST_PARTS), _sums(x)
        with torch.cuda.device_of(x):
            sum_forward[grid](x, sums, height, width, grid[1], **ctx.design)
            write_forward[_grid(y)](
                *(x, sums, moments, weight, bias, residual, y, ctx.slope, eps),
                *(height, width, grid[1], _MOST_PARTS),
                PAD=ctx.pad,
                **ctx.design,
            )
        ctx.save_for_backward(x, moments, weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, moments, weight, bias = ctx.saved_tensors
        grid, sums, of_x = _grid(x, _MOST_PARTS), _sums(x), torch.empty_like(x)
        for kernel_grid, target in ((grid, None), (_grid(x), of_x)):
            either_backward[kernel_grid](
                *(x, sums, moments, weight, bias, gradient := _contiguous(gradient), target),
                *(ctx.slope, *x.shape[1:3], grid[1], _MOST_PARTS),
                PAD=ctx.pad,
                **ctx.design,
            )
        of_bias, of_weight = (None, None) if weight is None else sums.sum((0, 1))
        of_residual = gradient if ctx.needs_input_grad[3] else None
        return of_x.permute(0, 3, 1, 2), of_weight, of_bias, of_residual, None, None, None


def _contiguous(x: Tensor) -> Tensor:
    return _by_pixel(x).permute(0, 3, 1, 2)


def _by_pixel(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _grid(x: Tensor, most_parts: int = _PROGRAMS) -> tuple[int, int, int]:
    """Tiles of channels, parts of the pixels, and images."""
    count, height, width, channels = x.shape
    across, tiles = -(-channels // _TILE["WIDTH"]), -(-height * width // _TILE["PIXELS"])
    turns = -(-tiles // min(most_parts, max(1, _PROGRAMS // (count * across))))
    return across, -(-tiles // turns), count


def _sums(x: Tensor) -> Tensor:
    return x.new_empty(len(x), _grid(x, _MOST_PARTS)[1], 2, x.shape[3], dtype=torch.float32)


@triton.jit(do_not_specialize=_SIZES)
def sum_forward(
    x: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    GROUP: tl.constexpr,
    PIXELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    x += tl.program_id(2).to(tl.int64) * height * width * channels
    origin = _origin(x, channel, channels, GROUP)
    first = tl.zeros((PIXELS, WIDTH), tl.float32)
    second = tl.zeros((PIXELS, WIDTH), tl.float32)
    start = tl.program_id(1) * PIXELS
    while start < height * width:
        pixel = start + tl.arange(0, PIXELS)
        real = pixel < height * width
        value = _load(x, pixel, real, channel, channels) - origin[None, :]
        value = tl.where(real[:, None], value, 0.0)
        first += value
        second += value * value
        start += parts * PIXELS
    _store_sums(sums, first, second, channel, parts, channels)


@triton.jit(do_not_specialize=_SIZES)
def write_forward(
    x: tl.tensor,
    sums: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    slope: tl.tensor,
    eps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
    channels: tl.tensor,
    GROUP: tl.constexpr,
    PAD: tl.constexpr,
    PIXELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    image = tl.program_id(2).to(tl.int64)
    x += image * height * width * channels
    first, second = _load_sums(sums, channel, parts, PARTS, channels)
    offset = _group_mean(first, channel, GROUP) / (height * width)
    variance = _group_mean(second, channel, GROUP) / (height * width) - offset * offset
    mean = _origin(x, channel, channels, GROUP) + offset
    scale = 1 / tl.sqrt(tl.abs(variance) + eps)
    writes = (channel < channels) & (tl.program_id(1) == 0)
    tl.store(moments + image * 2 * channels + channel, mean, writes)
    tl.store(moments + (image * 2 + 1) * channels + channel, scale, writes)
    gain, shift = _affine(weight, bias, channel, channels, WIDTH)

    wide = width + 2 * PAD
    padded = (height + 2 * PAD) * wide
    start = tl.program_id(1) * PIXELS
    while start < padded:
        pixel = start + tl.arange(0, PIXELS)
        source = _reflected(pixel // wide - PAD, height) * width
        source += _reflected(pixel % wide - PAD, width)
        value = _load(x, source, pixel < padded, channel, channels)
        value = (value - mean[None, :]) * scale[None, :] * gain[None, :] + shift[None, :]
        value = tl.where(value > 0, value, value * slope)
        if residual is not None:
            own = residual + image * padded * channels
            value += _load(own, pixel, pixel < padded, channel, channels)
        _store(y + image * padded * channels, value, pixel, pixel < padded, channel, channels)
        start += tl.num_programs(1) * PIXELS


@triton.jit(do_not_specialize=_SIZES)
def either_backward(
    x: tl.tensor,
    sums: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    of_y: tl.tensor,
    of_x: tl.tensor,
    slope: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
    channels: tl.tensor,
    GROUP: tl.constexpr,
    PAD: tl.constexpr,
    PIXELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Without `of_x` it fills `sums`, with the gradients of the bias and the weight in parts."""
    channel = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    image = tl.program_id(2).to(tl.int64)
    pixels = height * width
    x += image * pixels * channels
    of_y += image * (height + 2 * PAD) * (width + 2 * PAD) * channels
    mean = tl.load(moments + image * 2 * channels + channel, channel < channels, 0)
    scale = tl.load(moments + (image * 2 + 1) * channels + channel, channel < channels, 0)
    gain, shift = _affine(weight, bias, channel, channels, WIDTH)
    if of_x is None:
        first = tl.zeros((PIXELS, WIDTH), tl.float32)
        second = tl.zeros((PIXELS, WIDTH), tl.float32)
    else:
        along_ones, along_x = _load_sums(sums, channel, parts, PARTS, channels)
        along_ones = _group_mean(along_ones * gain, channel, GROUP) / pixels
        along_x = _group_mean(along_x * gain, channel, GROUP) / pixels

    start = tl.program_id(1) * PIXELS
    while start < pixels:
        pixel = start + tl.arange(0, PIXELS)
        real = pixel < pixels
        normed = (_load(x, pixel, real, channel, channels) - mean[None, :]) * scale[None, :]
        value = _folded(of_y, pixel, real, channel, height, width, channels, PAD)
        value = tl.where(normed * gain[None, :] + shift[None, :] > 0, value, value * slope)
        if of_x is None:
            first += value
            second += value * normed
        else:
            value = value * gain[None, :] - along_ones[None, :] - normed * along_x[None, :]
            own = of_x + image * pixels * channels
            _store(own, value * scale[None, :], pixel, real, channel, channels)
        start += tl.num_programs(1) * PIXELS
    if of_x is None:
        _store_sums(sums, first, second, channel, parts, channels)


@triton.jit
def _folded(
    of_y: tl.tensor,
    pixel: tl.tensor,
    real: tl.tensor,
    channel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    PAD: tl.constexpr,
) -> tl.tensor:
    """The gradient of these pixels, with that of their reflections in the border."""
    wide, row, column = width + 2 * PAD, pixel // width, pixel % width
    value = _load(of_y, (row + PAD) * wide + column + PAD, real, channel, channels)
    if PAD > 0:
        other_row, has_row = _mirror(row, height, PAD)
        other_column, has_column = _mirror(column, width, PAD)
        has_row, has_column = has_row & real, has_column & real
        value += _load(of_y, other_row * wide + column + PAD, has_row, channel, channels)
        value += _load(of_y, (row + PAD) * wide + other_column, has_column, channel, channels)
        corner = other_row * wide + other_column
        value += _load(of_y, corner, has_row & has_column, channel, channels)
    return value


@triton.jit
def _mirror(at: tl.tensor, length: tl.tensor, PAD: tl.constexpr) -> Any:
    """Where the padded axis repeats each place, and whether it does."""
    other = PAD + tl.where(at <= PAD, -at, 2 * (length - 1) - at)
    return other, (other != PAD + at) & (other < length + 2 * PAD)


@triton.jit
def _reflected(at: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.abs(at), 2 * (length - 1) - at)


@triton.jit
def _origin(
    x: tl.tensor, channel: tl.tensor, channels: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """One value of each group. Sums are taken from there, or a large mean would cancel them."""
    return tl.load(x + channel // GROUP * GROUP, channel < channels, 0).to(tl.float32)


@triton.jit
def _group_mean(values: tl.tensor, channel: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    if GROUP > 1:
        same = channel[:, None] // GROUP == channel[None, :] // GROUP
        values = tl.sum(tl.where(same, values[None, :], 0.0), 1) / GROUP
    return values


@triton.jit
def _affine(
    weight: tl.tensor,
    bias: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
) -> Any:
    gain, shift = tl.full((WIDTH,), 1, tl.float32), tl.zeros((WIDTH,), tl.float32)
    if weight is not None:
        gain = tl.load(weight + channel, channel < channels, 0).to(tl.float32)
        shift = tl.load(bias + channel, channel < channels, 0).to(tl.float32)
    return gain, shift


@triton.jit
def _store_sums(
    sums: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    channel: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
) -> None:
    own = sums + (tl.program_id(2) * parts + tl.program_id(1)) * 2 * channels + channel
    tl.store(own, tl.sum(first, 0), channel < channels)
    tl.store(own + channels, tl.sum(second, 0), channel < channels)


@triton.jit
def _load_sums(
    sums: tl.tensor,
    channel: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
    channels: tl.tensor,
) -> Any:
    part = tl.arange(0, PARTS)
    row = (tl.program_id(2) * parts + part) * 2
    first = _load(sums, row, part < parts, channel, channels)
    second = _load(sums, row + 1, part < parts, channel, channels)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def _load(
    x: tl.tensor, pixel: tl.tensor, real: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    inside = real[:, None] & (channel < channels)[None, :]
    return tl.load(x + pixel[:, None] * channels + channel[None, :], inside, 0).to(tl.float32)


@triton.jit
def _store(
    y: tl.tensor,
    value: tl.tensor,
    pixel: tl.tensor,
    real: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
) -> None:
    inside = real[:, None] & (channel < channels)[None, :]
    tl.store(y + pixel[:, None] * channels + channel[None, :], value, inside)
