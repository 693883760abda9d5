"""How large an image becomes, and the padded canvas that a batch of them shares.

Sizes are height, width.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from detvis.images import resize
from detvis.settings import DetectorHyperparameters
from detvis.training.sampling import Draw, Indices

# More shapes mean less padding, but a GPU tunes and captures its kernels for each.
MAX_BUCKETS = 6
MAX_SHAPES = 16  # with bands of scales
SCALE_BANDS = 4
_STRIDE = 32
_NOTABLE_UPSCALING = 1.5
# The scores of so many classes take as much memory as the rest of a detector does.
_CLASSES_PER_NETWORK = 200

Size = tuple[int, int]
Sizes = NDArray[np.int64]


class Resizing(NamedTuple):
    """torchvision's rule, which with `upscale` off leaves small images as they are."""

    min_size: int
    max_size: int
    upscale: bool = True

    def apply(self, sizes: Sizes, short_side: float | None = None) -> Sizes:
        """To [..., 2] sizes. A `short_side` below `min_size` shrinks every image further."""
        short_side = short_side or self.min_size
        scale = np.minimum(short_side / sizes.min(-1), self.max_size / sizes.max(-1))
        if not self.upscale:
            scale = np.minimum(scale, short_side / self.min_size)
        return np.asarray(np.maximum(sizes * scale[..., None], 1), dtype=np.int64)


def resizing_of(hparams: DetectorHyperparameters) -> Resizing:
    """Once `auto` is settled."""
    return Resizing(int(hparams.min_size), int(hparams.max_size), hparams.upscale)


def resized(image: Tensor, size: Size) -> Tensor:
    """With no antialiasing, as in torchvision's detectors."""
    return resize(image, size, "bilinear", antialias=False)


def padded(sizes: Sizes) -> Sizes:
    return -(-sizes // _STRIDE) * _STRIDE


def short_sides(largest: int, min_scale: float, steps: int) -> list[int]:
    """Evenly apart. All but the largest fill their canvas, as multiples of the stride."""
    below = np.linspace(min_scale * largest, largest, steps)[:-1]
    return sorted(
        {largest, *(min(largest, _STRIDE * max(1, round(side / _STRIDE))) for side in below)}
    )


def pixel_weight(classes: int) -> int:
    """How many times a pixel counts when validation batches are filled."""
    return 1 + classes // _CLASSES_PER_NETWORK


class Canvases:
    """Groups training images by aspect ratio, and gives each global batch a canvas.

    With `min_scale` below 1, short sides run from that share of `min_size` up to it. A batch takes
    one band of that range, so that its canvas is little larger than its images. With `steps`, a
    band is one short side, which needs no padding at all.
    """

    def __init__(
        self,
        sizes: Sizes,
        global_batch_size: int,
        resizing: Resizing,
        min_scale: float,
        steps: int | None = None,
        crop_size: int | None = None,
    ) -> None:
        self.sizes, self.crop_size = sizes, crop_size
        self.resizing = resizing
        least, largest = min_scale * resizing.min_size, resizing.min_size
        if steps:
            self.bands = [(side, side) for side in short_sides(largest, min_scale, steps)]
            most = MAX_BUCKETS
        else:
            edges = np.linspace(least, largest, (SCALE_BANDS if min_scale < 1 else 1) + 1)
            self.bands = list(pairwise(edges))
            most = min(MAX_BUCKETS, MAX_SHAPES // len(self.bands))
        self.buckets = _buckets(sizes, padded(resizing.apply(sizes)), global_batch_size, most)
        upper_edges = [edge for _, edge in self.bands]
        self.by_bucket_and_band = [
            [as_size(padded(resizing.apply(sizes[items], edge)).max(0)) for edge in upper_edges]
            for items in self.buckets
        ]

    def shapes(self) -> set[Size]:
        return {self.cut(canvas) for bands in self.by_bucket_and_band for canvas in bands}

    def cut(self, canvas: Size) -> Size:
        """What is trained on of a canvas."""
        return as_size(np.minimum(canvas, self.crop_size or canvas))

    def notes(self) -> list[str]:
        scale = np.median(self.resizing.apply(self.sizes)[:, 0] / self.sizes[:, 0])
        if scale <= _NOTABLE_UPSCALING:
            return []
        return [
            f"a typical image is enlarged {scale:.1f} times, which costs {scale**2:.0f} times the "
            "work: lower hyperparameters.min_size, or set hyperparameters.upscale to false"
        ]

    def choose(self, draw: Draw, rng: np.random.Generator, shape: Size) -> tuple[Size, Size]:
        """The size for an image of this shape, and the canvas of its batch before it is `cut`."""
        band = draw.batch_rng().integers(len(self.bands))
        short_side = rng.uniform(*self.bands[band])
        size = self.resizing.apply(np.array(shape), short_side)
        canvas = self.by_bucket_and_band[draw.bucket][band]
        # A transform may have changed the shape, and the image must then shrink to fit.
        return as_size(np.maximum(size * min(1, *canvas / size), 1).astype(np.int64)), canvas


def as_size(pair: Sequence[int] | Sizes) -> Size:
    return int(pair[0]), int(pair[1])


class _Run(NamedTuple):
    """Images that are neighbours by aspect ratio, and the canvas that holds any of them."""

    images: int
    height: int
    width: int

    def joined(self, other: "_Run") -> "_Run":
        height, width = max(self.height, other.height), max(self.width, other.width)
        return _Run(self.images + other.images, height, width)

    @property
    def pixels(self) -> int:
        return math.prod(self)


def _buckets(sizes: Sizes, needed: Sizes, batch: int, most: int) -> list[Indices]:
    """Cut the images, in order of aspect ratio, into batches, and merge where padding grows least.

    Cutting at whole batches leaves one bucket to fill up. A rare shape is not repeated to fill one.
    """
    order = np.argsort(sizes[:, 1] / sizes[:, 0], kind="stable")
    cuts = np.arange(1, len(order) // batch) * batch
    cuts[len(cuts) // 2 :] += len(order) % batch
    runs: list[_Run] = []
    for items in np.split(order, cuts):
        run = _Run(len(items), *as_size(needed[items].max(0)))
        if runs and runs[-1][1:] == run[1:]:
            run = runs.pop().joined(run)
        runs.append(run)
    while len(runs) > most:
        growth = [a.joined(b).pixels - a.pixels - b.pixels for a, b in pairwise(runs)]
        at = int(np.argmin(growth))
        runs[at : at + 2] = [runs[at].joined(runs[at + 1])]
    return np.split(order, np.cumsum([run.images for run in runs[:-1]], dtype=np.int64))
