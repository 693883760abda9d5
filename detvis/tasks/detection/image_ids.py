"""The ids of predicted images and classes, so that results can be scored against annotations."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detvis.errors import UserError, first_few
from detvis.sources.boxes.coco import OTHER_TASKS, ids_in
from detvis.sources.class_names import match_class_names
from detvis.sources.records import Category
from detvis.system.text import tidy
from detvis.tasks.inputs import Input

Id = int | float | str
# The end of a path: its name, then its folders from the inside out.
_Tail = tuple[str, ...]


class ResultIds(NamedTuple):
    images: dict[Input, Id]
    categories: dict[str, Id]  # by name
    notes: list[str]


def ids_from(annotations: Path, inputs: list[Input], classes: Sequence[Category]) -> ResultIds:
    """For those inputs that a COCO file lists. Classes agree by name."""
    listed = ids_in(str(annotations))
    images, notes = _image_ids(listed.images, inputs, annotations), []
    if len(images) < len(inputs):
        notes.append(f"{len(inputs) - len(images)} images are not in {annotations}")
    if len(images) < len(listed.images):
        missing = len(listed.images) - len(images)
        notes.append(
            f"{missing} images of {annotations} are not among the inputs, and will score 0"
        )
    theirs = listed.categories or {category.name: category.id for category in classes}
    names, their_ids = [category.name for category in classes], list(theirs.values())
    indices = dict(zip(names, match_class_names(names, list(theirs)), strict=True))
    lacking = [name for name, index in indices.items() if index is None]
    if len(lacking) == len(classes):
        raise UserError(
            f"The classes of {annotations} are {first_few(theirs)}, and the model's are "
            f"{first_few(lacking)}. Give a file whose classes have the model's names."
        )
    if lacking:
        notes.append(f"classes that {annotations} lacks get new ids: {first_few(lacking)}")
    spare = itertools.count(
        1 + max((id_ for id_ in theirs.values() if type(id_) is int), default=0)
    )
    ids = {name: next(spare) if n is None else their_ids[n] for name, n in indices.items()}
    return ResultIds(images, ids, notes)


def likely_ids(inputs: list[Input], classes: Sequence[Category]) -> ResultIds:
    folder = Path(inputs[0].path).parent
    nearby = [*folder.glob("*.json"), *folder.parent.glob("annotations/*.json")]
    # The file that is named for the folder goes first, and COCO's largest need not be read.
    for file in sorted(nearby, key=lambda path: (folder.name not in path.name, path)):
        with suppress(UserError):
            if not file.name.startswith(OTHER_TASKS):
                ids = ids_from(file, inputs, classes)
                if len(ids.images) == len(inputs):
                    return ids._replace(notes=[f"image and category ids are those of {file}"])
    numbers = [
        int(s) for image in inputs if re.fullmatch("[0-9]{1,18}", s := Path(image.path).stem)
    ]
    origin = "the numbers that the files are named by"
    if len(set(numbers)) < len(inputs):
        numbers = list(range(1, len(inputs) + 1))
        origin = "counted from 1. For those of a COCO file, give --annotations"
    own: dict[str, Id] = {category.name: category.id for category in classes}
    return ResultIds(dict(zip(inputs, numbers, strict=True)), own, [f"image ids are {origin}"])


def _image_ids(listed: list[tuple[str, Id]], inputs: list[Input], origin: Path) -> dict[Input, Id]:
    """Folders tell equal names apart: an id goes to the input that shares most of its path."""
    ids_by_tail: dict[_Tail, list[Id]] = {}
    for file, id_ in listed:
        for tail in _tails(file):
            ids_by_tail.setdefault(tail, []).append(id_)
    inputs_by_tail: dict[_Tail, list[Input]] = {}
    for image in inputs:
        if tails := [tail for tail in _tails(image.path) if tail in ids_by_tail]:
            inputs_by_tail.setdefault(tails[-1], []).append(image)
    found: dict[Input, Id] = {}
    taken: set[Id] = set()
    for tail in sorted(inputs_by_tail, key=len, reverse=True):
        free, (image, *others) = set(ids_by_tail[tail]) - taken, inputs_by_tail[tail]
        if free and (others or len(free) > 1):
            raise UserError(f"{origin} does not say which image {image.path} is.")
        if free:
            found[image] = free.pop()
            taken.add(found[image])
    if not found:
        raise UserError(f"{origin} lists none of the images, such as {inputs[0].path}.")
    return {image: found[image] for image in inputs if image in found}


def _tails(file: str) -> list[_Tail]:
    """The shortest first."""
    parts = tuple(tidy(file).casefold().replace("\\", "/").split("/")[::-1])
    return [parts[:length] for length in range(1, len(parts) + 1)]
