"""The backbones in DETR's and DINOv2's files on the hub, under the names that timm gives them."""

import torch

from detvis.nn.weights import Weights, without_prefix

_DINOV2_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention.query": "attn.qkv",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def as_backbone(weights: Weights) -> Weights:
    """Any other layout stays as it is."""
    if "embeddings.mask_token" in weights:
        return _of_dinov2(weights)
    return without_prefix("model.backbone.conv_encoder.model.", weights) or weights


def _of_dinov2(weights: Weights) -> Weights:
    renamed = {}
    for name, value in weights.items():
        if ".query." in name:
            parts = ("query", "key", "value")
            value = torch.cat([weights[name.replace("query", part)] for part in parts])
        elif ".attention.attention." in name or name.endswith("mask_token"):
            continue
        for theirs, ours in _DINOV2_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = value
    return renamed
