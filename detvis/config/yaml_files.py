"""YAML as plain JSON values, within limits on size and nesting."""

import os
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from detvis.errors import UserError, first_line

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with every alias written out

_PLAIN_TAGS = ("map", "seq", "str", "int", "float", "bool", "null", "merge")
_TAG = "tag:yaml.org,2002:"
_LETTERS_PER_VALUE = 50


def read_yaml(path: str | os.PathLike[str]) -> bytes:
    """No more than it takes to see that the file is too long. Raises `OSError`."""
    with open(path, "rb") as file:
        return file.read(MAX_BYTES + 1)


def parse_yaml(
    text: bytes | str, origin: str, version: tuple[int, int] | None = None, as_text: bool = False
) -> Any:
    """A date stays text, as it does on a master. With `as_text`, so do numbers and booleans."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{origin} is over {MAX_BYTES:,} bytes of YAML. Make it shorter.")
    yaml = YAML(typ="safe", pure=True)  # Determined's parser. PyYAML would read 2e-4 as text.
    yaml.version = version
    try:
        if (top := yaml.compose(text)) is None:
            return None
        _make_plain(top, ("timestamp", "value", *("int", "float", "bool") * as_text), origin)
        constructor: SafeConstructor = yaml.constructor
        return constructor.construct_document(top)
    except RecursionError:
        raise _too_deep(origin) from None
    except (YAMLError, ValueError, KeyError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        # ruamel's message about a key that is there twice goes on with both values.
        problem = (getattr(error, "problem", None) or first_line(error)).partition(" with value")[0]
        raise UserError(f"{origin}{where} is not valid YAML: {problem}.") from None


def _make_plain(top: Any, kept_as_text: tuple[str, ...], origin: str) -> None:
    """Before anything is built: a few lines of aliases can stand for billions of values."""
    waiting, values = [(top, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        kind, inner = str(node.tag).removeprefix(_TAG), list[Any]()
        if node.id == "scalar":
            values += len(node.value) // _LETTERS_PER_VALUE
        else:
            inner = (
                node.value if node.id == "sequence" else [n for pair in node.value for n in pair]
            )
        if (values := values + len(inner)) > MAX_VALUES:
            raise UserError(f"{origin} stands for over {MAX_VALUES:,} values. Make it shorter.")
        if depth > MAX_DEPTH:
            raise _too_deep(origin)
        if kind in kept_as_text:
            node.tag = f"{_TAG}str"
        elif kind not in _PLAIN_TAGS:
            raise YAMLError(f"line {node.start_mark.line + 1} has the tag {kind}")
        if node.id == "mapping" and any(key.id != "scalar" for key in inner[::2]):
            raise YAMLError(f"from line {node.start_mark.line + 1} on, a key is not plain text")
        waiting += [(child, depth + 1) for child in inner]


def _too_deep(origin: str) -> UserError:
    return UserError(f"{origin} is nested over {MAX_DEPTH} levels deep, or holds itself.")
