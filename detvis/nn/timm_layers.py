"""A timm model's layers, as they are trained. Weights and their names stay as they are."""

from typing import Any

import torch
from timm import models
from timm.layers.norm_act import FrozenBatchNormAct2d, freeze_batch_norm_2d
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from detvis.nn.compiler import is_compiling
from detvis.nn.convolutions import Conv2d
from detvis.nn.frozen_norm import fold_frozen_norms

_FOLDABLE = (
    *(models.EfficientNet, models.EfficientNetFeatures, models.ResNet),
    *(models.MobileNetV3, models.MobileNetV3Features),
)


def prepare_layers(model: nn.Module, norm: str) -> None:
    if norm == "frozen":
        freeze_batch_norm_2d(model)
        if isinstance(model, _FOLDABLE):
            fold_frozen_norms(model, (FrozenBatchNorm2d, FrozenBatchNormAct2d))
    for layer in model.modules():
        if type(layer) is nn.ReLU6 and layer.inplace:
            layer.__class__ = _LeanReLU6
        elif type(layer) is nn.Conv2d and layer.groups > 1:
            layer.__class__ = Conv2d


def train_norms_alone(model: nn.Module, mode: bool, norm: str) -> None:
    """Dropout and its kin stay off: their global generator would differ with the slots."""
    for layer in model.modules():
        layer.training = (
            mode and norm == "batch" and isinstance(layer, nn.modules.batchnorm._BatchNorm)
        )
    model.training = mode


class _LeanReLU6(nn.ReLU6):
    def forward(self, input: Tensor) -> Any:
        eager_training = input.requires_grad and not is_compiling()
        return _ReLU6.apply(input) if eager_training else super().forward(input)


class _ReLU6(torch.autograd.Function):
    """PyTorch's keeps a copy of its input. The output says as much, and the next layer keeps it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x.clamp_(0, 6))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.hardtanh_backward(gradient, *ctx.saved_tensors, 0, 6)
