"""A large Parquet table beside a small one and beside folders: memory, and images a second."""

import os
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import data
import detvis
from benchmarks.memory import watching_peak
from benchmarks.processes import in_new_process
from detvis.images import IMAGE_SUFFIXES
from detvis.settings import ClassifierData, ClassifierHyperparameters
from detvis.sources.classification import load_classification
from detvis.sources.listing import files_under
from detvis.training.sampling import TrainingSampler

CONFIG = Path(__file__).parent.parent / "configs/classifier/demo.yaml"
_ROUNDS, _BATCHES_A_ROUND, _BATCH = 7, 10, 32


def write_copies(photos: list[Path], copies: int, table: Path, folders: Path | None) -> None:
    """One file with row groups of 2,000 images, which is about Spark's 128 MB."""
    contents = [photo.read_bytes() for photo in photos]
    rows = [(f"{copy}-{photo.name}", photo) for copy in range(copies) for photo in photos]
    schema = pa.schema({"path": pa.string(), "content": pa.binary(), "label": pa.string()})
    with pq.ParquetWriter(table, schema, compression="none", use_dictionary=False) as writer:
        for start in range(0, len(rows), 2000):
            some = rows[start : start + 2000]
            images = [contents[place % len(photos)] for place in range(start, start + len(some))]
            columns = [[name for name, _ in some], images, [photo.parent.name for _, photo in some]]
            writer.write_table(pa.table(columns, schema=schema))
    for name, picture in rows if folders else []:
        target = Path(folders or "", picture.parent.name, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        os.symlink(picture, target)


def train(table: Path, validation: Path, scratch: Path) -> tuple[float, int]:
    # The table repeats the validation photos. Version 2 still validates on them.
    keys = {"data.source": table, "data.validation_source": validation, "data.reader_version": 2}
    more = {"data.downloaded_path": scratch, "hyperparameters.max_batches": 100}
    began = time.perf_counter()
    with watching_peak() as peak, redirect_stdout(None):
        detvis.train(CONFIG, keys | more, out=scratch / table.stem)
    return time.perf_counter() - began, peak[0]


def loading_rates(sources: list[Path], scratch: Path) -> list[float]:
    """On one core, in turns."""
    torch.set_num_threads(1)
    crops = {"size": 224, "crop_share": None, "interpolation": "bicubic"}
    loaders = []
    for source in sources:
        where = ClassifierData(source=str(source), downloaded_path=str(scratch))
        hparams = ClassifierHyperparameters(global_batch_size=_BATCH)
        images = data.LabelledTraining(load_classification(where).train, crops, hparams)
        loaders.append((images, iter(TrainingSampler(images.buckets, _BATCH, 1, 0))))
    rates: list[list[float]] = [[] for _ in sources]
    for _ in range(_ROUNDS):
        for (images, batches), own in zip(loaders, rates, strict=True):
            began = time.perf_counter()
            for draws in islice(batches, _BATCHES_A_ROUND):
                images.collate([images[draw] for draw in draws])
            own.append(_BATCHES_A_ROUND * _BATCH / (time.perf_counter() - began))
    return list(map(statistics.median, rates))


@click.command(help=__doc__)
@click.argument("class_folders", type=click.Path(exists=True, path_type=Path))
@click.option("--gigabytes", default=5.0, show_default=True, help="It needs twice that on disk.")
def main(class_folders: Path, gigabytes: float) -> None:
    photos = list(map(Path, files_under(class_folders, IMAGE_SUFFIXES)))
    copies = int(gigabytes * 1e9 / sum(photo.stat().st_size for photo in photos)) + 1
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        small, large = scratch / "small.parquet", scratch / "large.parquet"
        write_copies(photos, 4, small, None)
        write_copies(photos, copies, large, scratch / "folders")
        for table in (small, large):
            seconds, peak = in_new_process(train, table, class_folders, scratch)
            click.echo(
                f"RESULT {table.stat().st_size / 1e9:.2f} GB: staged, checked and trained 100 "
                f"steps in {seconds:.0f} s, with {peak / 1e9:.2f} GB of private memory"
            )
        rates = in_new_process(loading_rates, [large, scratch / "folders"], scratch)
        click.echo(
            "RESULT images a second: {:.0f} from the table, {:.0f} from folders".format(*rates)
        )


if __name__ == "__main__":
    main()
