"""What CSV files of boxes and of classes have in common, and the rule for columns left over."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from detvis.errors import UserError, first_few
from detvis.sources.problems import Problems
from detvis.sources.splits import split_named_in

CSV_SUFFIXES = (".csv", ".tsv")
_ROWS_TO_TRY = 30
_DOUBTS = {
    None: "is not used.",
    "label": "may hold the classes. If so, set data.label_column to it.",
    "split": "may hold the splits. If so, set data.split_column to it.",
    "angle": "may turn the boxes, and is not read. If so, give the upright box around each.",
}


def split_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in reader)


def top_rows(text: str) -> dict[str, list[list[str]]]:
    """By each separator that a file may have."""
    return {
        delimiter: list(islice(split_rows(text, delimiter), _ROWS_TO_TRY)) for delimiter in ",;\t|"
    }


def body_rows(
    text: str, delimiter: str, header: list[str], above: int, width: int, path: str
) -> Iterator[tuple[int, list[str]]]:
    """Numbered, and all of one width. Empty rows and repeats of the header are left out."""
    for line, row in islice(enumerate(split_rows(text, delimiter), 1), above, None):
        if any(row[width:]):
            raise UserError(f"{path}, row {line} has more cells than the header. Quote its text.")
        if any(row) and row != header:
            yield line, row + [""] * (width - len(row))


def column_key(name: str) -> str:
    """Without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def column_named(asked: str, header: Sequence[str], key: str, path: str) -> int:
    keys = list(map(column_key, header))
    if column_key(asked) not in keys:
        raise UserError(f"data.{key} is {asked}, but {path} has only {first_few(header, 12)}.")
    return header.index(asked) if asked in header else keys.index(column_key(asked))


def may_hold_splits(name: str, values: Collection[str]) -> bool:
    """As `partition` with train and test in it does, or `is_valid` with 0 and 1."""
    named = [value for value in values if re.search("train|test|^val|^dev$", value.lower())]
    if named and len(values) <= 6 and 2 * len(named) > len(values):
        return True
    is_flag = re.search("split|partition", name.lower()) or split_named_in(name)
    return bool(is_flag) and 1 < len(values) <= 3


def count_columns(origin: str, columns: Mapping[str, str | None], problems: Problems) -> None:
    """`columns` are not used. Each has the role that it may have, or None."""
    for name, role in columns.items():
        where = [f"The column {name} of {origin}"]
        problems.left_over("column", where, _DOUBTS[role], "columns" if role else None)
