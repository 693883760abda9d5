"""Which columns of a table hold the image, its label, its name and its split."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from detvis.errors import UserError, first_few

_USUAL_IMAGES = ("content", "image", "img")
_USUAL_LABELS = ("label", "labels", "class", "category", "target", "label_index", "class_name")
_USUAL_NAMES = ("path", "file_name", "filename", "file")
# Spark's binaryFile source adds this beside the path.
_NEVER_LABELS = (*_USUAL_NAMES, "length", "split", "id", "index", "__index_level_0__")


class Columns(NamedTuple):
    image: str
    label: str
    name: str | None
    split: str | None
    group: str | None

    def in_use(self) -> list[str]:
        return [name for name in self if name]


def choose_columns(
    schema: pa.Schema,
    image: str | None,
    label: str | None,
    origin: object,
    split: str | None = None,
    group: str | None = None,
) -> Columns:
    def one_of(key: str, asked: str | None, able: list[str], usual: Sequence[str]) -> str:
        if asked:
            found = [asked] if asked in able else _named(able, [asked.lower()])
        else:
            found = _named(able, usual) or [
                name for name in able if name.lower() not in _NEVER_LABELS
            ]
        if len(found) != 1:
            raise UserError(
                f"{origin} has no clear {key} column{f' named {asked}' if asked else ''}. "
                f"Set data.{key}_column to one of: {first_few(able, 12) or 'none fits'}."
            )
        return found[0]

    for column in schema:
        if pa.types.is_struct(column.type) and column.type.get_field_index("nChannels") >= 0:
            raise UserError(
                f"{origin} holds decoded pixels. Read the files with Spark's binaryFile format."
            )
    images = [field.name for field in schema if _holds_bytes(field.type)]
    if not images:
        raise UserError(
            f"{origin} has no column of image bytes, only {first_few(schema.names, 12)}."
        )
    plain = [field.name for field in schema if _is_plain(field.type)]
    labels = [name for name in plain if not pa.types.is_temporal(schema.field(name).type)]
    return Columns(
        one_of("image", image, images, _USUAL_IMAGES),
        one_of("label", label, labels, _USUAL_LABELS),
        next(iter(_named(plain, _USUAL_NAMES)), None),
        one_of("split", split, plain, ()) if split else next(iter(_named(plain, ["split"])), None),
        next(iter(_named(plain, [group.lower()] if group else [])), None),
    )


def class_names(schema: pa.Schema, label: str) -> list[str]:
    """What Hugging Face calls each number of a label column, if it wrote the file."""
    stored: Any = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return list(stored.get("info", {}).get("features", {}).get(label, {}).get("names", []))


def _is_plain(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or _holds_bytes(kind))


def _named(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Those that have the first of `names` that any has, in any letter case."""
    matches = ([column for column in columns if column.lower() == name] for name in names)
    return next((found for found in matches if found), [])


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        # Where every row has only a path, pandas infers the type null for `bytes`.
        return any(_holds_bytes(field.type) or field.name == "bytes" for field in kind)
    return str(kind) in ("binary", "large_binary", "binary_view")
