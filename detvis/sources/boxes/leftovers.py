"""The images and label files of a source that none of its splits lists."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from detvis.errors import UserError
from detvis.images.unread_formats import start_of, unread_labels
from detvis.settings import DetectionData
from detvis.sources.accounting import LABEL_SUFFIXES, count_other_files, is_image
from detvis.sources.boxes.formats import MOST_DOCUMENTS, names_in_document
from detvis.sources.boxes.labels import Labels
from detvis.sources.boxes.sidecars import by_pair_key, pair_key
from detvis.sources.finder import Finder, Found
from detvis.sources.listing import paths_in
from detvis.sources.problems import Problems
from detvis.sources.splits import TEST, TRAIN, WHOLE, split_named_in

_SIDECAR_SUFFIX = {"voc": ".xml", "yolo": ".txt"}
_BOXES = re.compile(rb"(?i)<bndbox|\A\W*\d+([ \t,;]+[\d.,e-]+){4}")


class Located(NamedTuple):
    labels: Labels
    found: list[Found]


class Strays(NamedTuple):
    # By split: images in its folders that no label file mentions.
    unlabelled: dict[str, list[str]]
    # Images whose labels are in a format that is not being read.
    labelled_otherwise: set[str]


def account_for_the_rest(
    finder: Finder,
    format_: str,
    splits: Mapping[str, Located],
    data: DetectionData,
    problems: Problems,
) -> Strays:
    listed = {
        name: {match for match in own.found if isinstance(match, str)}
        for name, own in splits.items()
    }
    taken = set[str]().union(*listed.values(), *(own.labels.label_files for own in splits.values()))
    is_folder, folders = finder.source.is_dir(), _folders(*listed.values())
    # A file's folder may hold anything. Only its images' folders are part of the source.
    listing = (
        finder.listing if is_folder else {folder: finder.names_in(folder) for folder in folders}
    )
    rest = sorted(set(paths_in(listing)) - taken)
    images = [file for file in rest if is_image(file)]
    others = [file for file in rest if not is_image(file)]
    label_files = [file for file in others if file.lower().endswith(LABEL_SUFFIXES)]
    bare = [
        split.labels.files[item] for split in splits.values() for item in split.labels.unlabelled
    ]
    elsewhere = _in_sidecars([*images, *bare], label_files)
    # A test set is often published with no labels, or with a sample of a submission.
    root = len(str(finder.root))
    untested = {image for image in images if split_named_in(os.path.dirname(image)[root:]) != TEST}
    if is_folder:
        elsewhere |= _in_documents(untested - elsewhere.keys(), label_files, data)

    own_suffix = _SIDECAR_SUFFIX.get(format_, "none")
    unlisted = {k for k, file in elsewhere.items() if file.lower().endswith(own_suffix)}
    is_chosen = any(split.labels.is_a_list for split in splits.values())
    message = "has labels, and is in no split. Add its folder to a split, or to data.source."
    forgotten = set() if is_chosen else unlisted & untested
    problems.left_over("image in no split", sorted(forgotten), message, "labels")
    problems.left_over("image in no split", sorted(unlisted - forgotten), message)
    if foreign := sorted(elsewhere.keys() - unlisted):
        file = elsewhere[foreign[0]]
        advice = "Convert the labels to one format, or list each set's folder in data.source."
        what = f"is {text}" if (text := unread_labels(start_of(file))) else f"is not read. {advice}"
        key = "labels" if data.format == "auto" and (is_folder or format_ == "yolo") else None
        message = f"is not among the {format_} labels. {file} {what}"
        problems.left_over("image with other labels", foreign, message, key)
    count_other_files(others if is_folder else [], taken, problems)

    # These do have labels, so they must not become background.
    faulty = {pair_key(file) for own in splits.values() for _, file, _ in own.labels.faults}
    doubtful = {
        path
        for own in splits.values()
        for match in own.found
        if type(match) is list
        for path in match
    }
    damaged = {
        image for image in images if image in doubtful or (faulty and pair_key(image) in faulty)
    }
    problems.left_over("image with bad labels", sorted(damaged), "has labels that cannot be used.")
    images = [image for image in images if image not in elsewhere and image not in damaged]
    unlabelled: dict[str, list[str]] = {}
    for name in sorted(listed, key=lambda name: name not in (TRAIN, WHOLE)) if images else []:
        folders = _folders(listed[name])
        unlabelled[name] = [image for image in images if os.path.dirname(image) in folders]
        images = [image for image in images if os.path.dirname(image) not in folders]
    problems.left_over("image with no labels", images, "is in a folder with no labelled images.")
    return Strays(unlabelled, set(foreign))


def _folders(*images: Iterable[str]) -> set[str]:
    return {image[: image.rfind("/")] for paths in images for image in paths}


def _in_sidecars(images: list[str], files: list[str]) -> dict[str, str]:
    """For each image that has boxes in a file of its own name, that file."""
    found, sidecars = {}, by_pair_key(files if images else [])
    for image in images if files else []:
        for file in sidecars.get(pair_key(image), []):
            if _BOXES.search(start := start_of(file)) or unread_labels(start):
                found[image] = file
    return found


def _in_documents(images: set[str], files: list[str], data: DetectionData) -> dict[str, str]:
    """Likewise for the files that label many images."""
    found: dict[str, str] = {}
    counts = Counter(os.path.splitext(file)[1] for file in files)
    for file in files if images else []:
        suffix = os.path.splitext(file)[1]
        if suffix.lower() != ".txt" and counts[suffix] <= MOST_DOCUMENTS:
            with suppress(UserError):
                stems = set(map(_stem, names_in_document(file, data)))
                found |= {image: file for image in images if _stem(image) in stems}
    return found


def _stem(name: str) -> str:
    name = name.replace("\\", "/").rpartition("/")[2].lower()
    return name.rpartition(".")[0] if is_image(name) else name
