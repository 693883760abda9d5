"""From the text of `data.source` to a path on this node."""

import hashlib
import os
from functools import partial
from pathlib import Path

from detvis.errors import UserError, file_error
from detvis.sources import shapes
from detvis.sources.archives import is_archive, unpack
from detvis.sources.downloads import DOWNLOADS, download_set
from detvis.sources.memo import stamps
from detvis.sources.staging import stage, stage_version, staged_copies
from detvis.system.cache import data_folder, private_cache

_SHAPES = {
    "detection": shapes.write_detection,
    "translation": shapes.write_translation,
    "classification": shapes.write_classification,
}


def locate(source: str, downloaded_path: str | None, task: str) -> Path:
    """A file or folder on this node, fetched and unpacked under `downloaded_path` if needed."""
    if "://" in source:
        from detvis.sources.remote import stage_remote  # fsspec is slow to import.

        return stage_remote(source, downloaded_path)
    path = _on_this_node(source, downloaded_path, task)
    try:
        if not is_archive(path):
            return path
    except OSError as error:
        raise file_error(error, f"Cannot read {path}: {error.strerror}.") from None
    copies = staged_copies(private_cache(downloaded_path, "sources"), os.path.abspath(path))
    version = hashlib.sha256(stamps([str(path)]).tobytes()).hexdigest()
    return stage_version(copies, version, lambda folder: unpack(path, folder, str(path)))


def _on_this_node(source: str, downloaded_path: str | None, task: str) -> Path:
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    folder = data_folder(downloaded_path)
    if source == "shapes":
        return stage(
            private_cache(downloaded_path, f"shapes-{task}-{shapes.VERSION}"), _SHAPES[task]
        )
    if source in DOWNLOADS:
        if DOWNLOADS[source].task != task:
            raise UserError(f"{source} is a data set for {DOWNLOADS[source].task}, not {task}.")
        fill = partial(download_set, DOWNLOADS[source], downloaded_path)
        return stage(folder / source, fill, shared=True)
    names = ["shapes", *(name for name, known in DOWNLOADS.items() if known.task == task)]
    advice = f"Give a folder, a file, a URL, or one of: {', '.join(names)}."
    if os.path.exists(folder / path):  # It may be another user's, with other data.
        advice = f"If you mean {folder / path}, give that path."
    elif "DET_TASK_ID" in os.environ:
        advice = "A container sees a node's folder only if bind_mounts lists it. " + advice
    raise UserError(f"The data source {source} does not exist. {advice}")
