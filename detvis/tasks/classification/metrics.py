"""Accuracy and loss over all images, and over those of each class."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from detvis.nn.precision import widen
from detvis.nn.transfers import fetched
from detvis.sources.records import LabelledImages
from detvis.tasks.confusion import Confusion
from detvis.tasks.thresholds import Outcomes

# Whether smaller is better.
CLASSIFIER_METRICS = {"accuracy": False, "loss": True}


class Prediction(NamedTuple):
    label: int
    confidence: float
    loss: float


def training_losses(logits: Tensor, labels: Tensor, smoothing: float) -> dict[str, Tensor]:
    loss = F.cross_entropy(widen(logits), labels, label_smoothing=smoothing)
    return {"loss": loss, "accuracy": (logits.argmax(1) == labels).to(loss.dtype).mean()}


def predictions_of(logits: Tensor, labels: Tensor) -> Iterator[Prediction]:
    confidence, label = widen(logits).softmax(1).max(1)
    losses = F.cross_entropy(widen(logits), labels, reduction="none")
    return fetched(
        lambda *found: map(Prediction, *map(Tensor.tolist, found)), label, confidence, losses
    )


def metrics_of(truth: LabelledImages, images: Sequence[Prediction]) -> dict[str, float]:
    predicted, _, losses = np.array(images).T
    columns = {"accuracy": predicted == truth.labels, "loss": losses}
    metrics = {name: float(values.mean()) for name, values in columns.items()}
    counts = np.bincount(truth.labels)
    for name, values in columns.items():
        means = np.bincount(truth.labels, values) / counts.clip(1)
        metrics |= {f"{name}_{truth.classes[k].name}": float(means[k]) for k in counts.nonzero()[0]}
    return metrics


def outcomes_of(truth: LabelledImages, images: Sequence[Prediction]) -> Outcomes:
    predicted, confidences, _ = np.array(images).T
    totals = np.bincount(truth.labels, minlength=len(truth.classes))
    return Outcomes(confidences, predicted.astype(np.int64), predicted == truth.labels, totals)


def confusion_of(truth: LabelledImages, images: Sequence[Prediction]) -> Confusion:
    predicted = np.array([image.label for image in images])
    return Confusion(truth.labels, predicted, [category.name for category in truth.classes])


def worst_mistakes(truth: LabelledImages, images: Sequence[Prediction]) -> list[int]:
    """The items, with the highest loss first."""
    wrong = np.flatnonzero(~outcomes_of(truth, images).is_right).tolist()
    return sorted(wrong, key=lambda item: -images[item].loss)


def label_mistakes(truth: LabelledImages, images: Sequence[Prediction]) -> list[int]:
    """Those in which another class gets its own images' mean probability, or more.

    This is confident learning (Northcutt et al., 2021).
    """
    counts = np.bincount(truth.labels, minlength=len(truth.classes))
    of_label = np.exp([-image.loss for image in images])
    usual = np.bincount(truth.labels, of_label, len(counts)) / counts.clip(1)
    usual[counts == 0] = of_label.mean()
    wrong = worst_mistakes(truth, images)
    return [item for item in wrong if images[item].confidence >= usual[images[item].label]]
