"""A table of images and labels, copied once per node into a pack that any row can be read from."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from detvis.errors import UserError, first_few
from detvis.settings import ClassifierData
from detvis.sources.class_names import normalize_class_name
from detvis.sources.class_resolution import reject_multi_label_cells
from detvis.sources.csv_tables import count_columns, may_hold_splits
from detvis.sources.finder import Finder
from detvis.sources.problems import Problems
from detvis.sources.records import Category, LabelledImages, Pack, categories, pack_paths
from detvis.sources.splits import TEST, WHOLE, split_name
from detvis.sources.staging import stage_version, staged_copies
from detvis.sources.tables.columns import Columns, choose_columns, class_names
from detvis.sources.tables.parquet import Part
from detvis.sources.tables.subsets import require_single_subset
from detvis.system.cache import private_cache

# Part of a staged copy's name: raise it when the files in it change.
_LAYOUT = 3
_ROWS_TO_SAMPLE = 10_000

# A name, and its id if other ids have that name too, or else -1.
_ClassKey = tuple[str, int]


class _Row(NamedTuple):
    content: bytes  # empty if `path` is an image file
    path: str
    label: str
    label_id: int | None
    is_name_shared: bool  # whether another id of the ClassLabel has this name
    split: str
    group: str | None


def read_table(
    source: Path, parts: list[Part], data: ClassifierData, problems: Problems
) -> dict[str, LabelledImages]:
    if data.reader_version >= 3:
        require_single_subset(source, parts, data)
    keys = (data.image_column, data.label_column, data.split_column, data.group_by)
    state = hashlib.sha256(repr((_LAYOUT, keys, data.reader_version >= 3)).encode())
    for part in parts:
        try:
            state.update(part.state())
        except OSError as error:
            raise UserError(f"Cannot read {part.path}: {error.strerror}.") from None
    copies = packs_of(source, data.downloaded_path)
    folder = stage_version(copies, state.hexdigest(), partial(_write_pack, source, parts, data))
    with np.load(folder / "rows.npz") as rows:
        classes = tuple(map(Category, rows["ids"].tolist(), rows["names"].tolist()))
        reject_multi_label_cells(rows["cell_labels"].tolist(), data, source)
        spans, groups = rows["spans"], rows["groups"]
        packs = (Pack(folder / "images.bin"),) if (spans[:, 0] >= 0).any() else ()
        whole = LabelledImages(
            rows["paths"],
            rows["labels"],
            classes,
            packs,
            spans,
            groups=groups if len(groups) else None,
        )
        splits = rows["splits"]
        count_columns(str(source), json.loads(str(rows["unused"])), problems)
        problems.left_over("row with no label", rows["unlabelled"].tolist(), "has no label.")
    return {name: whole.select(splits == name) for name in np.unique(splits).tolist()}


def locate_image_files(
    images: LabelledImages, split: str, finder: Finder, problems: Problems
) -> LabelledImages:
    """For the rows of a table that have a path and no bytes, the files on this machine."""
    if images.spans is None or not (rows := np.flatnonzero(images.spans[:, 0] < 0).tolist()):
        return images
    paths = list(map(images.path, range(len(images))))
    directories = {os.path.dirname(paths[row]) for row in rows}
    existing = {path for path in directories if os.path.isabs(path) and os.path.isdir(path)}
    moved_rows = [row for row in rows if os.path.dirname(paths[row]) not in existing]
    matches = finder.find([paths[row] for row in moved_rows], str(finder.root), split)
    is_found = np.ones(len(images), np.bool_)
    for row, match in zip(moved_rows, matches, strict=True):
        if isinstance(match, str):
            paths[row] = match
            continue
        state = f"could be any of {first_few(match)}" if match else "is missing"
        message = (
            f"A row of {finder.source} has a path and no image bytes, and {paths[row]} {state}. "
            "Put the image files beside the table, or embed their bytes in it."
        )
        problems.bad_file("ambiguous image" if match else "missing image", paths[row], message)
        is_found[row] = False
    return replace(images, paths=pack_paths(paths)).select(is_found)


def packs_of(source: Path, downloaded_path: str | None) -> Path:
    return staged_copies(private_cache(downloaded_path, "tables"), os.path.abspath(source))


def _write_pack(source: Path, parts: Sequence[Part], data: ClassifierData, folder: Path) -> None:
    paths, labels, splits, groups, ends = [], [], [], [], [0]
    ids: dict[_ClassKey, int] = {}
    unlabelled: list[str] = []
    with (folder / "images.bin").open("wb") as pack:
        for row in (row for part in parts for row in _rows(part, data, unlabelled)):
            ends.append(ends[-1] + pack.write(row.content))
            paths.append(row.path)
            labels.append((row.label, (row.label_id or 0) if row.is_name_shared else -1))
            splits.append(row.split)
            groups += [] if row.group is None else [row.group]
            if row.label_id is not None:
                ids[labels[-1]] = row.label_id
    if not paths:
        raise UserError(f"{source} has no rows with an image and a label.")
    if WHOLE in splits and len(set(splits)) > 1:
        raise UserError(
            f"Only some rows of {source} have a split: not {paths[splits.index(WHOLE)]}."
        )
    if 0 < len(groups) < len(paths):
        raise UserError(f"Only some files of {source} have the column {data.group_by}.")
    classes = _number_classes(set(labels), ids, data.reader_version)
    indices = {key: index for index, key in enumerate(classes)}
    np.savez(
        folder / "rows.npz",
        paths=pack_paths(paths),
        labels=[indices[label] for label in labels],
        splits=splits,
        spans=np.column_stack([np.where(np.diff(ends), 0, -1), ends[:-1], ends[1:]]),
        groups=pack_paths(groups),
        unlabelled=np.array(unlabelled, np.str_),
        unused=json.dumps(_unused_columns(parts, data)),
        names=[name for name, _ in classes],
        ids=list(classes.values()),
        cell_labels=np.array([key[0] for key in classes if key not in ids], np.str_),
    )
    pa.default_memory_pool().release_unused()


def _number_classes(
    keys: set[_ClassKey], declared_ids: dict[_ClassKey, int], reader_version: int
) -> dict[_ClassKey, int]:
    """Each class's id, in the order of the classes."""
    default_ids = {name: id_ for id_, name in categories(name for name, _ in keys)}
    ordered = sorted(keys, key=lambda key: (default_ids[key[0]], key[1]))
    ids = {key: declared_ids.get(key, default_ids[key[0]]) for key in ordered}
    # The class lists of two splits may give one id to two names.
    if reader_version >= 3 and len(set(ids.values())) < len(ids):
        return {key: index for index, key in enumerate(ordered)}
    return ids


def _columns(part: Part, data: ClassifierData) -> Columns:
    asked = data.image_column, data.label_column, part.path, data.split_column, data.group_by
    return choose_columns(part.schema(), *asked)


def _unused_columns(parts: Sequence[Part], data: ClassifierData) -> dict[str, str | None]:
    """With `split` for one that may hold the splits."""
    values: dict[str, set[str]] = {}
    for part in parts:
        columns, schema = _columns(part, data), part.schema()
        unused = [field for field in schema if field.name not in columns.in_use()]
        names = [
            field.name
            for field in unused
            if _may_be_words(field.type) and not (columns.split or part.split)
        ]
        values = {field.name: set[str]() for field in unused} | values
        for _, row in islice(part.rows(names), _ROWS_TO_SAMPLE if names else 0):
            for name in names:
                if len(values[name]) < _ROWS_TO_SAMPLE:
                    values[name].add(str(row[name]))
    return {name: "split" if may_hold_splits(name, own) else None for name, own in values.items()}


def _may_be_words(kind: pa.DataType) -> bool:
    return (
        str(kind).removeprefix("large_").startswith(("string", "dictionary", "bool", "int", "uint"))
    )


def _rows(part: Part, data: ClassifierData, unlabelled: list[str]) -> Iterator[_Row]:
    try:
        columns = _columns(part, data)
        names = list(map(str, class_names(part.schema(), columns.label)))
        normalize = normalize_class_name if data.reader_version >= 3 else str
        name_counts = Counter(map(normalize, names) if data.reader_version >= 3 else ())
        for number, row in part.rows(columns.in_use()):
            where = f"{part.path}, row {number}"
            split = part.split or WHOLE
            if columns.split:
                split = split_name(_text(row[columns.split]))
            label = row[columns.label]
            # Hugging Face publishes test sets with -1 for every label.
            if label in (None, "") or label != label or (names and label == -1):
                if split == TEST:
                    unlabelled.append(where)
                    continue
                raise UserError(f"{where} has no {columns.label}. Filter such rows out.")
            content, name = _image(row[columns.image])
            if content:
                # The name decides the order and the hold-out, as a file's does.
                name = row.get(columns.name or "") or name
                name = name or hashlib.sha256(content).hexdigest()[:16]
                path = f"{os.path.basename(part.path)}, row {number}: /{name}"
            elif not (path := name or ""):
                raise UserError(f"{where} has no image bytes. Filter such rows out.")
            group = _text(row[columns.group]) if columns.group else None
            label, label_id = _label(label, names, where)
            label = normalize(label)
            is_name_shared = label_id is not None and name_counts[label] > 1
            yield _Row(content or b"", path, label, label_id, is_name_shared, split, group)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {part.path} as Parquet: {error}") from None


def _text(value: object) -> str:
    return "" if value is None else str(value)


def _image(value: Any) -> tuple[bytes | None, str | None]:
    """From a binary column, or from a struct of the bytes and a path."""
    fields = value.values() if isinstance(value, dict) else [value]
    content = next((item for item in fields if isinstance(item, bytes)), None)
    return content, next((item for item in fields if isinstance(item, str)), None)


def _label(value: Any, names: Sequence[str], where: str) -> tuple[str, int | None]:
    if isinstance(value, float):  # As Spark's StringIndexer writes them.
        if not value.is_integer():
            raise UserError(f"{where} has the label {value}. A class is text or a whole number.")
        value = int(value)
    if type(value) is int and 0 <= value < len(names):
        return names[value], value
    return str(value).strip(), None
