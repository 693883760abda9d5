"""A detector's backbone: one of torchvision's ResNets, or any timm model with feature maps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from detvis.errors import UserError, first_line
from detvis.images import IMAGENET_MEAN, IMAGENET_STD
from detvis.nn.frozen_norm import fold_frozen_norms
from detvis.stock.detectors import RESNETS, STRIDES, TimmBody, body_of
from detvis.tasks.detection.blocks import fuse_blocks
from detvis.tasks.detection.group_norm import GroupNorm

Norm = Literal["frozen", "group", "batch"]
NORM_LAYERS: dict[Norm, Callable[[int], nn.Module]] = {
    "frozen": FrozenBatchNorm2d,
    "group": partial(GroupNorm, 32),
    "batch": nn.BatchNorm2d,
}
_PROBE = (1, 3, 64, 96)


def backbone_name(backbone: str, pretrained: str | None) -> str:
    """With the tag of timm's weights, where that is needed to know their mean and deviation."""
    if backbone in RESNETS and not str(pretrained).startswith(f"timm/{backbone}."):
        return backbone
    from detvis.nn.timm_models import tagged_name

    tagged = tagged_name(backbone, pretrained)
    is_usual = backbone in RESNETS and normalisation(tagged) == normalisation(backbone)
    return backbone if is_usual else tagged


def normalisation(name: str) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and deviation of RGB in 0 to 1."""
    if name in RESNETS:
        return tuple(IMAGENET_MEAN), tuple(IMAGENET_STD)
    from detvis.nn.timm_models import published

    return tuple(published(name).mean), tuple(published(name).std)


def resnet(name: str, norm: Norm) -> Any:
    """Or the timm model of that name."""
    if name.partition(".")[0] in RESNETS:
        fold_frozen_norms(body := body_of(name, norm, NORM_LAYERS[norm]))
        fuse_blocks(body)
        return body
    from detvis.nn.timm_layers import prepare_layers

    try:
        body = TimmBody(name, norm).eval()
        with torch.no_grad():
            sizes = [tuple(found.shape[2:]) for found in body(torch.zeros(_PROBE)).values()]
        if sizes != [(_PROBE[2] // stride, _PROBE[3] // stride) for stride in STRIDES]:
            raise RuntimeError(f"its maps are {sizes}")
    except (RuntimeError, AssertionError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"hyperparameters.backbone: timm's {name} does not give feature maps of strides 4 to "
            f"32 for images of any size ({first_line(error)}). Try convnext_tiny."
        ) from None
    prepare_layers(body.model, norm)
    body.__class__ = _WithoutDropout
    return body.train()


class _WithoutDropout(TimmBody):
    def train(self, mode: bool = True) -> "_WithoutDropout":
        from detvis.nn.timm_layers import train_norms_alone

        train_norms_alone(self, mode, self.norm)
        return self


def freeze_early_stages(body: Any, trainable_stages: int) -> None:
    """Of the stem and the four stages, all but the last `trainable_stages`."""
    frozen = 5 - trainable_stages
    if not isinstance(body, TimmBody):
        stages = [("conv1", "bn1"), ("layer1",), ("layer2",), ("layer3",), ("layer4",)]
        for name in (name for stage in stages[:frozen] for name in stage):
            body[name].requires_grad_(False)
        return
    # timm's models name their parts in many ways. A stage is what a further map depends on.
    first, was_training, body.first_stage = body.first_stage, body.training, 1
    weights = [weight for weight in body.parameters() if weight.requires_grad]
    with torch.enable_grad():
        maps = list(body.eval()(torch.zeros(_PROBE)).values())
    body.train(was_training).first_stage = first

    def reach(stages: int) -> list[bool]:
        total = torch.stack([found.sum() for found in maps[:stages]]).sum()
        found = torch.autograd.grad(total, weights, retain_graph=True, allow_unused=True)
        return [gradient is not None for gradient in found]

    early = reach(frozen - 1) if frozen > 1 else [False] * len(weights)
    for weight, is_used, is_early in zip(weights, reach(len(maps)), early, strict=True):
        weight.requires_grad_(is_used and not is_early)  # DDP refuses an unused weight.
