"""A classifier from timm alone. It takes normalised RGB images [N, 3, H, W]."""

import math
from typing import Any

import timm
from timm.layers import GroupNormAct
from torch import nn

_MOST_GROUPS = 8


def build(model_name: str, group_norm: bool, **options: Any) -> nn.Module:
    model: nn.Module = timm.create_model(model_name, **options)
    if group_norm:
        _use_group_norm(model)
    return model.eval()


def _use_group_norm(parent: nn.Module) -> None:
    for name, layer in parent.named_children():
        if isinstance(layer, nn.BatchNorm2d):
            groups = math.gcd(layer.num_features, _MOST_GROUPS)
            norm = GroupNormAct(layer.num_features, groups, apply_act=False)
            norm.act = getattr(layer, "act", norm.act)
            parent.add_module(name, norm)
        else:
            _use_group_norm(layer)
