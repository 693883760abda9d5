"""From the names in an annotation file to the images on this machine.

Names that share a folder as written are looked for in one folder here. So an image that is missing
is reported, and a namesake from another split or patient does not take its place.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from detvis.errors import UserError
from detvis.images import IMAGE_SUFFIXES
from detvis.sources.listing import subfolders, walk
from detvis.sources.splits import split_named_in
from detvis.system.text import plain

_NAMES_TO_TRY = 100
# Below a file that was given as the source, whose folder may be a whole home folder.
_DEPTH_BELOW_A_FILE = 4

# The image, or else all that could be meant: none, or several.
Found = str | list[str]


class _Folder:
    def __init__(self, path: str, names: list[str]) -> None:
        self.path = path
        self.names = set(names)
        self.parts = plain(path).split("/")

    @cached_property
    def loose(self) -> dict[str, list[str]]:
        """By name in any letter case, and for images also with no suffix."""
        index: dict[str, list[str]] = {}
        for name in sorted(self.names):
            key = plain(name)
            for spelling in (key, _stem(key)) if key.endswith(IMAGE_SUFFIXES) else (key,):
                index.setdefault(spelling, []).append(name)
        return index

    def matches(self, name: str) -> list[str]:
        if name in self.names:
            return [f"{self.path}/{name}"]
        found = next((self.loose[key] for key in _keys(name) if key in self.loose), [])
        return [f"{self.path}/{match}" for match in found]


class Finder:
    def __init__(self, source: Path) -> None:
        self.source = Path(os.path.abspath(source))
        self.root = self.source if self.source.is_dir() else self.source.parent

    @cached_property
    def listing(self) -> dict[str, list[str]]:
        if self.source.is_dir():
            return walk(self.root)
        return _readable(self.root, _DEPTH_BELOW_A_FILE)

    @cached_property
    def neighbours(self) -> dict[str, list[str]]:
        """Beside the source's folder. Deeper only in such as images/train, not other data."""
        found = _readable(self.root.parent, 1)
        for child in map(Path, list(found)):
            if child != self.root.parent and (
                "image" in child.name.lower() or split_named_in(child.name)
            ):
                found |= _readable(child, 2)
        return found

    def names_in(self, folder: str) -> list[str]:
        known: dict[str, list[str]] = vars(self).get("listing", {})  # Only if it has been made.
        return known.get(folder) or _readable(Path(folder), 0).get(folder, [])

    def find(self, names: Sequence[str], home: str, split: str | None) -> list[Found]:
        """`home` is the folder of the annotation file."""
        groups: dict[str, list[tuple[int, str]]] = {}
        for item, written in enumerate(names):
            folder, slash, name = written.strip().replace("\\", "/").rpartition("/")
            groups.setdefault(folder or slash, []).append((item, name))
        found: list[Found] = [[]] * len(names)
        lost = {
            folder: own
            for folder, own in groups.items()
            if not self._as_written(folder, own, home, found)
        }
        if lost:
            wanted = sum(map(len, lost.values()))
            searched = _Search(self.listing, str(self.root), home, split).run(lost)
            if len(searched) < wanted and not (searched and self.source.is_dir()):
                nearby = _Search(self.neighbours, str(self.root.parent), home, split).run(lost)
                searched = max(searched, nearby, key=len)
            for item, match in searched.items():
                found[item] = match
        return found

    def _as_written(
        self, written: str, names: list[tuple[int, str]], home: str, found: list[Found]
    ) -> bool:
        for base in dict.fromkeys([home, str(self.root)] if written else [home]):
            folder = os.path.normpath(os.path.join(base, written))
            with suppress(OSError, ValueError):
                there = set(os.listdir(folder))
                if all(name in there for _, name in names):
                    for item, name in names:
                        found[item] = f"{folder}/{name}"
                    return True
        return False


class _Search:
    def __init__(
        self, listing: dict[str, list[str]], root: str, home: str, split: str | None
    ) -> None:
        # A link and its target are one folder.
        distinct = {os.path.realpath(path): path for path in reversed(listing) if listing[path]}
        self.folders = [_Folder(path, listing[path]) for path in sorted(distinct.values())]
        self.root, self.home, self.split = root, home, split

    def run(self, groups: dict[str, list[tuple[int, str]]]) -> dict[int, Found]:
        """By item, for those that anything was found for."""
        by_last_part: dict[str, list[_Folder]] = {}
        for folder in self.folders:
            by_last_part.setdefault(folder.parts[-1], []).append(folder)
        found: dict[int, Found] = {}
        for written, names in groups.items():
            parts = plain(unquote(written)).split("/")
            found |= self._among(by_last_part.get(parts[-1], []), parts, names)
        if not found:  # The folders as written say nothing here.
            found = self._among(
                self.folders, [], [entry for names in groups.values() for entry in names]
            )
        elif "" in groups:
            found |= self._among(self.folders, [], groups[""])
        return found

    def _among(
        self, folders: list[_Folder], parts: list[str], names: list[tuple[int, str]]
    ) -> dict[int, Found]:
        if not folders:
            return {}
        sample = [name for _, name in names[:: max(1, len(names) // _NAMES_TO_TRY)]]
        # Exact names are cheap to look up, and nearly always enough.
        held = {folder: len(folder.names.intersection(sample)) for folder in folders}
        if max(held.values(), default=0) < len(set(sample)):
            held = {
                folder: sum(bool(folder.matches(name)) for name in sample) for folder in folders
            }
        ranks = {folder: self._rank(folder, parts, count) for folder, count in held.items()}
        top = max((ranks[folder] for folder in folders if held[folder]), default=None)
        best = [folder for folder in folders if ranks[folder] == top]
        # Names may be spread over subfolders, but not over another split's.
        others = [folder for folder in folders if top is None or ranks[folder][:2] == top[:2]]
        holders: dict[str, list[_Folder]] = {}
        found: dict[int, Found] = {}
        exact, home = (best[0].names, best[0].path) if len(best) == 1 else (set(), "")
        for item, name in names:
            if name in exact:
                found[item] = f"{home}/{name}"
                continue
            matches = best[0].matches(name) if len(best) == 1 else []
            if not matches:
                holders = holders or _holders(others)
                able = next((holders[key] for key in _keys(name) if key in holders), [])
                able = [folder for folder in able if ranks[folder] == top] or able
                matches = [path for folder in able for path in folder.matches(name)]
            if matches:
                found[item] = matches[0] if len(matches) == 1 else matches
        return found

    def _rank(self, folder: _Folder, parts: list[str], held: int) -> tuple[int, bool, bool, int]:
        shared = sum(takewhile(bool, map(str.__eq__, folder.parts[::-1], parts[::-1])))
        named = split_named_in(folder.path.removeprefix(self.root))
        return shared, named is not None and named == self.split, folder.path == self.home, held


def _holders(folders: list[_Folder]) -> dict[str, list[_Folder]]:
    index: dict[str, list[_Folder]] = {"": []}
    for folder in folders:
        for key in folder.loose:
            index.setdefault(key, []).append(folder)
    return index


def _keys(name: str) -> list[str]:
    """The last is for a name that gives another image suffix, or none."""
    key = plain(name)
    return [key, plain(unquote(name)), _stem(key) if key.endswith(IMAGE_SUFFIXES) else f"{key}/"]


def _stem(key: str) -> str:
    return key.rpartition(".")[0] + "/"


def _readable(folder: Path, depth: int) -> dict[str, list[str]]:
    """Like `walk`, among folders that are not all the user's own."""
    found: dict[str, list[str]] = {}
    with suppress(UserError):
        return walk(folder, depth)
    with suppress(UserError):
        found |= walk(folder, 0)
        for child in subfolders(folder) if depth else []:
            found |= _readable(child, depth - 1)
    return found
