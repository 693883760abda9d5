"""Greedy NMS of a batch, in fixed shapes and with no wait for a GPU."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from detvis.nn import kernels


def nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, usable: Tensor, iou: float, most: int
) -> Tensor:
    """The indices [N, most] of those `usable` boxes [N, C, 4] that survive, best first, then -1.

    A box removes only boxes of its own group.
    """
    indices: Tensor = torch.ops.detvis.nms(boxes, scores, groups, usable, iou, most)
    return indices


def by_torchvision(
    boxes: Tensor, scores: Tensor, groups: Tensor, usable: Tensor, iou: float, most: int
) -> Tensor:
    """Image by image. On a GPU each one waits for the device."""
    kept = groups.new_full((len(boxes), most), -1)
    for image, row in enumerate(kept):
        (candidates,) = torch.where(usable[image])
        own = (values[image, candidates] for values in (boxes, scores, groups))
        found = candidates[batched_nms(*own, iou)]
        found = found[scores[image, found].argsort(descending=True, stable=True)[:most]]
        row[: len(found)] = found
    return kept


def _on_gpu(boxes: Tensor, *rest: Any) -> Tensor:
    if not kernels.works("NMS kernel", agrees, boxes.device):
        return by_torchvision(boxes, *rest)
    from detvis.tasks.detection.nms_kernel import by_triton

    with torch.cuda.device(boxes.device):
        return by_triton(boxes, *rest)


def agrees(device: torch.device) -> bool:
    from detvis.tasks.detection.nms_kernel import by_triton

    # Whole numbers and distinct scores leave nothing to rounding.
    rng = torch.Generator().manual_seed(0)
    boxes = torch.randint(1, 60, (2, 3000, 2, 2), generator=rng).cumsum(2).flatten(2).float()
    scores = torch.randperm(6000, generator=rng).view(2, -1).float()
    sample: list[Any] = [boxes, scores, scores.long() % 3, scores % 7 > 0]
    limits: list[Any] = [0.5003, 1000]
    found = by_triton(*(tensor.to(device) for tensor in sample), *limits)
    return found.cpu().equal(by_torchvision(*sample, *limits))


def _shape_alone(boxes: Tensor, _scores: Tensor, groups: Tensor, *rest: Any) -> Tensor:
    return groups.new_empty(boxes.shape[0], rest[-1])


# As an operator, it is one node of a traced step, and each device has its own kernel.
_LIBRARY = torch.library.Library("detvis", "FRAGMENT")
_LIBRARY.define(
    "nms(Tensor boxes, Tensor scores, Tensor groups, Tensor usable, float iou, int most) -> Tensor"
)
_LIBRARY.impl("nms", by_torchvision, "CPU")
_LIBRARY.impl("nms", _on_gpu, "CUDA")
_LIBRARY.impl("nms", _shape_alone, "Meta")
