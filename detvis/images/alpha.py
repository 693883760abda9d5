"""Reading an image together with its alpha channel, for outputs that keep it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from detvis import images
from detvis.images.windows import Window

OPAQUE = 65535


class Layers(NamedTuple):
    pixels: Tensor  # uint8 [H, W, C], as `read_image` returns it
    alpha: NDArray[np.uint16] | None = None  # [H, W], from 0 to OPAQUE
    # Whether `pixels` were composited on white. A band such as infrared is not.
    is_composited: bool = False


def read_layers(
    file: images.ImageFile, channels: int, window: Window | None, one_page: bool = False
) -> Layers:
    with images._opened(file, one_page) as (opened, _):
        return _split_layers(opened, file, channels, window)


def as_layers(image: Any, channels: int, window: Window | None) -> Layers:
    """From a PIL image or an array."""
    is_pillow = isinstance(image, Image.Image)
    opened = images._from_pillow(image) if is_pillow else images._Opened(image, 1)
    return _split_layers(opened, "The image", channels, window)


def _split_layers(
    opened: images._Opened, name: object, channels: int, window: Window | None
) -> Layers:
    image = images._in_8_bits(opened.content, name, window)
    pixels = images._pixels(opened._replace(content=image), name, channels, True, window)
    if not images._has_alpha(image):
        return Layers(pixels)
    rgba, deep = image.convert("RGBA"), images._deep_values(opened.content, name)
    alpha = 257 * np.array(rgba.getchannel("A"), np.int32) if deep is None else deep[..., -1]
    plane = Image.fromarray(alpha.astype(np.int32))
    if opened.orientation > 1 and not opened.is_turned:
        plane = plane.transpose(images._TURNS[opened.orientation])
    return Layers(pixels, np.array(plane).astype(np.uint16), images._is_transparency(rgba))
