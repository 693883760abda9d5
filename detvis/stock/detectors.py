"""RetinaNet and Faster R-CNN from torchvision alone, and timm for a backbone of timm's.

They take a list of RGB images [3, H, W] in 0 to 1.
"""

import math
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, RetinaNet, faster_rcnn, retinanet, rpn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.transform import GeneralizedRCNNTransform, resize_boxes
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

GROUP_NORM = partial(nn.GroupNorm, 32)
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
STRIDES = (4, 8, 16, 32)
MOST_VOTERS, _VOTING_IOU = 3000, 0.6


def build(
    name: str,
    min_size: int,
    max_size: int,
    upscale: bool,
    mean: Any,
    std: Any,
    box_voting: bool,
    **arguments: Any,
) -> nn.Module:
    model = (_retinanet if name == "retinanet" else _faster_rcnn)(**arguments)
    model.transform = Transform(min_size, max_size, mean, std)
    model.transform.most_scale = math.inf if upscale else 1.0
    if box_voting:  # The transform then gets every candidate, and does the NMS.
        head = getattr(model, "roi_heads", model)
        model.transform.nms = head.nms_thresh, head.detections_per_img
        head.nms_thresh, head.detections_per_img = 1.0, 2**30
    evaluating: nn.Module = model.eval()
    return evaluating


class Transform(GeneralizedRCNNTransform):  # type: ignore[misc]
    """torchvision's, with a limit on enlarging, and box voting."""

    most_scale: float
    resize_enabled: Any = 1.0  # 0 for a tile, which is at its input size already
    nms: tuple[float, int] | None = None  # its overlap, and the most boxes that it keeps

    def postprocess(self, result: list[dict[str, Tensor]], *sizes: Any) -> Any:
        if self.nms:
            result = [_kept_and_voted(found, *self.nms) for found in result]
        return super().postprocess(result, *sizes)

    def resize(self, image: Tensor, target: Any = None) -> Any:
        """Sizes are tensors, so that ONNX can follow them."""
        sides = torch._shape_as_tensor(image)[1:].double()
        wanted = torch.tensor([self.min_size[-1], self.max_size], dtype=torch.float64)
        scale = (wanted / torch.stack([sides.min(), sides.max()])).min().clamp(max=self.most_scale)
        scale = torch.where(torch.as_tensor(self.resize_enabled) > 0, scale, torch.ones_like(scale))
        size: Any = (sides * scale).long().clamp(min=1).unbind()
        resized = nn.functional.interpolate(image[None], size, mode="bilinear")[0]
        if target is not None:
            target["boxes"] = resize_boxes(target["boxes"], image.shape[1:], resized.shape[1:])
        return resized, target


def _kept_and_voted(found: dict[str, Tensor], iou: float, most: int) -> dict[str, Tensor]:
    """`found` is best first."""
    columns = found["boxes"], found["scores"], found["labels"]
    kept = torchvision.ops.batched_nms(*columns, iou)[:most]
    boxes, scores, labels = (column[kept] for column in columns)
    boxes = voted(boxes, labels, *(column[:MOST_VOTERS] for column in columns))
    return {"boxes": boxes, "scores": scores, "labels": labels}


def voted(boxes: Tensor, labels: Tensor, voters: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
    """Each box [..., K, 4] becomes a mean of the `voters` [..., V, 4] of its class that overlap it.

    After Gidaris and Komodakis (2015). The cube of the score keeps poor boxes from pulling.
    """
    own = boxes.unsqueeze(-2).unbind(-1)
    # A CPU has vector kernels for contiguous floats, so the masks are floats too. They are made by
    # arithmetic, as `gt_` and `eq_` give other results in an ONNX export.
    other = [column.contiguous() for column in voters.unsqueeze(-3).unbind(-1)]
    is_near = overlap_of(own, other).sub_(_VOTING_IOU).sign_().clamp_(min=0)
    apart = labels.unsqueeze(-1).float() - classes.unsqueeze(-2).float()
    is_same_class = (1 - apart.abs_()).clamp_(min=0)
    weights = is_near.mul_(is_same_class).mul_(scores.unsqueeze(-2) ** 3)
    # No matrix product: 16 bits or TF32 would round the coordinates.
    moves = torch.stack([(other[n] - own[n]).mul_(weights).sum(-1) for n in range(4)], -1)
    return boxes + moves / weights.sum(-1, keepdim=True).clamp(min=1e-12)


def overlap_of(boxes: Any, other: Any) -> Tensor:
    """Of boxes whose first axis is x1, y1, x2, y2. The other axes broadcast."""
    width = torch.min(boxes[2], other[2]).sub_(torch.max(boxes[0], other[0])).clamp_(min=0)
    height = torch.min(boxes[3], other[3]).sub_(torch.max(boxes[1], other[1])).clamp_(min=0)
    overlap: Tensor = width.mul_(height)
    areas = (boxes[2] - boxes[0]) * (boxes[3] - boxes[1]) + (other[2] - other[0]) * (
        other[3] - other[1]
    )
    return overlap.div_(areas.sub_(overlap).clamp_(min=1e-12))


class TimmBody(nn.Module):
    """A timm model's maps at `STRIDES`. Each pixel is standardised, as scales differ widely."""

    model: Any
    first_stage = 1

    def __init__(self, name: str, norm: str, **options: Any) -> None:
        import timm

        super().__init__()
        self.norm, self.is_vit = norm, name.startswith(("vit_", "deit_", "deit3_"))
        if self.is_vit:
            self.model = timm.create_model(name, dynamic_img_size=True, **options)
            self.model.reset_classifier(0)
            self.widths = [self.model.embed_dim] * len(STRIDES)
        else:
            options |= {"strict_img_size": False} if name.startswith("swin") else {}
            self.model = timm.create_model(name, features_only=True, **options)
            last_at = {stride: n for n, stride in enumerate(self.model.feature_info.reduction())}
            self.taps = [last_at[stride] for stride in STRIDES]
            self.widths = [self.model.feature_info.channels()[tap] for tap in self.taps]
        for path, layer in list(self.model.named_modules()) if norm == "group" else ():
            if isinstance(layer, nn.BatchNorm2d):
                width, (parent, _, child) = layer.num_features, path.rpartition(".")
                group = timm.layers.GroupNormAct(width, math.gcd(width, 8), apply_act=False)
                group.act = getattr(layer, "act", group.act)
                self.model.get_submodule(parent).add_module(child, group)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = (self._of_vit if self.is_vit else self._of_stages)(images)
        return {str(level): found for level, found in enumerate(maps)}

    def _of_stages(self, images: Tensor) -> list[Tensor]:
        maps = self.model(images)
        is_nhwc = getattr(self.model, "output_fmt", None) == "NHWC"
        taken = [maps[tap] for tap in self.taps[self.first_stage - 1 :]]
        return [_standardised(x if is_nhwc else x.permute(0, 2, 3, 1)) for x in taken]

    def _of_vit(self, images: Tensor) -> list[Tensor]:
        """A patch stands for 16 pixels. Each quarter of the blocks gives one map, resized."""
        vit, embed, resized = self.model, self.model.patch_embed, nn.functional.interpolate
        grid = [images.shape[2] // 16, images.shape[3] // 16]
        size = [count * side for count, side in zip(grid, embed.patch_size, strict=True)]
        x = embed(resized(images, size, mode="bilinear"))
        # timm's own resizing of the position embedding cannot be put in ONNX.
        own = 0 if vit.no_embed_class else vit.num_prefix_tokens
        places = vit.pos_embed[:, own:].reshape(1, *embed.grid_size, -1).permute(0, 3, 1, 2)
        x = x + resized(places, grid, mode="bicubic").permute(0, 2, 3, 1)
        tokens = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
        prefix = torch.cat([vit.pos_embed[:, :0], *tokens], 1)
        prefix = prefix + vit.pos_embed[:, :own] if own else prefix
        x = vit.norm_pre(torch.cat([prefix.expand(x.shape[0], -1, -1), x.flatten(1, 2)], 1))
        maps, depth = [], len(vit.blocks)
        for stage, stride in enumerate(STRIDES):
            x = vit.blocks[stage * depth // 4 : (stage + 1) * depth // 4](x)
            if stage + 1 >= self.first_stage:
                found = _standardised(x[:, vit.num_prefix_tokens :].reshape(-1, *grid, x.shape[2]))
                size = [images.shape[2] // stride, images.shape[3] // stride]
                maps.append(resized(found, size, mode="bilinear"))
        return maps


def _standardised(x: Tensor) -> Tensor:
    """[N, H, W, C] -> [N, C, H, W]."""
    return nn.functional.layer_norm(x, [int(x.shape[3])]).permute(0, 3, 1, 2)


def body_of(name: str, norm: str, norm_layer: Any) -> Any:
    """`name` may end in the tag of timm's weights."""
    if (model := name.partition(".")[0]) in RESNETS:
        return torchvision.models.get_model(model, norm_layer=norm_layer, num_classes=1)
    return TimmBody(name, norm)


def widths_of(body: Any) -> list[int]:
    """At `STRIDES`."""
    is_timm = isinstance(body, TimmBody)
    return body.widths if is_timm else [body.fc.in_features >> shift for shift in (3, 2, 1, 0)]


def with_pyramid(body: Any, first_stage: int, channels: int, **options: Any) -> Any:
    """Levels for the stages from `first_stage` to 4, and more on top. Stage 1 has stride 4."""
    widths = widths_of(body)[first_stage - 1 :]
    if isinstance(body, TimmBody):
        backbone = BackboneWithFPN(nn.Module(), {}, widths, channels, **options)
        backbone.body, body.first_stage = body, first_stage
        return backbone
    layers = {f"layer{stage}": str(stage - first_stage) for stage in range(first_stage, 5)}
    return BackboneWithFPN(body, layers, widths, channels, **options)


def _retinanet(
    num_classes: int,
    backbone: str,
    norm: str,
    head_channels: int,
    head_convs: int,
    anchor_size: int,
    anchors_per_cell: int,
    max_detections: int,
) -> Any:
    body = body_of(backbone, norm, _norm_layer(norm))
    top = LastLevelP6P7(widths_of(body)[-1], head_channels)
    top.use_P5 = False
    head = retinanet.RetinaNetHead(head_channels, anchors_per_cell, num_classes, GROUP_NORM)
    del head.classification_head.conv[head_convs:], head.regression_head.conv[head_convs:]
    head.regression_head._loss_type = "giou"
    shapes: Any = [[1], [1.0]] if anchors_per_cell == 1 else [[1, 2 ** (1 / 3), 2 ** (2 / 3)]]
    return RetinaNet(
        with_pyramid(body, 2, head_channels, extra_blocks=top),
        num_classes,
        anchor_generator=_anchors(anchor_size, *shapes),
        head=head,
        topk_candidates=max(1000, 3 * max_detections),
        detections_per_img=max(300, max_detections),
    )


def _faster_rcnn(
    num_classes: int,
    version: str,
    backbone: str,
    norm: str,
    head_channels: int,
    anchor_size: int,
    proposals: int,
    regions_per_image: int,
    max_detections: int,
) -> Any:
    """Its label 0 is the background."""
    v2, hidden = version == "v2", 4 * head_channels
    layer = _norm_layer(norm) if v2 else None
    box_head = (
        faster_rcnn.FastRCNNConvFCHead((head_channels, 7, 7), [head_channels] * 4, [hidden], layer)
        if v2
        else faster_rcnn.TwoMLPHead(head_channels * 7 * 7, hidden)
    )
    in_testing = max(proposals // 2, 2 * max_detections)
    return FasterRCNN(
        with_pyramid(
            body_of(backbone, norm, _norm_layer(norm)), 1, head_channels, norm_layer=layer
        ),
        rpn_anchor_generator=_anchors(anchor_size, [1]),
        rpn_head=rpn.RPNHead(head_channels, 3, conv_depth=2 if v2 else 1),
        rpn_pre_nms_top_n_train=proposals,
        rpn_post_nms_top_n_train=proposals,
        rpn_pre_nms_top_n_test=in_testing,
        rpn_post_nms_top_n_test=in_testing,
        box_head=box_head,
        box_predictor=faster_rcnn.FastRCNNPredictor(hidden, 1 + num_classes),
        box_batch_size_per_image=regions_per_image,
        box_detections_per_img=max(100, max_detections),
    )


def _norm_layer(norm: str) -> Any:
    return GROUP_NORM if norm == "group" else nn.BatchNorm2d


def _anchors(smallest: int, steps: list[float], ratios: Any = (0.5, 1.0, 2.0)) -> Any:
    sizes = [[int(smallest * 2**level * step) for step in steps] for level in range(5)]
    return AnchorGenerator(sizes, [ratios] * 5)
