"""Making a folder once per node, whichever ranks ask for it and whenever one of them dies."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from detvis.errors import UserError
from detvis.system.cache import unwritable
from detvis.system.files import json_object

_INVENTORY = ".detvis-staged"
_FEW_FILES = 8

# Each holds a shared lock until this process ends.
_IN_USE: dict[Path, IO[str]] = {}


def stage(folder: Path, fill: Callable[[Path], None], shared: bool = False) -> Path:
    """Have `fill` write into an empty folder, which gets its name only when it is whole.

    A copy that has lost files is made again, unless it is `shared` with other users and their work.
    """
    partial = _partial(folder)
    try:
        if _is_staged(folder, shared):
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        # No timeout: a download may take hours, and the lock dies with its holder.
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not _is_staged(folder, shared):
                for leftover in (partial,) if shared else (partial, folder):
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir()
                try:
                    fill(partial)
                    (partial / _INVENTORY).write_text(json.dumps(_inventory(partial)))
                    if shared:
                        _let_all_read(partial)
                    partial.replace(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise unwritable(folder, error) from None
    return folder


def _is_staged(folder: Path, shared: bool) -> bool:
    if not (folder.is_dir() and any(folder.iterdir())):
        return False
    if not (then := json_object(folder / _INVENTORY)):
        return shared  # A user may have unpacked it there.
    is_whole = all(_amount(folder / place) >= amount for place, amount in then.items())
    if shared and not is_whole:
        raise UserError(
            f"{folder} has lost files since it was downloaded. Delete it to download it again, or "
            "give its path as data.source to use what is left."
        )
    return is_whole


def _inventory(folder: Path) -> dict[str, int]:
    """How many entries each folder has, and where they are few their sizes."""
    paths = []
    for place, _, names in os.walk(folder):
        paths += [Path(place), *(Path(place, name) for name in names if len(names) <= _FEW_FILES)]
    return {str(path.relative_to(folder)): _amount(path) for path in paths}


def _amount(path: Path) -> int:
    with suppress(FileNotFoundError):
        return (
            sum(name[0] != "." for name in os.listdir(path))
            if path.is_dir()
            else path.stat().st_size
        )
    return -1


def _let_all_read(folder: Path) -> None:
    """Whatever the umask of the user who came first."""
    for place, _, names in os.walk(folder):
        os.chmod(place, 0o755)
        for name in names:
            os.chmod(os.path.join(place, name), 0o644)


def staged_copies(cache: Path, source: str) -> Path:
    """The folder for what is made from `source`."""
    return cache / hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def stage_version(copies: Path, version: str, fill: Callable[[Path], None]) -> Path:
    """`stage` one version of a source, and remove the others that no process is using."""
    folder = copies / version[:16]
    try:
        copies.mkdir(parents=True, exist_ok=True)
        if folder not in _IN_USE:
            _IN_USE[folder] = _use_mark(folder).open("a")
            fcntl.flock(_IN_USE[folder], fcntl.LOCK_SH)
        for other in copies.glob("[!.]*"):
            with _use_mark(other).open("a") as mark, suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Renamed first, so that a crash cannot leave half of it under its name.
                shutil.rmtree(_partial(other), ignore_errors=True)
                shutil.rmtree(other.replace(_partial(other)))
    except OSError as error:
        raise unwritable(copies, error) from None
    return stage(folder, fill)


def _use_mark(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.use")


def _partial(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")
