"""For the formats that have a label file for each image: which belong together, in which split."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache

from detvis.sources.listing import read_text
from detvis.sources.splits import TRAIN, WHOLE, is_kind_folder, split_named_in
from detvis.system.text import plain

_LIST_NAME = re.compile(r"[a-z]+\d*\.txt")

PairKey = tuple[str, str]


def pair_key(path: str) -> PairKey:
    """The same for `images/train/a.JPG` and `labels/train/a.txt`."""
    folder, _, name = path.rpartition("/")
    return _without_kinds(folder), plain(name.rpartition(".")[0])


@lru_cache(maxsize=4096)
def _without_kinds(folder: str) -> str:
    return "/".join(part for part in plain(folder).split("/") if not is_kind_folder(part))


def by_pair_key(paths: Iterable[str]) -> dict[PairKey, list[str]]:
    found: dict[PairKey, list[str]] = {}
    for path in paths:
        found.setdefault(pair_key(path), []).append(path)
    return found


def by_folder_name(paths: Iterable[str], root: str, reader_version: int) -> dict[str, list[str]]:
    """Splits, by the folders that the files are in."""
    split_of = lru_cache(None)(
        lambda folder: split_named_in(os.path.relpath(folder, root)) or WHOLE
    )
    splits: dict[str, list[str]] = {}
    for path in paths:
        splits.setdefault(split_of(path.rpartition("/")[0]), []).append(path)
    # Beside bus/ and tram/, and with no other split, train/ is one more kind of thing.
    others = {pair_key(path)[0] for path in splits.get(WHOLE, [])}
    if reader_version > 1 and len(splits) == 2 and TRAIN in splits and len(others) > 1:
        return {WHOLE: sorted(splits[TRAIN] + splits[WHOLE])}
    return splits


def split_lists(folder: str, names: Iterable[str]) -> dict[str, str]:
    """Such files as `train.txt`, by split. VOC's `cat_train.txt` is none."""
    lists = [name for name in sorted(names) if _LIST_NAME.fullmatch(name.lower())]
    return {split: f"{folder}/{name}" for name in lists if (split := split_named_in(name))}


def lines_of(path: str) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
