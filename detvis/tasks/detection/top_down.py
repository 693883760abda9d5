"""torchvision's feature pyramid, without an upsampled copy of each level.

The gradient of PyTorch's nearest upsampling takes float32 atomics on a GPU. Here it is a plain sum.
"""

import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import FeaturePyramidNetwork


class TopDown(FeaturePyramidNetwork):  # type: ignore[misc]
    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        stages, merged = list(x.values()), None
        levels: list[Tensor] = []
        for level in reversed(range(len(stages))):
            lateral = self.inner_blocks[level](stages[level])
            merged = lateral if merged is None else _plus_upsampled(lateral, merged)
            levels.insert(0, self.layer_blocks[level](merged))
        levels, names = self.extra_blocks(levels, stages, list(x))
        return dict(zip(names, levels, strict=True))


def _plus_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    count, channels, height, width = coarse.shape
    if fine.shape[2:] != (2 * height, 2 * width):  # Never on a canvas.
        return fine + F.interpolate(coarse, fine.shape[2:])
    squares = fine.permute(0, 2, 3, 1).reshape(count, height, 2, width, 2, channels)
    total = squares + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
    return total.reshape(count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
