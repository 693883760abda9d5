"""True and detected boxes, drawn on their images."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from detvis.images.drawing import as_tensor, sheet, with_boxes
from detvis.sources.records import BoxedImages, Category
from detvis.tasks.detection.analysis import Analysis

PICTURE_SIDE = 384
_LARGEST_SIDE = 2048
_WORST_IMAGES = 4


def with_detections(image: Tensor, rows: NDArray[Any], classes: Sequence[Category]) -> Image.Image:
    side = min(max(*image.shape[:2], PICTURE_SIDE), _LARGEST_SIDE)
    names = [category.name for category in classes]
    return with_boxes(image, rows.tolist(), names, side)


def truth_and_detections(
    records: BoxedImages, item: int, found: NDArray[Any], threshold: float
) -> Tensor:
    """An image with its true boxes on the left and `found` on the right."""
    image = records.read(item)
    names = [category.name for category in records.classes]
    sides = (records.rows(item), found[found[:, 4] >= threshold].tolist())
    return as_tensor(sheet([with_boxes(image, rows, names, PICTURE_SIDE) for rows in sides], 2))


def mistakes(analysis: Analysis) -> dict[str, Tensor | float]:
    """For TensorBoard, by tag."""
    views: dict[str, Tensor | float] = {"confusion matrix": analysis.confusion().picture()}
    for rank, (item, *_) in enumerate(analysis.worst_images(_WORST_IMAGES)):
        shown = analysis.truth, item, analysis.detections[item], analysis.threshold
        views[f"worst images/{rank}"] = truth_and_detections(*shown)
    return views | {f"cost in map_50/{kind}": cost for kind, cost in analysis.error_costs().items()}
