"""Validation, loading and predicting, each beside the usual way of doing it."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from PIL import Image
from torchvision.models.detection import retinanet_resnet50_fpn_v2
from torchvision.transforms import v2

import data
import detvis
from benchmarks import peers
from benchmarks.matches import write_coco
from detvis.config.files import read_config
from detvis.images import IMAGE_SUFFIXES
from detvis.runtime.saved_model import open_model
from detvis.settings import DetectionData, RetinaNetHyperparameters
from detvis.sources.detection import load_detection
from detvis.sources.listing import files_under
from detvis.sources.records import BoxedImages, categories, pack_paths
from detvis.system.hardware import keep_freed_memory
from detvis.tasks.classification.crops import as_height_width
from detvis.tasks.detection.fit import fitted
from detvis.tasks.detection.metrics import match, metrics_of
from detvis.tasks.detection.retinanet import HeadOutputs, RetinaNet, RetinaNetArchitecture
from detvis.training.sampling import TrainingSampler

_CLASSES, _IMAGES, _CANVAS = 80, 5000, (800, 1088)


def in_turns(*works: Callable[[], object], rounds: int = 3) -> list[float]:
    """The median seconds of each."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, own in zip(works, times, strict=True):
            began = time.perf_counter()
            work()
            own.append(time.perf_counter() - began)
    return list(map(statistics.median, times))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@torch.no_grad()
def validation() -> None:
    """5,000 generated images. Postprocessing is timed on one of them, and multiplied."""
    torch.manual_seed(0)
    ours, stock = RetinaNet(RetinaNetArchitecture(_CLASSES)), retinanet_resnet50_fpn_v2()
    grid = ours.anchors(torch.empty(1, *_CANVAS, 3))
    # About 2,000 scores pass the threshold.
    logits = torch.randn(1, len(grid.boxes), _CLASSES) - 6.6
    deltas = 0.1 * torch.randn(1, len(grid.boxes), 4)
    heads = {
        "cls_logits": logits.split(grid.per_level, 1),
        "bbox_regression": deltas.split(grid.per_level, 1),
    }
    each = in_turns(
        lambda: stock.postprocess_detections(heads, [grid.boxes.split(grid.per_level)], [_CANVAS]),
        lambda: ours.detections(HeadOutputs(logits, deltas), grid, torch.tensor([_CANVAS])),
        rounds=15,
    )
    truth, found = _generated_results()
    scoring = in_turns(
        *(
            lambda s=spent: metrics_of(match(truth, found, s))
            for spent in ("pycocotools", "hotcoco")
        ),
        rounds=1,
    )
    totals = [_IMAGES * spent + scored for spent, scored in zip(each, scoring, strict=True)]
    for name, spent, scored in zip(("stock", "detvis"), each, scoring, strict=True):
        click.echo(f"RESULT {name}: {1000 * spent:.1f} ms an image, and {scored:.1f} s to score")
    click.echo(f"RESULT {totals[0]:.0f} s against {totals[1]:.0f} s: {totals[0] / totals[1]:.1f}x")


def _generated_results() -> tuple[BoxedImages, list[Any]]:
    rng, count = np.random.default_rng(0), 7 * _IMAGES
    boxes, labels = rng.uniform(5, 300, (count, 4)), rng.integers(_CLASSES, size=count)
    truth = BoxedImages(
        pack_paths(map(str, range(_IMAGES))),
        sizes=np.full((_IMAGES, 2), 640),
        upright=np.ones(_IMAGES, bool),
        offsets=np.arange(0, count + 1, 7),
        boxes=boxes,
        labels=labels,
        crowd=np.zeros(count, bool),
        areas=boxes[:, 2] * boxes[:, 3],
        classes=categories(map(str, range(_CLASSES))),
    )
    found = [np.resize(truth.rows(item), (100, 6)) for item in range(_IMAGES)]
    for rows in found:
        rows[:, :4] += rng.uniform(0, 5, (100, 1))
        rows[:, 4], rows[50:, 5] = rng.random(100), rng.integers(_CLASSES, size=50)
    return truth, found


@main.command()
@click.argument("source")
@click.option("--recipe", type=Path, help="A config whose sizes and augmentation are used.")
def loading(source: str, recipe: Path | None) -> None:
    """One core. The notebook's loader does not resize; ours does, by default to 800 px."""
    torch.set_num_threads(1)
    keep_freed_memory()  # As training does. Here the peer gains by it too.
    records, batch = load_detection(DetectionData(source=source)).train, 8
    count = min(len(records), 512) // batch * batch
    keys = read_config(recipe)["hyperparameters"] if recipe else {}
    hparams = fitted(RetinaNetHyperparameters(**keys | {"global_batch_size": batch}), records)
    ours = data.DetectionTraining(records, hparams)
    batches = iter(TrainingSampler(ours.buckets, batch, 1, 0))
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        file = write_coco(records, list(range(count)), Path(folder, "images"))
        theirs = peers.Boxes(file, peers.Tricks())
        seconds = in_turns(
            lambda: all(theirs[item] for item in range(count)),
            lambda: all(
                ours.collate([ours[d] for d in loaded])
                for loaded in islice(batches, count // batch)
            ),
            rounds=7,
        )
    rates = "{:.0f} images/s against detvis's {:.0f}".format(*(count / spent for spent in seconds))
    click.echo(f"RESULT {rates}: {seconds[0] / seconds[1]:.2f}x")


@main.command()
@click.argument("model")
@click.argument("folder", type=Path)
@click.option("--images", default=64, show_default=True)
def predict(model: str, folder: Path, images: int) -> None:
    """From files to written results, beside a loop over the stock model. Both load the model."""
    files = files_under(folder, IMAGE_SUFFIXES)[:images]
    with tempfile.TemporaryDirectory() as out:
        seconds = in_turns(
            lambda: _plain_loop(model, files, Path(out)),
            lambda: detvis.predict(model, files, Path(out, "ours"), pictures=False),
        )
    rates = "{:.1f} images/s against detvis's {:.1f}".format(
        *(len(files) / spent for spent in seconds)
    )
    click.echo(f"RESULT {rates}: {seconds[0] / seconds[1]:.2f}x")


@torch.no_grad()
def _plain_loop(location: str, files: list[str], out: Path) -> None:
    opened, results = open_model(location), []
    saved, steps = opened.saved, opened.saved.description.preprocessing
    model = opened.task.export(saved, opened.predictor("cpu")).module.to(peers.DEVICE)
    to_float, normalise = v2.Compose(peers.TO_FLOAT), v2.Normalize(steps["mean"], steps["std"])
    for number, file in enumerate(files):
        image = Image.open(file).convert("RGB")
        if saved.description.task == "detection":
            (found,) = model([to_float(image).to(peers.DEVICE)])
            results.append({key: value.tolist() for key, value in found.items()})
        elif saved.description.task == "classification":
            resized = v2.Resize(as_height_width(steps["size"]))(image)
            logits = model(normalise(to_float(resized))[None].to(peers.DEVICE))
            results.append({"scores": logits.softmax(1).tolist()})
        else:
            made = model(normalise(to_float(image))[None].to(peers.DEVICE))
            v2.ToPILImage()(made[0].cpu() / 2 + 0.5).save(out / f"{number}.png")
    (out / "results.json").write_text(json.dumps(results))


@main.command("help")
def help_() -> None:
    """The whole of `detvis --help`."""
    command = [sys.executable, "-m", "detvis", "--help"]
    (seconds,) = in_turns(lambda: subprocess.check_output(command), rounds=9)
    click.echo(f"RESULT {seconds:.2f} s")


if __name__ == "__main__":
    main()
