"""What both detectors are made of: a backbone under a feature pyramid, fed padded uint8 batches."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from detvis.nn.compiler import region
from detvis.nn.convolutions import Conv2d
from detvis.nn.warm_start import HeadLayout
from detvis.settings import DetectorHyperparameters
from detvis.stock import detectors as stock
from detvis.tasks.detection.anchors import AnchorLayout
from detvis.tasks.detection.backbones import Norm, freeze_early_stages, normalisation
from detvis.tasks.detection.backbones import resnet as resnet
from detvis.tasks.detection.blocks import Fused
from detvis.tasks.detection.top_down import TopDown

_BODY = "backbone.body."


@dataclass(frozen=True)
class DetectorArchitecture:
    """All that it takes to build a network again. Each field but the first is a hyperparameter."""

    num_classes: int
    backbone: str = "resnet50"
    norm: Norm = "frozen"
    head_channels: int = 256
    anchor_size: int = 32
    box_voting: bool = False


class Detector(nn.Module, abc.ABC):
    """`images` is uint8 [N, H, W, 3], and `sizes` [N, 2] the height and width that each fills."""

    name: ClassVar[str]
    # The start of the names of those weights that depend on the classes.
    class_head: ClassVar[str]
    # Likewise, those that Muon leaves to AdamW. The backbone's would cost as much as a pass.
    not_orthogonal: ClassVar[tuple[str, ...]] = (_BODY,)
    head_layout: HeadLayout = HeadLayout()
    Architecture: ClassVar[type[DetectorArchitecture]] = DetectorArchitecture
    Hyperparameters: ClassVar[type[DetectorHyperparameters]] = DetectorHyperparameters

    backbone: BackboneWithFPN
    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Any) -> None:
        super().__init__()
        self.architecture = architecture
        for name, values in zip(("mean", "std"), normalisation(architecture.backbone), strict=True):
            self.register_buffer(name, 255 * torch.tensor(values), persistent=False)

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "Detector":
        return cls(cls.architecture_of(keys))

    @classmethod
    def architecture_of(cls, keys: Mapping[str, Any]) -> Any:
        """Other keys are ignored. A field that an older saved model lacks gets its default."""
        names = {field.name for field in fields(cls.Architecture)}
        return cls.Architecture(**{name: keys[name] for name in names & keys.keys()})

    @classmethod
    def anchor_layout(cls, design: Any) -> AnchorLayout | None:
        """`design` is an architecture, or the hyperparameters."""
        return None

    def torchvision_function(self) -> str | None:
        """The one that builds the same network, if there is one."""
        return None

    @abc.abstractmethod
    def detect(self, images: Tensor, sizes: Tensor, at_least: int = 0) -> Tensor:
        """[N, rows, 6]: x1, y1, x2, y2, score, class, best first, and then rows of zeros.

        The limit on rows is torchvision's, or `at_least` if that is more.
        """

    def probe(self, images: Tensor) -> object:
        """That part of a training pass whose cost grows with the images' size."""
        return self.pyramid(images, full_sizes(images))

    def extra_bytes(self, pixels: int) -> int:
        """About how much memory the rest of the pass needs for one image, the loss included."""
        return 0

    def regions(self) -> list[nn.Module]:
        """The parts to compile. Each takes feature maps alone.

        The pyramid has little to fuse, and torch 2.11 cannot compile it for maps of any size.
        """
        body = self.backbone.body
        if isinstance(body, stock.TimmBody):
            return [body]
        stages = [body[f"layer{stage}"] for stage in range(1, 5)]
        is_fused = self.mean.is_cuda and isinstance(body.layer1[0], Fused)
        return [body.maxpool, *([] if is_fused else stages)]

    def prepare_for_training(self, hparams: Any) -> None:
        freeze_early_stages(self.backbone.body, hparams.trainable_stages)

    def lr_scales(self, hparams: Any) -> dict[str, float]:
        """Factors of the learning rate, by the start of the weights' names."""
        return {_BODY: hparams.backbone_lr_scale}

    def pyramid(self, images: Tensor, sizes: Tensor) -> list[Tensor]:
        """Feature maps [N, C, H, W], finest first. Padding is zero after normalising."""
        return list(self.backbone(_normalised(images, sizes, self.mean, self.std)).values())


@region
def _normalised(images: Tensor, sizes: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    rows = torch.arange(images.shape[1], device=images.device) < sizes[:, :1]
    columns = torch.arange(images.shape[2], device=images.device) < sizes[:, 1:]
    inside = rows[:, :, None, None] & columns[:, None, :, None]
    return ((images - mean) / std * inside).permute(0, 3, 1, 2)


def full_sizes(images: Tensor) -> Tensor:
    return torch.tensor(images.shape[1:3], device=images.device).expand(len(images), 2)


def with_pyramid(body: Any, first_stage: int, channels: int, **options: Any) -> BackboneWithFPN:
    """Levels for the stages from `first_stage` to 4, and more on top. Stage 1 has stride 4."""
    backbone = stock.with_pyramid(body, first_stage, channels, **options)
    backbone.fpn.__class__ = TopDown
    for lateral in backbone.fpn.inner_blocks:
        if lateral[0].bias is not None:  # As a matrix product, it adds that in the same pass.
            lateral[0].__class__ = Conv2d
    return backbone


def by_anchor(levels: Sequence[Tensor], depth: int) -> Tensor:
    """Maps of [N, anchors a cell * depth, H, W] -> [N, A, depth], in the order of `anchor_grid`."""
    count = levels[0].shape[0]
    return torch.cat([level.permute(0, 2, 3, 1).reshape(count, -1, depth) for level in levels], 1)
