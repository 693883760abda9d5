"""Where a node keeps data sets, weights and compiled kernels between runs."""

import os
from pathlib import Path

from detvis.errors import UserError, file_error


def data_folder(downloaded_path: str | None) -> Path:
    if downloaded_path:
        return Path(downloaded_path).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "detvis"


def private_cache(downloaded_path: str | None, name: str) -> Path:
    """A folder that no other user can plant files in: compiled kernels are run as they are."""
    folder = data_folder(downloaded_path) / f"detvis-cache-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from None
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Change data.downloaded_path.")
    return folder / name


def unwritable(folder: Path, error: OSError) -> UserError:
    return file_error(
        error,
        f"Cannot write {folder}: {error.strerror}. "
        "Set data.downloaded_path to a writable folder with enough room.",
    )
