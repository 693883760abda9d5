"""What a box's four numbers mean. A wrong reading would train a wrong model with no other sign."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detvis.errors import UserError
from detvis.sources.boxes.labels import Labels
from detvis.sources.records import BoxedImages

Boxes = NDArray[np.float64]

WORDS = {
    "xyxy": "x1, y1, x2, y2",
    "xywh": "x, y, width, height",
    "cxcywh": "centre x, centre y, width, height",
}
# In pixels: tools round differently at the edge.
_SLACK = 2
_BOXES_TO_TRY = 20_000


def reread(boxes: Boxes, read_as: str, meant: str) -> Boxes:
    """From and to x, y, width, height."""
    if meant == read_as:
        return boxes
    low, extent = boxes[:, :2], boxes[:, 2:]
    first = low + extent / 2 if read_as == "cxcywh" else low
    second = low + extent if read_as == "xyxy" else extent
    extent = second - first if meant == "xyxy" else second
    return np.hstack([first - extent / 2 if meant == "cxcywh" else first, extent])


def in_their_convention(
    records: BoxedImages, labels: Labels, asked: str, strict: bool
) -> BoxedImages:
    """`records` are in pixels, and read as the format suggests. `asked` is `data.box_format`."""
    if not len(records.boxes):
        return records
    read_as, step = labels.convention, max(1, len(records.boxes) // _BOXES_TO_TRY)
    frames = records.sizes[records.box_images()[::step]][:, ::-1] + _SLACK

    def share_inside(name: str) -> float:
        low, extent = np.hsplit(reread(records.boxes[::step], read_as, name), 2)
        return float(((low >= -_SLACK) & (extent > 0) & (low + extent <= frames)).all(1).mean())

    if not labels.in_fractions and records.boxes.max() <= 1:
        raise UserError(f"The boxes of {labels.origin} are fractions. Give them in pixels.")
    if asked == "auto":
        shares = {name: share_inside(name) for name in WORDS}
        _refuse_a_rival(shares, len(frames), labels, strict)
    elif asked != read_as and asked in WORDS:
        boxes = reread(records.boxes, read_as, asked)
        was_computed = np.isclose(records.areas, records.boxes[:, 2] * records.boxes[:, 3])
        areas = np.where(was_computed, boxes[:, 2] * boxes[:, 3], records.areas)
        records = replace(records, boxes=boxes, areas=areas)
    low, extent = np.hsplit(records.boxes[::step], 2)
    is_empty = extent <= 0 if asked == "auto" else extent == 0
    outside = ((low >= frames) | (np.maximum(low, low + extent) <= 0) | is_empty).any(1)
    if outside.mean() > 0.5 and outside.sum() >= 4:
        raise UserError(
            f"Most boxes of {labels.origin} are empty or outside their image. "
            "Check their scale, or set data.box_format."
        )
    return records


def _refuse_a_rival(shares: dict[str, float], count: int, labels: Labels, strict: bool) -> None:
    """`shares` of the boxes are inside their image, by each reading."""
    inside = shares.pop(labels.convention)
    if strict and labels.is_guessed and labels.convention == "xyxy" and shares["xywh"] > 0.9:
        raise UserError(
            f"The boxes of {labels.origin} fit both as {WORDS['xyxy']} and as {WORDS['xywh']}. "
            "Set data.box_format to xyxy for the first, or xywh for the second."
        )
    better = [
        name
        for name, share in shares.items()
        if (share > 0.95 and inside < 0.7) or (share > 0.99 and inside < 0.85)
    ]
    if strict and better and (1 - inside) * count >= 4:
        readings = " or ".join(f"{WORDS[name]} ({name})" for name in better)
        raise UserError(
            f"The boxes of {labels.origin} look like {readings}. Set data.box_format to what they "
            f"are. For {WORDS[labels.convention]}, that is {labels.convention}."
        )


def with_corners_in_order(records: BoxedImages) -> tuple[BoxedImages, NDArray[np.bool_]]:
    """A box may be dragged from any corner. The mask has those that were."""
    low, extent = np.hsplit(records.boxes, 2)
    if not (backwards := (extent[:, 0] < 0) | (extent[:, 1] < 0)).any():
        return records, backwards
    boxes = np.hstack([np.minimum(low, low + extent), np.abs(extent)])
    return replace(records, boxes=boxes, areas=np.abs(records.areas)), backwards


def hull_of_turned(boxes: Boxes, degrees: NDArray[np.float64]) -> Boxes:
    """CVAT writes a box as it was before it was turned about its centre."""
    cos, sin = (np.abs(function(np.radians(degrees)))[:, None] for function in (np.cos, np.sin))
    extent = cos * boxes[:, 2:] + sin * boxes[:, :1:-1]
    return np.hstack([boxes[:, :2] + (boxes[:, 2:] - extent) / 2, extent])
