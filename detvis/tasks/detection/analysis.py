"""A detector's results on labelled images: its metrics, and what it gets wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detvis.sources.records import BoxedImages
from detvis.tasks.confusion import Confusion
from detvis.tasks.detection.error_kinds import compute_error_costs, count_errors
from detvis.tasks.detection.matches import matches_of
from detvis.tasks.detection.metrics import COCO_METRICS, match, metrics_of
from detvis.tasks.detection.postprocess import MIN_SCORE, USUAL_THRESHOLD

# Whether smaller is better.
DETECTION_METRICS = COCO_METRICS | dict.fromkeys(("f1", "precision", "recall"), False)
BACKGROUND = "(background)"
COCO_LIMIT = 100


def get_scoring_limit(truth: BoxedImages, detections: Sequence[NDArray[Any]], limit: int) -> int:
    """How many detections of a class count in an image: `limit`, or all if the data is crowded."""
    keys = (truth.box_images() * len(truth.classes) + truth.labels)[~truth.crowd]
    max_object_count = np.unique(keys, return_counts=True)[1].max(initial=0)
    if max_object_count <= min(limit, COCO_LIMIT):
        return limit
    return max(limit, *map(len, detections))


class Analysis:
    def __init__(
        self,
        truth: BoxedImages,
        detections: Sequence[NDArray[Any]],
        most: int,
        threshold: float | None = None,
        scorer: str = "hotcoco",
        min_score: float = MIN_SCORE,
    ) -> None:
        """`most` detections of a class count in an image. `threshold` defaults to the best.

        Detections below `min_score` were discarded before scoring.
        """
        self.truth, self.detections = truth, detections
        self.names = [category.name for category in truth.classes]
        self.curves = match(truth, detections, scorer, most)
        self.matches = matches_of(truth, detections, most)
        self.outcomes = self.matches.outcomes(min_score)
        self.best_threshold = self.outcomes.best_threshold()
        choices = (threshold, self.best_threshold, USUAL_THRESHOLD)
        self.threshold = next(value for value in choices if value is not None)

    def metrics(self) -> dict[str, float]:
        counts = self.outcomes.at(self.threshold)
        rates = {name: float(getattr(counts, name)) for name in ("f1", "precision", "recall")}
        return metrics_of(self.curves) | rates | {"threshold": self.threshold}

    def confusion(self) -> Confusion:
        """Its diagonal has COCO's matches, whatever other classes lie on the same objects."""
        matches, labels, background = self.matches, self.truth.labels, len(self.names)
        kept = matches.scores >= self.threshold
        boxes = np.maximum(matches.boxes, matches.confused(self.threshold))[kept]
        is_left = ~self.truth.crowd
        is_left[boxes[boxes >= 0]] = False
        true = np.append(np.append(labels, background)[boxes], labels[is_left])
        predicted = np.append(matches.labels[kept], np.full(is_left.sum(), background))
        return Confusion(true, predicted, [*self.names, BACKGROUND])

    def error_costs(self) -> dict[str, float]:
        """How much `map_50` would rise if all errors of a kind were put right."""
        return compute_error_costs(self.matches)

    def error_counts(self) -> dict[str, int]:
        return count_errors(self.matches, self.threshold)

    def worst_images(self, most: int) -> list[tuple[int, int, int]]:
        """Each with its false positives and its missed objects."""
        matches, count = self.matches, len(self.truth)
        wrong = np.bincount(matches.images[matches.false_positives(self.threshold)], None, count)
        missed = np.bincount(self.truth.box_images()[matches.missed(self.threshold)], None, count)
        worst = np.argsort(-(wrong + missed), kind="stable")[:most].tolist()
        return [(n, int(wrong[n]), int(missed[n])) for n in worst if wrong[n] + missed[n]]
