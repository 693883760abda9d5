"""What every format is read into.

Records are packed in arrays, which forked loader workers share; Python objects they would copy.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from detvis.images import Boxes, Facts, ImageFile, Packed, read_image
from detvis.images.decoded import DecodedImages
from detvis.images.windows import FULL_WINDOW, Window

_FACT_TYPES = ["i4", "i4", "i1", "i8", "i2", "?", "?", "V32", "c8", "i8", "i8", "i8", "i8"]
FACTS = np.dtype(list(zip(Facts._fields, _FACT_TYPES, strict=True)))

Records = TypeVar("Records", bound="Images")


class Category(NamedTuple):
    """A class, with the id and name that the user gave it."""

    id: int
    name: str


@dataclass(frozen=True)
class Images:
    paths: NDArray[np.bytes_]
    _: KW_ONLY
    facts: NDArray[np.void] | None = None  # [N] of FACTS, once the files have been inspected
    groups: NDArray[np.bytes_] | None = None  # [N]: what the hold-out keeps together
    window: Window | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, item: int) -> str:
        return bytes(self.paths[item]).decode(errors="surrogateescape")

    def file(self, item: int) -> ImageFile:
        return self.path(item)

    def read(self, item: int, channels: int = 3) -> Tensor:
        """uint8 [H, W, channels]."""
        return read_image(self.file(item), channels, window=self.window)

    def through(self: Records, window: Window | None) -> Records:
        """With a model's window. With none, each image is scaled by its own bit depth."""
        return replace(self, window=window)

    def file_sizes(self) -> NDArray[np.int64]:
        if self.facts is not None:
            return np.asarray(self.facts["fingerprint"] >> 32)
        return np.array([os.path.getsize(path) for path in self.paths])

    def counts(self) -> dict[str, int]:
        return {"images": len(self)}

    def names(self) -> list[bytes]:
        return [path.rpartition(b"/")[2] for path in self.paths.tolist()]

    def select(self: Records, chosen: NDArray[Any]) -> Records:
        facts = None if self.facts is None else self.facts[chosen]
        groups = None if self.groups is None else self.groups[chosen]
        return replace(self, paths=self.paths[chosen], facts=facts, groups=groups)

    def content(self) -> list[Any]:
        """The buffers that tell this data from other data, wherever it is kept."""
        window = [] if self.window in (None, FULL_WINDOW) else [np.array(self.window)]
        return [b"/".join(self.names()), self.file_sizes(), *window, *self.labelling()]

    def labelling(self) -> list[Any]:
        return []


@dataclass(frozen=True)
class BoxedImages(Images):
    """Images with boxes as the source has them. Those of image i are offsets[i] to offsets[i+1]."""

    sizes: NDArray[np.int64]  # [N, 2]: height, width
    # [N]: 0 if the boxes were drawn before the EXIF turn, above 0 if after it, and -1 if not known
    upright: NDArray[np.int8]
    offsets: NDArray[np.int64]  # [N + 1]
    boxes: NDArray[np.float64]  # [B, 4]: x, y, width, height
    labels: NDArray[np.int64]  # [B]: indices into `classes`
    crowd: NDArray[np.bool_]  # [B]
    areas: NDArray[np.float64]  # [B]: they sort objects into small, medium and large
    classes: tuple[Category, ...]
    decoded: DecodedImages | None = None

    def read(self, item: int, channels: int = 3) -> Tensor:
        return read_image(self.file(item), channels, bool(self.upright[item]), self.window)

    def decoded_once(self) -> "BoxedImages":
        """The same, for calling `example` many times on each image."""
        return replace(self, decoded=DecodedImages(self.sizes))

    def example(self, item: int) -> tuple[Tensor, Boxes]:
        """The image, and the corners and labels of its boxes, without crowds and empty ones."""
        own = slice(*self.offsets[item : item + 2])
        corners = _clipped_corners(self.boxes[own], np.tile(self.sizes[item, ::-1], 2))
        usable = ~self.crowd[own] & (corners[:, 2:] > corners[:, :2]).all(1)
        image = self.decoded.read(item, self.read) if self.decoded else self.read(item)
        return image, (corners[usable], self.labels[own][usable])

    def size(self, item: int) -> tuple[int, int]:
        height, width = self.sizes[item].tolist()
        return height, width

    def rows(self, item: int) -> list[list[float]]:
        """An image's boxes in the form of detections: x1, y1, x2, y2, 1, class."""
        own = slice(*self.offsets[item : item + 2])
        boxes = zip(self.boxes[own].tolist(), self.labels[own].tolist(), strict=True)
        return [[x, y, x + w, y + h, 1, label] for (x, y, w, h), label in boxes]

    def counts(self) -> dict[str, int]:
        return super().counts() | {
            "boxes": len(self.boxes),
            "crowd": int(self.crowd.sum()),
            "dropped": int((self.empty() & ~self.crowd).sum()),
            "images_with_no_box": int((np.diff(self.offsets) == 0).sum()),
        }

    def box_images(self) -> NDArray[np.int64]:
        """The image of each box."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def box_names(self, chosen: NDArray[np.bool_]) -> list[str]:
        """For messages."""
        rows, items = np.flatnonzero(chosen), self.box_images()[chosen]
        places = zip((rows - self.offsets[items] + 1).tolist(), items.tolist(), strict=True)
        return [f"Box {number} of {self.path(item)}" for number, item in places]

    def clipped_corners(self) -> NDArray[np.float64]:
        """Each box as x1, y1, x2, y2, cut to its image."""
        frames = self.sizes[:, [1, 0] * 2].astype(np.float64).repeat(np.diff(self.offsets), 0)
        return _clipped_corners(self.boxes, frames)

    def empty(self) -> NDArray[np.bool_]:
        """Whether each box has nothing left inside its image."""
        corners = self.clipped_corners()
        return np.asarray((corners[:, 2] <= corners[:, 0]) | (corners[:, 3] <= corners[:, 1]))

    def select(self, chosen: NDArray[np.bool_]) -> "BoxedImages":
        if chosen.all():
            return self
        counts = np.diff(self.offsets)[chosen]
        return replace(
            Images.select(self.with_boxes(chosen[self.box_images()]), chosen),
            sizes=self.sizes[chosen],
            upright=self.upright[chosen],
            decoded=None,
            offsets=np.append(0, counts.cumsum()),
        )

    def with_boxes(self, kept: NDArray[np.bool_]) -> "BoxedImages":
        return replace(
            self,
            offsets=np.append(0, kept.cumsum())[self.offsets],
            boxes=self.boxes[kept],
            labels=self.labels[kept],
            crowd=self.crowd[kept],
            areas=self.areas[kept],
        )

    def labelling(self) -> list[Any]:
        names = "/".join(category.name for category in self.classes).encode(errors="replace")
        arrays = [self.sizes, self.offsets, self.boxes, self.labels, self.crowd]
        return [names, *(array.tobytes() for array in arrays)]


def _clipped_corners(boxes: NDArray[np.float64], frames: NDArray[Any]) -> NDArray[np.float64]:
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    return np.asarray(corners.clip(0, frames, out=corners))


class Pack:
    """Image files laid end to end in one memory-mapped file, whose pages all processes share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes = np.memmap(path, mode="r")

    def __reduce__(self) -> tuple[Any, ...]:
        return Pack, (self.path,)


@dataclass(frozen=True)
class LabelledImages(Images):
    labels: NDArray[np.int64]  # [N]: indices into `classes`
    classes: tuple[Category, ...]
    # For images from a table, whose `paths` only name them.
    packs: tuple[Pack, ...] = ()
    spans: NDArray[np.int64] | None = None  # [N, 3]: the pack, or -1, and start and end in it
    # In place of `window`, where the classes are CycleGAN's domains.
    class_windows: tuple[Window | None, ...] = ()

    def file(self, item: int) -> ImageFile:
        if self.spans is None or self.spans[item, 0] < 0:
            return self.path(item)
        pack, start, end = self.spans[item]
        return Packed(self.path(item), self.packs[pack].bytes[start:end].tobytes())

    def read(self, item: int, channels: int = 3) -> Tensor:
        window = self.class_windows[self.labels[item]] if self.class_windows else self.window
        return read_image(self.file(item), channels, window=window)

    def example(self, item: int) -> tuple[Tensor, int]:
        return self.read(item), int(self.labels[item])

    def select(self, chosen: NDArray[Any]) -> "LabelledImages":
        spans = None if self.spans is None else self.spans[chosen]
        return replace(super().select(chosen), labels=self.labels[chosen], spans=spans)

    def labelling(self) -> list[Any]:
        names = "/".join(category.name for category in self.classes).encode(errors="replace")
        return [names, self.labels.tobytes()]


Classed = TypeVar("Classed", BoxedImages, LabelledImages)


def categories(names: Iterable[str]) -> tuple[Category, ...]:
    """For a source that has no ids. Names that are all numbers are their own."""
    ordered = sorted(set(names))
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in ordered):
        return tuple(sorted(Category(int(name), name) for name in ordered))
    return tuple(Category(*pair) for pair in enumerate(ordered))


def class_counts(split: Classed) -> list[tuple[Category, int]]:
    """Of boxes or of images, for the classes that have any."""
    labels, counts = np.unique(split.labels, return_counts=True)
    return [(split.classes[label], int(count)) for label, count in zip(labels, counts, strict=True)]


def relabel(split: Classed, classes: tuple[Category, ...]) -> Classed:
    """By name."""
    place = {category.name: index for index, category in enumerate(classes)}
    new_labels = np.array([place.get(old.name, -1) for old in split.classes], dtype=np.int64)
    return replace(split, labels=new_labels[split.labels], classes=classes)


def pack_paths(paths: Iterable[str]) -> NDArray[np.bytes_]:
    return np.array([path.encode(errors="surrogateescape") for path in paths], dtype=np.bytes_)


def digest(*splits: Images) -> str:
    """Changes when names, file sizes or labels do, but not when the data is moved."""
    state = hashlib.sha256()
    for split in splits:
        for part in split.content():
            state.update(part)
    return state.hexdigest()


def content_digest(*splits: Images) -> str:
    """Changes when the files' bytes or their labels do. The files must have been inspected."""
    state = hashlib.sha256()
    for split in splits:
        assert split.facts is not None
        for part in (split.facts["fingerprint"].tobytes(), *split.labelling()):
            state.update(part)
    return state.hexdigest()
