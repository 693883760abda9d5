"""Normalization and matching of class names, for every reader, merge and saved model."""

import re
import unicodedata
from collections.abc import Sequence

from detvis.system.text import tidy

_INVISIBLE_CHARACTERS = re.compile("[\x00\u00ad\u200b\u200e\u200f\u2060\ufeff]")
# Not at either end, where a hyphen is a sign: `-1`, `AB-`.
_WORD_SEPARATOR = re.compile(r"(?<=.)[_-](?=.)")


def normalize_class_name(name: str) -> str:
    """The stored form: NFC, single spaces, and no invisible characters. It renders as `name`."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE_CHARACTERS.sub("", name).split()))


def normalize_label_text(text: str, reader_version: int) -> str:
    """For a CSV cell or a VOC tag, to which reader versions 1 and 2 apply NFKC."""
    return normalize_class_name(text) if reader_version >= 3 else tidy(text)


def get_class_key(name: str) -> str:
    """Equal for spellings of one class: ignores case, compatibility forms and word separators."""
    folded = unicodedata.normalize("NFKC", normalize_class_name(name)).casefold()
    return _WORD_SEPARATOR.sub(" ", unicodedata.normalize("NFKC", folded))


def match_class_names(names: Sequence[str], known_names: Sequence[str]) -> list[int | None]:
    """For each of `names`, the index of its class in `known_names`, or None.

    An exact match comes first, and a looser one counts only if it is unique in both lists, because
    a list may hold `K` and `k` as two classes.
    """
    indices: list[int | None] = [None] * len(names)
    for get_key in (str, normalize_class_name, get_class_key):
        known_groups = _group_indices([get_key(name) for name in known_names])
        for key, group in _group_indices([get_key(name) for name in names]).items():
            candidates = known_groups.get(key, [])
            is_unique = len(candidates) == len({names[index] for index in group}) == 1
            if candidates and (is_unique or get_key is str):
                for index in group:
                    indices[index] = candidates[0] if indices[index] is None else indices[index]
    return indices


def _group_indices(keys: Sequence[str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups
