"""Any timm model, fed uint8 batches."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from detvis.nn.compiler import is_compiling
from detvis.nn.frozen_norm import folded_at_once
from detvis.nn.precision import computed_in
from detvis.nn.timm_layers import prepare_layers, train_norms_alone
from detvis.nn.timm_models import published
from detvis.stock.classifier import build

# Below this, launches bound a step, and slots exchange all gradients in one piece anyway.
_FEW_WEIGHTS = 5_000_000


@dataclass(frozen=True)
class ClassifierArchitecture:
    """All that it takes to build the network again."""

    num_classes: int
    # timm's name, with the tag of its weights if that is known: the tag gives the preprocessing.
    backbone: str
    norm: Literal["frozen", "group", "batch"]
    image_size: int | list[int]  # A square's side, or height and width.

    def timm_options(self) -> dict[str, Any]:
        fixed = published(self.backbone).fixed_input_size
        return {"num_classes": self.num_classes} | ({"img_size": self.image_size} if fixed else {})


class Classifier(nn.Module):
    model: Any
    mean: Tensor
    std: Tensor

    def __init__(self, architecture: ClassifierArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        group_norm = architecture.norm == "group"
        self.model = build(architecture.backbone, group_norm, **architecture.timm_options())
        prepare_layers(self.model, architecture.norm)
        for name in ("mean", "std"):
            values = torch.tensor(self.model.pretrained_cfg[name])
            self.register_buffer(name, 255 * values, persistent=False)
        self.is_small = sum(weight.numel() for weight in self.parameters()) < _FEW_WEIGHTS
        self.train()

    @property
    def class_head(self) -> tuple[str, ...]:
        """The start of the names of those weights that depend on the classes."""
        layers = self.model.pretrained_cfg["classifier"]
        return tuple(f"model.{name}." for name in ([layers] if type(layers) is str else layers))

    def freeze_all_but_the_head(self) -> None:
        for name, weight in self.named_parameters():
            weight.requires_grad_(name.startswith(self.class_head))

    def train(self, mode: bool = True) -> "Classifier":
        train_norms_alone(self, mode, self.architecture.norm)
        return self

    def forward(self, images: Tensor) -> Tensor:
        """uint8 [N, H, W, 3] -> logits [N, K]."""
        x = ((images - self.mean) / self.std).permute(0, 3, 1, 2)
        at_once = self.is_small and x.is_cuda and not is_compiling()
        with folded_at_once(self.model, computed_in(x)) if at_once else nullcontext():
            logits: Tensor = self.model(x)
        return logits
