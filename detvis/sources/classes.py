"""Splits that share one list of classes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np

from detvis.images.windows import Window
from detvis.sources.problems import Problems
from detvis.sources.records import BoxedImages, Category, Classed, content_digest, digest, relabel


@dataclass(frozen=True)
class ClassedSplits(Generic[Classed]):
    train: Classed
    validation: Classed
    notes: Sequence[str] = ()

    @property
    def classes(self) -> tuple[Category, ...]:
        return self.train.classes

    @property
    def window(self) -> Window | None:
        return self.train.window

    @property
    def validation_images(self) -> int:
        return len(self.validation)

    def __len__(self) -> int:
        return len(self.train)

    def digest(self) -> str:
        return digest(self.train, self.validation)

    def content_digests(self) -> tuple[str, str]:
        return content_digest(self.train), content_digest(self.validation)

    def summary(self) -> str:
        counts = len(self.train), len(self.validation), len(self.classes)
        return "{} training images, {} validation images, {} classes".format(*counts)


def classes_in_use(*splits: Classed) -> tuple[Category, ...]:
    """Those with a box. Splits agree by name, and the first to use a name gives its id."""
    by_name: dict[str, Category] = {}
    for split in splits:
        for category in sorted(split.classes[label] for label in np.unique(split.labels)):
            by_name.setdefault(category.name, category)
    # Two splits or sources may give one id to two names, and predictions must tell them apart.
    ids: dict[str, int] = {}
    taken, spare = (
        set[int](),
        itertools.count(max((category.id for category in by_name.values()), default=0) + 1),
    )
    for name, category in by_name.items():
        ids[name] = next(spare) if category.id in taken else category.id
        taken.add(category.id)
    return tuple(
        Category(ids[category.name], category.name) for category in sorted(by_name.values())
    )


def with_chosen_classes(
    images: Classed, chosen: Sequence[str] | Mapping[str, str | None] | None, problems: Problems
) -> Classed:
    """By `data.classes`: the names to keep, or new names by old ones, with None to drop one."""
    if not chosen:
        return images
    if not isinstance(chosen, Mapping):
        chosen = dict.fromkeys(category.name for category in images.classes) | {
            name: name for name in chosen
        }
    names = [chosen.get(category.name, category.name) for category in images.classes]
    kept = np.array([name is not None for name in names], np.bool_)[images.labels]
    message = "has a class that data.classes leaves out."
    if isinstance(images, BoxedImages):
        files = images.box_names(~kept)
        problems.left_over("box of a class that is left out", files, message)
        images = images.with_boxes(kept)
    else:
        files = list(map(images.path, np.flatnonzero(~kept).tolist()))
        problems.left_over("image of a class that is left out", files, message)
        images = images.select(kept)
    renamed = tuple(
        category._replace(name=name or category.name)
        for category, name in zip(images.classes, names, strict=True)
    )
    images = replace(images, classes=renamed)
    return relabel(images, classes_in_use(images))


def merged(parts: Sequence[Classed]) -> Classed:
    """The images of several sources as one split, with classes that agree by name."""
    if len(parts) == 1:
        return parts[0]
    classes = classes_in_use(*parts)
    own: list[Any] = [relabel(part, classes) for part in parts]
    fields: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in own])
        for name, value in vars(own[0]).items()
        if isinstance(value, np.ndarray) and name not in ("offsets", "spans")
    }
    if isinstance(own[0], BoxedImages):
        fields["offsets"] = np.concatenate([[0], *(np.diff(part.offsets) for part in own)]).cumsum()
    else:
        fields["packs"], spans = (), []
        for part in own:
            places = np.full((len(part), 3), -1) if part.spans is None else part.spans.copy()
            places[places[:, 0] >= 0, 0] += len(fields["packs"])
            fields["packs"] += part.packs
            spans.append(places)
        fields["spans"] = np.concatenate(spans)
    whole: Classed = replace(own[0], **fields)
    return whole
