"""Labelled images with no files, to score detections against."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detvis.sources.records import BoxedImages, Category, pack_paths


def boxed(
    rows: Sequence[Any],
    class_names: Sequence[str],
    size: tuple[int, int] = (480, 640),
    path: object = "image.jpg",
) -> BoxedImages:
    """From each image's rows, which start with x1, y1, x2, y2 and end with the class."""
    boxes = np.array([[*row[:4], row[-1]] for own in rows for row in own], float).reshape(-1, 5)
    boxes[:, 2:4] -= boxes[:, :2]
    return BoxedImages(
        paths=pack_paths([str(path)] * len(rows)),
        sizes=np.tile(size, (len(rows), 1)),
        upright=np.ones(len(rows), np.int8),
        offsets=np.cumsum([0, *map(len, rows)]),
        boxes=boxes[:, :4].copy(),
        labels=boxes[:, 4].astype(int),
        crowd=np.zeros(len(boxes), bool),
        areas=boxes[:, 2] * boxes[:, 3],
        classes=tuple(Category(*pair) for pair in enumerate(class_names)),
    )
