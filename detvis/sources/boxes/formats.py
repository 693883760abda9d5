"""Telling which format a folder or file is in, and which splits it has."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

from detvis.errors import UserError, first_few
from detvis.images.unread_formats import start_of, unread_labels
from detvis.settings import DetectionData
from detvis.sources.accounting import LABEL_SUFFIXES, is_image, refuse_unread_formats
from detvis.sources.boxes.coco import OTHER_TASKS, read_coco
from detvis.sources.boxes.labels import Labels, OtherFormat, remembered
from detvis.sources.boxes.rows import read_rows
from detvis.sources.boxes.voc import find_voc
from detvis.sources.boxes.yolo import find_yolo
from detvis.sources.csv_tables import CSV_SUFFIXES
from detvis.sources.dump import is_dump
from detvis.sources.finder import Finder
from detvis.sources.listing import paths_in, read_text, with_suffix
from detvis.sources.splits import TRAIN, WHOLE, split_name, split_named_in

Splits = Mapping[str, Callable[[], Labels]]
Parser = Callable[[str], Mapping[str, Labels]]

# More than this many, and they are one for each image.
MOST_DOCUMENTS = 50
_FORMAT_OF_SUFFIX = {".json": "coco", ".csv": "csv", ".tsv": "csv", ".xml": "voc"}
_FORMAT_OF_SUFFIX |= dict.fromkeys([".yaml", ".yml", ".names", ".labels", ".txt"], "yolo")


def find_labels(finder: Finder, data: DetectionData) -> tuple[str, Splits]:
    """With the name of their format. Of several in one folder, the first of these is read."""
    formats: list[tuple[str, Callable[[Finder, DetectionData], Splits]]] = [
        ("coco", partial(_documents, _main_json, read_coco)),
        ("voc", find_voc),
        ("yolo", find_yolo),
        ("csv", partial(_documents, partial(with_suffix, suffixes=CSV_SUFFIXES), read_rows)),
        ("coco", partial(_documents, _dumps, read_coco)),
    ]
    format_: str = data.format
    if format_ == "auto" and finder.source.is_file():
        format_ = _FORMAT_OF_SUFFIX.get(finder.source.suffix.lower(), "coco")
    nearest = ""
    for name, find in formats:
        try:
            if format_ in ("auto", name) and (splits := find(finder, data)):
                return name, splits
        except OtherFormat as error:
            nearest = nearest or f" {error}"
    files = paths_in(finder.listing) if finder.source.is_dir() else [str(finder.source)]
    refuse_unread_formats([file for file in files if file.lower().endswith(LABEL_SUFFIXES)])
    if not any(map(is_image, files)):
        refuse_unread_formats(files)
    wanted = "COCO JSON, VOC XML, YOLO text with data.yaml or classes.txt, or CSV"
    raise UserError(
        f"Found no boxes in {finder.source} as {wanted if format_ == 'auto' else format_}.{nearest}"
    )


def names_in_document(path: str, data: DetectionData) -> list[str]:
    """The images that have boxes in a file, in whatever format."""
    if unread_labels(start_of(path)):
        return list(filter(is_image, re.split(r"""["'<>/\\]""", read_text(path))))
    if (
        path.lower().endswith(".xml")
        or os.path.basename(path).startswith(OTHER_TASKS)
        or is_dump(path)
    ):
        return []
    parse = read_coco if path.lower().endswith(".json") else read_rows
    splits = remembered(partial(parse, path, data), path, [path], data)
    return [split.files[item] for split in splits.values() for item in set(split.owners.tolist())]


def _main_json(listing: dict[str, list[str]]) -> list[str]:
    """Keypoints come with boxes, and are meant where their split has no other file."""
    files = with_suffix(listing, (".json",))
    if len(files) > MOST_DOCUMENTS:
        return files
    main = [file for file in files if not os.path.basename(file).startswith(OTHER_TASKS)]
    main = [file for file in main if not is_dump(file)]
    taken = {split_named_in(os.path.basename(file)) for file in main}
    poses = [file for file in files if os.path.basename(file).startswith("person_keypoints_")]
    return main + [file for file in poses if split_named_in(os.path.basename(file)) not in taken]


def _dumps(listing: dict[str, list[str]]) -> list[str]:
    """They are meant only where there are no other labels."""
    return list(filter(is_dump, with_suffix(listing, (".json",))[:MOST_DOCUMENTS]))


def _documents(
    choose: Callable[[dict[str, list[str]]], list[str]],
    parse: Callable[[str, DetectionData], Mapping[str, Labels]],
    finder: Finder,
    data: DetectionData,
) -> Splits:
    """For the formats that have a file for each split, or one file for all."""

    @cache
    def read(path: str) -> Mapping[str, Labels]:
        return remembered(partial(parse, path, data), path, [path], data)

    def lazily(splits: Mapping[str, Labels], whole: str = WHOLE) -> Splits:
        return {
            whole if name == WHOLE else name: partial(splits.__getitem__, name) for name in splits
        }

    def one_of(paths: list[str], split: str) -> Labels:
        splits = read(_only(paths))
        return splits.get(split) or next(iter(splits.values()))

    if finder.source.is_file():
        return lazily(read(str(finder.source)))
    named: dict[str | None, list[str]] = {}
    for path in choose(finder.listing):
        named.setdefault(split_named_in(os.path.relpath(path, finder.root)), []).append(path)
    unnamed = _in_this_format(named.pop(None, []), read, required=not named)
    found: dict[str, Callable[[], Labels]] = {
        split: partial(one_of, paths, split) for split, paths in named.items() if split
    }
    if TRAIN in named:
        own = lazily(read(_only(_in_this_format(named[TRAIN], read, required=True))), TRAIN)
        for path in unnamed:  # Splits that are called something else.
            place = (
                Path(path).parent if Path(path).name == Path(named[TRAIN][0]).name else Path(path)
            )
            found.setdefault(split_name(place.stem), partial(one_of, [path], WHOLE))
        return {**own, **found, TRAIN: own.get(TRAIN) or found[TRAIN]}
    if unnamed:
        return {**lazily(read(_only(unnamed))), **found}
    _in_this_format([paths[0] for paths in named.values()], read, required=True)
    return found


def _in_this_format(paths: list[str], read: Parser, required: bool) -> list[str]:
    """Without the files, such as metadata, that only share its suffix."""
    kept, errors = [], []
    for path in paths if len(paths) <= MOST_DOCUMENTS else paths[:1]:
        try:
            read(path)
            kept.append(path)
        except UserError as error:
            errors.append(error)
    if errors and required and not kept:
        raise min(errors, key=lambda error: isinstance(error, OtherFormat))
    return paths if kept and len(paths) > MOST_DOCUMENTS else kept


def _only(paths: list[str]) -> str:
    """The one that is nearest to the top folder."""
    least = min(path.count("/") for path in paths)
    first, *rivals = (path for path in paths if path.count("/") == least)
    if rivals:
        raise UserError(
            f"Several files could be meant: {first_few([first, *rivals])}. "
            "Set data.source, and data.validation_source, to the files themselves."
        )
    return first
