"""Faster R-CNN v1 and v2 from torchvision's parts and with its weight names."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.rpn import RPNHead

from detvis.nn.frozen_norm import fold_frozen_norms
from detvis.nn.precision import widen
from detvis.nn.warm_start import HeadLayout
from detvis.settings import FasterRCNNHyperparameters
from detvis.tasks.detection.anchors import (
    IGNORED,
    AnchorGrid,
    AnchorLayout,
    Matching,
    anchor_grid,
    apply_deltas,
    assign,
    pick,
)
from detvis.tasks.detection.backbones import NORM_LAYERS, resnet
from detvis.tasks.detection.detector import (
    Detector,
    DetectorArchitecture,
    by_anchor,
    with_pyramid,
)
from detvis.tasks.detection.pooling import POOLED_SIDE, Pyramid
from detvis.tasks.detection.postprocess import MIN_SCORE, class_nms, record_cutoff, top_scores
from detvis.tasks.detection.proposals import Proposals, Sampled, propose, random_keys, sample_boxes

LAYOUT = AnchorLayout(finest_stride=4, size_steps=(1,))
ANCHOR_MATCHING = Matching(foreground=0.7, background=0.3)
REGION_MATCHING = Matching(foreground=0.5, background=0.5, low_quality_matches=0)
ANCHORS_PER_IMAGE = 256
MAX_DETECTIONS = 100
_MIN_DETECTED_SIDE = 1e-2
# The anchors of one object take many proposals. With fewer for each, other objects get none.
# The first bound is lenient, so that an ordinary image keeps torchvision's single pass.
_PROPOSALS_PER_OBJECT, _PROPOSALS_PER_OBJECT_IF_CROWDED = 20, 64


@dataclass(frozen=True)
class FasterRCNNArchitecture(DetectorArchitecture):
    """The defaults are torchvision's v1."""

    version: Literal["v1", "v2"] = "v1"
    proposals: int = 2000
    regions_per_image: int = 512


class StageOutput(NamedTuple):
    """One stage's output for the S boxes that were sampled for it."""

    sampled: Sampled
    logits: Tensor  # [N, S] for anchors; [N, S, 1 + K] for regions, background first
    deltas: Tensor  # [N, S, 4] for anchors; [N, S, 1 + K, 4] for regions


class FasterRCNN(Detector):
    name = "faster_rcnn"
    class_head = "roi_heads.box_predictor."
    not_orthogonal = (*Detector.not_orthogonal, class_head)
    head_layout = HeadLayout(background=1)
    Architecture, Hyperparameters = FasterRCNNArchitecture, FasterRCNNHyperparameters
    # The second stage's deltas are the first stage's times these.
    region_scales: Tensor

    def __init__(self, architecture: FasterRCNNArchitecture) -> None:
        super().__init__(architecture)
        channels, v2 = architecture.head_channels, architecture.version == "v2"
        norm, hidden = NORM_LAYERS[architecture.norm] if v2 else None, 4 * channels
        body = resnet(architecture.backbone, architecture.norm)
        self.backbone = with_pyramid(body, 1, channels, norm_layer=norm)
        self.rpn = nn.ModuleDict({"head": RPNHead(channels, LAYOUT.per_cell, 2 if v2 else 1)})
        pooled = (channels, POOLED_SIDE, POOLED_SIDE)
        box_head = (
            FastRCNNConvFCHead(pooled, [channels] * 4, [hidden], norm)
            if v2
            else TwoMLPHead(channels * POOLED_SIDE**2, hidden)
        )
        predictor = FastRCNNPredictor(hidden, 1 + architecture.num_classes)
        self.roi_heads = nn.ModuleDict({"box_head": box_head, "box_predictor": predictor})
        self.register_buffer("region_scales", torch.tensor([10.0, 10, 5, 5]), persistent=False)
        for part in (self.backbone.fpn, self.roi_heads):
            fold_frozen_norms(part)

    @classmethod
    def anchor_layout(cls, design: Any) -> AnchorLayout:
        return LAYOUT

    def torchvision_function(self) -> str:
        return "fasterrcnn_resnet50_fpn" + ("_v2" if self.architecture.version == "v2" else "")

    def forward(
        self, images: Tensor, sizes: Tensor, boxes: Tensor, labels: Tensor, seeds: Tensor
    ) -> tuple[StageOutput, StageOutput]:
        """A training pass, on anchors and on regions. `seeds` [N] decide which are sampled."""
        pyramid, grid = Pyramid(self.pyramid(images, sizes)), self.anchors(images)
        anchors = sample_anchors(grid, boxes, seeds)
        proposals = self.propose(pyramid, grid, sizes, self.architecture.proposals)
        regions = sample_regions(
            proposals, boxes, labels, seeds, self.architecture.regions_per_image
        )
        regions = regions._replace(deltas=regions.deltas * self.region_scales)
        return (
            StageOutput(anchors, *self.score_anchors(pyramid, anchors.indices)),
            StageOutput(regions, *self.score_regions(pyramid, regions.boxes)),
        )

    def anchors(self, images: Tensor) -> AnchorGrid:
        height, width = images.shape[1:3]
        return anchor_grid(height, width, LAYOUT, self.architecture.anchor_size, images.device)

    def propose(self, pyramid: Pyramid, grid: AnchorGrid, sizes: Tensor, most: int) -> Proposals:
        with torch.no_grad():
            logits, deltas = self.rpn["head"](pyramid.levels)
        torch.clear_autocast_cache()  # It holds the head's weights, cast with no gradient.
        objectness = widen(by_anchor(logits, 1))[..., 0]
        return propose(objectness, widen(by_anchor(deltas, 4)), grid, sizes, most)

    def score_anchors(self, pyramid: Pyramid, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The proposal head again, on just the cells that the loss reads.

        Its backward pass over whole maps would spend nearly all its time on zeros.
        """
        head: RPNHead = self.rpn["head"]
        x, inside = pyramid.around(indices // LAYOUT.per_cell, reach=len(head.conv))
        for convolution, activation in head.conv:
            x = activation(_convolve_squares(x * inside, convolution))
            inside = inside[..., 1:-1, 1:-1]
        shape = (*indices.shape, LAYOUT.per_cell, -1)
        logits, deltas = head.cls_logits(x).view(shape), head.bbox_pred(x).view(shape)
        own = (indices % LAYOUT.per_cell)[..., None, None]
        return logits.take_along_dim(own, 2)[..., 0, 0], deltas.take_along_dim(own, 2)[:, :, 0]

    def score_regions(self, pyramid: Pyramid, boxes: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.roi_heads["box_head"](pyramid.under(boxes))
        logits, deltas = self.roi_heads["box_predictor"](hidden)
        return logits.view(*boxes.shape[:2], -1), deltas.view(*boxes.shape[:2], -1, 4)

    def detect(self, images: Tensor, sizes: Tensor, at_least: int = 0) -> Tensor:
        pyramid, grid = Pyramid(self.pyramid(images, sizes)), self.anchors(images)
        proposal_count = max(self.architecture.proposals // 2, 2 * at_least)
        proposals = self.propose(pyramid, grid, sizes, proposal_count)
        logits, deltas = self.score_regions(pyramid, proposals.boxes)
        scores = widen(logits).softmax(2)[..., 1:] * proposals.real[..., None]
        # A region's scores add up to 1, so only so many can pass.
        most, classes = scores.shape[1] * int(1 / MIN_SCORE), scores.shape[2]
        scores, indices = top_scores(scores.flatten(1), most)
        regions, labels = indices // classes, indices % classes
        moves = widen(pick(deltas.flatten(1, 2), indices + regions + 1)) / self.region_scales
        boxes = apply_deltas(pick(proposals.boxes, regions), moves)
        most, votes = max(MAX_DETECTIONS, at_least), self.architecture.box_voting
        rows = class_nms(boxes, scores, labels, sizes, most, _MIN_DETECTED_SIDE, votes)
        if proposal_count < len(grid.boxes):
            is_crowded = at_least > MAX_DETECTIONS
            per_object = _PROPOSALS_PER_OBJECT_IF_CROWDED if is_crowded else _PROPOSALS_PER_OBJECT
            record_cutoff(rows[:, min(proposal_count // per_object, most - 1), 4])
        return rows

    def extra_bytes(self, pixels: int) -> int:
        design = self.architecture
        maps = (10 if design.version == "v2" else 2) * design.head_channels * POOLED_SIDE**2
        # Each class has a score and four deltas, and as many gradients.
        return int(4 * design.regions_per_image * (maps + 10 * design.num_classes))

    def regions(self) -> list[nn.Module]:
        return [*super().regions(), self.rpn["head"]]


def _convolve_squares(x: Tensor, convolution: Any) -> Tensor:
    """3x3 with no padding, as a matrix product: convolution kernels are slow on tiny maps."""
    windows = x.unfold(2, 3, 1).unfold(3, 3, 1).permute(0, 2, 3, 4, 5, 1).flatten(3)
    kernel = convolution.weight.permute(0, 2, 3, 1).flatten(1)
    return F.linear(windows, kernel, convolution.bias).permute(0, 3, 1, 2)


def sample_anchors(grid: AnchorGrid, boxes: Tensor, seeds: Tensor) -> Sampled:
    any_class = torch.zeros_like(boxes[..., 0], dtype=torch.int64)
    targets = assign(grid.boxes, boxes, any_class, ANCHOR_MATCHING)
    keys = random_keys(seeds, torch.arange(len(grid.boxes), device=seeds.device))
    return sample_boxes(
        grid.boxes.expand(len(boxes), -1, -1), targets, keys, ANCHORS_PER_IMAGE, 0.5
    )


def sample_regions(
    proposals: Proposals, boxes: Tensor, labels: Tensor, seeds: Tensor, count: int
) -> Sampled:
    """From the proposals and the true boxes themselves."""
    candidates = torch.cat([proposals.boxes, boxes], 1)
    real = torch.cat([proposals.real, boxes[..., 2] > boxes[..., 0]], 1)
    targets = assign(candidates, boxes.to(candidates.dtype), labels, REGION_MATCHING)
    targets = targets._replace(labels=targets.labels.where(real, IGNORED))
    true_ones = -1 - torch.arange(boxes.shape[1], device=boxes.device).expand(len(boxes), -1)
    keys = random_keys(~seeds, torch.cat([proposals.anchors, true_ones], 1))
    return sample_boxes(candidates, targets, keys, count, 0.25)
