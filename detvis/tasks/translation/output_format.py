"""A translation in its target domain's bit depth and range, with its input's alpha."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from detvis.images.alpha import OPAQUE, Layers
from detvis.images.windows import FULL_WINDOW, Window, compute_level_values, window_of
from detvis.sources.records import Images
from detvis.tasks.translation.models import to_uint8
from detvis.training.sampling import spread

# An array [H, W, C] where Pillow has no mode: for colour or alpha of over 8 bits.
Translated = Image.Image | NDArray[Any]

_GREY_SAMPLE_COUNT = 8


class OutputFormat(NamedTuple):
    window: Window | None = None  # None for 8 bits
    is_grey: bool = False  # for a domain that is grey although the networks have 3 channels

    @property
    def dtype(self) -> type[np.integer[Any]]:
        if not self.window:
            return np.uint8
        return np.uint16 if 0 <= self.window[0] <= self.window[-1] <= FULL_WINDOW[1] else np.int32

    @property
    def suffix(self) -> str:
        return ".tif" if self.dtype == np.int32 else ".png"

    def to_levels(self, translated: Tensor) -> Tensor:
        """[N, C, H, W] in -1 to 1 -> [N, H, W, C] in 0 to 255, rounded only for 8 bits."""
        if not self.window:
            return to_uint8(translated)
        return ((translated.float() + 1) * 127.5).permute(0, 2, 3, 1)

    def encode(self, levels: Tensor, source: Layers) -> Translated:
        """`levels` is one image of `to_levels`, on the CPU."""
        pixels = levels.numpy().copy()
        if self.is_grey:
            pixels = pixels.mean(2, keepdims=True)
        if source.alpha is not None and source.is_composited:
            # The network saw the image on white. Left so, translucent edges would have a halo.
            is_translucent = (source.alpha > 0) & (source.alpha < OPAQUE)
            opacity = source.alpha[is_translucent][:, None] / OPAQUE
            colours = (255 - (255 - pixels[is_translucent]) / opacity).clip(0, 255)
            pixels[is_translucent] = colours if self.window else colours.round()
        if self.window:
            values = np.interp(pixels, np.arange(256), compute_level_values(self.window))
            pixels = values.round().clip(max=np.iinfo(self.dtype).max).astype(self.dtype)
        if source.alpha is not None:
            alpha = source.alpha if self.window else source.alpha >> 8
            pixels = np.dstack([pixels, alpha.astype(self.dtype)])
        if pixels.shape[2] == 1:
            return Image.fromarray(pixels[..., 0])
        return pixels if self.window else Image.fromarray(pixels)


def describe_domain(images: Images) -> dict[str, Any]:
    """Return the entry of `preprocessing.domains`: the format of most of the training images."""
    assert images.facts is not None
    if not images.window or np.mean(images.facts["low"] <= images.facts["high"]) <= 0.5:
        return {"is_deep": False, "is_grey": False}
    samples = (images.read(item) for item in spread(len(images), _GREY_SAMPLE_COUNT))
    return {"is_deep": True, "is_grey": all((rgb == rgb[..., :1]).all() for rgb in samples)}


def get_output_format(preprocessing: Mapping[str, Any], domain: str) -> OutputFormat:
    """A model with no `domains` has over 8 bits in each domain that has a window."""
    windows = preprocessing.get("training_window", preprocessing.get("intensity_window"))
    entry = preprocessing.get("domains", {}).get(domain, {})
    if not (entry.get("is_deep", True) and (window := window_of(windows, domain))):
        return OutputFormat()
    return OutputFormat(tuple(window), entry.get("is_grey", False))
