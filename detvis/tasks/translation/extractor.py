"""The pretrained network whose features KID and FID compare."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detvis.errors import UserError
from detvis.nn.frozen_norm import fold_frozen_norms, hold_constants
from detvis.nn.weights import read_pretrained

DEFAULT_EXTRACTOR = "timm/inception_v3.tv_in1k"
_INCEPTION = "inception_v3"
# The weights of published FID scores have 1,008 classes, and their file is named for its SHA-256.
_STANDARD_CLASSES = 1008
_STANDARD_HASH = "6726825d"
_IMAGES_AT_ONCE = 8


class Extractor:
    """`name` is a timm model on the hub, or a file: Inception v3 unless named for another model."""

    def __init__(self, name: str, downloaded_path: str | None, device: torch.device) -> None:
        import timm  # It is slow to import, and most of CycleGAN can do without.

        advice = (
            f"Set the extractor to a timm model's hub name, such as {DEFAULT_EXTRACTOR}, "
            "or to a file of Inception v3's weights."
        )
        weights, file = read_pretrained(name, downloaded_path, advice), Path(name).expanduser()
        names = (file.name, file.name.partition(".")[0], _INCEPTION)
        known = {*timm.list_pretrained(), *timm.list_models()}
        with torch.device("meta"):  # Random first weights would only cost time.
            model: Any = timm.create_model(
                next(candidate for candidate in names if candidate in known), num_classes=0
            )
        if not model.state_dict().keys() <= weights.keys() | _step_counters(model):
            raise UserError(
                f"The weights {name} are not those of a network that timm has. {advice}"
            )
        model.load_state_dict(weights, strict=False, assign=True)
        settings: dict[str, Any] = dict(model.pretrained_cfg)
        if len(weights.get("fc.bias", ())) == _STANDARD_CLASSES:
            _pool_as_tensorflow(model)
            settings |= {"mean": [0.5] * 3, "std": [0.5] * 3}
        if isinstance(model, timm.models.InceptionV3):
            fold_frozen_norms(model, (nn.BatchNorm2d,))
        self.model = model.eval().requires_grad_(False)
        self.model.to(device, torch.float32, memory_format=torch.channels_last)
        hold_constants(self.model)
        self.size = settings["input_size"][1:]
        self.mean, self.std = (
            255 * torch.tensor(settings[key], device=device)[:, None, None]
            for key in ("mean", "std")
        )
        self.name = name
        digest = hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""
        self.is_standard = digest.startswith(_STANDARD_HASH)

    def __call__(self, images: Tensor) -> Tensor:
        """uint8 [N, H, W, C] -> float32 [N, D]."""
        parts = images.split(_IMAGES_AT_ONCE) if images.is_cpu else [images]
        return torch.cat([self._features(part) for part in parts])

    def _features(self, images: Tensor) -> Tensor:
        pixels = F.interpolate(images.permute(0, 3, 1, 2).float(), self.size, mode="bilinear")
        features: Tensor = self.model((pixels - self.mean) / self.std)
        return features

    def caption(self) -> str:
        if self.is_standard:
            return f"features by {self.name}: the standard Inception weights of published FID"
        return f"features by {self.name}: kid and fid are not comparable with published scores"


def _step_counters(model: nn.Module) -> set[str]:
    return {name for name in model.state_dict() if name.endswith("num_batches_tracked")}


def _pool_as_tensorflow(inception: nn.Module) -> None:
    """The 2015 graph leaves padding out of its averages, and takes a maximum in its last block."""
    for name, block in inception.named_children():
        if hasattr(block, "branch_pool"):
            average = partial(F.avg_pool2d, count_include_pad=False)
            pooling = _Pooling(F.max_pool2d if name == "Mixed_7c" else average)
            block.register_forward_pre_hook(pooling.keep_input)
            block.get_submodule("branch_pool").register_forward_pre_hook(pooling.pool_input)


class _Pooling:
    """Hooks that give a block's pooling branch its input, pooled in another way."""

    def __init__(self, pool: Callable[..., Tensor]) -> None:
        self.pool = pool
        self.inputs: list[Tensor] = []

    def keep_input(self, _block: nn.Module, given: tuple[Tensor]) -> None:
        self.inputs.append(given[0])

    def pool_input(self, *_: object) -> Tensor:
        return self.pool(self.inputs.pop(), 3, 1, 1)
