"""Which Parquet files make up a table, as Spark, Hugging Face and Delta Lake lay them out."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from detvis.errors import UserError, import_extra
from detvis.sources.finder import Finder
from detvis.sources.listing import with_suffix
from detvis.sources.splits import split_named_in

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_DELTA_LOG = "_delta_log"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Part:
    """One file, and what its place in the table says of its rows."""

    path: str
    split: str | None
    partition: dict[str, Any]
    # From a Delta log: which rows are not deleted, and the columns that the file names otherwise.
    kept: pa.BooleanArray | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    delta_directory: str | None = None

    def state(self) -> bytes:
        """Changes when the rows do: unlike the time of writing, `ctime` cannot be set back."""
        status = os.stat(self.path)
        facts = (self.path, status.st_size, status.st_ctime_ns, self.partition, self.renamed)
        kept = b"" if self.kept is None else self.kept.to_numpy(zero_copy_only=False).tobytes()
        return repr(facts).encode(errors="surrogateescape") + kept

    def schema(self) -> pa.Schema:
        stored = pq.read_schema(self.path)
        own = [field.with_name(self.renamed.get(field.name, field.name)) for field in stored]
        added = [pa.field(name, pa.string()) for name in self.partition if name not in stored.names]
        return pa.schema(own + added, stored.metadata)

    def rows(self, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Numbered rows, read a page at a time however large the row groups are."""
        with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20) as file:
            names = [
                name for name in file.schema_arrow.names if self.renamed.get(name, name) in columns
            ]
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                if self.kept is None or number >= len(self.kept) or self.kept[number].as_py():
                    yield number, self.partition | {self.renamed.get(k, k): row[k] for k in row}


def find_parts(finder: Finder) -> list[Part]:
    """Empty if the source is no table."""
    source = finder.source
    if source.is_file() and not source.name.lower().endswith(PARQUET_SUFFIXES):
        return []
    for above in source.parents:
        if (above / _DELTA_LOG).is_dir():
            raise UserError(
                f"{source} may hold rows that were deleted. Give the Delta table {above}."
            )
    if source.is_file():
        return [Part(str(source), None, {})]
    parts, tables = [], set()
    for path in with_suffix(finder.listing, PARQUET_SUFFIXES):
        names = Path(path).relative_to(source).parts
        folders = [source.joinpath(*names[:depth]) for depth in range(len(names))]
        if table := next((folder for folder in folders if (folder / _DELTA_LOG).is_dir()), None):
            tables.add(table)
        # Spark keeps unfinished work in folders such as _temporary.
        elif not any(name.startswith("_") and "=" not in name for name in names):
            pairs = [map(unquote, name.split("=", 1)) for name in names[:-1] if "=" in name]
            partition = {key: None if value == _NULL_PARTITION else value for key, value in pairs}
            split = split_named_in("/".join(name for name in names if "=" not in name))
            parts.append(Part(path, split, partition))
    for table in sorted(tables):
        parts += _delta_parts(table, split_named_in(str(table.relative_to(source))))
    return parts


def _delta_parts(folder: Path, split: str | None) -> list[Part]:
    deltalake = import_extra("deltalake", f"The Delta table {folder}")
    try:
        table = deltalake.DeltaTable(folder)
        added = pa.table(table.get_add_actions()).to_pylist()
        masks = pa.table(table.deletion_vectors())
    except deltalake.exceptions.DeltaError as error:
        raise UserError(f"Cannot read the Delta table {folder}: {error}") from None
    if not added:
        raise UserError(f"The Delta table {folder} has no rows.")
    kept = {
        os.path.realpath(unquote(uri).removeprefix("file://")): mask.values
        for uri, mask in zip(masks["filepath"].to_pylist(), masks["selection_vector"], strict=True)
    }
    renamed = {
        field.metadata.get("delta.columnMapping.physicalName", field.name): field.name
        for field in table.schema().fields
    }
    parts = []
    for action in added:
        path = os.path.join(folder, unquote(action["path"]).removeprefix("file:"))
        partition = {renamed.get(k, k): v for k, v in (action.get("partition") or {}).items()}
        mask = kept.pop(os.path.realpath(path), None)
        parts.append(Part(path, split, partition, mask, renamed, str(folder)))
    if kept:
        raise UserError(f"Cannot tell which rows of {folder} were deleted. Copy it to Parquet.")
    return parts
