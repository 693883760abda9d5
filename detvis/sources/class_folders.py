"""A folder for each class, with or without a folder for each split."""

import re
from collections.abc import Iterable
from itertools import chain, groupby

from detvis.errors import UserError, first_few
from detvis.settings import ClassifierData
from detvis.sources.accounting import are_many
from detvis.sources.problems import Problems
from detvis.sources.splits import (
    HOLDOUT,
    TEST,
    WHOLE,
    is_kind_folder,
    is_part_folder,
    split_name,
    split_named_in,
)

# The images in each folder, by the names that lead to it.
Tree = dict[tuple[str, ...], list[str]]

WANTED = "Give a folder for each class, a CSV of file names and classes, or Parquet files."
_MASKS = r"masks?|seg(mentations?)?|labels?|annotations?|ground[\W_]?truths?|gt"
_MASK_FOLDER = re.compile(rf"(.*[\W_])?({_MASKS})")
_MASK_FILE = re.compile(rf"(.+)[_ -]({_MASKS})(_\d)?")
# Folders with such names are groups of images, and not a second level of classes.
_NUMBERED_GROUP = re.compile(
    r"(patient|subject|case|video|vid|clip|scan|slide|session|batch|day|part|[psv])[\W_]?\d.*"
)


def classes_by_folder(
    root: str, images: Iterable[str], data: ClassifierData, problems: Problems
) -> dict[str, dict[str, list[str]]]:
    """The images of each class, in each split."""
    tree: Tree = {}
    for folder, files in groupby(images, lambda path: path[len(root) : path.rindex("/")]):
        tree.setdefault(tuple(folder.split("/")[1:]), []).extend(files)
    depth = data.class_depth or (1 if data.reader_version == 1 else None)
    if data.reader_version > 1:
        tree = _without_masks(tree, problems)
    tree = _inside_wrappers(tree, problems, keep_splits=True)
    trees = _splits(tree, data, root, problems)
    classes = {
        place[0]
        for branch in trees.values()
        if len(_branches(branch)) > 1
        for place in branch
        if place
    }
    found = {}
    for split, own in trees.items():
        branches = _branches(own)
        # Images that are in one folder, such as test/images, have no labels.
        if len(trees) > 1 and classes and len(branches) < 2 and not branches.keys() & classes:
            message = f"has no class: its split, {split}, needs a folder for each class."
            key = None if split == TEST else "images"
            problems.left_over("image in no class", _files(own), message, key)
        else:
            found[split] = _classes(own, depth, root, problems)
    return found


def _branches(tree: Tree) -> dict[str, Tree]:
    found: dict[str, Tree] = {}
    for place, files in tree.items():
        if place:
            found.setdefault(place[0], {})[place[1:]] = files
    return found


def _files(tree: Tree) -> list[str]:
    return sorted(path for files in tree.values() for path in files)


def _inside_wrappers(tree: Tree, problems: Problems, keep_splits: bool = False) -> Tree:
    """Past the lone folders that unpacking leaves."""
    while len(branches := _branches(tree)) == 1:
        ((name, inner),) = branches.items()
        names = _branches(inner).keys()
        is_last = not names or (len(names) == 1 and is_kind_folder(min(names)) and not keep_splits)
        if is_last or (
            keep_splits and split_named_in(name) and not any(map(split_named_in, names))
        ):
            break
        _count_loose(tree, problems)
        tree = inner
    return tree


def _count_loose(tree: Tree, problems: Problems) -> None:
    loose, message = tree.get((), []), "is beside the folders. Put it in the folder of its class."
    key = "images" if are_many(len(loose), sum(map(len, tree.values()))) else None
    problems.left_over("image in no class", loose, message, key)


def _splits(tree: Tree, data: ClassifierData, root: str, problems: Problems) -> dict[str, Tree]:
    branches = _branches(tree)
    named = list(filter(split_named_in, branches))
    # A folder named "train" that holds images and no folders is a class, beside "bus" and "car".
    nested = [name for name in named if _branches(branches[name])]
    others = [name for name in branches if name not in named]
    is_asked = data.train_split or data.validation_split or data.reader_version == 1
    if len(nested) == len(named) == 1 and others and not is_asked:
        if not data.class_depth:
            raise UserError(
                f"In {root}, {nested[0]} may be a split, or a class like {first_few(others)}. "
                "For a class, set data.class_depth to 1. For a split, set data.train_split."
            )
        nested = []
    if not nested:
        return _splits_inside_classes(tree) if data.reader_version > 1 else {WHOLE: tree}
    _count_loose(tree, problems)
    splits: dict[str, Tree] = {}
    inner = {name: _inside_wrappers(branch, problems) for name, branch in branches.items()}
    classes = _branches(inner[nested[0]]).keys()
    for name in branches:
        # A folder that holds the same classes is a split too, whatever it is called.
        if name in named or set() < _branches(inner[name]).keys() <= classes:
            if split_name(name) in splits:
                raise UserError(f"{root} has two folders for {split_name(name)}. Rename one.")
            splits[split_name(name)] = inner[name]
        else:
            problems.left_over("image in no split", _files(inner[name]), "is in no split's folder.")
    return splits


def _splits_inside_classes(tree: Tree) -> dict[str, Tree]:
    """Such as cat/train and cat/test."""
    splits: dict[str, Tree] = {}
    for place, files in tree.items():
        if len(place) < 2 or not place[1].isalpha() or not (split := split_named_in(place[1])):
            return {WHOLE: tree}
        splits.setdefault(split, {}).setdefault((place[0], *place[2:]), []).extend(files)
    return splits if splits.keys() - {TEST, HOLDOUT} else {WHOLE: tree}


def _classes(tree: Tree, depth: int | None, root: str, problems: Problems) -> dict[str, list[str]]:
    branches = _branches(tree)
    if len(branches) > 1 and all(map(split_named_in, branches)):
        raise UserError(f"{root} has the splits {first_few(branches)}, and no classes. {WANTED}")
    if {"traina", "trainb"} <= {name.lower() for name in branches}:
        raise UserError(f"{root} has CycleGAN's trainA and trainB. {WANTED}")
    if not depth and (lower := _rival_classes(branches)):
        raise UserError(
            f"The classes of {root} may be {first_few(branches)}, or one level down "
            f"{first_few(lower)}. Set data.class_depth to 1 for the first, or 2 for the second."
        )
    if not depth and len(branches) > 1 and all(map(is_part_folder, branches)):
        raise UserError(
            f"{first_few(branches)}, in {root}, look like parts of a download. If they are the "
            f"classes, set data.class_depth to 1, or for those in them to 2. {WANTED}"
        )
    depth, found = depth or 1, dict[str, list[str]]()
    for place, files in tree.items():
        if len(place) >= depth:
            found.setdefault(place[depth - 1], []).extend(files)
    if not found:
        raise UserError(f"{root} has no class folders{f' {depth} deep' * (depth > 1)}. {WANTED}")
    loose = [path for place, files in tree.items() if len(place) < depth for path in files]
    _count_loose({(): loose} | {(name,): files for name, files in found.items()}, problems)
    return found


def _rival_classes(branches: dict[str, Tree]) -> list[str]:
    """The folders one level down, unless they are plainly patients, videos or the like."""
    below = [
        [name for name in _branches(branch) if not is_kind_folder(name)]
        for branch in branches.values()
    ]
    names = [name for own in below for name in own if not _NUMBERED_GROUP.fullmatch(name.lower())]
    if 2 * sum(map(bool, below)) <= len(below) or len(set(names)) < 2:
        return []
    are_words = 2 * sum(not re.search(r"\d", name) for name in names) > len(names)
    return sorted(set(names)) if are_words or 2 * len(set(names)) <= len(names) else []


def _without_masks(tree: Tree, problems: Problems) -> Tree:
    """A mask has its image's name, in a folder for masks or with `_mask` at its end."""
    names = (path[path.rindex("/") :] for files in tree.values() for path in files)
    text = "/".join(chain(*tree, names)).lower()
    if not any(word in text for word in ("mask", "seg", "label", "annotation", "truth", "gt")):
        return tree

    def key(place: tuple[str, ...], path: str) -> tuple[str, ...]:
        stem = path.lower().rpartition("/")[2].rpartition(".")[0]
        folders = map(str.lower, place)
        return (
            *(name for name in folders if _MASK_FOLDER.fullmatch(name) or not is_kind_folder(name)),
            stem,
        )

    keys = {path: key(place, path) for place, files in tree.items() for path in files}
    there, masks = set(keys.values()), set()
    for path, (*folders, stem) in keys.items():
        plain = [name for name in folders if not _MASK_FOLDER.fullmatch(name)]
        of_image = (*plain, found[1] if (found := _MASK_FILE.fullmatch(stem)) else stem)
        if of_image != keys[path] and of_image in there:
            masks.add(path)
    problems.left_over("image that is a mask", sorted(masks), "is the mask of another image.")
    kept = {place: [file for file in files if file not in masks] for place, files in tree.items()}
    return {place: files for place, files in kept.items() if files}
