"""The scale that a detector was trained at, which decides whether an image is cut into tiles."""

import math
from typing import Any

import numpy as np

from detvis.settings import MAX_DETECTIONS, DetectorHyperparameters
from detvis.sources.records import BoxedImages
from detvis.stock.tiling import TrainedScale, count_tiles
from detvis.tasks.detection.analysis import COCO_LIMIT
from detvis.tasks.detection.canvas import Resizing, as_size, padded, resizing_of
from detvis.tasks.detection.fit import extents_of

# More input pixels than these go through the network in tiles, unless it trained on as many.
_MOST_WHOLE_PIXELS = 4_000_000
LARGEST_STEP = 1024
_FEW = 0.02
_OVERLAP_OVER_LARGE_OBJECTS = 1.25


def scales_of(sizes: Any, resizing: Resizing) -> Any:
    return resizing.apply(sizes).max(-1) / sizes.max(-1)


def trained_scale(records: BoxedImages, hparams: DetectorHyperparameters) -> TrainedScale:
    resizing = resizing_of(hparams)
    scales, inputs = scales_of(records.sizes, resizing), resizing.apply(records.sizes)
    step, most = np.median(inputs, axis=0).astype(int), _MOST_WHOLE_PIXELS
    if hparams.crop_size:
        step = step.clip(max=max(LARGEST_STEP, int(hparams.crop_size)))
    else:
        most = max(most, math.prod(as_size(padded(np.array(resizing[:2])))))
    longer_sides = extents_of(records, resizing)[0].max(1, initial=0)
    large = np.quantile(longer_sides, 1 - _FEW) if len(longer_sides) else 0
    # Larger objects are found in the whole image.
    overlap = np.clip(_OVERLAP_OVER_LARGE_OBJECTS * large, step.min() / 8, step.min() / 2)
    typical, least = np.quantile(scales, [0.5, _FEW], method="lower").tolist()
    return TrainedScale(typical, *as_size(step), math.ceil(overlap), least, most)


def fit_max_detections(
    hparams: DetectorHyperparameters, train: BoxedImages, validation: BoxedImages
) -> int:
    """COCO's limit if the objects of every pass fit it, else twice their number, rounded up."""
    if all(np.diff(records.offsets).max() <= COCO_LIMIT for records in (train, validation)):
        return COCO_LIMIT
    trained, resizing, max_count = trained_scale(train, hparams), resizing_of(hparams), 0.0
    for records in (train, validation):
        counts = np.bincount(records.box_images()[~records.crowd], minlength=len(records))
        for item in np.flatnonzero(counts > COCO_LIMIT).tolist():
            size, tile_count = records.size(item), 1
            input_size = as_size(resizing.apply(np.array(size)))
            if trained.is_shrunk(size, input_size):
                tile_count = count_tiles(size, trained.tiling)
            elif trained.is_too_large(input_size):
                tile_count = count_tiles(input_size, trained.tiling._replace(scale=1))
            max_count = max(max_count, counts[item] / tile_count)
    if max_count <= COCO_LIMIT:
        return COCO_LIMIT
    return min(COCO_LIMIT * math.ceil(2 * max_count / COCO_LIMIT), MAX_DETECTIONS)
