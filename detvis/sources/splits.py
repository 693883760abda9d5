"""What sources call their splits."""

import re

from detvis.system.text import tidy

TRAIN, VALIDATION, TEST, TRAINVAL = "train", "validation", "test", "trainval"
# The key of a source's images where it has no splits.
WHOLE = "whole"
HOLDOUT = "holdout"

_SPLIT_OF_WORD = {
    word + ending: split
    for split, words in {
        TRAIN: "train training",
        VALIDATION: "val valid validation validate minival dev eval evaluation",
        TEST: "test testing",
        TRAINVAL: "trainval",
        HOLDOUT: "holdout heldout",
    }.items()
    for word in words.split()
    for ending in ("", "set", "data", "images", "labels")
}
_KIND_FOLDER = re.compile(r"(jpeg|png)?(images?|imgs?)|labels?|annotations?|annots?|anns?|xmls?")
_PART_FOLDER = re.compile(r"(.*[\W_])?(images?|imgs?|part|batch|chunk|shard|zip)[\W_]?\d+")


def is_kind_folder(name: str) -> bool:
    """Whether its name says only what kind of file it holds, as `images` does."""
    return bool(_KIND_FOLDER.fullmatch(name.lower()))


def is_part_folder(name: str) -> bool:
    """Whether it is a numbered part of a download."""
    return bool(_PART_FOLDER.fullmatch(name.lower()))


def split_named_in(text: str) -> str | None:
    """By the last word that names one, as in `annotations/instances_val2017.json`."""
    words = re.findall("[a-z]+", re.sub("test.?dev", "test", text.lower()))
    return next((_SPLIT_OF_WORD[word] for word in reversed(words) if word in _SPLIT_OF_WORD), None)


def split_name(text: str) -> str:
    """For a text that is known to name a split. It may be a word of the user's own."""
    return split_named_in(tidy(text)) or tidy(text).lower() or WHOLE
