"""A CSV of file names and their classes, as Kaggle has them."""

import csv
import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from detvis.errors import UserError, first_few
from detvis.settings import ClassifierData
from detvis.sources.accounting import is_image
from detvis.sources.class_names import normalize_label_text
from detvis.sources.csv_tables import (
    body_rows,
    column_key,
    column_named,
    count_columns,
    may_hold_splits,
    top_rows,
)
from detvis.sources.finder import Finder
from detvis.sources.listing import read_text
from detvis.sources.problems import Problems
from detvis.sources.splits import TEST, TRAIN, WHOLE, split_name, split_named_in
from detvis.system.text import plain

_USUAL_LABELS = "classname labelname label labels class category target diagnosis dx breed species"
_USUAL_SPLITS = "split set subset partition dataset"


class Listed(NamedTuple):
    """The images of a split."""

    paths: list[str]
    labels: list[str]
    groups: list[str] | None = None


@dataclass
class ClassList:
    path: str
    lines: list[int]
    columns: dict[str, list[str]]  # without the one of the files
    files: list[str]

    def usual(self, names: str) -> str | None:
        keys = {column_key(name): name for name in reversed(self.columns)}
        return next((keys[name] for name in names.split() if name in keys), None)

    def asked(self, name: str, key: str) -> str:
        return list(self.columns)[column_named(name, list(self.columns), key, self.path)]

    def split_column(self, data: ClassifierData) -> str | None:
        if data.split_column:
            return self.asked(data.split_column, "split_column")
        name = self.usual(_USUAL_SPLITS)
        return name if name and any(map(split_named_in, set(self.columns[name]))) else None

    def rivals_the_folders(self, images: list[str]) -> bool:
        """Whether a column may hold classes, and none says the same as a level of folders."""
        by_stem = {_stem(image): image for image in images}
        paths = [file if "/" in file else by_stem.get(_stem(file), file) for file in self.files]
        levels = list(zip(*(path.split("/")[-2::-1] for path in paths), strict=False))
        few = [
            column for column in self.columns.values() if 1 < len(set(column)) <= len(column) / 3
        ]
        few += [self.columns[name]] if (name := self.usual(_USUAL_LABELS)) else []
        return bool(few) and not any(
            len(set(level)) == len(set(values)) == len(set(zip(level, values, strict=True)))
            for values in few
            for level in levels
            if len(set(level)) > 1 and not all(map(split_named_in, set(level)))
        )


def read_class_list(path: str, images: list[str], data: ClassifierData) -> ClassList | None:
    """None if none of its columns names the images."""
    text, stems = read_text(path), set(map(_stem, images))
    try:
        tops = top_rows(text)
        # Classes such as 0 and 1 may be names of files too, and they repeat.
        hits = {
            (delimiter, place): len({_stem(row[place]) for row in rows if row[place:]} & stems)
            for delimiter, rows in tops.items()
            for place in range(max(map(len, rows), default=0))
        }
        if not any(hits.values()):
            return None
        delimiter, place = max(hits, key=hits.__getitem__)
        top = tops[delimiter]
        first = next(
            n
            for n, row in enumerate(top)
            if row[place:] and (_stem(row[place]) in stems or is_image(row[place]))
        )
        # The header is the first row that is about as wide as those below it.
        least = max(2, sum(map(bool, top[first])) - 1)
        above = next((n + 1 for n in range(first) if sum(map(bool, top[n])) >= least), 0)
        header = top[above - 1] if above else [str(n + 1) for n in range(len(top[first]))]
        rows = list(body_rows(text, delimiter, header, above or first, len(header), path))
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}.") from None
    if len(named := [column_key(name) for name in header if name]) > len(set(named)):
        raise UserError(f"{path} has two columns of one name. Remove one.")
    cells = [[row[n] for _, row in rows] for n in range(len(header))]
    if data.image_column:
        place = column_named(data.image_column, header, "image_column", path)
    else:
        able = [
            n
            for n in range(len(header))
            if hits.get((delimiter, n), 0) > 0.8 * hits[delimiter, place]
        ]
        place = _column_of_files(able or [0], header, cells, path)
    columns = {name: cells[n] for n, name in enumerate(header) if name and n != place}
    return ClassList(path, [line for line, _ in rows], columns, cells[place])


def _column_of_files(able: list[int], header: list[str], cells: list[list[str]], path: str) -> int:
    """Where files are named by numbers, a row's own number looks like a name too."""
    able = [n for n in able if is_image(cells[n][0])] or able
    able = [
        n for n in able if not re.fullmatch(r"|index|unnamed\d*", column_key(header[n]))
    ] or able
    if len({tuple(map(_stem, cells[n])) for n in able}) > 1:
        names = first_few(header[n] for n in able)
        raise UserError(f"{path} may name its images in {names}. Set data.image_column to one.")
    return max(able, key=lambda n: len(cells[n][0]))


def listed_images(
    table: ClassList, finder: Finder, data: ClassifierData, problems: Problems
) -> dict[str, Listed]:
    """By split. A test set's list may have no classes."""
    whole = split_named_in(os.path.relpath(table.path, finder.root)) or WHOLE
    split_column = table.split_column(data)
    group_column = table.usual(column_key(data.group_by)) if data.group_by else None
    rest = [name for name in table.columns if name not in (split_column, group_column)]
    labels, label_columns = _labels(table, rest, data, is_optional=whole == TEST)
    unused = [name for name in rest if name not in label_columns]
    roles = {
        name: "split"
        if not split_column and may_hold_splits(name, set(table.columns[name]))
        else None
        for name in unused
    }
    count_columns(table.path, roles, problems)
    items: dict[str, list[int]] = {}
    for item, label in enumerate(labels):
        split = table.columns[split_column][item] if split_column else whole
        if not split or not (label or split_name(split) == TEST):
            what = "class" if split else "split"
            raise UserError(f"{table.path}, row {table.lines[item]} has no {what}. Fill it in.")
        if label:
            items.setdefault(split_name(split), []).append(item)
    found: dict[str, Listed] = {}
    for split, own in items.items():
        names, home = [table.files[item] for item in own], os.path.dirname(table.path)
        paths = finder.find(names, home, TRAIN if split == WHOLE else split)
        rows: dict[str, int] = {}
        for item, name, path in zip(own, names, paths, strict=True):
            where = f"{table.path}, row {table.lines[item]}"
            if not isinstance(path, str):
                state = f"could be any of {first_few(path)}" if path else "is missing"
                kind = "ambiguous image" if path else "missing image"
                problems.bad_file(kind, name, f"{where}: the image {name} {state}.")
            elif labels[rows.setdefault(path, item)] != labels[item]:
                raise UserError(f"{where} gives {name} a second class. An image has one class.")
        groups = [table.columns[group_column][n] for n in rows.values()] if group_column else None
        found[split] = Listed(list(rows), [labels[item] for item in rows.values()], groups)
    return found


def _labels(
    table: ClassList, rest: list[str], data: ClassifierData, is_optional: bool
) -> tuple[list[str], list[str]]:
    """Each row's class, and the columns that they come from."""
    name = table.usual(_USUAL_LABELS) or (rest[0] if len(rest) == 1 and not is_optional else None)
    if data.label_column and not (is_optional and not table.usual(column_key(data.label_column))):
        name = table.asked(data.label_column, "label_column")
    if name:
        cells = (normalize_label_text(cell, data.reader_version) for cell in table.columns[name])
        # A spreadsheet or pandas may write a whole number as 2.0.
        return [re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in cells], [name]
    flags = [column for column in rest if set(table.columns[column]) <= {"0", "1", "0.0", "1.0"}]
    marked = [
        [column for column in flags if table.columns[column][n][0] == "1"]
        for n in range(len(table.files))
    ]
    if len(flags) > 1 and all(len(own) == 1 for own in marked):
        return [normalize_label_text(own[0], data.reader_version) for own in marked], flags
    if is_optional:
        return [""] * len(table.files), []
    raise UserError(
        f"{table.path} has no clear column of classes. "
        f"Set data.label_column to one of: {first_few(rest, 12) or 'none fits'}."
    )


def _stem(name: str) -> str:
    return re.sub(r"\.[a-z][a-z0-9]{1,3}$", "", plain(name.replace("\\", "/").rpartition("/")[2]))
