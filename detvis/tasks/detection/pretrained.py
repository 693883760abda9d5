"""Published weights of a backbone, or of one of torchvision's detectors."""

import re
from functools import partial

from detvis.errors import UserError
from detvis.nn.hub_layouts import as_backbone
from detvis.nn.weights import Weights, load_into, read_pretrained, under
from detvis.stock.detectors import TimmBody
from detvis.tasks.detection.detector import Detector

# torchvision's Faster R-CNN v1 weights are older than the names that its modules have now.
_OLD_NAMES = {
    "rpn.head.conv.": "rpn.head.conv.0.0.",
    **{
        f"backbone.fpn.{kind}_blocks.{level}.": f"backbone.fpn.{kind}_blocks.{level}.0."
        for kind in ("inner", "layer")
        for level in range(4)
    },
}
# By the number of convolutions in the third stage.
_RESNETS = {4: "resnet18", 12: "resnet34", 18: "resnet50", 69: "resnet101", 108: "resnet152"}


def load_pretrained(network: Detector, origin: str, new_head: Weights, cache: str | None) -> None:
    weights, ours = as_backbone(read_pretrained(origin, cache)), network.architecture.backbone
    if isinstance(network.backbone.body, TimmBody):
        load_into(network.backbone.body, _through_timm(weights, network, origin), origin)
        return
    ours = ours.partition(".")[0]
    count = sum(bool(re.search(r"layer3\.\d+\.conv\d\.weight$", name)) for name in weights)
    if (theirs := _RESNETS.get(count, ours)) != ours:
        raise UserError(
            f"The weights {origin} are for {theirs}, and hyperparameters.backbone is {ours}. "
            f"Set it to {theirs}."
        )
    if under("backbone.body.", weights):
        renamed = {_present_name(name): value for name, value in weights.items()}
        load_into(network, renamed | new_head, origin)
    else:
        body = {name: value for name, value in weights.items() if not name.startswith("fc.")}
        load_into(network.backbone.body, body, origin)


def _through_timm(weights: Weights, network: Detector, origin: str) -> Weights:
    from detvis.nn.timm_models import feature_weights  # timm is slow to import.

    body = partial(TimmBody, norm="batch")
    return feature_weights(body, network.architecture.backbone, weights, origin)


def _present_name(name: str) -> str:
    layer, dot, kind = name.rpartition(".")
    return _OLD_NAMES.get(layer + dot, layer + dot) + kind
