"""YOLO: a text file for each image, with a box or a polygon a line, in fractions of the image."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from detvis.config.yaml_files import parse_yaml, read_yaml
from detvis.errors import UserError, first_few
from detvis.images import IMAGE_SUFFIXES
from detvis.images.unread_formats import start_of, unread_labels
from detvis.settings import DetectionData
from detvis.sources.boxes.labels import NO_IMAGE, Collector, Labels, remembered
from detvis.sources.boxes.sidecars import (
    PairKey,
    by_folder_name,
    by_pair_key,
    lines_of,
    pair_key,
    split_lists,
)
from detvis.sources.boxes.yolo_lines import corners_of, has_keypoints, read_lines
from detvis.sources.class_names import get_class_key, normalize_class_name
from detvis.sources.finder import Finder
from detvis.sources.listing import files_under, read_text, walk, with_suffix
from detvis.sources.records import Category
from detvis.sources.splits import TRAIN, VALIDATION, WHOLE, split_named_in

_CLASS_LIST = re.compile(r"_?(classes|darknet)\.(txt|labels)|.*\.names", re.IGNORECASE)
_NO_LABELS = re.compile(
    r"(_?classes|readme|licen[sc]e|notes|train|val|valid|test)\b.*", re.IGNORECASE
)
# Other programs' YAML files may be beside the data, and not all of them parse.
_DESCRIBES = re.compile(rb"""(?im)(^\W*|[{,\r]\s*["']?)(names|nc)["']?\s*:""")


@dataclass(frozen=True)
class _DataSet:
    root: Path
    index_file: str  # data.yaml or classes.txt
    names: dict[int, str]
    keys: dict[str, Any]


def find_yolo(finder: Finder, data: DetectionData) -> dict[str, Callable[[], Labels]]:
    if (described := _described(finder, data)) is None:
        return {}
    # A file with the name of an image holds its labels, even if it is train.txt or notes.txt.
    texts = by_pair_key(with_suffix(finder.listing, (".txt",)))
    every_image = with_suffix(finder.listing, IMAGE_SUFFIXES)
    key_of = {image: pair_key(image) for image in every_image}
    paired = texts.keys() & key_of.values()
    labels = {key: own for key, own in texts.items() if key in paired or not _is_index(own[0])}
    labelled = [image for image, key in key_of.items() if key in paired]
    if labelled and unread_labels(start_of(texts[pair_key(labelled[0])][0])):
        return {}
    if data.reader_version >= 3:
        _reject_empty_names(described)

    def read(split: str, listed: Callable[[], tuple[list[str], str | None]]) -> Labels:
        images, list_file = listed()
        known = labels | _labels_outside(images, finder.root)
        folders = {(key_of.get(image) or pair_key(image))[0] for image in images}
        near = {key: files for key, files in known.items() if key[0] in folders}
        inputs = [described.index_file, *(file for files in near.values() for file in files)]
        parse = partial(_read, described, images, near, list_file, data)
        return remembered(
            parse, f"{described.index_file} {split} {list_file}", inputs, data, images
        )[WHOLE]

    places = _places_in_yaml(described, labelled if data.reader_version > 1 else []) or {
        split: [path]
        for folder in (str(described.root), str(finder.root))
        for split, path in split_lists(folder, finder.listing.get(folder, [])).items()
        if pair_key(path) not in paired
    }
    splits: dict[str, Callable[[], tuple[list[str], str | None]]] = {
        split: partial(_images_at, paths, finder, split) for split, paths in places.items()
    }
    if not splits:
        folders = set(map(os.path.dirname, labelled))
        chosen = [image for image in every_image if os.path.dirname(image) in folders]
        for split, own in by_folder_name(chosen, str(finder.root), data.reader_version).items():
            splits[split] = partial(lambda own: (own, None), own)
    return {split: partial(read, split, listed) for split, listed in splits.items()}


def _is_index(path: str) -> bool:
    name = os.path.basename(path)
    return bool(_NO_LABELS.fullmatch(name)) and not re.search(r"\d", name)


def _described(finder: Finder, data: DetectionData) -> _DataSet | None:
    """By the source if it is such a file, else the shallowest data.yaml or list of classes."""
    source, found = str(finder.source), []
    yamls = with_suffix(finder.listing, (".yaml", ".yml"))
    lists = with_suffix(finder.listing, ("classes.txt", "darknet.txt", ".names", ".labels"))
    lists = [file for file in lists if _CLASS_LIST.fullmatch(os.path.basename(file))]
    if source in (*yamls, *lists):
        yamls, lists = ([source], []) if source in yamls else ([], [source])
    for path in yamls:
        if path == source or "/data.y" in path.lower() or _DESCRIBES.search(start_of(path)):
            document = parse_yaml(read_yaml(path), path, as_text=data.reader_version > 1)
            keys = (
                {str(k).lower(): v for k, v in document.items()} if type(document) is dict else {}
            )
            if "names" in keys or "nc" in keys:
                found.append(_DataSet(Path(path).parent, path, _names(keys, path), keys))
    listed = [_DataSet(finder.root, file, dict(enumerate(lines_of(file))), {}) for file in lists]
    if not (found := found or listed):
        return None
    first = min(
        found, key=lambda other: (other.index_file.count("/"), "/data.y" not in other.index_file)
    )
    level = [other for other in found if other.index_file.count("/") == first.index_file.count("/")]
    rivals = [other for other in level if (other.names, other.keys) != (first.names, first.keys)]
    if data.reader_version > 1:
        get_key = get_class_key if data.reader_version >= 3 else str
        rivals += [other for other in (*found, *listed) if _disagree(first, other, get_key)]
    if rivals:
        files = first_few(dict.fromkeys(other.index_file for other in (first, *rivals)))
        raise UserError(
            f"Several files could be meant: {files}. Set data.source to the right one, or remove "
            "the others."
        )
    return first


def _disagree(first: _DataSet, other: _DataSet, get_key: Callable[[str], str]) -> bool:
    """A data.yaml may give other names than a tool's list, but not another order."""
    ours, theirs = (
        {id_: get_key(name) for id_, name in own.names.items()} for own in (first, other)
    )
    known_keys, renames = set(ours.values()), bool(first.keys)
    return any(
        ours.get(id_) != key and (key in known_keys or (id_ in ours and not renames))
        for id_, key in theirs.items()
    )


def _reject_empty_names(described: _DataSet) -> None:
    path, names = described.index_file, described.keys.get("names") or []
    if not described.keys:
        # Unless the list is double-spaced, a blank line leaves the ids of later names in doubt.
        lines = [line.strip() for line in read_text(path).rstrip().splitlines()]
        names = lines if any(lines[1::2]) else lines[::2]
    for class_id, name in names.items() if isinstance(names, dict) else enumerate(names):
        if not normalize_class_name(name or ""):
            raise UserError(
                f"The name of class {class_id} in {path} is empty or null. Give it a name, or "
                "remove the entry if it is no class."
            )


def _names(keys: dict[str, Any], path: str) -> dict[int, str]:
    try:
        names = keys.get("names") or range(min(int(keys["nc"]), 100_000))
        pairs = dict(names if isinstance(names, dict) else enumerate(names))
        if isinstance(names, str) or any(isinstance(name, list | dict) for name in pairs.values()):
            raise TypeError
        return {int(id_): str(name).strip() for id_, name in pairs.items()}
    except (TypeError, ValueError, KeyError):
        raise UserError(f"`names` in {path} must be a list, or map numbers to names.") from None


def _places_in_yaml(described: _DataSet, labelled: list[str]) -> dict[str, list[str]]:
    places, index, no_val = {}, described.index_file, None
    for key, value in described.keys.items():
        if value and key.isalpha() and (split := split_named_in(key)):
            entries = list(map(str, value if isinstance(value, list) else [value]))
            if all(found := [_resolved(entry, described) for entry in entries]):
                places[split] = found
                continue
            message = f"{index} names {entries[found.index('')]}, which does not exist."
            if any(found) or split == TRAIN:
                raise UserError(message)
            no_val = message if split == VALIDATION else no_val
    # Roboflow lists all three splits, whether or not they exist. A mistyped one leaves labels over.
    folders = tuple(f"{entry}/" for own in places.values() for entry in own)
    if VALIDATION not in places and folders and all(map(os.path.isdir, folders)):
        for image in (path for path in labelled if not path.startswith(folders)):
            named = split_named_in(os.path.dirname(image).removeprefix(str(described.root)))
            if no_val or named == VALIDATION:
                raise UserError(
                    f"{no_val or f'{index} has no `val`.'} The labelled image {image} is in none "
                    "of its splits. Give the right folder there."
                )
    return places


def _resolved(entry: str, described: _DataSet) -> str:
    """Inside the set's own folder first: such paths are from another machine, or plain wrong."""
    base = str(described.keys.get("path") or "").replace("\\", "/")
    written = os.path.join(base, entry.replace("\\", "/"))
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    tails = ["/".join(parts[start:]) for start in range(len(parts))] or ["."]
    tails = [tail for tail in tails if split_named_in(tail) or not split_named_in(entry)]
    paths = [described.root / tail for tail in (*tails, written)]
    return next((os.path.abspath(path) for path in paths if path.exists()), "")


def _images_at(paths: list[str], finder: Finder, split: str) -> tuple[list[str], str | None]:
    """The images of folders and list files, and the first such file."""
    images: list[str] = []
    for path in paths:
        if os.path.isdir(path):
            inside = {k: v for k, v in finder.listing.items() if f"{k}/".startswith(f"{path}/")}
            is_listed = path in inside and finder.source.is_dir()
            images += with_suffix(inside if is_listed else walk(path), IMAGE_SUFFIXES)
        else:
            names = lines_of(path)
            found = finder.find(names, os.path.dirname(path), split)
            images += [
                match if isinstance(match, str) else name
                for match, name in zip(found, names, strict=True)
            ]
    return list(dict.fromkeys(images)), next(filter(os.path.isfile, paths), None)


def _labels_outside(images: list[str], root: Path) -> dict[PairKey, list[str]]:
    folders = {os.path.dirname(image) for image in images if not image.startswith(f"{root}/")}
    folders |= {"/labels".join(folder.rsplit("/images", 1)) for folder in folders}
    texts = {
        file
        for folder in folders
        if os.path.isdir(folder)
        for file in files_under(Path(folder), (".txt",))
    }
    keys = set(map(pair_key, images)) if texts else set()
    return by_pair_key(
        file for file in sorted(texts) if pair_key(file) in keys or not _is_index(file)
    )


def _read(
    described: _DataSet,
    images: list[str],
    labels: dict[PairKey, list[str]],
    list_file: str | None,
    data: DetectionData,
) -> dict[str, Labels]:
    found, unclaimed = Collector(list_file or described.index_file, "cxcywh"), dict(labels)
    lines, taken, unlabelled = [], [described.index_file, *filter(None, [list_file])], []
    for key, twins in by_pair_key(images).items():
        taken += (files := unclaimed.pop(key, []))
        for item in map(found.image, twins):
            try:
                if not files:
                    unlabelled.append(item)
                elif len(twins) + len(files) > 2:
                    raise UserError(
                        f"Cannot tell which belong together: {first_few(twins + files)}."
                    )
                else:
                    own = read_lines(files[0], described.names, described.index_file)
                    lines += [(item, entry) for entry in own]
            except UserError as error:
                found.faults.append((item, files[0], str(error)))
    if images and len(unclaimed) == len(labels) and data.unlabelled == "auto":
        raise UserError(f"No image has a label file, such as {images[0]}. Put them under labels/.")
    box_first = "kpt_shape" in described.keys or data.box_format not in ("auto", "polygon")
    if not box_first and data.box_format == "auto" and data.reader_version > 1:
        box_first = has_keypoints([line for _, line in lines])
    damaged, class_ids = set(), []
    for item, line in lines:
        try:
            corners = corners_of(line.values[:4] if box_first else line.values)
            found.box(item, described.names[line.class_id], corners)
            class_ids.append(line.class_id)
        except ValueError as error:
            if item not in damaged:
                damaged.add(item)
                found.faults.append((item, line.file, f"{line.file}, line {line.row}: {error}."))
    for file, *_ in [] if list_file else unclaimed.values():
        found.faults.append((NO_IMAGE, file, f"The image of {file} is missing."))
        taken.append(file)
    longer = sorted({line.file for _, line in lines if box_first and len(line.values) > 5})
    rest: dict[str, Any] = {
        "label_files": taken,
        "unlabelled": unlabelled,
        "is_a_list": bool(list_file),
    }
    rest["are_found"] = not list_file
    rest["left_over"] = [
        ("keypoints", longer, "has more numbers after each box. They are not used.")
    ]
    classes = [Category(*pair) for pair in described.names.items()]
    result = found.labels(classes, in_fractions=True, **rest)
    if data.reader_version >= 3:  # By id, because two ids may have one name.
        indices = {class_id: index for index, class_id in enumerate(described.names)}
        result = replace(result, labels=np.array([indices[id_] for id_ in class_ids], np.int64))
    return {WHOLE: result}
