"""One spelling for each class across sources, splits and `data.classes`, or an error."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from detvis.errors import UserError, first_few
from detvis.settings import ClassedData
from detvis.sources.class_names import get_class_key, match_class_names, normalize_class_name
from detvis.sources.problems import Problems
from detvis.sources.records import Category, Classed
from detvis.sources.survey import Read, Readers

_LIST_PUNCTUATION = "[](){}'\" "


def resolve_classes(read: Read[Classed]) -> Read[Classed]:
    """Wrap `read` for one survey: a class gets its spelling in `data.classes`, else its first."""
    known_names: list[str] = []

    def read_source(source: Path, data: Any, problems: Problems) -> Readers[Classed]:
        readers = read(source, data, problems)
        if data.reader_version < 3:
            return readers
        # Of all splits so far: each split may use only one of two ids that share a name.
        used_classes: set[Category] = set()

        def read_split(reader: Callable[[Problems], Classed], problems: Problems) -> Classed:
            images = reader(problems)
            used_classes.update(images.classes[label] for label in np.unique(images.labels))
            classes = _respell_classes(images.classes, used_classes, known_names, data, source)
            return replace(images, classes=classes)

        return {split: partial(read_split, reader) for split, reader in readers.items()}

    return read_source


def _respell_classes(
    classes: tuple[Category, ...],
    used_classes: Collection[Category],
    known_names: list[str],
    data: ClassedData,
    source: Path,
) -> tuple[Category, ...]:
    """Appends the names of new classes to `known_names`."""
    renames = data.classes if isinstance(data.classes, Mapping) else {}
    targets = [*(data.classes or ()), *filter(None, renames.values()), *known_names]
    targets = list(dict.fromkeys(targets))
    qualified_names = set(map(normalize_class_name, renames))
    names = {}
    for category in classes:
        name = normalize_class_name(category.name)
        qualified_name = _get_qualified_name(category)
        names[category] = qualified_name if qualified_name in qualified_names else name
    # Apart, so that an unused class, such as Roboflow's supercategory, conflicts with nothing.
    used = [category for category in classes if category in used_classes]
    for group in (used, [category for category in classes if category not in used_classes]):
        indices = match_class_names([names[category] for category in group], targets)
        names |= {c: targets[i] for c, i in zip(group, indices, strict=True) if i is not None}
    if data.classes and not renames:  # A list, which drops all other classes.
        kept_keys = set(map(get_class_key, data.classes))
        used = [category for category in used if get_class_key(names[category]) in kept_keys]
    used_names = {category: names[category] for category in used}
    _require_distinct_ids(used_names, renames, source)
    _require_distinct_spellings(used_names.values(), targets, source)
    known_names += set(used_names.values()).difference(targets)
    return tuple(category._replace(name=names[category]) for category in classes)


def _get_qualified_name(category: Category) -> str:
    return f"{normalize_class_name(category.name)}#{category.id}"


def _require_distinct_ids(
    names: Mapping[Category, str], renamed_names: Collection[str], source: Path
) -> None:
    groups: dict[str, list[Category]] = {}
    for category, name in names.items():
        groups.setdefault(name, []).append(category)
    for name, group in groups.items():
        if name and (len(group) == 1 or name in renamed_names):
            continue
        example = ", ".join(f"{_get_qualified_name(category)!r}: NAME" for category in group)
        if not name:
            raise UserError(
                f"The class with id {group[0].id} in {source} has an empty name. Name it there, or "
                f"set data.classes to {{{example}}}."
            )
        raise UserError(
            f"The class ids {first_few(category.id for category in group)} in {source} share the "
            f"name {name!r}. Set data.classes to {{{example}}}: equal names merge them, and "
            "different names keep them apart."
        )


def _require_distinct_spellings(names: Collection[str], targets: list[str], source: Path) -> None:
    """`K` and `k` may be two classes, and `Rose` and `rose` one: only the user knows."""
    spellings: dict[str, set[str]] = {}
    for name in (*names, *targets):
        spellings.setdefault(get_class_key(name), set()).add(name)
    for name in sorted(set(names).difference(targets)):
        if others := spellings[get_class_key(name)] - {name}:
            other = min(others)
            raise UserError(
                f"The class {name!r} in {source} differs from {other!r} only in spelling. Set "
                f"data.classes to {{{name!r}: {other!r}}} to merge them, or to "
                f"{{{name!r}: {name!r}, {other!r}: {other!r}}} to keep them apart."
            )


def reject_multi_label_cells(names: Iterable[str], data: ClassedData, origin: object) -> None:
    """A cell that is a list of other classes, such as `rot rust`, is not a class of its own."""
    if data.reader_version < 3:
        return

    def get_key(text: str) -> str:
        return get_class_key(text.strip(_LIST_PUNCTUATION))

    names = sorted(set(names))
    keys, configured_keys = set(map(get_key, names)), set(map(get_key, data.classes or ()))
    for name in names:
        # A list in data.classes settles every label: it is either kept or dropped.
        if get_key(name) in configured_keys or (configured_keys and isinstance(data.classes, list)):
            continue
        for separator in (r"[,;|/+&]", r"[,;|/+&\s]"):
            parts = set(map(get_key, re.split(separator, name))) - {""}
            if len(parts) > 1 and parts <= keys:
                raise UserError(
                    f"The label {name!r} in {origin} lists the classes {first_few(sorted(parts))}, "
                    "and multi-label data is not supported. Set data.classes to "
                    f"{{{name!r}: {name!r}}} if it is one class, or to {{{name!r}: null}} to "
                    "drop it."
                )
