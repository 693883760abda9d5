"""Greedy NMS in Triton, which comes with PyTorch for CUDA. One program takes one image.

torchvision's kernel returns a list whose length depends on the boxes, so the host must wait for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from detvis.tasks.detection.anchors import pick

TILE = 2048
WARPS = 8


def by_triton(
    boxes: Tensor, scores: Tensor, groups: Tensor, usable: Tensor, iou: float, most: int
) -> Tensor:
    order = scores.where(usable, -torch.inf).argsort(dim=1, descending=True, stable=True)
    ranked = pick(boxes, order), groups.where(usable, -1).gather(1, order).int()
    kept = torch.full((len(boxes), most), -1, dtype=torch.int32, device=boxes.device)
    greedy_nms[(len(boxes),)](*ranked, kept, boxes.shape[1], most, iou, TILE=TILE, num_warps=WARPS)
    return order.gather(1, kept.clamp(min=0).long()).where(kept >= 0, -1)


@triton.jit(do_not_specialize=[3, 4])
def greedy_nms(
    boxes: tl.tensor,
    groups: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    most: tl.tensor,
    iou: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Boxes come best first, and those of group -1 are not usable."""
    image = tl.program_id(0).to(tl.int64)
    boxes += image * count * 4
    groups += image * count
    kept += image * most
    found = 0
    start = 0
    while (start < count) & (found < most):
        at = start + tl.arange(0, TILE)
        group = tl.load(groups + at, at < count, -1)
        x1 = tl.load(boxes + 4 * at, at < count, 0)
        y1 = tl.load(boxes + 4 * at + 1, at < count, 0)
        x2 = tl.load(boxes + 4 * at + 2, at < count, 0)
        y2 = tl.load(boxes + 4 * at + 3, at < count, 0)
        alive = group >= 0
        earlier = 0
        while earlier < found:  # The survivors of the tiles before.
            other = tl.load(kept + earlier)
            alive = alive & _escapes(boxes, groups, other, x1, y1, x2, y2, group, iou)
            earlier += 1
        best = tl.min(tl.where(alive, at, count), 0)
        while (best < count) & (found < most):
            tl.store(kept + found, best)
            found += 1
            alive = alive & (at > best) & _escapes(boxes, groups, best, x1, y1, x2, y2, group, iou)
            best = tl.min(tl.where(alive, at, count), 0)
        tl.debug_barrier()  # One thread wrote `kept`, and all are about to read it.
        start += TILE


@triton.jit
def _escapes(
    boxes: tl.tensor,
    groups: tl.tensor,
    other: tl.tensor,
    x1: tl.tensor,
    y1: tl.tensor,
    x2: tl.tensor,
    y2: tl.tensor,
    group: tl.tensor,
    iou: tl.tensor,
) -> tl.tensor:
    """Which boxes of a tile the box at `other` leaves alone."""
    left = tl.load(boxes + 4 * other)
    top = tl.load(boxes + 4 * other + 1)
    right = tl.load(boxes + 4 * other + 2)
    bottom = tl.load(boxes + 4 * other + 3)
    width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0)
    height = tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0)
    overlap = width * height
    union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - overlap
    return (group != tl.load(groups + other)) | (overlap <= iou * union)
