"""Arrays that a node keeps between starts, so that files are parsed and checked once."""

import hashlib
import io
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from detvis.errors import UserError
from detvis.sources.staging import staged_copies
from detvis.system.cache import private_cache
from detvis.system.files import write_atomically

Arrays = dict[str, NDArray[Any]]

# Raise it when what is kept, or how it is worked out, changes.
_LAYOUT = 3


class Memo:
    def __init__(self, file: Path | None) -> None:
        self.file = file

    def read(self) -> Arrays:
        """Empty the first time."""
        if self.file:
            with suppress(OSError, ValueError, zipfile.BadZipFile), np.load(self.file) as kept:
                return dict(kept)
        return {}

    def write(self, arrays: dict[str, Any]) -> None:
        if self.file:
            packed = io.BytesIO()
            np.savez(packed, **arrays)
            with suppress(OSError):
                write_atomically(self.file, packed.getvalue())


@contextmanager
def memo(downloaded_path: str | None, subject: str) -> Iterator[Memo]:
    """One rank at a time holds it, so the others find its work done. It may keep nothing."""
    with ExitStack() as held:
        try:
            folder = private_cache(downloaded_path, f"checked-{_LAYOUT}")
            folder.mkdir(exist_ok=True)
            file = staged_copies(folder, subject)
            held.enter_context(FileLock(file.with_suffix(".lock")))
            kept = Memo(file)
        except (UserError, OSError):
            kept = Memo(None)
        yield kept


def compute_cached(
    downloaded_path: str | None,
    subject: str,
    inputs: Iterable[NDArray[Any]],
    compute: Callable[[], dict[str, Any]],
) -> Arrays:
    """Return the arrays of `compute`, which runs only if `inputs` have changed for `subject`."""
    state = hashlib.sha256()
    for array in inputs:
        state.update(f"{array.shape}".encode())
        state.update(array.tobytes())
    with memo(downloaded_path, subject) as cache:
        arrays = cache.read()
        if str(arrays.get("digest")) != state.hexdigest():
            arrays = {name: np.asarray(value) for name, value in compute().items()}
            cache.write(arrays | {"digest": state.hexdigest()})
    return arrays


def stamps(files: Iterable[str | bytes]) -> NDArray[np.int64]:
    """[N, 2]: size and time of change, which unlike the time of writing cannot be set back."""
    rows = []
    for file in files:
        try:
            status = os.stat(file)
            rows.append((status.st_size, status.st_ctime_ns))
        except OSError:
            rows.append((-1, -1))
    return np.array(rows, dtype=np.int64).reshape(-1, 2)
