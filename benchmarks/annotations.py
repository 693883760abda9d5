"""Loading generated annotations of COCO's size, beside pycocotools."""

import io
import json
import tempfile
import time
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO

import data
from benchmarks.memory import copied_bytes, private_bytes, watching_peak
from benchmarks.processes import in_new_process
from detvis.settings import DetectionData, RetinaNetHyperparameters
from detvis.sources.boxes.assembly import as_records
from detvis.sources.boxes.coco import read_coco
from detvis.sources.boxes.labels import without_copies
from detvis.sources.detection import load_detection
from detvis.training.sampling import TrainingSampler

IMAGES, BOXES, CLASSES, SIDE = 118_000, 860_000, 80, 64
_WORKERS = 8


def generate(folder: Path, scale: float, points: int, with_images: bool) -> Path:
    (folder / "images").mkdir(parents=True)
    images, rng = int(IMAGES * scale), np.random.default_rng(0)
    outline = f'"segmentation":[{rng.uniform(0, SIDE, 2 * points).round(2).tolist()}],' * bool(
        points
    )
    with (path := folder / "boxes.json").open("w") as file:
        entries = [
            {"id": n, "file_name": f"{n:012}.jpg", "height": SIDE, "width": SIDE}
            for n in range(images)
        ]
        classes = [{"id": n, "name": f"class {n}"} for n in range(CLASSES)]
        file.write(json.dumps({"images": entries, "categories": classes})[:-1] + ',"annotations":[')
        for n, box in enumerate(rng.uniform(2, SIDE / 2, (int(BOXES * scale), 4)).round(2)):
            file.write(
                f'{"," if n else ""}{{{outline}"id":{n},"image_id":{n * 7919 % images},"iscrowd":0,'
                f'"category_id":{n % CLASSES},"area":{box[2] * box[3]:.2f},"bbox":{box.tolist()}}}'
            )
        file.write("]}")
    Image.new("RGB", (SIDE, SIDE)).save(picture := io.BytesIO(), "JPEG")
    for n in range(images if with_images else 0):
        # Bytes after a JPEG's end tell the files apart: a hold-out keeps copies together.
        (folder / "images" / f"{n:012}.jpg").write_bytes(picture.getvalue() + str(n).encode())
    return path


def parse(path: Path, ours: bool) -> tuple[float, int]:
    before, began = private_bytes(), time.perf_counter()
    with watching_peak() as peak, redirect_stdout(None):
        if ours:
            (labels,) = read_coco(str(path), DetectionData(source=str(path))).values()
            as_records(without_copies(labels), labels.files)
        else:
            kept = COCO(str(path))  # noqa: F841  Freeing it is no part of loading.
        return time.perf_counter() - began, peak[0] - before


def start(path: Path) -> tuple[float, data.DetectionTraining]:
    """All that a trial does with its data before its first step."""
    began = time.perf_counter()
    splits = load_detection(
        DetectionData(source=str(path), downloaded_path=str(path.parent / ".node"))
    )
    hparams = RetinaNetHyperparameters(global_batch_size=16, min_size=SIDE, max_size=SIDE)
    images = data.DetectionTraining(splits.train, hparams)
    splits.digest()
    return time.perf_counter() - began, images


def start_seconds(path: Path) -> float:
    return start(path)[0]


def worker_bytes(path: Path) -> tuple[int, int]:
    """The annotations' bytes, and how many of them the workers have copied after many batches."""
    images: Any = start(path)[1]
    fields = [value for owner in (images, images.records) for value in vars(owner).values()]
    loader: Any = iter(
        torch.utils.data.DataLoader(
            images,
            batch_sampler=TrainingSampler(images.buckets, 16, 1, 0),
            collate_fn=images.collate,
            num_workers=_WORKERS,
            multiprocessing_context="fork",
        )
    )
    for _ in islice(loader, 1500):
        pass
    arrays = [field for field in fields if isinstance(field, np.ndarray)]
    copied = sum(copied_bytes(worker.pid, array) for worker in loader._workers for array in arrays)
    return sum(array.nbytes for array in arrays), copied


@click.command(help=__doc__)
@click.option("--scale", default=1.0, show_default=True, help="Times COCO's size.")
@click.option("--points", default=0, show_default=True, help="In a polygon for each box.")
@click.option("--peer/--no-peer", default=True, show_default=True)
@click.option("--starts/--no-starts", default=True, show_default=True)
def main(scale: float, points: int, peer: bool, starts: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = generate(Path(folder), scale, points, with_images=starts)
        click.echo(f"RESULT {path.stat().st_size / 1e6:.0f} MB of JSON")
        for name in ["pycocotools"] * peer + ["detvis"]:
            seconds, peak = in_new_process(parse, path, name == "detvis")
            click.echo(
                f"RESULT {name} loads it in {seconds:.2f} s, with {peak / 1e6:.0f} MB at most"
            )
        if starts:
            for name in ("first", "second"):
                click.echo(f"RESULT {name} start: {in_new_process(start_seconds, path):.1f} s")
            held, copied = in_new_process(worker_bytes, path)
            click.echo(
                f"RESULT the annotations take {held / 1e6:.0f} MB, and {_WORKERS} workers copy "
                f"{copied / 1e6:.1f} MB of them"
            )


if __name__ == "__main__":
    main()
