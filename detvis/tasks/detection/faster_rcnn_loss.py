"""Faster R-CNN's four losses, under torchvision's names."""

import torch
import torch.nn.functional as F
from torch import Tensor

from detvis.nn.precision import widen
from detvis.tasks.detection.anchors import IGNORED
from detvis.tasks.detection.faster_rcnn import StageOutput
from detvis.tasks.detection.proposals import Sampled

_HUBER_BETA = 1 / 9


def faster_rcnn_losses(anchors: StageOutput, regions: StageOutput) -> dict[str, Tensor]:
    """Means over images, each divided by its own count of sampled boxes, so any split adds up."""
    logits = widen(anchors.logits)
    is_object = (anchors.sampled.labels >= 0).to(logits.dtype)
    objectness = F.binary_cross_entropy_with_logits(logits, is_object, reduction="none")

    classes = (regions.sampled.labels + 1).clamp(min=0)[..., None]
    cross_entropy = -widen(regions.logits).log_softmax(2).gather(2, classes)[..., 0]
    own_deltas = regions.deltas.take_along_dim(classes[..., None], 2)[:, :, 0]
    losses = {
        "loss_classifier": _mean(cross_entropy, regions.sampled),
        "loss_box_reg": _box_loss(own_deltas, regions.sampled),
        "loss_objectness": _mean(objectness, anchors.sampled),
        "loss_rpn_box_reg": _box_loss(anchors.deltas, anchors.sampled),
    }
    return {"loss": torch.stack(list(losses.values())).sum(), **losses}


def _box_loss(deltas: Tensor, sampled: Sampled) -> Tensor:
    deltas = widen(deltas)
    wanted = sampled.deltas.to(deltas.dtype)
    errors = F.smooth_l1_loss(deltas, wanted, reduction="none", beta=_HUBER_BETA).sum(2)
    return _mean(errors.where(sampled.labels >= 0, 0), sampled)


def _mean(losses: Tensor, sampled: Sampled) -> Tensor:
    counted = sampled.labels != IGNORED
    return (losses.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)).mean()
