"""Precision, recall and F1 against the least score that counts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FINE_STEPS = 1000


class Counts(NamedTuple):
    """Numbers, or arrays of them."""

    right: Any
    wrong: Any
    missed: Any

    @property
    def precision(self) -> Any:
        return self.right / np.maximum(self.right + self.wrong, 1)

    @property
    def recall(self) -> Any:
        return self.right / np.maximum(self.right + self.missed, 1)

    @property
    def f1(self) -> Any:
        return 2 * self.right / np.maximum(2 * self.right + self.wrong + self.missed, 1)


class Outcomes(NamedTuple):
    """Of a model's N answers: detections, or each image's likeliest class."""

    scores: NDArray[np.float64]  # [N]
    labels: NDArray[np.int64]  # [N]
    is_right: NDArray[np.bool_]  # [N]
    totals: NDArray[np.int64]  # how many objects or images each class truly has
    min_score: float = 0  # Lower scores were discarded, so a lower threshold was not measured.

    def by_class(self, threshold: float) -> Counts:
        kept, classes = self.scores >= threshold, len(self.totals)
        right, wrong = (
            np.bincount(self.labels[kept & which], minlength=classes)
            for which in (self.is_right, ~self.is_right)
        )
        return Counts(right, wrong, self.totals - right)

    def at(self, threshold: float) -> Counts:
        return Counts(*(int(counts.sum()) for counts in self.by_class(threshold)))

    def sweep(self, steps: int = 100) -> Counts:
        """At the thresholds 0, 1 / steps ... 1."""
        passed = np.searchsorted(np.arange(steps + 1) / steps, self.scores, "right") - 1
        right, wrong = (
            np.bincount(passed[which], minlength=steps + 1)[::-1].cumsum()[::-1]
            for which in (self.is_right, ~self.is_right)
        )
        return Counts(right, wrong, self.totals.sum() - right)

    def best_threshold(self) -> float | None:
        """By F1, and the middle one of several that tie. None if no answer is right."""
        f1 = self.sweep(_FINE_STEPS).f1
        f1[np.arange(_FINE_STEPS + 1) / _FINE_STEPS < self.min_score] = 0
        best = np.flatnonzero(f1 == f1.max())
        return int(best[len(best) // 2]) / _FINE_STEPS if f1.max() else None

    def of_each_class(self) -> dict[int, "Outcomes"]:
        """For the labels that the truth has."""
        order = np.argsort(self.labels, kind="stable")
        groups = np.split(order, np.searchsorted(self.labels[order], range(1, len(self.totals))))
        return {
            label: self._replace(
                scores=self.scores[own],
                labels=0 * self.labels[own],
                is_right=self.is_right[own],
                totals=self.totals[[label]],
            )
            for label, own in enumerate(groups)
            if self.totals[label]
        }
