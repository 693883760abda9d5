"""The files of a data set, without those that other programs leave among them."""

import os
from collections.abc import Iterator
from pathlib import Path

from detvis.errors import UserError

_STRAY_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN"}
_ANY_DEPTH = 64
# What detvis itself writes may be in a source: its folders have these marks, or such a name.
_MARKS = {".detvis-run", ".detvis-search", ".detvis-predictions"}
_OWN_FOLDER, _OWN_SHEET = "detvis-cache-", "-check.jpg"


def walk(folder: Path | str, depth: int = _ANY_DEPTH) -> dict[str, list[str]]:
    """The names of the files in each folder, by its absolute path. Links are followed."""
    return dict(_walk(os.path.abspath(folder), depth, ()))


def with_suffix(listing: dict[str, list[str]], suffixes: tuple[str, ...]) -> list[str]:
    """Sorted paths. Letter case does not matter in a suffix."""
    return sorted(
        f"{folder}/{name}"
        for folder, names in listing.items()
        if _may_have(names, suffixes)
        for name in names
        if name.lower().endswith(suffixes)
    )


def _may_have(names: list[str], suffixes: tuple[str, ...]) -> bool:
    """Most folders have none, and one search tells that ten times as fast."""
    text = "/".join(names).lower()
    return any(suffix in text for suffix in suffixes)


def paths_in(listing: dict[str, list[str]]) -> list[str]:
    return [f"{folder}/{name}" for folder, names in listing.items() for name in names]


def files_under(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    return with_suffix(walk(folder), suffixes)


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in _entries(str(folder)) if entry.is_dir())


def _walk(folder: str, depth: int, above: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    real = os.path.realpath(folder)
    if real in above:  # A link that leads back up.
        return
    if not (entries := _entries(folder, unless_ours=bool(above))) and above:
        return
    names = [entry.name for entry in entries if not entry.is_dir()]
    is_runs = folder.endswith("/runs")
    yield folder, [name for name in names if not name.endswith(_OWN_SHEET)] if is_runs else names
    for entry in entries if depth else []:
        if entry.is_dir():
            yield from _walk(entry.path, depth - 1, (*above, real))


def _entries(folder: str, unless_ours: bool = False) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            entries = {entry.name: entry for entry in found}
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    is_ours = os.path.basename(folder).startswith(_OWN_FOLDER) or entries.keys() & _MARKS
    if unless_ours and is_ours:
        return []
    return [
        entry for name, entry in entries.items() if name[0] != "." and name not in _STRAY_FOLDERS
    ]


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: str | Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
