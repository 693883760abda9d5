"""Detects Parquet files of several tables, such as the configs of a Hugging Face repository."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pyarrow as pa

from detvis.config.yaml_files import parse_yaml
from detvis.errors import UserError, first_few
from detvis.settings import ClassifierData
from detvis.sources.listing import read_text
from detvis.sources.splits import is_part_folder
from detvis.sources.tables.columns import choose_columns, class_names
from detvis.sources.tables.parquet import Part

_FRONT_MATTER = re.compile(r"\s*---\s*?\n(.*?)\n---", re.DOTALL)
_SHARD_NAME = re.compile(r"^(.+)-\d+-of-\d+")
_MAX_LISTED_SUBSETS = 20


def require_single_subset(source: Path, parts: Sequence[Part], data: ClassifierData) -> None:
    """The files of a split must share one config, or else one location, and one class list."""
    patterns = _read_config_patterns(source / "README.md")
    subsets: dict[str | None, dict[str, None]] = {}
    class_lists: dict[str | None, dict[tuple[str, ...], str]] = {}
    for part in parts:
        path = os.path.relpath(part.path, source)
        configs = [name for name, own in patterns.items() if any(fnmatchcase(path, p) for p in own)]
        subsets.setdefault(part.split, {}).update(
            {" and ".join(configs) or _get_location(part, source): None}
        )
        if names := _read_class_names(part, data):
            class_lists.setdefault(part.split, {}).setdefault(names, path)
    for found in (*subsets.values(), *(files.values() for files in class_lists.values())):
        if len(found) > 1:
            raise UserError(
                f"{source} holds several subsets: {first_few(found, _MAX_LISTED_SUBSETS)}. Set "
                "data.source to the directory or files of one, or to a list of those to merge."
            )


def _get_location(part: Part, source: Path) -> str:
    """The directory below `source`, without partitions and shards, then any series of shards."""
    directory = os.path.relpath(part.delta_directory or os.path.dirname(part.path), source)
    names = [name for name in directory.split("/") if "=" not in name and not is_part_folder(name)]
    names += _SHARD_NAME.findall(os.path.basename(part.path))
    return "/".join(name for name in names if name != ".") or "."


def _read_class_names(part: Part, data: ClassifierData) -> tuple[str, ...]:
    with suppress(pa.ArrowException, OSError):  # Reported when the rows are read.
        schema = part.schema()
        if b"huggingface" in (schema.metadata or {}):
            label = choose_columns(schema, data.image_column, data.label_column, part.path).label
            return tuple(class_names(schema, label))
    return ()


def _read_config_patterns(card: Path) -> dict[str, list[str]]:
    """Each config's `data_files`. Any other README gives none."""
    with suppress(UserError, KeyError, TypeError):
        if match := _FRONT_MATTER.match(read_text(card)):
            configs = parse_yaml(match[1], str(card), as_text=True)["configs"]
            return {
                str(config["config_name"]): _flatten_patterns(config["data_files"])
                for config in configs
            }
    return {}


def _flatten_patterns(data_files: Any) -> list[str]:
    """From a pattern, a list, `{split: ..., path: ...}`, or patterns by split."""
    if isinstance(data_files, dict):
        return _flatten_patterns(data_files.get("path") or list(data_files.values()))
    if isinstance(data_files, list):
        return [pattern for entry in data_files for pattern in _flatten_patterns(entry)]
    return [str(data_files)]
