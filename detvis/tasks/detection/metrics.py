"""COCO's twelve metrics for boxes."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detvis.sources.records import BoxedImages
from detvis.tasks.detection.matches import limit_per_class
from detvis.tasks.detection.partition import MAX_UNSPLIT_BOXES, partition_images

_NAMES = (
    *("map", "map_50", "map_75", "map_small", "map_medium", "map_large"),
    *("mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"),
)
# Whether smaller is better.
COCO_METRICS = dict.fromkeys(_NAMES, False)


class Curves(NamedTuple):
    """-1 where a class has no object of a size."""

    precision: NDArray[np.float64]  # [IoU, recall, class, size, limit]
    recall: NDArray[np.float64]  # [IoU, class, size, limit]


def metrics_of(curves: Curves) -> dict[str, float]:
    """As in COCO, the metric of a size that no object has is -1."""
    precision, recall = curves.precision[..., -1], curves.recall
    parts = [precision[..., 0], precision[0, ..., 0], precision[5, ..., 0]]
    parts += [precision[..., size] for size in (1, 2, 3)]
    parts += [recall[:, :, 0, limit] for limit in (0, 1, 2)]
    parts += [recall[:, :, size, -1] for size in (1, 2, 3)]
    return dict(zip(COCO_METRICS, map(mean_of_known, parts), strict=True))


def metrics_by_class(curves: Curves) -> dict[int, dict[str, float]]:
    """For the labels that have a true box."""
    return {
        label: metrics_of(Curves(curves.precision[:, :, [label]], curves.recall[:, [label]]))
        for label in np.flatnonzero(curves.recall[0, :, 0, -1] > -1).tolist()
    }


def mean_of_known(values: NDArray[np.float64]) -> float:
    return float(values[values > -1].mean()) if (values > -1).any() else -1.0


def match(
    truth: BoxedImages, detections: Sequence[NDArray[Any]], scorer: str = "hotcoco", most: int = 100
) -> Curves:
    """From each image's rows of x1, y1, x2, y2, score, class. `most` replaces COCO's 100."""
    if np.diff(truth.offsets).max() <= MAX_UNSPLIT_BOXES:
        return _run_scorer(truth, detections, scorer, most)
    curves = _run_scorer(*partition_images(truth, detections, most), scorer, most)
    # A limit applies to a whole image, so `mar_1` and `mar_10` cannot come from its parts.
    few = _run_scorer(truth, [limit_per_class(rows, 10) for rows in detections], scorer, most)
    return Curves(
        *(np.concatenate([a[..., :2], b[..., 2:]], -1) for a, b in zip(few, curves, strict=True))
    )


def _run_scorer(
    truth: BoxedImages, detections: Sequence[NDArray[Any]], scorer: str, limit: int
) -> Curves:
    results = _results(detections)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = (_hotcoco if scorer == "hotcoco" else _pycocotools)(truth, results)
        evaluation.params.maxDets = [1, 10, limit]
        evaluation.evaluate()
        evaluation.accumulate()
    arrays = evaluation.eval
    return Curves(np.asarray(arrays["precision"]), np.asarray(arrays["recall"]))


def _results(detections: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    found = np.concatenate(detections).astype(np.float64)
    images = np.repeat(np.arange(len(detections)), [len(rows) for rows in detections])
    return np.column_stack([images, found[:, :2], found[:, 2:4] - found[:, :2], found[:, 4:]])


def _hotcoco(truth: BoxedImages, results: NDArray[np.float64]) -> Any:
    from hotcoco import COCO, COCOeval

    expected = COCO.from_arrays(
        **_images_and_categories(truth),
        image_ids=truth.box_images(),
        category_ids=truth.labels,
        boxes=truth.boxes,
        area=truth.areas,
        iscrowd=truth.crowd,
    )
    return COCOeval(expected, expected.load_res(results), "bbox")


def _pycocotools(truth: BoxedImages, results: NDArray[np.float64]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    keys = ("image_id", "category_id", "bbox", "area", "iscrowd")
    columns = (truth.box_images(), truth.labels, truth.boxes, truth.areas, truth.crowd)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    # Ids start at 1: pycocotools takes a match with annotation 0 for no match.
    annotations = [dict(zip(keys, row, strict=True), id=id_) for id_, row in enumerate(rows, 1)]
    expected = COCO()
    expected.dataset = {"info": {}, "annotations": annotations, **_images_and_categories(truth)}
    expected.createIndex()
    return COCOeval(expected, expected.loadRes(results) if len(results) else COCO(), "bbox")


def _images_and_categories(truth: BoxedImages) -> dict[str, Any]:
    """With their indices for ids, since users' ids may be anything."""
    return {
        "images": [
            {"id": item, "height": height, "width": width}
            for item, (height, width) in enumerate(truth.sizes.tolist())
        ],
        "categories": [
            {"id": label, "name": category.name} for label, category in enumerate(truth.classes)
        ],
    }
