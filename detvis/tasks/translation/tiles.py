"""A large photo, translated a tile at a time. Images are uint8 [H, W, C].

A pixel does not depend on which tile it falls in, so there is no seam to blend.
"""

from collections.abc import Callable
from copy import deepcopy
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from detvis.tasks.translation.layers import InstanceNorm

Tile = tuple[slice, slice]

_TILE_SIDE = 768
_MOST_WHOLE_PIXELS, _LONGEST_WHOLE_SIDE = 1024 * 1024, 4096
_PATCH_SIDE, _PATCHES_ALONG = 128, 8


def needs_tiles(height: int, width: int) -> bool:
    return height * width > _MOST_WHOLE_PIXELS or max(height, width) > _LONGEST_WHOLE_SIDE


def in_tiles(translate: Callable[[Tile], Tensor], image: Tensor, margin: int = 0) -> Tensor:
    """`translate` is given each tile with a `margin` around it, which is cut off again."""
    result = None
    for corner in product(*(range(0, side, _TILE_SIDE) for side in image.shape[:2])):
        starts = [max(0, at - margin) for at in corner]
        rows, columns = (
            slice(start, at + _TILE_SIDE + margin) for start, at in zip(starts, corner, strict=True)
        )
        made = translate((rows, columns))[corner[0] - starts[0] :, corner[1] - starts[1] :]
        inner = tuple(slice(at, at + _TILE_SIDE) for at in corner)
        if result is None:
            result = torch.empty(image.shape, dtype=made.dtype)
        result[inner] = made[:_TILE_SIDE, :_TILE_SIDE]
    assert result is not None
    return result


def patches_of(image: Tensor) -> Tensor:
    """[N, h, w, C], spread evenly over the image."""
    height, width = (min(_PATCH_SIDE, side) for side in image.shape[:2])
    starts = []
    for side, patch in zip(image.shape, (height, width), strict=False):
        count = min(_PATCHES_ALONG, side // patch)
        starts.append(((np.arange(count) + 0.5) * side / count - patch / 2).astype(int))
    return torch.stack([image[y : y + height, x : x + width] for y, x in product(*starts)])


def with_shared_norms(generator: nn.Module) -> nn.Module:
    """A copy whose instance norms keep the statistics of the first batch that it is given.

    With statistics of its own, each tile would come out in another tint.
    """
    copy = deepcopy(generator)
    for layer in copy.modules():
        if isinstance(layer, InstanceNorm):
            layer.__class__ = _SharedNorm
    return copy


class _SharedNorm(InstanceNorm):
    statistics: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not self.statistics:
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            self.statistics = torch.var_mean(wide, (0, 2, 3), correction=0)
        variance, mean = self.statistics
        return self.finish(nn.functional.batch_norm(x, mean, variance), residual)
