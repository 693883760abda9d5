"""RetinaNet v2 from torchvision's parts and with its weight names."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from detvis.nn.precision import widen
from detvis.nn.warm_start import HeadLayout
from detvis.settings import RetinaNetHyperparameters
from detvis.stock.detectors import widths_of
from detvis.tasks.detection.anchors import AnchorGrid, AnchorLayout, anchor_grid, apply_deltas, pick
from detvis.tasks.detection.backbones import NORM_LAYERS, Norm, resnet
from detvis.tasks.detection.detector import (
    Detector,
    DetectorArchitecture,
    by_anchor,
    full_sizes,
    with_pyramid,
)
from detvis.tasks.detection.group_norm import ConvNormReLU
from detvis.tasks.detection.postprocess import class_nms, record_cutoff, top_scores

LAYOUT = AnchorLayout(finest_stride=8, size_steps=(1, 2 ** (1 / 3), 2 ** (2 / 3)))
ONE_A_CELL = AnchorLayout(finest_stride=8, size_steps=(1,), aspect_ratios=(1.0,))
CANDIDATES_PER_LEVEL = 1000
MAX_DETECTIONS = 300
# An anchor's scores, and what the loss makes of them, in float32.
_BYTES_PER_SCORE = 16


@dataclass(frozen=True)
class RetinaNetArchitecture(DetectorArchitecture):
    """The defaults are torchvision's v2."""

    norm: Norm = "batch"
    head_convs: int = 4
    anchors_per_cell: int = 9


class HeadOutputs(NamedTuple):
    """The head's output for A anchors and K classes, in the network's own precision."""

    logits: Tensor  # [N, A, K]
    deltas: Tensor  # [N, A, 4]


class RetinaNet(Detector):
    name = "retinanet"
    class_head = "head.classification_head.cls_logits."
    box_head = "head.regression_head.bbox_reg."
    not_orthogonal = (*Detector.not_orthogonal, class_head, box_head)
    Architecture, Hyperparameters = RetinaNetArchitecture, RetinaNetHyperparameters

    def __init__(self, architecture: RetinaNetArchitecture) -> None:
        super().__init__(architecture)
        channels, self.layout = architecture.head_channels, self.anchor_layout(architecture)
        self.head_layout = HeadLayout(anchors=self.layout.per_cell)
        body = resnet(architecture.backbone, architecture.norm)
        top = LastLevelP6P7(widths_of(body)[-1], channels)
        top.use_P5 = False  # v2 reads C5, even where it happens to be as wide as P5.
        for convolution in (top.p6, top.p7):
            convolution.register_forward_pre_hook(_at_least_two_columns)
        self.backbone = with_pyramid(body, 2, channels, extra_blocks=top)
        self.head = RetinaNetHead(
            channels, self.layout.per_cell, architecture.num_classes, NORM_LAYERS["group"]
        )
        for head in (self.head.classification_head, self.head.regression_head):
            del head.conv[architecture.head_convs :]
            for layers in head.conv:
                layers.__class__ = ConvNormReLU

    @classmethod
    def anchor_layout(cls, design: Any) -> AnchorLayout:
        return ONE_A_CELL if design.anchors_per_cell == 1 else LAYOUT

    def prepare_for_training(self, hparams: RetinaNetHyperparameters) -> None:
        super().prepare_for_training(hparams)
        self.head.regression_head.bbox_reg.weight.data *= hparams.box_init_scale

    def lr_scales(self, hparams: RetinaNetHyperparameters) -> dict[str, float]:
        return super().lr_scales(hparams) | {self.box_head: hparams.box_lr_scale}

    def torchvision_function(self) -> str:
        return "retinanet_resnet50_fpn_v2"

    def forward(self, images: Tensor, sizes: Tensor) -> HeadOutputs:
        levels = self.pyramid(images, sizes)
        classes, boxes = self.head.classification_head, self.head.regression_head
        logits = [classes.cls_logits(classes.conv(level)) for level in levels]
        deltas = [boxes.bbox_reg(boxes.conv(level)) for level in levels]
        return HeadOutputs(by_anchor(logits, self.architecture.num_classes), by_anchor(deltas, 4))

    def probe(self, images: Tensor) -> object:
        return self(images, full_sizes(images))

    def extra_bytes(self, pixels: int) -> int:
        cells = pixels / LAYOUT.finest_stride**2 * 4 / 3  # Each level has a quarter of the last.
        return int(cells * self.layout.per_cell * self.architecture.num_classes * _BYTES_PER_SCORE)

    def anchors(self, images: Tensor) -> AnchorGrid:
        height, width = images.shape[1:3]
        return anchor_grid(height, width, self.layout, self.architecture.anchor_size, images.device)

    def detect(self, images: Tensor, sizes: Tensor, at_least: int = 0) -> Tensor:
        return self.detections(self(images, sizes), self.anchors(images), sizes, at_least)

    def detections(
        self, predictions: HeadOutputs, anchors: AnchorGrid, sizes: Tensor, at_least: int = 0
    ) -> Tensor:
        most = max(CANDIDATES_PER_LEVEL, 3 * at_least)
        anchor, labels, scores = _top_candidates(predictions.logits, anchors.per_level, most)
        boxes = apply_deltas(anchors.boxes[anchor], widen(pick(predictions.deltas, anchor)))
        most, votes = max(MAX_DETECTIONS, at_least), self.architecture.box_voting
        return class_nms(boxes, scores, labels, sizes, most, box_voting=votes)


def _top_candidates(logits: Tensor, per_level: list[int], most: int) -> list[Tensor]:
    """The anchors, labels and scores [N, C] of each level's best, from [N, A, K]."""
    found, start, classes = [], 0, logits.shape[2]
    # The best scores belong to the best anchors, so one pass rules out nearly all the rest.
    for level in logits.amax(2).split(per_level, 1):
        anchors = start + top_scores(level, most)[1]
        best, indices = top_scores(pick(logits, anchors).flatten(1), most)
        if level.shape[1] * classes > most:
            record_cutoff(widen(best.amin(1)).sigmoid())
        found.append((anchors.gather(1, indices // classes), indices % classes, best))
        start += level.shape[1]
    anchors, labels, best = (torch.cat(column, 1) for column in zip(*found, strict=True))
    return [anchors, labels, widen(best).sigmoid()]


def _at_least_two_columns(_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """On one column, oneDNN's bfloat16 gradient of a strided kernel reads uninitialised memory.

    The added column is one that the convolution would have padded with anyway.
    """
    (x,) = inputs
    return nn.functional.pad(x, (0, 1)) if x.shape[3] == 1 else x
