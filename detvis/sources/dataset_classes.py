"""The classes of custom Datasets, matched by name between training and validation."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from detvis.errors import UserError, first_few
from detvis.sources.class_names import get_class_key, match_class_names, normalize_class_name
from detvis.sources.records import Category


def match_dataset_classes(
    train: Any,
    validation: Any,
    train_labels: Any,
    validation_labels: Any,
    reader_version: int,
    allow_new_labels: bool = False,
) -> tuple[tuple[Category, ...], tuple[dict[int, int], dict[int, int]]]:
    """The classes, and for each Dataset a mapping from its labels to indices into them.

    Without names, the classes are training's labels, and with `allow_new_labels` validation's too.
    """
    train_ids, validation_ids = (
        np.unique(own).tolist() for own in (train_labels, validation_labels)
    )
    if reader_version >= 3:
        names = _get_class_names(train)
        _require_distinct_names(names, train_ids, "training")
    else:
        names = list(map(str, getattr(train, "classes", ())))
    unnamed_ids = sorted({*train_ids, *(validation_ids if allow_new_labels else ())})
    classes = tuple(Category(*pair) for pair in enumerate(names)) or tuple(
        Category(id_, str(id_)) for id_ in unnamed_ids
    )
    train_mapping = {category.id: index for index, category in enumerate(classes)}
    if reader_version < 3 or len(_find_class_lists(train) | _find_class_lists(validation)) < 2:
        return classes, (train_mapping, train_mapping)
    validation_names = _get_class_names(validation)
    if not (names and validation_names) or any(map(_has_target_transform, (train, validation))):
        raise UserError(
            "The training and validation Datasets are built on different `classes`, and a wrapper "
            "or a target_transform may change their labels. Give both Datasets one list "
            "`classes`, and labels that index it."
        )
    _require_distinct_names(validation_names, validation_ids, "validation")
    matches = match_class_names(validation_names, names)
    mapping = {label: index for label, index in enumerate(matches) if index is not None}
    if unknown := [
        name
        for label, name in enumerate(validation_names)
        if label in validation_ids and label not in mapping
    ]:
        raise UserError(
            f"The validation Dataset has classes that training lacks: {first_few(unknown)}. "
            f"Training has {first_few(names)}."
        )
    return classes, (train_mapping, mapping)


def _get_class_names(dataset: Any) -> list[str]:
    """Through the wrappers that are known to keep labels. Empty if there is no list `classes`."""
    if names := list(getattr(dataset, "classes", ())):
        return [normalize_class_name(str(name)) for name in names]
    if isinstance(dataset, Subset):
        return _get_class_names(dataset.dataset)
    if not isinstance(dataset, ConcatDataset):
        return []
    first, *others = map(_get_class_names, dataset.datasets)
    if len(_find_class_lists(dataset)) > 1:
        raise UserError(
            "The Datasets of a ConcatDataset have different `classes`, so one label would stand "
            "for several classes. Give them one list of classes, and labels that index it."
        )
    return first if all(others) else []


def _find_class_lists(dataset: Any) -> set[tuple[str, ...]]:
    """As class keys: the Dataset's own list, or else those of the Datasets that it wraps."""
    if names := list(getattr(dataset, "classes", ())):
        return {tuple(get_class_key(str(name)) for name in names)}
    return {names for inner in _get_wrapped_datasets(dataset) for names in _find_class_lists(inner)}


def _has_target_transform(dataset: Any) -> bool:
    if hasattr(dataset, "classes"):
        return bool(getattr(dataset, "target_transform", None))
    return any(map(_has_target_transform, _get_wrapped_datasets(dataset)))


def _get_wrapped_datasets(dataset: Any) -> list[Any]:
    if isinstance(dataset, ConcatDataset):
        return list(dataset.datasets)
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    attributes = getattr(dataset, "__dict__", {}).values()
    return [value for value in attributes if isinstance(value, Dataset) and value is not dataset]


def _require_distinct_names(names: Sequence[str], used_labels: Sequence[int], split: str) -> None:
    """Unused labels may repeat a placeholder, as `N/A` in torchvision's COCO list."""
    key_counts = Counter(map(get_class_key, names))
    for label in (label for label in used_labels if label in range(len(names))):
        name = names[int(label)]
        if not name or key_counts[get_class_key(name)] > 1:
            raise UserError(
                f"The name {name!r} of label {label} in the {split} Dataset's `classes` is empty, "
                "or another label has it in some spelling. Give each label a distinct name."
            )
