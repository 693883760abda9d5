"""A saved detector, on new images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detvis.errors import UserError
from detvis.nn.model_folder import Saved
from detvis.sources.records import Category
from detvis.stock.tiling import Tiling, TrainedScale
from detvis.tasks.detection.canvas import Resizing, as_size, padded, resized
from detvis.tasks.detection.detector import Detector
from detvis.tasks.detection.options import DetectorOptions
from detvis.tasks.detection.postprocess import (
    MIN_SCORE,
    NMS_IOU,
    USUAL_THRESHOLD,
    Suppression,
)
from detvis.tasks.detection.scales import scales_of
from detvis.tasks.detection.search import Search, SearchResult, expand_limit
from detvis.tasks.predictor import Predictor
from detvis.tasks.streaming import Prepared

# Of a model that does not say how large its training images were.
_NOTABLE_SHRINKING = 4
_TILED = "tiled"  # The `Prepared.kind` of images that are not batched with others.


@dataclass(frozen=True)
class Detections:
    """Of one image, best first."""

    rows: NDArray[Any]  # [N, 6]: box, score, index in `classes`
    classes: tuple[Category, ...]
    tiles: int = 1
    # What a user should know of it. Each completes a sentence that starts with "3 images".
    remarks: tuple[str, ...] = ()

    @property
    def boxes(self) -> NDArray[Any]:
        """[N, 4]: x1, y1, x2, y2 in the image's own pixels."""
        return self.rows[:, :4]

    @property
    def scores(self) -> NDArray[Any]:
        return self.rows[:, 4]

    @property
    def category_ids(self) -> list[int]:
        return [self.classes[int(label)].id for label in self.rows[:, 5]]

    @property
    def names(self) -> list[str]:
        return [self.classes[int(label)].name for label in self.rows[:, 5]]


class DetectionPredictor(Predictor[Detections]):
    def __init__(
        self, saved: Saved, network: Detector, device: torch.device, options: DetectorOptions
    ) -> None:
        super().__init__(saved, network, device)
        inference, sizes = saved.description.inference, saved.description.preprocessing
        self.network, self.options = network, options
        self.classes = tuple(Category(**category) for category in saved.description.classes)
        self.max_detections = max(options.max_detections or 0, inference.get("max_detections", 100))
        self.resizing = Resizing(sizes["min_size"], sizes["max_size"], sizes.get("upscale", True))
        if side := options.input_size:
            self.resizing = Resizing(side, round(side * sizes["max_size"] / sizes["min_size"]))
        self.trained = TrainedScale.from_keys(sizes["tiles"]) if "tiles" in sizes else None
        if options.tile_size and options.tiles is False:
            raise UserError("--tile-size and --no-tiles do not go together. Leave one out.")
        if options.tiles and not (self.trained or options.tile_size):
            raise UserError(f"{self.origin} does not say its training scale. Give --tile-size.")

        if options.threshold == "best" and "threshold" not in inference:
            raise UserError(
                f"{self.origin} has no best threshold. `detvis evaluate` finds one to give."
            )
        # An earlier release could store a threshold below the scores that validation had kept.
        self.validated_threshold = max(MIN_SCORE, inference.get("threshold", USUAL_THRESHOLD))
        # Pictures and F1 go by it. Boxes under it are dropped only if the caller has asked.
        self.threshold = self.validated_threshold
        if isinstance(options.threshold, float):
            self.threshold = options.threshold
        self.least_score = 0 if options.threshold is None else self.threshold
        rule = Suppression(
            NMS_IOU if options.nms_iou is None else options.nms_iou,
            bool(options.agnostic_nms),
            MIN_SCORE if options.threshold is None else min(MIN_SCORE, self.threshold),
        )
        self.search = Search(
            self._detect,
            device,
            self.resizing,
            None if options.tiles is False else self.trained,
            rule,
            uses_both_scales=not options.input_size,
            forced_tiling=self._get_forced_tiling(),
        )

    def _get_forced_tiling(self) -> Tiling | None:
        if not self.options.tile_size:
            return self.trained.tiling if self.options.tiles and self.trained else None
        side = self.resizing.min_size
        if self.trained and not self.options.input_size:
            side = min(self.trained.height, self.trained.width)
        return Tiling(side / self.options.tile_size, side * 3 // 4, side * 3 // 4, side // 4)

    def _detect(self, images: Tensor, sizes: Tensor, limit: int) -> Tensor:
        with self.running():
            return self.network.detect(images, sizes, limit)

    def prepare(self, position: int, image: Tensor) -> Prepared:
        original = as_size(image.shape)
        if self.search.get_tiling(original):
            return Prepared(position, image, original, _TILED)
        size = self.search.get_input_size(original)
        kind = _TILED if self.search.is_too_large(original) else as_size(padded(np.array(size)))
        return Prepared(position, resized(image, size), original, kind)

    def run(self, batch: list[Prepared]) -> Iterator[Detections]:
        results: Iterator[SearchResult]
        if batch[0].kind == _TILED:
            results = (self._detect_sample(sample, self.max_detections) for sample in batch)
        else:
            results = self.search.create_finder(self.max_detections).detect_images(
                [sample.image for sample in batch], [sample.original for sample in batch]
            )
        return map(self._finish_result, batch, results)

    def _detect_sample(self, sample: Prepared, limit: int) -> SearchResult:
        return self.search.detect_image(sample.image, as_size(sample.original), limit)

    def _finish_result(self, sample: Prepared, result: SearchResult) -> Detections:
        max_rows = self.options.max_detections
        # Nearly every anchor passes a threshold below MIN_SCORE.
        keep_score = max(MIN_SCORE, min(self.threshold, self.validated_threshold))
        detect_again = partial(self._detect_sample, sample)
        result = expand_limit(
            result, detect_again, self.max_detections, keep_score, max_rows or math.inf
        )
        rows = result.get_rows(max(self.threshold, self.validated_threshold))
        rows, remarks = rows[rows[:, 4] >= self.least_score][:max_rows], []
        if result.scales:
            remarks.append("were predicted in tiles and whole. To skip the tiles, give --no-tiles")
        if not (self.trained or self.options.tile_size or self.options.tiles is False) and (
            scales_of(np.array(sample.original), self.resizing) < 1 / _NOTABLE_SHRINKING
        ):
            remarks.append(
                "were shrunk a lot. If they are larger than those of training, give --tile-size"
            )
        if len(rows) == max_rows and rows[-1, 4] >= self.threshold:
            remarks.append("may have more objects than were kept. Raise --max-detections")
        elif result.cutoff >= max(self.threshold, keep_score):
            remarks.append("may have more objects than one pass can keep. Give --tile-size")
        return Detections(rows, self.classes, result.tile_count, tuple(remarks))
