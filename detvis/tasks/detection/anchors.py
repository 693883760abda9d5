"""Anchor boxes: where they are, which true box each is matched to, and how deltas move them.

Boxes are x1, y1, x2, y2 in pixels. torchvision's versions of these wait for the device.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection.anchor_utils import AnchorGenerator

from detvis.nn.compiler import is_compiling, region
from detvis.stock.detectors import overlap_of

LEVELS = 5

BACKGROUND = -1
IGNORED = -2

_MAX_LOG_SCALE = math.log(1000 / 16)
# Bounds the IoU matrix, however crowded an image is.
_BOXES_AT_ONCE = 16
_ALMOST = 1 - 1e-6


class AnchorLayout(NamedTuple):
    finest_stride: int
    size_steps: tuple[float, ...]
    aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)

    @property
    def per_cell(self) -> int:
        return len(self.aspect_ratios) * len(self.size_steps)

    def sizes(self, smallest: int) -> list[list[int]]:
        steps = self.size_steps
        return [[int(smallest * 2**level * step) for step in steps] for level in range(LEVELS)]


class AnchorGrid(NamedTuple):
    boxes: Tensor  # [A, 4]
    per_level: list[int]
    # Of each level: its rows and columns, and the pixels between them.
    cells: list[tuple[int, int]]
    strides: list[tuple[int, int]]


class Matching(NamedTuple):
    """Overlaps from `foreground` up are objects, and those below `background` are not."""

    foreground: float
    background: float
    # Low-quality matches: this many best anchors of each box are foreground, whatever their IoU.
    low_quality_matches: int = 1


class AnchorTargets(NamedTuple):
    labels: Tensor  # [N, A]: a class, BACKGROUND or IGNORED
    boxes: Tensor  # [N, A, 4], meaningful where the label is a class


def anchor_grid(
    height: int, width: int, layout: AnchorLayout, smallest: int, device: torch.device
) -> AnchorGrid:
    """The anchors of a canvas, as torchvision lays them."""
    levels, cells, strides = [], [], []
    for level, of_a_cell in enumerate(_cell_anchors(layout, smallest, device)):
        rows, columns = (-(-side // (layout.finest_stride << level)) for side in (height, width))
        cells.append((rows, columns))
        strides.append((height // rows, width // columns))
        y, x = (
            torch.arange(0, count * stride, stride, device=device)
            for count, stride in zip(cells[-1], strides[-1], strict=True)
        )
        corners = torch.stack(torch.meshgrid(x, y, indexing="xy") * 2, 2)
        levels.append((corners[:, :, None] + of_a_cell).flatten(0, 2))
    return AnchorGrid(torch.cat(levels), [len(level) for level in levels], cells, strides)


@cache  # For good: a CUDA graph goes on reading the memory that it was captured with.
def _cell_anchors(layout: AnchorLayout, smallest: int, device: torch.device) -> list[Tensor]:
    generator = AnchorGenerator(layout.sizes(smallest), [layout.aspect_ratios] * LEVELS)
    return [anchors.to(device) for anchors in generator.cell_anchors]


def padded_count(boxes: int) -> int:
    """The padded number of boxes. It has few values, as each needs its own CUDA graph."""
    return max(_BOXES_AT_ONCE, 1 << max(boxes - 1, 0).bit_length())


def assign(anchors: Tensor, boxes: Tensor, labels: Tensor, matching: Matching) -> AnchorTargets:
    """Give each anchor, of [A, 4] or [N, A, 4], the true box that it overlaps most.

    `boxes` [N, M, 4] are padded with zeros, and have `labels` [N, M].
    """
    best_iou = anchors.new_zeros(len(boxes), anchors.shape[-2])
    best_box = torch.zeros_like(best_iou, dtype=torch.int64)
    low_quality = torch.zeros_like(best_iou, dtype=torch.bool)
    edges = anchors.movedim(-1, 0).contiguous()[..., None, :]
    for start in range(0, boxes.shape[1], _BOXES_AT_ONCE):
        some = boxes[:, start : start + _BOXES_AT_ONCE].contiguous()
        value, index, among_best = _best_overlaps(some, edges, matching)
        low_quality |= among_best
        best_box = torch.where(value > best_iou, index + start, best_box)
        best_iou = torch.maximum(best_iou, value)
    foreground = (best_iou >= matching.foreground) | low_quality
    unmatched = torch.where(best_iou < matching.background, BACKGROUND, IGNORED)
    return AnchorTargets(
        torch.where(foreground, labels.gather(1, best_box), unmatched), pick(boxes, best_box)
    )


@region
def _best_overlaps(boxes: Tensor, edges: Tensor, matching: Matching) -> tuple[Tensor, ...]:
    """For each anchor: its best IoU, the box that gives it, and if it is a low-quality match."""
    iou = overlap_of(boxes.movedim(-1, 0)[..., None], edges)
    value, index = iou.max(1)
    if not matching.low_quality_matches:
        return value, index, torch.zeros_like(value, dtype=torch.bool)
    best = (
        iou
        if matching.low_quality_matches == 1
        else iou.topk(matching.low_quality_matches).values[..., -1:]
    )
    least = best.amax(2, keepdim=True).clamp(min=1e-12)
    # Compiled, the two sides may come from different kernels, which round differently.
    return value, index, (iou >= least * (_ALMOST if is_compiling() else 1)).any(1)


def pick(rows: Tensor, indices: Tensor) -> Tensor:
    """From [N, A, D], the rows at `indices` [N, S]."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def apply_deltas(anchors: Tensor, deltas: Tensor) -> Tensor:
    """Shift each anchor by dx, dy of its size and scale it by exp(dw), exp(dh)."""
    size = anchors[..., 2:] - anchors[..., :2]
    centre = anchors[..., :2] + size * (0.5 + deltas[..., :2])
    half = 0.5 * size * deltas[..., 2:].clamp(max=_MAX_LOG_SCALE).exp()
    return torch.cat([centre - half, centre + half], -1)


def deltas_between(anchors: Tensor, boxes: Tensor) -> Tensor:
    """What `apply_deltas` would need to reach `boxes`."""
    size, wanted = anchors[..., 2:] - anchors[..., :2], boxes[..., 2:] - boxes[..., :2]
    shift = (boxes[..., :2] + 0.5 * wanted - (anchors[..., :2] + 0.5 * size)) / size
    return torch.cat([shift, (wanted / size).log()], -1)
