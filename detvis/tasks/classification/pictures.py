"""Captioned images and the confusion matrix, for TensorBoard."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from detvis.images.drawing import as_tensor, captioned, sheet, thumbnail
from detvis.sources.records import Category, LabelledImages
from detvis.tasks.classification.metrics import Prediction, confusion_of, worst_mistakes

_SIDE = 160
_MOST_MISTAKES = 16


def captioned_predictions(
    images: Iterable[Tensor],
    labels: Sequence[int],
    predictions: Sequence[Prediction],
    classes: Sequence[Category],
    files: Sequence[str],
) -> Tensor:
    """Each image with its class, and with the prediction in red where that is wrong."""
    tiles = []
    for image, label, prediction, file in zip(images, labels, predictions, files, strict=True):
        guess = f"predicted: {classes[prediction.label].name} {prediction.confidence:.2f}"
        lines = [f"true: {classes[label].name}", guess, file.rpartition("/")[2]]
        colour = "black" if prediction.label == label else "red"
        tiles.append(captioned(thumbnail(image, _SIDE), lines, colour, least_width=_SIDE))
    return as_tensor(sheet(tiles, columns=4))


def mistakes(truth: LabelledImages, predictions: Sequence[Prediction]) -> dict[str, Tensor]:
    """By tag."""
    pictures = {"confusion matrix": confusion_of(truth, predictions).picture()}
    if worst := worst_mistakes(truth, predictions)[:_MOST_MISTAKES]:
        pictures["worst mistakes"] = captioned_predictions(
            map(truth.read, worst),
            truth.labels[worst].tolist(),
            [predictions[item] for item in worst],
            truth.classes,
            list(map(truth.path, worst)),
        )
    return pictures
