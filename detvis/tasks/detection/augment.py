"""Zoom, crop and mosaic, which cut images before they resize them. Sizes are height, width."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detvis.images import Boxes
from detvis.images.augment import as_tensor, recoloured
from detvis.settings import DetectorHyperparameters
from detvis.sources.records import BoxedImages
from detvis.tasks.detection.canvas import Size, as_size, resized, resizing_of

# A box that a crop cuts is kept if this share of it is left.
_LEAST_VISIBLE = 0.25
_CROPS_ON_AN_OBJECT = 0.75
# Generous estimates: a crop's box density over its image's, and a mosaic's boxes over an image's.
_MAX_CROP_DENSITY_RATIO = 4
_MAX_MOSAIC_BOX_RATIO = 2

Example = tuple[Tensor, Boxes]


def cropped(
    pixels: NDArray[np.uint8],
    boxes: Boxes,
    scale: float,
    room: Size,
    colour_jitter: float,
    rng: np.random.Generator,
) -> Example:
    """At `scale`, recoloured, and a random part of that if it is larger than `room`."""
    (corners, labels), whole = boxes, np.array(pixels.shape[:2])
    size = np.clip(np.round(whole * scale), 1, room).astype(np.int64)
    part = np.clip(np.round(size / scale), 1, whole).astype(np.int64)
    lowest, highest = np.zeros(2), whole - part
    if len(corners) and rng.random() < _CROPS_ON_AN_OBJECT:
        centre = corners[rng.integers(len(corners))].reshape(2, 2).mean(0)[::-1]
        lowest, highest = (np.clip(centre - share * part, 0, highest) for share in (0.9, 0.1))
    top, left = np.round(rng.uniform(lowest, highest)).astype(np.int64)
    inside = (corners - [left, top] * 2).clip(0, np.tile(part[::-1], 2))
    kept = _areas(inside) >= _LEAST_VISIBLE * _areas(corners)
    image = as_tensor(pixels[top : top + part[0], left : left + part[1]])
    if scale > 1:  # Colour costs by the pixel.
        image = resized(recoloured(image, colour_jitter, rng), as_size(size))
    else:
        image = recoloured(resized(image, as_size(size)), colour_jitter, rng)
    return image, (inside[kept] * np.tile((size / part)[::-1], 2), labels[kept])


def _areas(corners: NDArray[Any]) -> Any:
    return (corners[:, 2:] - corners[:, :2]).prod(1)


def mosaic(
    tiles: Sequence[Callable[[Size], Example]], canvas: Size, rng: np.random.Generator
) -> Example:
    """Four tiles that meet at a random point. Each is made to fit a size."""
    middle = (np.array(canvas) * rng.uniform(0.3, 0.7, 2)).astype(np.int64)
    pixels, corners, labels = np.zeros((*canvas, 3), np.uint8), [], []
    for tile, is_after in zip(tiles, np.ndindex(2, 2), strict=True):
        image, boxes = tile(as_size(np.where(is_after, canvas - middle, middle)))
        top, left = np.where(is_after, middle, middle - image.shape[:2])
        pixels[top : top + image.shape[0], left : left + image.shape[1]] = image.numpy()
        corners.append(boxes[0] + [left, top] * 2)
        labels.append(boxes[1])
    return torch.from_numpy(pixels), (np.concatenate(corners), np.concatenate(labels))


def estimate_max_box_counts(
    records: BoxedImages, hparams: DetectorHyperparameters
) -> NDArray[np.int64]:
    """Return the maximum box count of each image's training samples, without decoding it.

    It is an upper bound without crops and mosaics. With them it is an estimate: a bound would pad
    a crop to all boxes of a large image, and anchor matching takes time for each padded box.
    """
    counts = np.diff(records.offsets) * (_MAX_MOSAIC_BOX_RATIO if hparams.mosaic else 1)
    if not hparams.crop_size:
        return counts
    area_fractions = int(hparams.crop_size) ** 2 / resizing_of(hparams).apply(records.sizes).prod(1)
    return np.asarray(counts * np.minimum(1, _MAX_CROP_DENSITY_RATIO * area_fractions), np.int64)
