"""Places where a detector is so sure of itself that the label is more likely to be wrong."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detvis.tasks.detection.matches import MATCHING_IOU, Matches

# A detection that overlaps a box by so much is about the same object.
_NEAR_IOU = 0.3
# A model that misses more than this of a class says nothing about one box of it.
_LEAST_RECALL = 0.5

KINDS = {
    "wrong class": "The model is sure of another class.",
    "missing label": "The model is sure of an object that has no box.",
    "misplaced box": "The model finds the object in another place or size.",
    "nothing there": "The model sees nothing, although it finds most objects of this class.",
}


class Suspect(NamedTuple):
    evidence: float  # from 0 to 1
    image: int
    box: int  # or -1
    detection: int  # or -1


def label_mistakes(matches: Matches, threshold: float) -> dict[str, list[Suspect]]:
    """By kind, the likeliest first."""
    truth, scores, labels = matches.truth, matches.scores, matches.labels
    wrong, missed = matches.false_positives(threshold), matches.missed(threshold)
    detection, box, iou = (matches.pairs[name] for name in ("detection", "box", "iou"))
    same_class, is_near = labels[detection] == truth.labels[box], iou >= _NEAR_IOU

    def best_score(pairs: NDArray[np.bool_]) -> NDArray[np.float64]:
        """On each true box."""
        best = np.zeros(len(missed))
        np.maximum.at(best, box[pairs], scores[detection[pairs]])
        return best

    def listed(evidence: Any, boxes: Any, detections: Any) -> list[Suspect]:
        boxes, detections = np.broadcast_arrays(boxes, detections)
        images = (
            matches.images[detections] if (detections >= 0).all() else truth.box_images()[boxes]
        )
        columns = (column.tolist() for column in (evidence, images, boxes, detections))
        return sorted((s for s in map(Suspect, *columns) if s.evidence > 0), reverse=True)

    support = best_score(same_class & (iou >= MATCHING_IOU))
    confused = matches.confused(threshold)
    (other,) = np.nonzero(confused >= 0)
    wrong[other], missed[confused[other]] = False, False

    # Pairs come best first, so the first of a box has its best detection.
    (near,) = np.nonzero(same_class & wrong[detection] & missed[box])
    near = near[np.unique(detection[near], return_index=True)[1]]
    near = near[np.unique(box[near], return_index=True)[1]]
    wrong[detection[near]], missed[box[near]] = False, False

    wrong[detection[(iou >= MATCHING_IOU) | (same_class & is_near)]] = False
    recall = matches.outcomes().by_class(threshold).recall[truth.labels]
    unseen = recall * (1 - best_score(same_class & is_near) / max(threshold, 1e-6))
    (unlabelled,), (empty,) = np.nonzero(wrong), np.nonzero(missed & (unseen > _LEAST_RECALL))
    found = [
        listed(scores[other] - support[confused[other]], confused[other], other),
        listed(scores[unlabelled], -1, unlabelled),
        listed(scores[detection[near]] - support[box[near]], box[near], detection[near]),
        listed(unseen[empty], empty, -1),
    ]
    return dict(zip(KINDS, found, strict=True))
