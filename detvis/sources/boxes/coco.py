"""COCO JSON, as COCO and the labelling tools write it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from detvis.errors import UserError
from detvis.settings import DetectionData
from detvis.sources.boxes.conventions import hull_of_turned
from detvis.sources.boxes.labels import NO_IMAGE, ONE_CLASS, Labels, OtherFormat
from detvis.sources.listing import read_bytes
from detvis.sources.records import Category
from detvis.sources.splits import WHOLE, split_name

# COCO's own annotation folder holds these beside the boxes.
OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_NO_BOX = (float("nan"),) * 4


# Only the fields that are named here are built, which leaves out the polygons.
class _Image(msgspec.Struct, gc=False):
    id: int | float | str
    file_name: str
    height: float | None = None
    width: float | None = None
    split: Any = None


class _Attributes(msgspec.Struct, gc=False):
    """CVAT's."""

    occluded: Any = None
    rotation: Any = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str | None = None
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | None = None
    attributes: _Attributes | list[Any] | str | None = None


class _Category(msgspec.Struct):
    id: int | float | str
    name: int | float | str


class _Listing(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category] | None = None


class _Document(_Listing, kw_only=True):
    annotations: list[_Annotation]


D = TypeVar("D", bound=_Listing)


def read_coco(path: str, data: DetectionData) -> dict[str, Labels]:
    document = _decode(path, _Document)
    images, annotations = document.images, document.annotations
    if not images:
        raise UserError(f"{path} lists no images.")
    owners = _places([image.id for image in images], annotations, "image_id", path)
    classes, labels = _classes(document, path)
    boxes = _boxes(annotations, path)
    broken = ~np.isfinite(boxes).all(1)
    faults = []
    for index in np.flatnonzero((owners < 0) | (labels < 0) | broken).tolist():
        entry = annotations[index]
        if owners[index] < 0:
            what = f"a box with image_id {entry.image_id}, which it does not declare."
        elif labels[index] < 0:
            what = f"a box with category_id {entry.category_id}, which it does not declare."
        else:
            what = f"the bbox {entry.bbox} for image {entry.image_id}. A bbox is four numbers."
        faults.append((max(int(owners[index]), NO_IMAGE), path, f"{path} has {what}"))
    kept = (owners >= 0) & (labels >= 0) & ~broken
    crowd = np.array([annotation.iscrowd or False for annotation in annotations], dtype=np.bool_)
    areas = np.array([annotation.area or 0.0 for annotation in annotations], dtype=np.float64)
    if data.reader_version > 1:
        classes = [category._replace(name=category.name.strip()) for category in classes]
        _read_as_cvat_means(annotations, boxes, areas, crowd, data)
    sizes = np.array([(image.height or 0, image.width or 0) for image in images])
    found = Labels(
        origin=path,
        files=[image.file_name for image in images],
        stated_sizes=np.nan_to_num(sizes).round().astype(np.int64),
        owners=owners[kept],
        boxes=boxes[kept],
        labels=labels[kept],
        crowd=crowd[kept],
        areas=areas[kept],
        classes=classes,
        convention="xywh",
        faults=faults,
        label_files=[path],
        is_a_list=True,
        groups=_groups(path, data.group_by),
    )
    if data.reader_version == 1 or not all(isinstance(image.split, str) for image in images):
        return {WHOLE: found}
    splits = np.array([split_name(image.split) for image in images])
    return {name: _part(found, splits == name) for name in dict.fromkeys(splits.tolist())}


def _read_as_cvat_means(
    annotations: list[_Annotation],
    boxes: NDArray[np.float64],
    areas: NDArray[np.float64],
    crowd: NDArray[np.bool_],
    data: DetectionData,
) -> None:
    """In place. CVAT marks each brush mask as a crowd, and gives a box's turn beside it."""
    degrees = np.zeros(len(annotations))
    for row, own in enumerate(map(attrgetter("attributes"), annotations)):
        if type(own) is _Attributes:
            crowd[row] &= own.occluded is None or data.crowd != "auto"
            degrees[row] = own.rotation if isinstance(own.rotation, int | float) else 0
    # A turned ellipse comes as a mask, with the box around it.
    is_rectangle = (areas == 0) | np.isclose(areas, boxes[:, 2] * boxes[:, 3], rtol=0.05)
    turned = (degrees != 0) & np.isfinite(degrees) & is_rectangle
    boxes[turned] = hull_of_turned(boxes[turned], degrees[turned])


def _groups(path: str, key: str | None) -> list[str]:
    """From a field of the images, such as video_id."""
    images = _loosely(read_bytes(path), path)["images"] if key and key.isidentifier() else []
    values = [image.get(str(key).lower()) for image in images]
    is_field = any(value is not None for value in values)
    return ["" if value is None else str(value) for value in values] if is_field else []


def _part(labels: Labels, chosen: NDArray[np.bool_]) -> Labels:
    labels, places = labels.with_boxes(chosen[labels.owners]), chosen.cumsum() - 1
    faults = [fault for fault in labels.faults if fault[0] == NO_IMAGE or chosen[fault[0]]]
    return replace(
        labels,
        files=list(compress(labels.files, chosen)),
        groups=list(compress(labels.groups, chosen)),
        stated_sizes=labels.stated_sizes[chosen],
        owners=places[labels.owners],
        faults=[(n if n == NO_IMAGE else int(places[n]), file, text) for n, file, text in faults],
    )


class Ids(NamedTuple):
    images: list[tuple[str, int | float | str]]  # with each one's file name
    categories: dict[str, int | float | str]  # by name


def ids_in(path: str) -> Ids:
    """The file need have no boxes."""
    listing = _decode(path, _Listing)
    categories = {
        str(category.name).strip(): category.id for category in reversed(listing.categories or [])
    }
    return Ids([(image.file_name, image.id) for image in listing.images], categories)


def _decode(path: str, layout: type[D]) -> D:
    content = read_bytes(path)
    try:
        return msgspec.json.decode(content, type=layout, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # The slow reader also takes a byte-order mark, NaN, and keys in any letter case.
        document = _loosely(content, path)
    if not (isinstance(document, dict) and {"images", "annotations"} & document.keys()):
        raise OtherFormat(f"{path} is not COCO JSON: it has no `images` and `annotations`.")
    try:
        return msgspec.convert(document, layout, strict=False)
    except msgspec.ValidationError as error:
        kind = UserError if {"images", "annotations"} <= document.keys() else OtherFormat
        raise kind(f"{path} is not COCO JSON with boxes: {error}.") from None


def _loosely(content: bytes, path: str) -> Any:
    try:
        return json.loads(content, object_pairs_hook=lambda keys: {k.lower(): v for k, v in keys})
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON in UTF-8: {error}.") from None


def _places(
    ids: Sequence[Any], annotations: list[_Annotation], key: str, path: str
) -> NDArray[np.int64]:
    """For each annotation, where in `ids` its `key` stands, or -1. 7 and "7" are one id."""
    place = {str(id_): index for index, id_ in enumerate(ids)}
    if len(place) < len(ids):
        twice = next(id_ for index, id_ in enumerate(ids) if place[str(id_)] != index)
        raise UserError(f"{path} declares {key} {twice} twice. Give each its own id.")
    named = list(map(attrgetter(key), annotations))
    exact = {id_: index for index, id_ in enumerate(ids)}
    exact |= {name: place.get(str(name), -1) for name in set(named) - exact.keys()}
    return np.fromiter(map(exact.__getitem__, named), np.int64, len(named))


def _classes(document: _Document, path: str) -> tuple[list[Category], NDArray[np.int64]]:
    declared = document.categories
    if not declared:
        used = sorted(
            {annotation.category_id for annotation in document.annotations} - {None}, key=str
        )
        if len(used) < 2:
            id_ = used[0] if used and type(used[0]) is int else 1
            return [Category(id_, ONE_CLASS)], np.zeros(len(document.annotations), np.int64)
        declared = [_Category(id_, str(id_)) for id_ in used if id_ is not None]
    try:
        ids = [int(category.id) for category in declared]
    except (ValueError, OverflowError):  # Ids of text are numbered as they come.
        ids = list(range(1, len(declared) + 1))
    classes = [
        Category(id_, str(category.name)) for id_, category in zip(ids, declared, strict=True)
    ]
    return classes, _places(
        [category.id for category in declared], document.annotations, "category_id", path
    )


def _boxes(annotations: list[_Annotation], path: str) -> NDArray[np.float64]:
    rows: list[Any] = [annotation.bbox for annotation in annotations]
    if not all(rows):  # Some tools give a polygon alone.
        outlined = _loosely(read_bytes(path), path)["annotations"]
        rows = [
            row or _around(annotation.get("segmentation"))
            for row, annotation in zip(rows, outlined, strict=True)
        ]
    if set(map(len, rows)) != {4}:
        rows = [row if len(row) == 4 else _NO_BOX for row in rows]
    return np.fromiter(chain.from_iterable(rows), np.float64, 4 * len(rows)).reshape(-1, 4)


def _around(polygons: Any) -> tuple[float, ...]:
    try:
        points = np.hstack(polygons).astype(np.float64).reshape(-1, 2)
        return (*points.min(0), *(points.max(0) - points.min(0)))
    except (TypeError, ValueError):
        return _NO_BOX
