"""The network passes that an image needs. Validation, `evaluate` and `predict` all use this."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detvis.nn.transfers import fetched, sent
from detvis.settings import MAX_DETECTIONS
from detvis.stock.tiling import Rows, TiledResult, Tiler, Tiling, TrainedScale
from detvis.tasks.detection.canvas import Resizing, Size, as_size, padded, resized
from detvis.tasks.detection.postprocess import (
    Suppression,
    collect_cutoffs,
    in_original_pixels,
    suppressing,
)
from detvis.tasks.streaming import batches_for

# From images, their sizes and a limit, as `Detector.detect`.
Detect = Callable[[Tensor, Tensor, int], Tensor]

_LIMIT_GROWTH = 8


class SearchResult(NamedTuple):
    """Of one image, in its own pixels."""

    rows: Rows
    cutoff: float  # The limit may have dropped boxes that score this or less.
    tile_count: int = 1
    scales: TiledResult | None = None  # if two scales are to be merged

    def get_rows(self, threshold: float) -> Rows:
        return self.scales.merge_scales(threshold) if self.scales else self.rows


@dataclass
class Finder(Tiler):
    """Runs the network with one `limit`."""

    detect: Detect
    device: torch.device
    limit: int = 0
    rule: Suppression = Suppression()  # noqa: RUF009
    cutoff: float = field(default=0, init=False)  # the highest of all crops so far

    def __post_init__(self) -> None:
        self.iou, self.any_class = self.rule.iou, self.rule.any_class

    def detect_batch(
        self, images: Tensor, sizes: Tensor, originals: Iterable[Sequence[int]]
    ) -> Iterator[SearchResult]:
        """Of a padded batch on the device. Only reading the results waits for it."""
        with suppressing(self.rule), collect_cutoffs() as cutoffs:
            found = self.detect(images, sizes, self.limit)
        highest = torch.stack([found.new_zeros(len(found)), *cutoffs]).amax(0)
        rows = map(Tensor.numpy, in_original_pixels(found, sizes, originals))
        return map(SearchResult, rows, fetched(Tensor.tolist, highest))

    def detect_images(
        self, images: Sequence[Tensor], originals: Iterable[Sequence[int]]
    ) -> Iterator[SearchResult]:
        """Of resized images on the host that have the same padding."""
        sizes = torch.tensor([image.shape[:2] for image in images])
        batch = torch.zeros(len(images), *padded(sizes[0].numpy()), 3, dtype=torch.uint8)
        for canvas, image in zip(batch, images, strict=True):
            canvas[: image.shape[0], : image.shape[1]] = image
        return self.detect_batch(sent(batch, self.device), sent(sizes, self.device), originals)

    def detect_crops(self, crops: Sequence[Tensor], size: Size) -> Iterator[Rows]:
        """Only one batch of resized crops exists at a time."""
        pixels = [math.prod(size)] * len(crops)
        running: Iterator[Rows] = iter(())
        for items in batches_for(self.device, pixels, pixels):
            batch = [resized(crops[item], size) for item in items]
            results = self.detect_images(batch, [crops[0].shape] * len(batch))
            done, running = running, map(self._record_cutoff, results)
            yield from done  # A GPU works on the next batch meanwhile.
        yield from running

    def _record_cutoff(self, result: SearchResult) -> Rows:
        self.cutoff = max(self.cutoff, result.cutoff)
        return result.rows


@dataclass(frozen=True)
class Search:
    detect: Detect
    device: torch.device
    resizing: Resizing
    trained: TrainedScale | None  # None disables automatic tiles.
    rule: Suppression = Suppression()  # noqa: RUF009
    uses_both_scales: bool = True
    forced_tiling: Tiling | None = None

    def get_input_size(self, size: Size) -> Size:
        return as_size(self.resizing.apply(np.array(size)))

    def get_tiling(self, size: Size) -> Tiling | None:
        """For the original pixels of an image of this `size`, if resizing it is not enough."""
        if self.forced_tiling or not (self.trained and self.uses_both_scales):
            return self.forced_tiling
        is_shrunk = self.trained.is_shrunk(size, self.get_input_size(size))
        return self.trained.tiling if is_shrunk else None

    def is_too_large(self, size: Size) -> bool:
        return bool(self.trained and self.trained.is_too_large(self.get_input_size(size)))

    def create_finder(self, limit: int) -> Finder:
        return Finder(self.detect, self.device, limit, self.rule)

    def detect_image(self, image: Tensor, size: Size, limit: int) -> SearchResult:
        """`size` is the original's. `image` may be resized already if `get_tiling` gives None."""
        finder, tiling = self.create_finder(limit), self.get_tiling(size)
        if self.forced_tiling and self.is_too_large(size):
            tiled = finder.in_tiles(image, self.forced_tiling)
            return SearchResult(tiled.rows, finder.cutoff, tiled.tile_count)
        resized_image = resized(image, self.get_input_size(size))
        whole_rows, tile_count = finder.detect_resized(resized_image, size, self.trained)
        if not tiling:
            return SearchResult(whole_rows, finder.cutoff, tile_count)
        tiled = finder.in_tiles(image, tiling, whole_rows)
        scales = None if self.forced_tiling else tiled
        return SearchResult(tiled.rows, finder.cutoff, tiled.tile_count, scales)


def expand_limit(
    result: SearchResult,
    detect_again: Callable[[int], SearchResult],
    limit: int,
    threshold: float,
    max_rows: float = math.inf,
) -> SearchResult:
    """Raises the `limit` that gave `result` until it drops no box at or above `threshold`."""

    def count_boxes(found: SearchResult) -> int:
        return int((found.rows[:, 4] >= threshold).sum())

    expanded = result
    while expanded.cutoff >= threshold and limit < MAX_DETECTIONS:
        if count_boxes(expanded) >= max_rows:
            break
        limit = min(_LIMIT_GROWTH * limit, MAX_DETECTIONS)
        expanded = detect_again(limit)
    if count_boxes(expanded) > count_boxes(result):
        return expanded
    return result._replace(cutoff=expanded.cutoff)  # The first limit had dropped none.
