"""From a Spark DataFrame to a data source that needs neither Spark nor a JVM."""

import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detvis.errors import UserError
from detvis.system.cache import private_cache

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from detvis.tasks.classification.dataset import PlainDataset

# Spark's default of 128 MB would have each task hold that much.
_ROW_GROUP_BYTES = 16 << 20
_LABEL_TYPES = (
    "string",
    "varchar",
    "boolean",
    "byte",
    "short",
    "integer",
    "long",
    "float",
    "double",
)


@dataclass(frozen=True)
class SparkSource:
    """A DataFrame's rows as Parquet. It is a path: give it as `data.source`."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def dataset(self, transform: Callable[[Any], Any] | None = None) -> "PlainDataset":
        """Every row as (image, class index). `transform` takes a PIL image."""
        from detvis.settings import ClassifierData
        from detvis.sources.classification import read_labelled
        from detvis.sources.problems import Problems
        from detvis.tasks.classification.dataset import PlainDataset

        problems = Problems()
        readers = read_labelled(self.path, ClassifierData(source=str(self.path)), problems)
        splits = [read(problems) for read in readers.values()]
        problems.raise_errors()
        return PlainDataset(splits, transform)

    def loader(
        self, batch_size: int = 32, transform: Callable[[Any], Any] | None = None, **options: Any
    ) -> "DataLoader[Any]":
        """A plain PyTorch loader over `dataset`, with `DataLoader`'s own options."""
        from torch.utils.data import DataLoader

        return DataLoader(self.dataset(transform), batch_size, **options)

    def delete(self, downloaded_path: str | None = None) -> None:
        """Remove the Parquet files, and the copy that this node staged under `downloaded_path`."""
        from detvis.sources.tables.pack import packs_of

        for folder in (packs_of(self.path, downloaded_path), self.path):
            if folder.exists():
                shutil.rmtree(folder)


def from_spark(
    frame: Any,
    image_column: str | None = None,
    label_column: str | None = None,
    *,
    group_column: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> SparkSource:
    """Have Spark write the frame's images and labels into a new folder under `cache_dir`.

    `group_column` is written as `group`, for `data.group_by`.
    Unless Spark runs on this machine alone, its workers must see `cache_dir` at the same path.
    """
    import pyarrow as pa

    from detvis.sources.tables.columns import choose_columns

    schema = pa.schema(_arrow_type(frame.schema))
    columns = choose_columns(
        schema, image_column, label_column, "The DataFrame", group=group_column
    )
    if cache_dir is None:
        master = frame.sparkSession.conf.get("spark.master", "")
        if not master.startswith("local"):
            raise UserError("Give from_spark a cache_dir that the driver and all workers share.")
        cache_dir = private_cache(None, "spark")
    source = SparkSource(Path(os.path.abspath(Path(cache_dir).expanduser()), uuid.uuid4().hex))
    names = ("image", "label", "path", "split", "group")
    pairs = [(old.replace("`", "``"), new) for old, new in zip(columns, names, strict=True) if old]
    writer = frame.select([frame[f"`{old}`"].alias(new) for old, new in pairs]).write
    try:
        # With no scheme, Spark would write to the cluster's default file system.
        writer.option("parquet.block.size", _ROW_GROUP_BYTES).parquet(f"file:{source.path}")
    except BaseException:
        shutil.rmtree(source.path, ignore_errors=True)
        raise
    return source


def _arrow_type(kind: Any) -> Any:
    """As much of a Spark type as it takes to choose columns. Spark's own converter refuses some."""
    import pyarrow as pa

    name = kind.typeName()
    if name == "struct":
        return pa.struct([(field.name, _arrow_type(field.dataType)) for field in kind])
    if name == "binary":
        return pa.binary()
    return pa.string() if name in _LABEL_TYPES else pa.list_(pa.null())
