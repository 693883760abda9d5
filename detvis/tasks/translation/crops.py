"""The part of an image that CycleGAN trains and validates on. Images are uint8 [H, W, C]."""

import numpy as np
from torch import Tensor

from detvis.images import resize

# Training images are cropped out of ones that are this much larger.
TRAINING_MARGIN = 1.12
_MOST_WASTE = 32


def crop(
    image: Tensor,
    size: tuple[int, int],
    margin: float = 1,
    place: tuple[float, float] = (0.5, 0.5),
) -> Tensor:
    """Scale an image to cover `size` times `margin`; `place` is from 0 to 1 down and across."""
    wanted = np.array(size)
    scale = max((wanted * margin).astype(int) / image.shape[:2])
    scaled = np.round(scale * np.array(image.shape[:2])).astype(int)
    top, left = (place * (scaled - wanted + 1)).astype(int)
    if scaled.prod() > _MOST_WASTE * wanted.prod():  # A long thin image is cut first.
        y, x = int(top / scale), int(left / scale)
        height, width = np.ceil(wanted / scale).astype(int)
        return resize(image[y : y + height, x : x + width].contiguous(), size, "bicubic", True)
    image = resize(image, (int(scaled[0]), int(scaled[1])), "bicubic", antialias=True)
    return image[top : top + size[0], left : left + size[1]]
