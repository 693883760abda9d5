"""RoIAlign in Triton, on 16-bit maps.

The backward pass goes by tiles of cells and not by regions. So it needs no atomics, no sort and no
float32 copy of the pyramid, and each region's share of a tile is one small matrix product.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_SIDE = 8
_MOST_CHANNELS = 256


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cells: Tensor, pyramid: Any, level: Tensor, *taps: Any) -> Tensor:
        (count, regions, side, reads), channels = taps[0].cells.shape, cells.shape[1]
        ctx.where = [pyramid.starts, pyramid.heights, pyramid.widths, *taps[0], *taps[1]]
        ctx.level, ctx.shape = level.contiguous(), cells.shape
        ctx.maps = [level_map.shape[2:] for level_map in pyramid.levels]
        ctx.design = {
            "CHANNELS": channels,
            "WIDTH": min(_MOST_CHANNELS, max(16, triton.next_power_of_2(channels))),
            "SIDE": side,
            "TAPS": reads,
        }
        bins = cells.new_empty(count * regions * side**2, channels)
        grid = (count * regions * side, triton.cdiv(channels, _MOST_CHANNELS))
        with torch.cuda.device_of(cells):
            gather[grid](cells, bins, ctx.level, *ctx.where, count, regions, **ctx.design)
        return bins

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (count, regions), (rows, columns) = ctx.level.shape, ctx.where[3::2]
        corners = [taps[:, :, end, end] for taps in (rows, columns) for end in (0, -1)]
        extents = torch.stack([ctx.level, *corners], 1).int()
        of_cells = gradient.new_empty(ctx.shape)
        tiles = max(triton.cdiv(h, _TILE_SIDE) * triton.cdiv(w, _TILE_SIDE) for h, w in ctx.maps)
        grid = (tiles, len(ctx.maps), count * triton.cdiv(ctx.shape[1], _MOST_CHANNELS))
        scatter[grid](
            *(of_cells, gradient.contiguous(), extents, *ctx.where, count, regions),
            REGIONS=triton.next_power_of_2(regions),
            TILE=_TILE_SIDE,
            num_warps=8,
            **ctx.design,
        )
        return of_cells, None, None, None, None


@triton.jit(do_not_specialize=["count", "regions"])
def gather(
    cells: tl.tensor,
    bins: tl.tensor,
    levels: tl.tensor,
    starts: tl.tensor,
    heights: tl.tensor,
    widths: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    columns: tl.tensor,
    column_weights: tl.tensor,
    count: tl.tensor,
    regions: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """One program fills one row of a region's bins."""
    line = tl.program_id(0).to(tl.int64)
    region, across = line // SIDE, tl.arange(0, 8)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = (across < SIDE)[:, None] & (channel < CHANNELS)[None, :]
    level = tl.load(levels + region)
    width = tl.load(widths + level)
    first = tl.load(starts + level) * count + region // regions * tl.load(heights + level) * width
    total = tl.zeros((8, WIDTH), tl.float32)
    for x in tl.static_range(TAPS):
        tap = (region * SIDE + across) * TAPS + x
        column = tl.load(columns + tap, across < SIDE, 0)
        column_weight = tl.load(column_weights + tap, across < SIDE, 0)
        for y in tl.static_range(TAPS):
            cell = first + tl.load(rows + line * TAPS + y) * width + column
            weight = tl.load(row_weights + line * TAPS + y) * column_weight
            value = tl.load(cells + cell[:, None] * CHANNELS + channel[None, :], inside, 0)
            total += weight[:, None] * value.to(tl.float32)
    tl.store(bins + (line * SIDE + across)[:, None] * CHANNELS + channel[None, :], total, inside)


@triton.jit(do_not_specialize=["count", "regions"])
def scatter(
    of_cells: tl.tensor,
    of_bins: tl.tensor,
    extents: tl.tensor,
    starts: tl.tensor,
    heights: tl.tensor,
    widths: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    columns: tl.tensor,
    column_weights: tl.tensor,
    count: tl.tensor,
    regions: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    TAPS: tl.constexpr,
    REGIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`extents` [N, 5, R] has each region's level, and its top, bottom, left and right cell."""
    level, image = tl.program_id(1), tl.program_id(2) % count
    height, width = tl.load(heights + level).to(tl.int32), tl.load(widths + level).to(tl.int32)
    top = tl.program_id(0) // tl.cdiv(width, TILE) * TILE
    left = tl.program_id(0) % tl.cdiv(width, TILE) * TILE
    if top < height:
        row = top + tl.arange(0, TILE * TILE) // TILE
        column = left + tl.arange(0, TILE * TILE) % TILE
        channel = tl.program_id(2) // count * WIDTH + tl.arange(0, WIDTH)
        bin_ = tl.arange(0, 64)
        is_bin = bin_ < SIDE * SIDE

        each = tl.arange(0, REGIONS)
        own = extents + image * 5 * regions + each
        touch = tl.load(own, each < regions, -1) == level
        touch &= tl.load(own + regions, touch, 0) < top + TILE
        touch &= tl.load(own + 2 * regions, touch, 0) >= top
        touch &= tl.load(own + 3 * regions, touch, 0) < left + TILE
        touch &= tl.load(own + 4 * regions, touch, 0) >= left

        total = tl.zeros((TILE * TILE, WIDTH), tl.float32)
        at = tl.min(tl.where(touch, each, REGIONS), 0)
        while at < REGIONS:
            region = (image * regions + at).to(tl.int64)
            shares = _shares(rows, row_weights, region * SIDE + bin_ // SIDE, is_bin, row, TAPS)
            across = region * SIDE + bin_ % SIDE
            shares *= _shares(columns, column_weights, across, is_bin, column, TAPS)
            indices = (region * SIDE * SIDE + bin_)[:, None] * CHANNELS + channel[None, :]
            value = tl.load(of_bins + indices, is_bin[:, None] & (channel < CHANNELS)[None, :], 0)
            total += tl.dot(shares.to(value.dtype), value)
            at = tl.min(tl.where(touch & (each > at), each, REGIONS), 0)

        cell = tl.load(starts + level) * count + (image * height + row) * width + column
        inside = ((row < height) & (column < width))[:, None] & (channel < CHANNELS)[None, :]
        tl.store(of_cells + cell[:, None] * CHANNELS + channel[None, :], total, inside)


@triton.jit
def _shares(
    taps: tl.tensor,
    weights: tl.tensor,
    lines: tl.tensor,
    is_bin: tl.tensor,
    indices: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """[cells, bins]: along one axis, the weight that each bin gives each cell."""
    total = tl.zeros((indices.shape[0], lines.shape[0]), tl.float32)
    for tap in tl.static_range(TAPS):
        read = tl.load(taps + lines * TAPS + tap, is_bin, 0).to(tl.int32)
        weight = tl.load(weights + lines * TAPS + tap, is_bin, 0)
        total += tl.where(indices[:, None] == read[None, :], weight[None, :], 0.0)
    return total
