"""Rejects `data` keys that the reader of a source would silently ignore."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from detvis.errors import UserError
from detvis.settings import ClassifierData, Data, DetectionData, as_list

T = TypeVar("T")

COLUMN_KEYS = ("image_column", "label_column", "split_column")
# These configure only the built-in readers.
_READER_KEYS = {*DetectionData.model_fields, *ClassifierData.model_fields} - {
    *("source", "reader_version", "downloaded_path", "n_cpu", "sample_interval")
}


def reject_unused_keys(data: Data, keys: Iterable[str], layout: str) -> None:
    """`keys` do not apply to `layout`. With several sources, they may apply to another."""
    if data.reader_version > 2 and len(as_list(data.source) + as_list(data.validation_source)) == 1:
        for key in filter(data.model_dump(exclude_defaults=True).get, keys):
            raise UserError(
                f"data.{key} does not apply, because data.source is read as {layout}. Remove the "
                "key, or set data.source to the file that it describes."
            )


class _AccessRecorder:
    """A proxy for `data` that records the attributes that are read."""

    def __init__(self, data: Data, names: set[str]) -> None:
        self._data, self._names = data, names

    def __getattr__(self, name: str) -> Any:
        self._names.add(name)
        return getattr(self._data, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._data.model_copy, ()


def read_with_all_keys(read: Callable[[Any], T], data: Data) -> T:
    """Return `read(data)`, which must access each reader key that is not at its default."""
    accessed: set[str] = set()
    splits = read(_AccessRecorder(data, accessed))
    for key in sorted(_READER_KEYS & data.model_dump(exclude_defaults=True).keys() - accessed):
        if data.reader_version > 2 and "model_dump" not in accessed:
            raise UserError(
                f"data.{key} is set, but the task's `datasets` does not read it, and the built-in "
                f"readers are not used. Apply data.{key} in `datasets`, or remove it."
            )
    return splits
