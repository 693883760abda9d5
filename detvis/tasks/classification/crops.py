"""What a classifier sees of an image. Images are uint8 [H, W, 3].

A model whose `crop_share` is None sees the whole image. Earlier models see a central square.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from detvis.images import resize

_MAX_STRETCH = 4 / 3
# A crop may lose the evidence for the label, so this fraction of the samples is not cropped.
_UNCROPPED_FRACTION = 0.5
_SIZE_MULTIPLE = 32


def as_height_width(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def fit_input_size(side: int, aspect_ratios: NDArray[np.float64]) -> int | list[int]:
    """Return a size with about the area of the square `side`, at the median width over height."""
    ratio = math.exp(np.median(np.log(aspect_ratios)))
    short_side = max(1, round(side / math.sqrt(max(ratio, 1 / ratio)) / _SIZE_MULTIPLE))
    short_side *= _SIZE_MULTIPLE
    long_side = round(side**2 / short_side / _SIZE_MULTIPLE) * _SIZE_MULTIPLE
    if min(side, long_side) <= short_side:
        return side
    return [short_side, long_side] if ratio > 1 else [long_side, short_side]


def random_crop(
    image: Tensor, preprocessing: Mapping[str, Any], min_area: float, rng: np.random.Generator
) -> Tensor:
    """A part of at least `min_area` where the image's shape allows, slightly stretched."""
    sees_whole_image = preprocessing["crop_share"] is None
    if sees_whole_image and (min_area == 1 or rng.random() < _UNCROPPED_FRACTION):
        return _resize_to_input(image, preprocessing)
    full = np.array(image.shape[:2])
    stretch = _MAX_STRETCH ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    area = rng.uniform(min_area, 1)
    sides = (full * np.sqrt(area) if sees_whole_image else np.sqrt(full.prod() * area)) * stretch
    height, width = np.maximum(sides / max(1, *sides / full), 1).astype(int)
    top, left = rng.integers(full - (height, width) + 1)
    return _resize_to_input(image[top : top + height, left : left + width], preprocessing)


def prepare_for_inference(image: Tensor, preprocessing: Mapping[str, Any]) -> Tensor:
    if (crop_share := preprocessing["crop_share"]) is not None:
        side = max(1, round(min(image.shape[:2]) * min(crop_share, 1)))
        top, left = ((length - side) // 2 for length in image.shape[:2])
        image = image[top : top + side, left : left + side]
    return _resize_to_input(image, preprocessing)


def _resize_to_input(image: Tensor, preprocessing: Mapping[str, Any]) -> Tensor:
    size = as_height_width(preprocessing["size"])
    return resize(image.contiguous(), size, preprocessing["interpolation"], antialias=True)
