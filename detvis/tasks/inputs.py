"""The files to predict, each with a name that no other has."""

import os
import unicodedata
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import NamedTuple

from detvis.errors import UserError, first_few, reject_urls
from detvis.images import IMAGE_SUFFIXES
from detvis.images.unread_formats import UNREAD_IMAGE_SUFFIXES, VIDEO_SUFFIXES
from detvis.sources.listing import files_under
from detvis.system.files import join_file_name

# Those that cannot be read are listed too, so that they are reported.
_SUFFIXES = IMAGE_SUFFIXES + UNREAD_IMAGE_SUFFIXES + VIDEO_SUFFIXES


class Input(NamedTuple):
    path: str
    name: str  # from the folder that all inputs share


def list_inputs(given: Iterable[str | os.PathLike[str]], out: Path | None = None) -> list[Input]:
    """Subfolders are searched too, but not `out`, which an earlier call may have filled."""
    paths: list[str] = []
    roots, results = [], os.path.realpath(out) if out else None
    for name in given:
        reject_urls(name)
        entry = os.path.abspath(os.path.expanduser(name))
        if not os.path.exists(entry):
            raise UserError(f"{entry} does not exist. Give image files, or folders of them.")
        if _lies_in(entry, results):
            raise UserError(f"{entry} is in {out}, and could be overwritten. Change --out.")
        roots.append(entry if os.path.isdir(entry) else os.path.dirname(entry))
        found = files_under(Path(entry), _SUFFIXES) if os.path.isdir(entry) else [entry]
        paths += [path for path in found if not _lies_in(path, results)]
    if videos := [path for path in paths if path.lower().endswith(VIDEO_SUFFIXES)]:
        raise UserError(
            f"The input has videos, which detvis cannot predict: {first_few(videos)}. "
            "Replace them with their frames as JPEG files, or give only the image files."
        )
    if not paths:
        raise UserError(f"There are no images in {first_few(roots) or 'the input'}.")
    root = os.path.commonpath(roots)
    return [Input(path, os.path.relpath(path, root)) for path in dict.fromkeys(paths)]


def _lies_in(path: str, folder: str | None) -> bool:
    return folder is not None and f"{os.path.realpath(path)}/".startswith(f"{folder}/")


def output_names(inputs: Iterable[Input], suffix: str) -> list[str]:
    """With `suffix` for their own. They stay apart where a disk ignores letter case."""
    names, taken = [], set()
    for file in inputs:
        directory, stem = os.path.split(os.path.splitext(file.name)[0])
        for number in count(1):
            ending = f"-{number}{suffix}" if number > 1 else suffix
            name = os.path.join(directory, join_file_name(stem, ending))
            if (key := unicodedata.normalize("NFC", name).casefold()) not in taken:
                break
        taken.add(key)
        names.append(name)
    return names
