"""A detector's errors by kind, and the AP that each kind costs, after TIDE (Bolya et al., 2020).

They derive from the same `Matches` as the confusion matrix, so that their counts agree.
"""

import numpy as np
from numpy.typing import NDArray

from detvis.tasks.detection.matches import MATCHING_IOU, Matches
from detvis.tasks.thresholds import Outcomes

# A false positive has the first kind that applies.
ERRORS = {
    "wrong class": "It lies on a missed object of another class, as in the confusion matrix",
    "duplicate": "Its object was found by a box with a higher score",
    "poor box": "It has the class of an object, and overlaps it too little",
    "second class": "It lies on an object of another class that another box accounts for",
    "wrong class and poor box": "It overlaps an object of another class a little",
    "background": "There is no labelled object",
    "undetected": "A missed object that has neither a wrong class nor a poor box on it",
}
*_FALSE_POSITIVE_KINDS, _UNDETECTED = ERRORS
_RECALL_LEVELS = np.linspace(0, 1, 101)


def count_errors(matches: Matches, threshold: float) -> dict[str, int]:
    kinds, targets = _classify_errors(matches, threshold)
    counts = {name: int((kinds == kind).sum()) for kind, name in enumerate(_FALSE_POSITIVE_KINDS)}
    return counts | {_UNDETECTED: int(_find_undetected(matches, threshold, targets).sum())}


def compute_error_costs(matches: Matches) -> dict[str, float]:
    """The gain in `map_50` if all errors of one kind, at any score, are corrected."""
    kinds, targets = _classify_errors(matches, 0)
    outcomes, true_labels = matches.outcomes(), matches.truth.labels
    corrected = {}
    for kind, name in enumerate(_FALSE_POSITIVE_KINDS):
        # An object's best detection becomes a true positive, and the rest of the kind are removed.
        (fixed,) = np.nonzero((kinds == kind) & (targets >= 0))
        fixed = fixed[np.unique(targets[fixed], return_index=True)[1]]
        labels, is_right, kept = outcomes.labels.copy(), outcomes.is_right.copy(), kinds != kind
        labels[fixed], is_right[fixed], kept[fixed] = true_labels[targets[fixed]], True, True
        corrected[name] = Outcomes(
            outcomes.scores[kept], labels[kept], is_right[kept], outcomes.totals
        )
    undetected = true_labels[_find_undetected(matches, 0, targets)]
    totals = outcomes.totals - np.bincount(undetected, minlength=len(outcomes.totals))
    corrected[_UNDETECTED] = outcomes._replace(totals=totals)
    baseline = _compute_map(outcomes)
    return {name: _compute_map(result) - baseline for name, result in corrected.items()}


def _classify_errors(
    matches: Matches, threshold: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each detection's index in `ERRORS`, and the missed box that a correction matches, or -1."""
    detection, box, iou = (matches.pairs[name] for name in ("detection", "box", "iou"))
    is_same_class = matches.labels[detection] == matches.truth.labels[box]
    is_close = iou >= MATCHING_IOU
    kinds, confused = np.full(len(matches.rows), -1), matches.confused(threshold)
    is_false_positive = matches.false_positives(threshold)
    selections = (
        confused >= 0,
        detection[is_same_class & is_close],
        detection[is_same_class],
        detection[is_close],
        detection,
        is_false_positive,
    )
    for kind, selected in reversed(list(enumerate(selections))):
        kinds[selected] = kind
    kinds[~is_false_positive] = -1

    is_poor = kinds[detection] == _FALSE_POSITIVE_KINDS.index("poor box")
    (pairs,) = np.nonzero(is_poor & is_same_class)
    pairs = pairs[np.unique(detection[pairs], return_index=True)[1]]  # The highest IoU of each.
    pairs = pairs[matches.missed(threshold)[box[pairs]]]
    targets = confused.copy()
    targets[detection[pairs]] = box[pairs]
    return kinds, targets


def _find_undetected(
    matches: Matches, threshold: float, targets: NDArray[np.int64]
) -> NDArray[np.bool_]:
    undetected = matches.missed(threshold)
    undetected[targets[targets >= 0]] = False
    return undetected


def _compute_map(outcomes: Outcomes) -> float:
    """COCO's interpolated AP, averaged over the classes that have objects."""
    values = []
    for of_class in outcomes.of_each_class().values():
        hits = of_class.is_right[np.argsort(-of_class.scores, kind="stable")].cumsum()
        precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        values.append(envelope[np.searchsorted(hits / of_class.totals[0], _RECALL_LEVELS)].mean())
    return float(np.mean(values)) if values else 0.0
