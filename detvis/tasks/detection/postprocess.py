"""From candidate boxes to detections, by torchvision's rules.

Detections are rows of x1, y1, x2, y2, score, class, best first. On the device a batch of them is
[N, most, 6], filled up with rows of zeros.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from detvis.nn.transfers import fetched
from detvis.stock.detectors import MOST_VOTERS, voted
from detvis.tasks.detection.anchors import pick
from detvis.tasks.detection.nms import nms

MIN_SCORE = 0.05
NMS_IOU = 0.5
# For a model whose validation has found no best threshold.
USUAL_THRESHOLD = 0.3
_VOTED_AT_ONCE = 100  # Bounds the matrix of overlaps.


class Suppression(NamedTuple):
    iou: float = NMS_IOU
    any_class: bool = False  # whether a box removes those of other classes too
    min_score: float = MIN_SCORE


_rule = ContextVar("suppression", default=Suppression())  # noqa: B039
_cutoffs: ContextVar[list[Tensor] | None] = ContextVar("cutoffs", default=None)


@contextmanager
def suppressing(rule: Suppression) -> Iterator[None]:
    """Sets the rule of `class_nms`, so that a user's own detector need not pass it on."""
    before = _rule.set(rule)
    try:
        yield
    finally:
        _rule.reset(before)


@contextmanager
def collect_cutoffs() -> Iterator[list[Tensor]]:
    """Yields the list that `record_cutoff` appends to."""
    cutoffs: list[Tensor] = []
    token = _cutoffs.set(cutoffs)
    try:
        yield cutoffs
    finally:
        _cutoffs.reset(token)


def record_cutoff(scores: Tensor) -> None:
    """Reports for each image [N] that a limit may have dropped boxes that score this or less.

    An image whose cutoff reaches the threshold is detected again with a larger `at_least`.
    """
    if (cutoffs := _cutoffs.get()) is not None:
        cutoffs.append(scores)


def top_scores(scores: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The `most` highest of [N, C], and their indices."""
    # In the order of their indices, so that ties fall the same way whatever shares the batch.
    best = scores.topk(min(most, scores.shape[1]), sorted=False).indices.sort().values
    return scores.gather(1, best), best


def clipped(boxes: Tensor, sizes: Tensor) -> Tensor:
    """`boxes` [N, C, 4], each within the height and width of its image."""
    return torch.min(boxes.clamp(min=0), sizes.flip(1).repeat(1, 2)[:, None])


def have_sides(boxes: Tensor, least: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2] >= least).all(2)


def class_nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    sizes: Tensor,
    most: int,
    min_side: float = 0,
    box_voting: bool = False,
) -> Tensor:
    """Detections from [N, C] candidates, after NMS within each class."""
    boxes, rule = clipped(boxes, sizes), _rule.get()
    usable = (scores > rule.min_score) & have_sides(boxes, min_side)
    kept = nms(boxes, scores, 0 * labels if rule.any_class else labels, usable, rule.iou, most)
    rows = pick(torch.cat([boxes, scores[..., None], labels[..., None]], 2), kept.clamp(min=0))
    if box_voting:
        votes, best = top_scores(scores * usable, MOST_VOTERS)
        voters = pick(boxes, best), votes, labels.gather(1, best)
        for some in rows.split(_VOTED_AT_ONCE, 1):
            some[..., :4] = voted(some[..., :4], some[..., 5], *voters)
    rows = rows.where(kept[..., None] >= 0, 0)
    record_cutoff(rows[:, -1, 4])
    return rows


def in_original_pixels(
    found: Tensor, sizes: Tensor, originals: Iterable[Sequence[int]]
) -> Iterator[Tensor]:
    """Each image's real rows, on the host. Sizes are height, width."""

    def finish(found: Tensor, sizes: Tensor) -> Iterator[Tensor]:
        for rows, size, original in zip(found, sizes.tolist(), originals, strict=True):
            scales = [original[1] / size[1], original[0] / size[0]] * 2 + [1, 1]
            yield rows[rows[:, 4] > 0] * rows.new_tensor(scales)

    return fetched(finish, found, sizes)
