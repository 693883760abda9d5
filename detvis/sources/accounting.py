"""Files that a reader has no use for: each is counted, and some stop the training."""

import os
from collections.abc import Iterable

from detvis.errors import UserError
from detvis.images import IMAGE_SUFFIXES
from detvis.images.unread_formats import start_of, unread_container, unread_image, unread_labels
from detvis.sources.problems import Problems

LABEL_SUFFIXES = (".json", ".xml", ".txt", ".csv", ".tsv")
_FILES_TO_OPEN = 20
_MISNAMED = "an image whose name has no image suffix. Add .jpg or .png to such names."
# More images than this are unlikely to be a tool's stray files.
_MANY, _LARGE_SHARE = 5, 0.25


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def are_many(count: int, total: int) -> bool:
    return count >= _MANY and count > _LARGE_SHARE * total


def count_other_files(
    files: Iterable[str], images: Iterable[str], problems: Problems, by_directory: bool = False
) -> None:
    """`files` are neither readable images nor labels in use. `images` are the readable ones.

    With `by_directory`, a conversion must have its original's directory name, which is its class.
    """
    stems: set[str] = set()
    for text, group in _by_format(files).items():
        if text and (text == _MISNAMED or unread_image(group[0], start_of(group[0]))):
            stems = stems or {stem for file in images for stem in _stems(file, by_directory)}
            converted = [file for file in group if stems & _stems(file, by_directory)]
            problems.left_over("original of a converted image", converted, f"is {text}")
            lost = sorted({*group} - {*converted})
            problems.left_over("image in a format that is not read", lost, f"is {text}", "images")
        else:
            problems.left_over(
                "other file", group, f"is {text or 'no image, and no labels in use.'}"
            )


def refuse_unread_formats(files: Iterable[str]) -> None:
    """For a source in which nothing was found. The commonest format is named."""
    groups = [(len(group), text, group[0]) for text, group in _by_format(files).items() if text]
    if groups:
        _, text, file = max(groups)
        raise UserError(f"{file} is {text}")


def _by_format(files: Iterable[str]) -> dict[str | None, list[str]]:
    """A few files of each suffix are opened. The rest are taken to be the same."""
    by_suffix: dict[str, list[str]] = {}
    for path in files:
        suffix = os.path.splitext(path.lower().replace(".nii.gz", ".nii"))[1]
        by_suffix.setdefault("" if suffix[1:].isdigit() else suffix, []).append(path)
    groups: dict[str | None, list[str]] = {}
    for paths in by_suffix.values():
        opened = {file: _format_of(file) for file in paths[:: -(-len(paths) // _FILES_TO_OPEN)]}
        usual = max(opened.values(), key=list(opened.values()).count)
        for path in paths:
            groups.setdefault(opened.get(path, usual), []).append(path)
    return groups


def _format_of(path: str) -> str | None:
    start = start_of(path)
    if path.lower().endswith(LABEL_SUFFIXES):
        return unread_labels(start)
    if start.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return _MISNAMED
    return unread_image(path, start) or unread_container(path)


def _stems(path: str, by_directory: bool) -> set[str]:
    """a.png may have been made from a.dcm, and a.dcm.png too."""
    name = "/".join(path.lower().split("/")[-2 if by_directory else -1 :])
    return {name, os.path.splitext(name.removesuffix(".gz"))[0]}
