"""Writing files so that neither a crash nor a second command leaves them in parts."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from detvis.errors import UserError

_MAX_NAME_BYTES = 255


def join_file_name(stem: str, suffix: str) -> str:
    """Return `stem + suffix`, with `stem` truncated to the file system's limit on a name."""
    while len(os.fsencode(stem + suffix)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + suffix


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path, durably: bool = True) -> Iterator[Path]:
    """A file to write, which takes the place of `path` when it is whole."""
    # The name of `path` may already have the maximum length, so it cannot be extended.
    partial = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.partial")
    try:
        yield partial
        if durably:
            flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, torn or of another kind."""
    with suppress(OSError, ValueError, RecursionError):
        found = json.loads(path.read_bytes())
        return found if isinstance(found, dict) else {}
    return {}


def checksum(path: Path) -> str:
    state = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            state.update(chunk)
    return state.hexdigest()


def in_the_way(path: Path, option: str = "--out") -> UserError:
    return UserError(f"{path} exists, and is not as detvis wrote it. Move it, or change {option}.")


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def claim_folder(folder: Path, lock_name: str, is_ours: Callable[[], bool]) -> Iterator[None]:
    """Hold a folder for one command, unless writing there could overwrite a user's files."""
    lock = folder / lock_name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A copy by `cp run/* elsewhere` has no hidden files, and is still ours.
        if any(folder.iterdir()) and not lock.exists() and not is_ours():
            raise UserError(f"{folder} holds other files. Give --out a new or empty folder.")
        file = lock.open("a")
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}. Change --out.") from None
    with file:
        try:
            # Unlike flock, this lock does not live on in forked loader workers.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(
                f"Another command is writing in {folder}. Wait for it, or change --out."
            ) from None
        yield
