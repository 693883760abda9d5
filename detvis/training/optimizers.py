"""SGD, AdamW or Muon, with weight decay where the published recipes put it."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from detvis.settings import OptimizerHyperparameters
from detvis.training.muon import Muon

_NORMS = nn.GroupNorm | nn.LayerNorm | nn.modules.batchnorm._BatchNorm
_KINDS: dict[str, dict[str, Any]] = {
    "decayed": {},
    "spared": {"weight_decay": 0.0},
    "orthogonal": {"orthogonal": True},
}
_LEAST_MATRIX_SIDE = 32  # Below it are depthwise kernels, and those that read a picture.


def build_optimizer(
    network: nn.Module,
    hparams: OptimizerHyperparameters,
    fused: bool,
    lr_scales: Mapping[str, float] = {},
    not_orthogonal: tuple[str, ...] = (),
) -> torch.optim.Optimizer:
    """Both of the last go by the start of the weights' names.

    `lr_scales` multiplies their learning rate, and Muon leaves `not_orthogonal` to AdamW.
    """
    keys = ["", *(key for key, scale in lr_scales.items() if scale != 1)]
    # Checkpoints hold the groups in this order.
    kinds: dict[Any, list[Tensor]] = {kind: [] for kind in product(keys, _KINDS)}
    for name, weight in network.named_parameters():
        layer = network.get_submodule(name.rpartition(".")[0])
        kind = "spared" if isinstance(layer, _NORMS) and not hparams.decay_norms else "decayed"
        is_matrix = weight.dim() > 1 and min(len(weight), weight[0].numel()) >= _LEAST_MATRIX_SIDE
        if hparams.optimizer == "muon" and is_matrix and not name.startswith(not_orthogonal):
            kind = "orthogonal"
        if weight.requires_grad:
            kinds[next(filter(name.startswith, keys[1:]), ""), kind].append(weight)
    groups: list[dict[str, Any]] = [
        {"params": weights, "weight_decay": hparams.weight_decay}
        | _KINDS[kind]
        | ({"lr_scale": lr_scales[key]} if key else {})
        for (key, kind), weights in kinds.items()
        if weights
    ]
    if hparams.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, hparams.lr, hparams.momentum, fused=fused)
        # Fused SGD would allocate these unfilled, and leave them so if fp16 skips the first step.
        for group in groups if hparams.momentum else ():
            sgd.state.update({w: {"momentum_buffer": torch.zeros_like(w)} for w in group["params"]})
        return sgd
    adam = Muon if hparams.optimizer == "muon" else torch.optim.AdamW
    return adam(groups, hparams.lr, (hparams.momentum, hparams.b2), fused=fused)


def set_lr(optimizers: Sequence[torch.optim.Optimizer], lr: float | Tensor) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1)
