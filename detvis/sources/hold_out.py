"""Validation images for a source that has none: about a tenth, with related images kept together.

A hash of its first name decides on a group, so that added files move few others, or none.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detvis.errors import UserError
from detvis.settings import Data
from detvis.sources.image_index import ImageIndex, build_index
from detvis.sources.leakage import find_seen_images, get_identity_arrays
from detvis.sources.memo import compute_cached
from detvis.sources.neighbors import label_components
from detvis.sources.records import BoxedImages, Classed, LabelledImages, pack_paths
from detvis.sources.related_images import (
    group_by_content,
    group_by_name_prefix,
    group_successive_frames,
)
from detvis.sources.splits import is_kind_folder, is_part_folder, split_named_in

SHARE = 0.1
_LEAST_SHARE, _MOST_SHARE = 0.08, 0.13
# With more than this held out, folders are too few to stand for patients or videos.
_MOST_SHARE_OF_FOLDERS = 0.35
_DOMAIN = re.compile(r"(train)?[\W_]?[ab]")  # CycleGAN's

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]


class HoldOut(NamedTuple):
    held: Mask
    description: str


def with_groups(images: Classed, root: str, data: Data) -> Classed:
    """Each image's group: by its table's column, by `data.group_by`, or else its directories."""
    if images.groups is not None:
        return images

    def place(path: bytes) -> str:
        text = path.decode(errors="surrogateescape")
        # A row of a table is named "FILE, row N: /PATH".
        return (
            text[len(root) + 1 :]
            if text.startswith(f"{root}/")
            else text.partition(": /")[2] or text
        )

    if data.group_by:
        matches = _matches(data.group_by, map(place, images.paths.tolist()))
        return replace(images, groups=pack_paths(matches))
    directories = [path[: path.rfind(b"/") + 1] for path in images.paths.tolist()]
    names = {
        directory: place(directory).lower().split("/")[:-1] if directory[-3:] != b": /" else []
        for directory in set(directories)
    }
    classes = {category.name.lower() for category in images.classes}

    def is_group(name: str) -> bool:
        return name not in classes and _may_be_a_group(name)

    # A subject may be named `A` or `val`, so a name is a group if any of its siblings is.
    parents = {
        tuple(parts[:depth])
        for parts in names.values()
        for depth, name in enumerate(parts)
        if is_group(name) and data.reader_version > 2
    }
    groups = {
        directory: "/".join(
            name
            for depth, name in enumerate(parts)
            if is_group(name) or (name not in classes and tuple(parts[:depth]) in parents)
        ).encode(errors="surrogateescape")
        for directory, parts in names.items()
    }
    return replace(images, groups=np.array([groups[name] for name in directories], np.bytes_))


def _may_be_a_group(name: str) -> bool:
    is_split = split_named_in(name) and re.fullmatch(r"([a-z]+_)?[a-z]+(20\d\d)?", name)
    return not (is_kind_folder(name) or is_part_folder(name) or is_split or _DOMAIN.fullmatch(name))


def _matches(pattern: str, places: Iterator[str]) -> Iterator[str]:
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise UserError(f"data.group_by is no column, and no valid pattern: {error}.") from None
    for place in places:
        if not (found := search(place)):
            raise UserError(
                f"data.group_by is {pattern}. That is no column, and as a pattern it is not found "
                f"in {place}. It must be found in the path of every image."
            )
        yield "/".join(filter(None, found.groups())) or found[0]


def hold_out(
    images: Classed, is_offered: Mask, data: Data, min_per_class: int, origin: str
) -> HoldOut:
    """Select about a tenth of the images where `is_offered` is true. The result is cached."""
    assert images.groups is not None
    inputs = [*get_identity_arrays([images]), images.groups, is_offered, *data.inherited_indexes]
    inputs += [np.frombuffer(part, np.uint8) for part in images.labelling()]
    inputs.append(np.array([bool(data.group_by), data.near_duplicates, data.reader_version], str))
    cached = compute_cached(
        data.downloaded_path,
        f"hold-out of {images.path(0)}",
        inputs,
        lambda: _compute_hold_out(images, is_offered, data, min_per_class, origin)._asdict(),
    )
    return HoldOut(cached["held"], str(cached["description"]))


def _compute_hold_out(
    images: Classed, is_offered: Mask, data: Data, min_per_class: int, origin: str
) -> HoldOut:
    index, is_eligible = build_index([images]), is_offered
    for inherited in data.inherited_indexes:
        is_eligible = is_eligible & ~find_seen_images(index, inherited, data)
        if not is_eligible.any():
            raise UserError(
                f"Every image of {origin} trained the model of hyperparameters.init_from, so none "
                "can validate. Set data.validation_source to other images."
            )
    copies: list[Numbers] = [index["fingerprint"], _numbered(index["original"])]
    draws, total = _draws(images.names()), int(is_offered.sum())

    def choose(*keys: Numbers) -> Mask:
        return _choose(images, _joined([*copies, *keys]), draws, is_eligible, total, min_per_class)

    scenes = _list_scene_keys(images, index, data)
    held, description = _choose_by_groups(images, choose, scenes, total, data, origin)
    if data.reader_version > 2:  # What still matches a training image is trained on too.
        held[held] = ~find_seen_images(index[held], index[~held], data)
    return _checked(held, description, origin)


def _list_scene_keys(images: Classed, index: ImageIndex, data: Data) -> list[list[Numbers]]:
    """Return the alternative sets of keys that mark one scene, the most inclusive first."""
    if data.reader_version < 3 or data.group_by or data.near_duplicates == "keep":
        return [[]]
    keys: list[Numbers] = [*group_by_content(images, index), group_successive_frames(images, index)]
    return [[*keys, group_by_name_prefix(images, index)], keys]


def _choose_by_groups(
    images: Classed,
    choose: Callable[..., Mask],
    scenes: list[list[Numbers]],
    total: int,
    data: Data,
    origin: str,
) -> HoldOut:
    assert images.groups is not None
    description = "about a tenth of the images, held out with copies{} kept together".format
    if data.group_by:
        return HoldOut(choose(_numbered(images.groups)), description(" and data.group_by's groups"))
    max_count, too_few = _MOST_SHARE_OF_FOLDERS * total, None
    for folders in _folder_levels(images):
        for keys in [*scenes, []]:
            if 0 < (held := choose(*keys, _numbered(folders))).sum() <= max_count:
                example = folders[folders != b""][0].decode(errors="replace")
                return HoldOut(held, description(f" and folders such as {example}"))
        too_few = next((folder for folder in np.unique(folders) if re.search(rb"\d", folder)), None)
    if too_few:
        raise UserError(
            f"{origin} has too few folders such as {too_few.decode(errors='replace')} to hold out "
            "a tenth of them. If each is a patient or a video, set data.validation_source, or "
            "data.group_by to '.*/'. If their images are not related, set data.group_by to '.*'."
        )
    for keys in scenes:
        if 0 < (held := choose(*keys)).sum() <= max_count:
            break
    return HoldOut(held, description(", near duplicates and video frames" * bool(keys)))


def hold_out_by_name(images: Classed, in_each_class: bool, origin: str) -> HoldOut:
    """The hold-out of `data.reader_version` 1."""
    draws, held = _draws(images.names()), np.zeros(len(images), np.bool_)
    parts = [images.labels == label for label in (0, 1)] if in_each_class else [~held]
    for part in parts:
        own = draws[part] < SHARE
        held[part] = own if 0 < own.sum() < len(own) else draws[part] == draws[part].min()
    if isinstance(images, LabelledImages):
        held &= np.isin(images.labels, images.labels[~held])
    if held.all() or not held.any():
        raise _too_few(origin)
    return HoldOut(held, "a tenth of the images, held out by file name")


def _checked(held: Mask, description: str, origin: str) -> HoldOut:
    if not held.any():
        raise _too_few(origin)
    return HoldOut(held, description)


def _too_few(origin: str) -> UserError:
    return UserError(
        f"{origin} has too few images to hold some out for validation, when copies, groups and "
        "the frames of a video count as one. Add images, or set data.validation_source. If similar "
        "images are independent samples, set data.near_duplicates to keep."
    )


def _draws(names: list[bytes]) -> NDArray[np.float64]:
    hashes = b"".join(hashlib.sha256(name).digest()[:4] for name in names)
    return np.asarray(np.frombuffer(hashes, ">u4") / 2**32)


def _folder_levels(images: Classed) -> Iterator[NDArray[np.bytes_]]:
    """From the widest folders, such as patients, to the narrowest, such as their scans."""
    assert images.groups is not None
    distinct, places = np.unique(images.groups, return_inverse=True)
    parts: list[list[bytes]] = [name.split(b"/") if name else [] for name in distinct.tolist()]
    for depth in range(1, max(map(len, parts)) + 1):
        folders = np.array([b"/".join(part[:depth]) for part in parts], np.bytes_)[places]
        numbers = np.unique(folders, return_inverse=True)[1]
        if isinstance(images, LabelledImages):  # A class's only folder is the class.
            pairs = np.unique(images.labels * len(distinct) + numbers)
            folders[np.bincount(pairs // len(distinct))[images.labels] == 1] = b""
        if numbers.any() and (folders != b"").any():
            yield folders


def _numbered(keys: NDArray[Any]) -> Numbers:
    """Equal for equal keys. An empty or zero key is like no other."""
    return np.where(
        keys == keys.dtype.type(),
        -1 - np.arange(len(keys)),
        np.unique(keys, return_inverse=True)[1],
    )


def _joined(keys: list[NDArray[Any]]) -> Numbers:
    """Each image's group, from 0, where images that share any key are in one."""
    count, firsts = len(keys[0]), []
    for key in keys:
        _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    roots = label_components(count, np.tile(np.arange(count), len(keys)), np.concatenate(firsts))
    return np.asarray(np.unique(roots, return_inverse=True)[1])


def _choose(
    images: Classed,
    groups: Numbers,
    image_draws: NDArray[np.float64],
    may_go: Mask,
    total: int,
    least: int,
) -> Mask:
    assert images.facts is not None
    # The first name, and not the lowest draw, which would favour large groups.
    first = np.empty(groups.max() + 1, np.int64)
    first[groups] = np.arange(len(groups))
    shared = np.flatnonzero(np.bincount(groups)[groups] > 1)
    names = np.array(
        [path.rpartition(b"/")[2] for path in images.paths[shared].tolist()], np.bytes_
    )
    shared = shared[np.lexsort([images.facts["fingerprint"][shared], names])]
    numbers, places = np.unique(groups[shared], return_index=True)
    first[numbers] = shared[places]
    draws = image_draws[first]
    order = np.lexsort([images.facts["fingerprint"][first], draws])
    order = order[np.bincount(groups, ~may_go)[order] == 0]
    choice = _Choice(images, groups, order)
    # A detector's rare classes are not worth as much of the training as a classifier's are.
    room = max(total * (_MOST_SHARE_OF_FOLDERS if choice.has_boxes else 0.5), 1)
    for label in choice.rarest_first():
        for group in choice.groups_with(label, _MOST_SHARE * total):
            if choice.held_of_class[label] >= least:
                break
            choice.take(group, room)
    choice.take_all(order[draws[order] < SHARE], room=_MOST_SHARE * total)
    for group in order[~choice.held[order]].tolist():
        if draws[group] >= SHARE and choice.images >= _LEAST_SHARE * total:
            break
        choice.take(group, room=max(_MOST_SHARE * total, 1))
    if not choice.held_of_class.any():
        choice.take_any(order)
    return np.asarray(choice.held[groups])


class _Choice:
    """The groups that are held out. No class loses its last group in training."""

    def __init__(self, images: Classed, groups: Numbers, order: Numbers) -> None:
        owners, labels, count = groups, images.labels, len(images.classes)
        self.has_boxes = isinstance(images, BoxedImages)
        if isinstance(images, BoxedImages):
            usable = ~(images.crowd | images.empty())
            owners, labels = groups[images.box_images()[usable]], labels[usable]
        pairs, self.amounts = np.unique(owners * count + labels, return_counts=True)
        self.owners, self.labels = np.divmod(pairs, max(count, 1))
        self.sizes = np.bincount(groups)
        self.starts = np.searchsorted(self.owners, np.arange(len(self.sizes) + 1))
        self.in_training = np.bincount(self.labels, minlength=count)
        self.by_class = np.split(self.owners[self.labels.argsort()], self.in_training.cumsum())
        self.held_of_class = np.zeros(count, np.int64)
        self.held, self.images = np.zeros(len(self.sizes), np.bool_), 0
        self.places = np.full(len(self.sizes), -1)  # in `order`, which has those that may go
        self.places[order] = np.arange(len(order))

    def rarest_first(self) -> list[int]:
        return [
            label
            for label in self.in_training.argsort(kind="stable")
            if self.in_training[label] > 1
        ]

    def groups_with(self, label: int, most: float) -> list[int]:
        """In `order`, but those of over `most` images come last, the smallest first."""
        own = self.by_class[label][self.places[self.by_class[label]] >= 0]
        return list(own[np.lexsort([self.places[own], self.sizes[own] * (self.sizes[own] > most)])])

    def take(self, group: int, room: float) -> None:
        if not self.held[group] and self.images + self.sizes[group] <= room:
            self._take(np.array([group]), slice(self.starts[group], self.starts[group + 1]))

    def take_all(self, groups: Numbers, room: float) -> None:
        """Or none."""
        groups = groups[~self.held[groups]]
        if self.images + self.sizes[groups].sum() <= room:
            self._take(groups, np.isin(self.owners, groups))

    def _take(self, groups: Numbers, pairs: slice | Mask) -> None:
        labels, losses = np.unique(self.labels[pairs], return_counts=True)
        if (self.in_training[labels] > losses).all():
            self.held[groups] = True
            self.images += self.sizes[groups].sum()
            self.in_training[labels] -= losses
            np.add.at(self.held_of_class, self.labels[pairs], self.amounts[pairs])

    def take_any(self, order: Numbers) -> None:
        """A detector's validation needs a box, even one of a class that training then lacks."""
        boxed = order[np.diff(self.starts)[order] > 0]
        if not self.has_boxes or not len(boxed) or len(np.unique(self.owners)) < 2:
            self.held[:] = False
        else:
            self.held[boxed[self.sizes[boxed].argmin()]] = True
