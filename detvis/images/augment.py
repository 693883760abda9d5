"""Turns and colour. Images are uint8 [H, W, 3]. An option that is off draws no number."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LUMA = np.array([0.299, 0.587, 0.114])
_MOST_HUE_TURN = 0.1  # of the colour circle, at a strength of 1
_NO_BOXES = np.zeros((0, 4))


def turned(
    image: NDArray[Any], hparams: Any, rng: np.random.Generator, corners: NDArray[Any] = _NO_BOXES
) -> tuple[NDArray[Any], NDArray[Any]]:
    """By `vertical_flip` and `quarter_turns`, with its boxes' x1, y1, x2, y2.

    It gives a view, as a crop may need little of it.
    """
    if hparams.vertical_flip and rng.random() < 0.5:
        image, corners = image[::-1], _upside_down(corners, len(image))
    for _ in range(int(rng.integers(4)) if hparams.quarter_turns else 0):
        corners = _upside_down(corners[:, [1, 0, 3, 2]], image.shape[1])
        image = np.rot90(image)
    return image, corners


def as_tensor(view: NDArray[np.uint8]) -> Tensor:
    """A tensor cannot run backwards, so a view that does is copied."""
    return torch.from_numpy(view if min(view.strides) >= 0 else view.copy())


def _upside_down(corners: NDArray[Any], height: int) -> NDArray[Any]:
    return np.asarray(corners[:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, height, 0, height])


def recoloured(image: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Brightness, contrast and saturation change by up to that share, and the hue a little.

    They make one matrix. torchvision's `ColorJitter` takes a pass for each, and far more for hue.
    """
    if not strength:
        return image
    brightness, contrast, saturation = 1 + strength * rng.uniform(-1, 1, 3)
    angle = 2 * math.pi * _MOST_HUE_TURN * strength * rng.uniform(-1, 1)
    grey, about_grey = np.tile(_LUMA, (3, 1)), np.cross(np.eye(3), np.ones(3)) / math.sqrt(3)
    colour = (math.cos(angle) * np.eye(3) + math.sin(angle) * about_grey) @ (np.eye(3) - grey)
    matrix = brightness * contrast * (grey + saturation * colour)
    shift = brightness * (1 - contrast) * image.numpy()[::8, ::8].mean() + 0.5
    # Eight pixels a row: a product with three columns takes four times as long.
    values = torch.zeros(-(-image.numel() // 24), 24)
    values.numpy().ravel()[: image.numel()] = image.numpy().ravel()
    mixed = values @ torch.from_numpy(np.kron(np.eye(8), matrix.T)).float()
    result = mixed.add_(shift).clamp_(0, 255).numpy().astype(np.uint8)
    return torch.from_numpy(result.ravel()[: image.numel()]).view(image.shape)
