"""From labels as stated to checked records, with each image found, decoded and measured."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detvis.errors import UserError, first_few
from detvis.settings import DetectionData
from detvis.sources.accounting import are_many
from detvis.sources.boxes.conventions import in_their_convention, with_corners_in_order
from detvis.sources.boxes.labels import NO_IMAGE, Labels
from detvis.sources.boxes.leftovers import Located, Strays
from detvis.sources.class_resolution import reject_multi_label_cells
from detvis.sources.csv_tables import count_columns
from detvis.sources.finder import Finder
from detvis.sources.inspection import inspected
from detvis.sources.problems import Problems
from detvis.sources.records import BoxedImages, pack_paths
from detvis.sources.splits import WHOLE, split_named_in

MAX_BOXES_PER_IMAGE = 20_000
# In `BoxedImages.upright`: read upright, and no sign of how other photos were labelled.
_NO_TURN = 2


def locate_images(labels: Labels, split: str, finder: Finder) -> Located:
    if labels.are_found:
        return Located(labels, list(labels.files))
    origin = labels.origin
    home = origin if os.path.isdir(origin) else os.path.dirname(origin)
    hint = split_named_in("/".join(origin.split("/")[-2:])) if split == WHOLE else split
    found = finder.find(labels.files, home, hint)
    if found and not any(found):
        raise UserError(
            f"Cannot find the images of {origin}, such as {labels.files[0]}. "
            "Put them in or beside its folder, and give a source that holds both."
        )
    return Located(labels, found)


def with_unlabelled(
    located: Located,
    split: str,
    strays: Strays,
    format_: str,
    finder: Finder,
    data: DetectionData,
    problems: Problems,
) -> Located:
    """An image with no labels may show no object, or nobody may have looked at it yet."""
    labels, found, beside = located.labels, located.found, strays.unlabelled.get(split, [])
    bare = [path for item in labels.unlabelled if isinstance(path := found[item], str)]
    foreign = strays.labelled_otherwise.intersection(bare) if data.reader_version > 1 else set()
    bare = [path for path in bare if path not in foreign]
    # Images beside those of a list or of a lone file may belong to another list.
    is_choice = labels.is_a_list or (finder.source.is_file() and format_ != "voc")
    if data.unlabelled == "background" and beside and finder.source.is_file() and format_ != "yolo":
        raise UserError(
            "For data.unlabelled: background, set data.source to the folder of the set."
        )
    meaning: str = data.unlabelled
    if meaning == "auto":
        open_ = bare + ([] if is_choice else beside)
        are_tolerated = data.reader_version == 1 or (
            data.reader_version == 2 and not are_many(len(open_), len(found) + len(beside))
        )
        if open_ and not are_tolerated:
            message = (
                f"Found no labels for {len(open_)} of {len(found) + len(beside)} images, such as "
                f"{open_[0]}. If they show no object, set data.unlabelled to background. If they "
                "are not labelled yet, set it to skip."
            )
            problems.error("missing labels", open_[0], message)
        is_background = format_ == "voc" and not is_choice and data.reader_version > 1
        meaning = "background" if is_background else "listed"
    added = beside if meaning == "background" and format_ != "yolo" else []
    dropped = bare if meaning == "skip" else []
    message = "has no labels. To train on it as background, set data.unlabelled to background."
    if is_choice and not dropped:
        message = f"is not listed in {labels.origin}."
    problems.left_over("image with no labels", dropped + beside[len(added) :], message)
    if gone := foreign.union(dropped):
        labels = replace(labels, left_out=[n for n in labels.unlabelled if found[n] in gone])
    sizes = np.pad(labels.stated_sizes, ((0, len(added)), (0, 0)))
    return Located(
        replace(labels, files=labels.files + added, stated_sizes=sizes), [*found, *added]
    )


def assemble(
    located: Located, split: str, format_: str, data: DetectionData, problems: Problems
) -> BoxedImages:
    labels, is_current = located.labels, data.reader_version > 1
    paths, good = _paths(located, data.reader_version, problems)
    good[list(labels.left_out)] = False
    for item, file, message in labels.faults:
        problems.bad_file("bad annotation", file, message)
        if item != NO_IMAGE:
            good[item] = False
    for kind, places, message in labels.left_over:
        problems.left_over(kind, places, message)
    count_columns(labels.origin, labels.unused_columns, problems)
    counts = np.bincount(labels.owners, minlength=len(paths))
    for item in np.flatnonzero(good & (counts > MAX_BOXES_PER_IMAGE)).tolist():
        message = f"{paths[item]} has over {MAX_BOXES_PER_IMAGE:,} boxes. Cut it into tiles."
        problems.bad_file("too many boxes", paths[item], message)
    stated = as_records(labels, paths).select(good & (counts <= MAX_BOXES_PER_IMAGE))
    records = inspected(stated, f"{labels.origin} {split}", data.downloaded_path, problems)
    records = _measured(records, labels.origin, data.exif, problems)
    if labels.in_fractions:
        sides = records.sizes[records.box_images()][:, ::-1]
        boxes, areas = records.boxes * np.tile(sides, 2), records.areas * sides.prod(1)
        records = replace(records, boxes=boxes, areas=areas)
    records = in_their_convention(records, labels, data.box_format, strict=is_current)
    if is_current:
        records, backwards = with_corners_in_order(records)
        for box in records.box_names(backwards):
            problems.warning("reversed corners", box, f"{box} had its corners put in order.")
        records = _with_crowd_settled(records, format_, data.crowd, labels.origin)
    if format_ == "csv":
        reject_multi_label_cells((name for _, name in records.classes), data, labels.origin)
    return records


def _with_crowd_settled(records: BoxedImages, format_: str, asked: str, origin: str) -> BoxedImages:
    if asked == "objects":
        return replace(records, crowd=np.zeros_like(records.crowd))
    count = int(records.crowd.sum())
    # VOC's difficult objects are ignored by its own rules, however many they are.
    if asked == "auto" and format_ != "voc" and count >= 5 and 3 * count > len(records.crowd):
        raise UserError(
            f"{count} of the {len(records.crowd)} boxes of {origin} are marked as crowds. Some "
            "tools mark every mask so. Set data.crowd to objects to train on them, or to ignore."
        )
    return records


def as_records(labels: Labels, paths: Sequence[str]) -> BoxedImages:
    order = labels.owners.argsort(kind="stable")
    areas = np.where(labels.areas > 0, labels.areas, labels.boxes[:, 2] * labels.boxes[:, 3])
    return BoxedImages(
        paths=pack_paths(paths),
        sizes=labels.stated_sizes,
        upright=np.ones(len(paths), np.int8),
        offsets=np.append(0, np.bincount(labels.owners, minlength=len(paths)).cumsum()),
        boxes=labels.boxes[order],
        labels=labels.labels[order],
        crowd=labels.crowd[order],
        areas=areas[order],
        classes=tuple(labels.classes),
        groups=pack_paths([*labels.groups, *[""] * (len(paths) - len(labels.groups))])
        if labels.groups
        else None,
        window=labels.window,
    )


def _paths(
    located: Located, reader_version: int, problems: Problems
) -> tuple[Sequence[str], NDArray[np.bool_]]:
    labels, found = located
    origin = labels.origin
    paths = [match if isinstance(match, str) else "" for match in found]
    claims: dict[str, list[str]] = {}
    if len(set(paths)) < len(paths):
        for path, written in zip(paths, labels.files, strict=True):
            claims.setdefault(path, []).append(written)
    for item, written in enumerate(labels.files if claims or not all(paths) else []):
        if not found[item]:
            problems.bad_file(
                "missing image", written, f"{origin} lists an image that is missing: {written}."
            )
        elif not paths[item]:
            message = f"{written}, in {origin}, could be any of {first_few(found[item])}. Keep one."
            problems.bad_file("ambiguous image", written, message)
        elif len(rivals := claims.get(paths[item], [])) > 1 and len(set(rivals)) == 1:
            # Each entry would train on the boxes of the others as background.
            if reader_version >= 3:
                message = f"{origin} lists {written} more than once. Keep one entry."
                problems.bad_file("image listed twice", paths[item], message)
                paths[item] = ""
        elif len(rivals) > 1:
            message = f"{first_few(rivals)}, in {origin}, all lead to the one file {paths[item]}."
            problems.bad_file("ambiguous image", written, message)
            paths[item] = ""
    return paths, np.array(list(map(bool, paths)), dtype=np.bool_)


def _measured(records: BoxedImages, origin: str, exif: str, problems: Problems) -> BoxedImages:
    """The stated size of a photo on its side shows how it was labelled. Else `exif` says."""
    assert records.facts is not None
    stored = np.column_stack([records.facts["height"], records.facts["width"]]).astype(np.int64)
    turned = np.where(records.facts["orientation"][:, None] > 4, stored[:, ::-1], stored)
    unstated = (records.sizes <= 0).any(1)
    as_turned, as_stored = ((records.sizes == size).all(1) | unstated for size in (turned, stored))
    # With no size at all, a photo on its side stays upright whatever the others show.
    otherwise = {"upright": 1, "stored": 0}.get(
        exif, np.where((turned == stored).all(1), -1, _NO_TURN)
    )
    upright = np.where(as_turned != as_stored, as_turned, otherwise)
    upright = np.where(records.facts["orientation"] > 1, upright, _NO_TURN).astype(np.int8)
    fits = as_turned | as_stored
    for item in np.flatnonzero(~fits).tolist():
        real, stated = ("{1}x{0}".format(*size) for size in (turned[item], records.sizes[item]))
        message = (
            f"{records.path(item)} is {real}, but {origin} says {stated}, so its boxes would miss. "
            "Use the images that were labelled, or scale the annotations."
        )
        problems.bad_file("wrong image size", records.path(item), message)
    sizes = np.where(upright[:, None] != 0, turned, stored)
    return replace(records, sizes=sizes, upright=upright).select(fits)
