"""The sample grid, for TensorBoard."""

import torch
from torch import Tensor
from torchvision.utils import make_grid

from detvis.tasks.translation.models import to_uint8


def sample_grid(*rows: Tensor) -> Tensor:
    """Equally long batches of images in -1 to 1, a row each, as uint8 [3, H, W]."""
    images = torch.cat([to_uint8(row).cpu() for row in rows]).permute(0, 3, 1, 2)
    grid: Tensor = make_grid(images, nrow=len(rows[0]))
    return grid
