"""Boxes as a file states them, before any image has been looked at."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detvis.errors import UserError
from detvis.images.windows import Window
from detvis.settings import DetectionData
from detvis.sources.memo import memo, stamps
from detvis.sources.records import Category, categories

ONE_CLASS = "object"
# In place of an image's index, for a fault that belongs to no image.
NO_IMAGE = -1
_KEYS_OF_PARSERS = {
    *("reader_version", "box_format", "group_by", "crowd"),
    *("image_column", "label_column", "split_column", "box_columns"),
}


class OtherFormat(UserError):
    """A file that is well formed, and is not the kind that was looked for."""


@dataclass(frozen=True)
class Labels:
    origin: str  # the file or folder that they come from
    files: list[str]  # as written
    stated_sizes: NDArray[np.int64]  # [N, 2]: height and width, or 0
    owners: NDArray[np.int64]  # [B]: indices into `files`
    boxes: NDArray[np.float64]  # [B, 4]: x, y, width, height
    labels: NDArray[np.int64]  # [B]: indices into `classes`
    crowd: NDArray[np.bool_]
    areas: NDArray[np.float64]  # [B], or 0
    classes: Sequence[Category]
    # How the file wrote a box: "xywh", "xyxy" or "cxcywh".
    convention: str
    # The image that each affects, the file at fault, and what is wrong.
    faults: list[tuple[int, str, str]]
    label_files: Sequence[str]  # all that were read
    in_fractions: bool = False  # of the image
    is_guessed: bool = False  # whether nothing in the file says what `convention` is
    is_a_list: bool = False  # whether somebody chose these images, of those in their folders
    are_found: bool = False  # whether `files` are paths from a listing of this machine
    unlabelled: Sequence[int] = ()  # indices into `files` that have no label file
    left_out: Sequence[int] = ()
    # A kind, the places, and a message, for `Problems.left_over`.
    left_over: Sequence[tuple[str, list[str], str]] = ()
    unused_columns: Mapping[str, str | None] = field(default_factory=dict)
    groups: Sequence[str] = ()  # for each of `files`, from the column `data.group_by`
    window: Window | None = None

    def with_boxes(self, kept: NDArray[np.bool_]) -> "Labels":
        arrays = ("owners", "boxes", "labels", "crowd", "areas")
        return replace(self, **{name: getattr(self, name)[kept] for name in arrays})


@dataclass
class Collector:
    """For the formats that are read a box at a time."""

    origin: str
    convention: str
    places: dict[str, int] = field(default_factory=dict)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    rows: list[tuple[float, ...]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    faults: list[tuple[int, str, str]] = field(default_factory=list)

    def image(self, file: str, height: float = 0, width: float = 0) -> int:
        if file not in self.places:
            self.places[file] = len(self.sizes)
            self.sizes.append((round(height), round(width)))
        return self.places[file]

    def box(self, item: int, name: str, corners: Sequence[float], crowd: bool = False) -> None:
        x1, y1, x2, y2 = corners
        self.rows.append((item, x1, y1, x2 - x1, y2 - y1, crowd))
        self.names.append(name)

    def labels(self, classes: Sequence[Category] = (), **rest: Any) -> Labels:
        classes = classes or categories(self.names)
        place = {category.name: index for index, category in enumerate(classes)}
        rows = np.array(self.rows, dtype=np.float64).reshape(-1, 6)
        return Labels(
            origin=self.origin,
            files=list(self.places),
            stated_sizes=np.array(self.sizes, dtype=np.int64).reshape(-1, 2),
            owners=rows[:, 0].astype(np.int64),
            boxes=rows[:, 1:5].copy(),
            labels=np.array([place[name] for name in self.names], dtype=np.int64),
            crowd=rows[:, 5] > 0,
            areas=np.zeros(len(rows)),
            classes=classes,
            convention=self.convention,
            faults=self.faults,
            **rest,
        )


def number(text: str) -> float:
    """With a point or a comma before its fraction."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = float("nan")
    if not abs(value) < 1e9:
        raise ValueError(f"{text.strip()!r} is not a coordinate")
    return value


def without_copies(labels: Labels) -> Labels:
    """Of a box that is there twice, a perfect detector would miss one."""
    columns: list[Any] = [
        labels.owners,
        labels.labels,
        labels.crowd,
        *labels.boxes.view(np.int64).T,
    ]
    hashes = np.zeros(len(labels.owners), np.int64)
    for column in columns:  # Sorting one number is many times as fast as sorting rows.
        hashes = (hashes ^ column) * 0x2545F4914F6CDD1D
        hashes ^= hashes >> 29
    ordered = np.sort(hashes)
    suspects = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    if not len(suspects):
        return labels
    rows, kept = (
        np.column_stack([column[suspects] for column in columns]),
        np.ones(len(hashes), np.bool_),
    )
    kept[suspects] = False
    kept[suspects[np.unique(rows, axis=0, return_index=True)[1]]] = True
    places = [
        f"Copy {number}, of a box of {labels.files[item]},"
        for number, item in enumerate(labels.owners[~kept].tolist(), 1)
    ]
    note = ("box that is there twice", places, "is left out.")
    return replace(labels.with_boxes(kept), left_over=[*labels.left_over, note])


def remembered(
    parse: Callable[[], Mapping[str, Labels]],
    subject: str,
    inputs: Sequence[str],
    data: DetectionData,
    images: Sequence[str] = (),
) -> Mapping[str, Labels]:
    """What `parse` returns. It is called only if an input or the list of `images` has changed."""
    keys = json.dumps([inputs, images, data.model_dump(include=_KEYS_OF_PARSERS)])
    state = hashlib.sha256(keys.encode() + stamps(inputs).tobytes()).hexdigest()
    with memo(data.downloaded_path, f"labels of {subject}") as kept:
        arrays = kept.read()
        if arrays and arrays["state"] == state:
            return _unpacked(arrays)
        splits = parse()
        if data.reader_version > 1:
            splits = {name: without_copies(split) for name, split in splits.items()}
        kept.write({"state": state, **_packed(splits)})
        return splits


def _packed(splits: Mapping[str, Labels]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    rest: dict[str, dict[str, Any]] = {}
    for index, (name, labels) in enumerate(splits.items()):
        own = {k: v for k, v in vars(labels).items() if isinstance(v, np.ndarray)}
        rest[name] = {k: v for k, v in vars(labels).items() if k not in own}
        arrays |= {f"{index} {key}": value for key, value in own.items()}
    return arrays | {"rest": np.frombuffer(json.dumps(rest).encode(), np.uint8)}


def _unpacked(arrays: dict[str, Any]) -> dict[str, Labels]:
    splits = {}
    for index, (name, rest) in enumerate(json.loads(arrays["rest"].tobytes()).items()):
        own = {k.split()[1]: v for k, v in arrays.items() if k.startswith(f"{index} ")}
        rest["classes"] = [Category(*pair) for pair in rest["classes"]]
        rest["window"] = rest["window"] and tuple(rest["window"])
        splits[name] = Labels(**own, **rest)
    return splits
