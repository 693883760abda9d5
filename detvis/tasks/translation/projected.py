"""CycleGAN on the features of a frozen, pretrained backbone, after Sauer et al. (2021).

Generators and discriminators read the same maps. So one pass over a translation serves both its
discriminator and its way back, and only small heads train.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detvis.errors import UserError, first_line
from detvis.nn.weights import load_into, read_pretrained
from detvis.stock.generator import STRIDES, Backbone, Decoder, activated
from detvis.tasks.translation.loss import Translations

# The uniform numbers that choose a view of an image.
VIEW_DRAWS = 6
_LEAST_VIEW, _MOST_JITTER = 0.6, 0.2
_HEAD_WIDTH = 64
# How many pixels of each map there are along a cell, which is one pixel of the coarsest.
_PER_CELL = [STRIDES[-1] // stride for stride in STRIDES]


class FrozenBackbone(Backbone):
    def __init__(self, name: str) -> None:
        from detvis.nn.timm_layers import prepare_layers  # timm is slow to import.

        try:
            super().__init__(name)
            with torch.no_grad():
                maps = self.eval()(torch.zeros(1, 3, STRIDES[-1], 2 * STRIDES[-1]))
            if [found.shape[2] for found in maps] != _PER_CELL:
                raise RuntimeError("its maps have other sizes")
        except (RuntimeError, AssertionError, LookupError, TypeError, ValueError) as error:
            raise UserError(
                f"hyperparameters.backbone: timm's {name} does not give feature maps of strides 4 "
                f"to 32 ({first_line(error)}). Take a convolutional network."
            ) from None
        prepare_layers(self.model, "frozen")
        self.name = name
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "FrozenBackbone":
        return super().train(False)

    def load_pretrained(self, origin: str, cache: str | None) -> None:
        from detvis.nn.timm_models import feature_weights

        load_into(
            self,
            feature_weights(Backbone, self.name, read_pretrained(origin, cache), origin),
            origin,
        )


class ProjectedGenerators(nn.Module):
    """The backbone is in here, so that a checkpoint holds it."""

    def __init__(self, backbone: str, channels: int, filters: int) -> None:
        super().__init__()
        self.backbone = FrozenBackbone(backbone)
        self.G_AB = Decoder(channels, self.backbone.widths, filters)
        self.G_BA = Decoder(channels, self.backbone.widths, filters)

    def forward(self, real_A: Tensor, real_B: Tensor, view_draws: Tensor) -> Translations:
        real, draws = torch.cat([real_A, real_B]), torch.cat(view_draws.unbind(1))
        real_view = viewed(real, draws)
        halves = [found.chunk(2) for found in self.backbone(torch.cat([real, real_view]))]
        maps, real_maps = map(list, zip(*halves, strict=True))
        fake = _each_half([self.G_AB, self.G_BA], real, maps)
        fake_view = viewed(fake.clamp(-1, 1), draws)
        fake_maps = self.backbone(fake_view)
        cycled = _each_half([self.G_BA, self.G_AB], fake_view, fake_maps)
        fake_B, fake_A = packed(fake_maps).chunk(2)
        errors = (cycled - real_view).chunk(2), (fake - real).chunk(2)
        return Translations(packed(real_maps).chunk(2), (fake_A, fake_B), *errors)

    def translate(self, images: Tensor, way: str) -> Tensor:
        made: Tensor = self.get_submodule(f"G_{way}")(images, self.backbone(images))
        return made.clamp(-1, 1)

    def seen(self, images: Tensor) -> Tensor:
        return packed(self.backbone(images))


class ProjectedDiscriminator(nn.Module):
    """A head scores the patches of each map. Without the finest, training diverges."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = widths
        self.heads = nn.ModuleList(
            nn.Sequential(
                activated(width, _HEAD_WIDTH, *((3, 2) if stride == 4 else (1, 1))),
                activated(_HEAD_WIDTH, _HEAD_WIDTH, 3, 2 if stride <= 8 else 1),
                nn.Conv2d(_HEAD_WIDTH, 1, 1),
            )
            for width, stride in zip(widths, STRIDES, strict=True)
        )

    def forward(self, features: Tensor) -> Tensor:
        """[N, heads, H / 16, W / 16]. The coarsest head's scores repeat, so all weigh the same."""
        maps = unpacked(features, self.widths)
        *finer, coarsest = (head(found) for head, found in zip(self.heads, maps, strict=True))
        return torch.cat([*finer, F.interpolate(coarsest, scale_factor=2.0)], 1)


def viewed(images: Tensor, draws: Tensor) -> Tensor:
    """Differentiable augmentation (Zhao et al., 2020): zoom, shift, flip, contrast, brightness."""
    share, across, down, flip, contrast, brightness = draws.to(images.dtype)[
        ..., None, None
    ].unbind(1)
    side = _LEAST_VIEW + (1 - _LEAST_VIEW) * share
    # Pixel centres, from -1 to 1. `affine_grid` would round them under autocast.
    y, x = ((2 * torch.arange(n, device=images.device) + 1 - n) / n for n in images.shape[2:])
    x = x * torch.where(flip < 0.5, -side, side) + (1 - side) * (2 * across - 1)
    y = y[:, None] * side + (1 - side) * (2 * down - 1)
    grid = torch.stack(torch.broadcast_tensors(x, y), 3)
    view = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    gain, shift = (_MOST_JITTER * (2 * draw[:, None] - 1) for draw in (contrast, brightness))
    return (view * (1 + gain) + shift).contiguous(memory_format=torch.channels_last)


def packed(maps: Sequence[Tensor]) -> Tensor:
    """All maps in one tensor, which a replay pool can hold as it holds images."""
    count, _, rows, columns = maps[-1].shape
    return torch.cat([x.permute(0, 2, 3, 1).reshape(count, rows, columns, -1) for x in maps], 3)


def unpacked(features: Tensor, widths: Sequence[int]) -> list[Tensor]:
    count, rows, columns, _ = features.shape
    levels = list(zip(widths, _PER_CELL, strict=True))
    parts = torch.split(features, [width * n * n for width, n in levels], 3)
    return [
        part.reshape(count, rows * n, columns * n, width).permute(0, 3, 1, 2)
        for part, (width, n) in zip(parts, levels, strict=True)
    ]


def _each_half(decoders: list[Any], images: Tensor, maps: list[Tensor]) -> Tensor:
    halves = zip(decoders, *(tensor.chunk(2) for tensor in (images, *maps)), strict=True)
    return torch.cat([decoder(half, own) for decoder, half, *own in halves])
