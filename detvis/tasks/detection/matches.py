"""Which detections are right, by COCO's rule at an overlap of 0.5."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detvis.sources.records import BoxedImages
from detvis.tasks.thresholds import Outcomes

MATCHING_IOU = 0.5
# Boxes that overlap by less have nothing to do with each other.
LEAST_IOU = 0.1
_PAIR = np.dtype([("detection", "i8"), ("box", "i8"), ("iou", "f8")])
_PAIRS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Matches:
    """Of the D detections that are scored: not those past a class's limit, or on a crowd."""

    truth: BoxedImages
    rows: NDArray[np.float64]  # [D, 6], image by image, best first
    images: NDArray[np.int64]  # [D]
    boxes: NDArray[np.int64]  # [D]: the true box that each has found, or -1
    # Each detection with the boxes that it overlaps by LEAST_IOU or more.
    # They are sorted by detection, and then by falling overlap.
    pairs: NDArray[np.void]

    @property
    def scores(self) -> NDArray[np.float64]:
        return self.rows[:, 4]

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.rows[:, 5].astype(np.int64)

    def outcomes(self, min_score: float = 0) -> Outcomes:
        truth = self.truth
        totals = np.bincount(truth.labels[~truth.crowd], minlength=len(truth.classes))
        return Outcomes(self.scores, self.labels, self.boxes >= 0, totals, min_score)

    def false_positives(self, threshold: float) -> NDArray[np.bool_]:
        """[D]"""
        return (self.boxes < 0) & (self.scores >= threshold)

    def missed(self, threshold: float) -> NDArray[np.bool_]:
        """Of each true box."""
        missed = ~self.truth.crowd
        missed[self.boxes[(self.boxes >= 0) & (self.scores >= threshold)]] = False
        return missed

    def confused(self, threshold: float) -> NDArray[np.int64]:
        """[D]: the missed box of another class that each false positive lies on, or -1."""
        pairs = self.pairs[self.pairs["iou"] >= MATCHING_IOU]
        is_free = self.false_positives(threshold)[pairs["detection"]]
        return _greedy(pairs[is_free & self.missed(threshold)[pairs["box"]]], len(self.rows))


def matches_of(truth: BoxedImages, detections: Sequence[NDArray[Any]], most: int) -> Matches:
    """`detections` has each image's rows. The scorers are slow to list their own matches."""
    best_first = [limit_per_class(rows, most) for rows in detections]
    rows = np.concatenate(best_first).astype(np.float64)
    counts = [len(own) for own in best_first]
    images, pairs = np.repeat(np.arange(len(truth)), counts), _pairs(truth, rows, counts)

    on_crowd = truth.crowd[pairs["box"]]
    fits = rows[pairs["detection"], 5] == truth.labels[pairs["box"]]
    fits &= pairs["iou"] >= MATCHING_IOU
    boxes = _greedy(pairs[fits & ~on_crowd], len(rows))
    is_scored = np.ones(len(rows), bool)
    is_scored[pairs["detection"][fits & on_crowd]] = False
    is_scored |= boxes >= 0
    pairs = pairs[is_scored[pairs["detection"]] & ~on_crowd]
    pairs["detection"] = (is_scored.cumsum() - 1)[pairs["detection"]]
    return Matches(truth, rows[is_scored], images[is_scored], boxes[is_scored], pairs)


def limit_per_class(rows: NDArray[Any], most: int) -> NDArray[Any]:
    """The `most` highest scores of each class, in descending order."""
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    for label in np.flatnonzero(np.bincount(rows[:, 5].astype(np.int64)) > most):
        rows = np.delete(rows, np.flatnonzero(rows[:, 5] == label)[most:], axis=0)
    return rows


def find_overlaps(
    truth: BoxedImages, image: int, rows: NDArray[np.float64], min_iou: float
) -> list[NDArray[Any]]:
    """Indices into `rows`, indices of the image's boxes, and the IoUs that reach `min_iou`."""
    from hotcoco.primitives import bbox_iou

    first, end = truth.offsets[image : image + 2]
    found = [(np.empty(0, np.int64),) * 2 + (np.empty(0),)]
    sized = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
    step = 1 + _PAIRS_AT_ONCE // max(1, end - first)
    for start in range(0, len(rows), step) if end > first else ():
        ious = bbox_iou(sized[start : start + step], truth.boxes[first:end], truth.crowd[first:end])
        detections, boxes = np.nonzero(ious >= min_iou)
        found.append((start + detections, first + boxes, ious[detections, boxes]))
    return list(map(np.concatenate, zip(*found, strict=True)))


def _pairs(truth: BoxedImages, rows: NDArray[np.float64], counts: list[int]) -> NDArray[np.void]:
    found, start = [], 0
    for image, count in enumerate(counts):
        detections, *rest = find_overlaps(truth, image, rows[start : start + count], LEAST_IOU)
        found.append((start + detections, *rest))
        start += count
    pairs = np.rec.fromarrays(list(map(np.concatenate, zip(*found, strict=True))), dtype=_PAIR)
    # Of two equal overlaps, pycocotools takes the later box.
    return np.asarray(pairs[np.lexsort((-pairs["box"], -pairs["iou"], pairs["detection"]))])


def _greedy(pairs: NDArray[np.void], detections: int) -> NDArray[np.int64]:
    """Each detection in turn takes the first of its boxes that is free."""
    taken: dict[int, int] = {}
    last = -1
    for detection, box, _ in pairs.tolist():
        if detection != last and box not in taken:
            taken[box] = last = detection
    boxes = np.full(detections, -1)
    boxes[list(taken.values())] = list(taken)
    return boxes
