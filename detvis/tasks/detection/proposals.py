"""Faster R-CNN's regions: proposing them, and sampling those that a step trains on."""

from typing import NamedTuple

import torch
from torch import Tensor

from detvis.tasks.detection.anchors import (
    BACKGROUND,
    IGNORED,
    AnchorGrid,
    AnchorTargets,
    apply_deltas,
    deltas_between,
    pick,
)
from detvis.tasks.detection.nms import nms
from detvis.tasks.detection.postprocess import clipped, have_sides

NMS_IOU = 0.7
MIN_SIDE = 1e-3
_LOW_32_BITS = 0xFFFFFFFF


class Proposals(NamedTuple):
    """Each image's regions, best first. Where it has fewer, the rest are not `real`."""

    boxes: Tensor  # [N, P, 4]
    anchors: Tensor  # [N, P]: the anchor that each came from
    real: Tensor  # [N, P]


class Sampled(NamedTuple):
    indices: Tensor  # [N, S]: among the candidates
    boxes: Tensor  # [N, S, 4]
    labels: Tensor  # [N, S]: a class, BACKGROUND, or IGNORED where the candidates ran out
    deltas: Tensor  # [N, S, 4]: to the true box, or zero


def propose(
    logits: Tensor, deltas: Tensor, grid: AnchorGrid, sizes: Tensor, most: int
) -> Proposals:
    """From objectness [N, A] and deltas [N, A, 4]."""
    best, levels, start = [], [], 0
    for level, scores in enumerate(logits.split(grid.per_level, 1)):
        best.append(start + scores.topk(min(most, scores.shape[1])).indices)
        levels.append(torch.full_like(best[-1], level))
        start += scores.shape[1]
    anchors, level_of = torch.cat(best, 1), torch.cat(levels, 1)
    boxes = clipped(apply_deltas(grid.boxes[anchors], pick(deltas, anchors)), sizes)
    usable, most = have_sides(boxes, MIN_SIDE), min(most, anchors.shape[1])
    kept = nms(boxes, logits.gather(1, anchors), level_of, usable, NMS_IOU, most)
    real, kept = kept >= 0, kept.clamp(min=0)
    # A diverged network's boxes are NaN, and must not reach a kernel that indexes by them.
    return Proposals(pick(boxes, kept).where(real[..., None], 0), anchors.gather(1, kept), real)


def sample_boxes(
    boxes: Tensor, targets: AnchorTargets, keys: Tensor, count: int, foreground_share: float
) -> Sampled:
    """`count` of each image's candidates, with objects up to the given share, by their `keys`."""

    def best(among: Tensor, most: int) -> tuple[Tensor, Tensor]:
        values, indices = torch.where(among, keys, -1).topk(min(most, keys.shape[1]))
        return values >= 0, indices

    objects = best(targets.labels >= 0, int(count * foreground_share))
    others = best(targets.labels == BACKGROUND, count)
    found, indices = (torch.cat(pair, 1) for pair in zip(objects, others, strict=True))
    first = found.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
    indices = indices.gather(1, first)
    labels = targets.labels.gather(1, indices).where(found.gather(1, first), IGNORED)
    chosen = pick(boxes, indices)
    deltas = deltas_between(chosen, pick(targets.boxes, indices))
    return Sampled(indices, chosen, labels, deltas.where(labels[..., None] >= 0, 0))


def random_keys(seeds: Tensor, identities: Tensor) -> Tensor:
    """A hash of each candidate's identity under its image's seed, with no ties.

    Unlike a generator's stream, it is the same on any device and slot, and when rounding swaps two
    proposals in the ranking.
    """
    keys = identities
    for salt in (seeds[:, None], seeds[:, None] >> 31, 0):
        keys = (keys + salt) & _LOW_32_BITS
        keys = ((keys ^ (keys >> 16)) * 0x45D9F3B) & _LOW_32_BITS
    return keys ^ (keys >> 16)
