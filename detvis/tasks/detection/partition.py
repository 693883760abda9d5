"""Splits crowded images into parts that COCO's matching treats independently.

Both scorers store a dense matrix of detections by boxes for each image. With parts of bounded size,
their memory is linear in the number of detections.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detvis.sources.neighbors import label_components
from detvis.sources.records import BoxedImages
from detvis.tasks.detection.matches import MATCHING_IOU, find_overlaps, limit_per_class

MAX_UNSPLIT_BOXES = 100
_BOXES_PER_PART = 32


def partition_images(
    truth: BoxedImages, detections: Sequence[NDArray[Any]], limit: int
) -> tuple[BoxedImages, list[NDArray[Any]]]:
    """Each part is an image of the result. AP and AR at `limit` are those of the inputs."""
    limited = [limit_per_class(rows, limit) for rows in detections]
    counts = [len(rows) for rows in limited]
    rows = np.concatenate(limited).astype(np.float64)
    # Scorers break ties by image and row order, which the split changes, so ranks replace scores.
    rows[np.argsort(-rows[:, 4], kind="stable"), 4] = np.linspace(1, 0.5, len(rows))
    parts = [
        (image, boxes, part_rows)
        for image, image_rows in enumerate(np.split(rows, np.cumsum(counts)[:-1]))
        for boxes, part_rows in _split_image(truth, image, image_rows)
    ]
    images, box_lists, row_lists = map(list, zip(*parts, strict=True))
    boxes = np.concatenate(box_lists)
    fields = {name: getattr(truth, name)[boxes] for name in ("boxes", "labels", "crowd", "areas")}
    fields |= {name: getattr(truth, name)[images] for name in ("paths", "sizes", "upright")}
    return replace(truth, offsets=np.cumsum([0, *map(len, box_lists)]), **fields), row_lists


def _split_image(
    truth: BoxedImages, image: int, rows: NDArray[np.float64]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
    """Yields box indices and detections. A part is a union of connected components of overlaps."""
    boxes = np.arange(*truth.offsets[image : image + 2])
    if len(boxes) <= MAX_UNSPLIT_BOXES:
        yield boxes, rows
        return
    # The margin covers the scorers' own rounding of an IoU of exactly MATCHING_IOU.
    detection, box, _ = find_overlaps(truth, image, rows, MATCHING_IOU - 1e-6)
    is_same_class = rows[detection, 5] == truth.labels[box]
    detection, box = detection[is_same_class], box[is_same_class] - boxes[0]
    is_crowd = truth.crowd[boxes][box]

    edges = box[~is_crowd], len(boxes) + detection[~is_crowd]  # The nodes are boxes, then rows.
    components = label_components(len(boxes) + len(rows), *edges)[: len(boxes)]
    box_parts = np.searchsorted(np.sort(components), components) // _BOXES_PER_PART
    row_parts = np.full(len(rows), -1)
    row_parts[detection] = box_parts[box]
    row_parts[detection[~is_crowd]] = box_parts[box[~is_crowd]]
    for part in np.union1d(box_parts, row_parts):
        is_member = box_parts == part
        # A crowd box matches any number of detections and is not counted, so parts can share it.
        is_member[box[is_crowd & (row_parts[detection] == part)]] = True
        yield boxes[is_member], rows[row_parts == part]
