"""Matching with no fixed threshold: ATSS (Zhang et al., 2020) and TOOD's (Feng et al., 2021).

A box chooses among the anchors near its centre, so time and memory grow with the boxes alone.
Shapes are [N images, M boxes, C candidates].
"""

import torch
from torch import Tensor

from detvis.nn.precision import widen
from detvis.stock.detectors import overlap_of
from detvis.tasks.detection.anchors import (
    BACKGROUND,
    AnchorGrid,
    AnchorTargets,
    apply_deltas,
    pick,
)

_BEST_ANCHORS = 10
_IOU_POWER = 6


def atss(grid: AnchorGrid, boxes: Tensor, labels: Tensor) -> AnchorTargets:
    """A box takes those of its nearest anchors whose IoU is a deviation above their mean."""
    anchors, exist, inside = _nearby(grid, boxes, reach=1)
    iou = _overlaps(boxes, grid.boxes[anchors]) * exist
    count = exist.sum(2, keepdim=True).clamp(min=1)
    mean = iou.sum(2, keepdim=True) / count
    deviation = (((iou - mean) * exist).square().sum(2, keepdim=True) / count).sqrt()
    iou = iou * inside
    least = torch.minimum(mean + deviation, iou.amax(2, keepdim=True))
    return _settled(len(grid.boxes), anchors, iou * (iou >= least), boxes, labels)


@torch.no_grad()
def task_aligned(
    grid: AnchorGrid, boxes: Tensor, labels: Tensor, logits: Tensor, deltas: Tensor
) -> AnchorTargets:
    """A box takes the anchors whose own predictions are best, by both score and overlap."""
    anchors, _, inside = _nearby(grid, boxes, reach=2)
    flat = anchors.flatten(1)
    predicted = apply_deltas(grid.boxes[flat], widen(pick(deltas, flat)))
    iou = _overlaps(boxes, predicted.view(*anchors.shape, 4)) * inside
    own = (anchors * logits.shape[2] + labels[..., None]).flatten(1)
    scores = logits.flatten(1).gather(1, own).view_as(iou).to(iou.dtype).sigmoid()
    best = (scores ** (0.5 / _IOU_POWER) * iou).topk(_BEST_ANCHORS).indices
    return _settled(len(grid.boxes), anchors.gather(2, best), iou.gather(2, best), boxes, labels)


def _nearby(grid: AnchorGrid, boxes: Tensor, reach: int) -> tuple[Tensor, Tensor, Tensor]:
    """The anchors within `reach` cells of each centre, if they exist, and if the box has them."""
    steps = torch.arange(-reach, reach + 1, device=boxes.device)
    centres, halves = (boxes[..., 2:] + boxes[..., :2]) / 2, (boxes[..., 2:] - boxes[..., :2]) / 2
    halves = halves.clamp(min=max(grid.strides[0]))  # A tiny box may lie between the cells.
    found, start = [], 0
    for count, cells, strides in zip(grid.per_level, grid.cells, grid.strides, strict=True):
        axes = []
        for axis, length, stride in zip((1, 0), cells, strides, strict=True):
            at = (centres[..., axis, None] / stride).round() + steps
            is_inside = (at * stride - centres[..., axis, None]).abs() <= halves[..., axis, None]
            axes.append((at.long().clamp(0, length - 1), (at >= 0) & (at < length), is_inside))
        (row, *of_rows), (column, *of_columns) = axes
        per_cell = count // (cells[0] * cells[1])
        first = start + per_cell * (row[..., None] * cells[1] + column[..., None, :]).flatten(2)
        anchors = first[..., None] + torch.arange(per_cell, device=boxes.device)
        exist, inside = (
            (down[..., None] & across[..., None, :]).flatten(2)[..., None].expand_as(anchors)
            for down, across in zip(of_rows, of_columns, strict=True)
        )
        found.append((anchors, exist, exist & inside))
        start += count
    anchors, exist, inside = (torch.cat(parts, 2).flatten(2) for parts in zip(*found, strict=True))
    return anchors, exist, inside


def _overlaps(boxes: Tensor, candidates: Tensor) -> Tensor:
    return overlap_of(
        boxes.to(candidates.dtype).movedim(-1, 0)[..., None], candidates.movedim(-1, 0)
    )


def _settled(
    count: int, anchors: Tensor, iou: Tensor, boxes: Tensor, labels: Tensor
) -> AnchorTargets:
    """A box claims its `anchors` whose `iou` is above zero. Of two claims, the higher wins."""
    claimant = torch.arange(boxes.shape[1], device=boxes.device).repeat_interleave(iou.shape[2])
    anchors, iou = anchors.flatten(1), iou.flatten(1)
    highest = iou.new_zeros(len(iou), count).scatter_reduce_(1, anchors, iou, "amax")
    winners = claimant.where((iou > 0) & (iou == highest.gather(1, anchors)), -1)
    owner = torch.full_like(highest, -1, dtype=torch.int64).scatter_reduce_(
        1, anchors, winners, "amax"
    )
    is_object, owner = owner >= 0, owner.clamp(min=0)
    return AnchorTargets(labels.gather(1, owner).where(is_object, BACKGROUND), pick(boxes, owner))
