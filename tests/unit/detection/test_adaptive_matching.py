"""ATSS and task-aligned matching, against plain versions that look at every anchor."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from detvis.tasks.detection.adaptive_matching import atss, task_aligned
from detvis.tasks.detection.anchors import BACKGROUND, anchor_grid, apply_deltas
from detvis.tasks.detection.retinanet import LAYOUT, ONE_A_CELL


def scene(seed, layout):
    rng = torch.Generator().manual_seed(seed)
    centres = 40 + 170 * torch.rand(5, 2, generator=rng, dtype=torch.float64)
    halves = 1 + 39 * torch.rand(5, 2, generator=rng, dtype=torch.float64)
    boxes = torch.cat([centres - halves, centres + halves], 1)
    grid = anchor_grid(256, 256, layout, 32, torch.device("cpu"))
    return grid._replace(boxes=grid.boxes.double()), boxes, rng


def near_and_inside(grid, box, reach):
    strides = torch.tensor(grid.strides).repeat_interleave(torch.tensor(grid.per_level), 0)
    offsets = (grid.boxes[:, :2] + grid.boxes[:, 2:] - box[:2] - box[2:]).abs() / 2
    inside = offsets <= ((box[2:] - box[:2]) / 2).clamp(min=8)
    return (offsets < (reach + 0.5) * strides).all(1), inside.all(1)


def assert_assigned(match, claims, boxes):
    """`claims` is [boxes, anchors]. The last rows of what `match` gets are padding."""
    found = match(torch.cat([boxes, 0 * boxes])[None], torch.arange(10)[None] % 5)
    best, owner = claims.max(0)
    assert found.labels[0].equal(owner.where(best > 0, BACKGROUND))
    assert found.boxes[0, best > 0].equal(boxes[owner[best > 0]])
    assert claims.amax(1).min() > 0


@given(st.integers(0, 999), st.sampled_from([ONE_A_CELL, LAYOUT]))
def test_atss(seed, layout):
    grid, boxes, _ = scene(seed, layout)
    claims = []
    for box, iou in zip(boxes, box_iou(boxes, grid.boxes), strict=True):
        near, inside = near_and_inside(grid, box, 1)
        least = min(iou[near].mean() + iou[near].std(correction=0), iou[near & inside].max())
        claims.append(iou * (near & inside & (iou >= least)))

    assert_assigned(lambda *truth: atss(grid, *truth), torch.stack(claims), boxes)


@given(st.integers(0, 999))
def test_task_aligned(seed):
    grid, boxes, rng = scene(seed, ONE_A_CELL)
    logits, deltas = (torch.randn(1, len(grid.boxes), n, generator=rng).double() for n in (5, 4))
    deltas, claims = deltas / 10, []
    for label, iou in enumerate(box_iou(boxes, apply_deltas(grid.boxes, deltas[0]))):
        iou = iou * torch.logical_and(*near_and_inside(grid, boxes[label], 2))
        best = (logits[0, :, label].sigmoid() ** 0.5 * iou**6).topk(10).indices
        claims.append(torch.zeros_like(iou).index_copy_(0, best, iou[best]))

    assert_assigned(
        lambda *truth: task_aligned(grid, *truth, logits, deltas), torch.stack(claims), boxes
    )
