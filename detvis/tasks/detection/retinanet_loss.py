"""RetinaNet v2's losses over a whole batch, in fixed shapes and with no wait for the device."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from detvis.nn.compiler import is_compiling, region
from detvis.nn.precision import widen
from detvis.tasks.detection.adaptive_matching import atss, task_aligned
from detvis.tasks.detection.anchors import (
    IGNORED,
    AnchorGrid,
    AnchorTargets,
    Matching,
    apply_deltas,
    assign,
)
from detvis.tasks.detection.retinanet import HeadOutputs

# `top_k` has no IoU threshold: each box takes its best anchors, whether it is large or small.
MATCHINGS = {
    "iou": Matching(0.5, 0.4),
    "top_k": Matching(math.inf, math.inf, low_quality_matches=12),
}
FOCAL_ALPHA = 0.25
_EPSILON = 1e-7


def targets_of(
    matching: str, grid: AnchorGrid, boxes: Tensor, labels: Tensor, predictions: HeadOutputs
) -> AnchorTargets:
    if matching == "task_aligned":
        return task_aligned(grid, boxes, labels, *predictions)
    if matching == "atss":
        return atss(grid, boxes, labels)
    return assign(grid.boxes, boxes, labels, MATCHINGS[matching])


@region
def retinanet_losses(
    predictions: HeadOutputs,
    anchors: Tensor,
    targets: AnchorTargets,
    class_loss: str = "focal",
    box_weight: float = 1,
) -> dict[str, Tensor]:
    """Means over images, each normalised by its own foreground count, so any split adds up."""
    foreground, logits = targets.labels >= 0, widen(predictions.logits)
    iou, giou = _overlaps(apply_deltas(anchors, widen(predictions.deltas)), targets.boxes)
    if class_loss == "quality":
        focal = _quality_focal(logits, targets.labels, iou)
    else:
        focal = _focal(logits, targets.labels)
    box_loss = box_weight * (1 - giou)
    count = foreground.sum(1).clamp(min=1)
    classification = (torch.where(targets.labels != IGNORED, focal, 0).sum(1) / count).mean()
    regression = (torch.where(foreground, box_loss, 0).sum(1) / count).mean()
    return {
        "loss": classification + regression,
        "loss_classification": classification,
        "loss_regression": regression,
    }


def _quality_focal(logits: Tensor, labels: Tensor, iou: Tensor) -> Tensor:
    """Li et al. (2020): a score learns how well its box fits, so the best box ranks first."""
    wanted = iou.detach()[..., None]
    own = _of_own_class(logits, labels)
    cost = (wanted - own.sigmoid()).square() * (F.softplus(own) - wanted * own)
    return _as_negative(logits) + torch.where(labels >= 0, cost[..., 0] - _as_negative(own), 0)


def _focal(logits: Tensor, labels: Tensor) -> Tensor:
    """Sigmoid focal loss, summed over classes: [N, A, K] and [N, A] -> [N, A].

    Every class counts as a negative, and the true one is then corrected. That needs no one-hot.
    """
    true_class = _of_own_class(logits, labels)
    correction = FOCAL_ALPHA * _as_negative(-true_class) - (1 - FOCAL_ALPHA) * _as_negative(
        true_class
    )
    return (1 - FOCAL_ALPHA) * _as_negative(logits) + torch.where(labels >= 0, correction, 0)


def _of_own_class(logits: Tensor, labels: Tensor) -> Tensor:
    """[N, A, 1], meaningful where the label is a class."""
    if is_compiling():  # A gather's gradient would be a further tensor as large as the logits.
        is_own = labels[..., None] == torch.arange(logits.shape[2], device=logits.device)
        return logits.where(is_own, 0).sum(-1, keepdim=True)
    return logits.gather(-1, labels.clamp(min=0)[..., None])


def _as_negative(logits: Tensor) -> Tensor:
    """-p^2 log(1 - p), summed over classes."""
    if is_compiling():  # One kernel each way, which keeps nothing but the logits.
        return (logits.sigmoid().square() * F.softplus(logits)).sum(-1)
    loss: Tensor = _NegativeFocal.apply(logits)
    return loss


class _NegativeFocal(torch.autograd.Function):
    """The same, in a third of the passes that autograd would make."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        p = logits.sigmoid()
        p_squared = p * p
        loss = _softplus(logits).mul_(p_squared)
        total = loss.sum(-1)
        # The derivative is 2 loss + p (p^2 - 2 loss). This is half of it.
        ctx.save_for_backward(loss.addcmul_(p, p_squared.sub_(loss, alpha=2), value=0.5))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (half_slope,) = ctx.saved_tensors
        return half_slope * (2 * gradient[..., None])


def _softplus(x: Tensor) -> Tensor:
    # A CPU's log1p is eight times slower than its log.
    return x.relu().sub_(x.abs().sigmoid_().log_()) if x.is_cpu else F.softplus(x)


def _overlaps(boxes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU, box by box."""
    low, high = boxes[..., :2], boxes[..., 2:]
    target_low, target_high = targets[..., :2], targets[..., 2:]
    overlap = _area((torch.min(high, target_high) - torch.max(low, target_low)).clamp(min=0))
    union = _area(high - low) + _area(target_high - target_low) - overlap
    hull = _area(torch.max(high, target_high) - torch.min(low, target_low))
    iou = overlap / (union + _EPSILON)
    return iou, iou - (hull - union) / (hull + _EPSILON)


def _area(size: Tensor) -> Tensor:
    # The gradient of `prod` looks for zeros, which waits for the device.
    return size[..., 0] * size[..., 1]
