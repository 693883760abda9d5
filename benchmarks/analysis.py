"""What reports and tiles find, and what they cost."""

import subprocess
import sys
import tempfile
import time
from typing import Any

import click
import numpy as np
import torch
from torchvision.ops import box_iou

import detvis
from benchmarks.around_training import in_turns
from benchmarks.memory import private_bytes, watching_peak
from benchmarks.processes import in_new_process
from benchmarks.records import boxed
from detvis.errors import import_extra
from detvis.images import resize
from detvis.runtime.saved_model import open_model
from detvis.settings import DetectionData
from detvis.sources.detection import load_detection
from detvis.sources.records import BoxedImages
from detvis.tasks.detection.analysis import Analysis
from detvis.tasks.detection.canvas import as_size
from detvis.tasks.detection.label_mistakes import KINDS, label_mistakes

_SPOILT = 20


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("model")
@click.argument("source")
def report(model: str, source: str) -> None:
    """The whole of `detvis evaluate`, with a report and without."""
    command = [sys.executable, "-m", "detvis", "evaluate", model, f"--source={source}"]
    with tempfile.TemporaryDirectory() as out:
        subprocess.check_call(command)  # The first run inspects the files.
        plain, full = in_turns(
            lambda: subprocess.check_output(command),
            lambda: subprocess.check_output([*command, f"--report={out}"]),
            rounds=2,
        )
    click.echo(f"RESULT {plain:.1f} s, and {full:.1f} s with a report")


@main.command()
@click.argument("model")
@click.argument("source")
def labels(model: str, source: str) -> None:
    """Spoils 20 validation labels in each way, and counts those that the report lists."""
    truth, rng = load_detection(DetectionData(source=source)).validation, np.random.default_rng(0)
    predictor: Any = detvis.load(model)
    found = [predictor(truth.read(item).numpy()).rows for item in range(len(truth))]
    for kind in KINDS:
        rows = [np.reshape(truth.rows(item), (-1, 6)) for item in range(len(truth))]
        spoilt = {}
        for item in rng.choice(np.flatnonzero(np.diff(truth.offsets)), _SPOILT, replace=False):
            rows[item], spoilt[item] = _spoilt(kind, rng.permutation(rows[item]), truth, item, rng)
        analysis = _analysis(predictor, rows, found, 100)
        hits = []
        for suspect in label_mistakes(analysis.matches, analysis.threshold)[kind]:
            box = analysis.matches.rows[suspect.detection, :4]
            if suspect.box >= 0:
                box = rows[suspect.image][suspect.box - analysis.truth.offsets[suspect.image], :4]
            pair = torch.tensor(np.array([box, spoilt.get(suspect.image, box * 0)]))
            hits.append(bool(box_iou(pair[:1], pair[1:]) >= 0.5))
        first = sum(hits[:_SPOILT])
        click.echo(f"RESULT {kind}: {sum(hits)} in a list of {len(hits)}, {first} in its first 20")


def _spoilt(
    kind: str, rows: Any, truth: BoxedImages, item: int, rng: np.random.Generator
) -> tuple[Any, Any]:
    """An image's boxes with a mistake at the first, and its place."""
    box, classes = rows[0].copy(), len(truth.classes)
    if kind == "wrong class":
        box[5] = (box[5] + rng.integers(1, classes)) % classes
    elif kind == "misplaced box":
        box[[0, 2]] += (box[2] - box[0]) / 2
    elif kind == "nothing there":
        box[:4] += np.tile(rng.uniform(-box[:2], truth.sizes[item, ::-1] - box[2:4]), 2)
    kept = rows if kind == "nothing there" else rows[1:]
    return kept if kind == "missing label" else np.vstack([kept, box]), box[:4]


def _analysis(model: Any, truth: list[Any], found: list[Any], limit: int = 10_000) -> Analysis:
    names = [category.name for category in model.classes]
    return Analysis(boxed(truth, names), found, limit, model.threshold)


def _frames(source: str, count: int) -> tuple[list[Any], list[Any]]:
    """Images of the commonest size, and their boxes."""
    records = load_detection(DetectionData(source=source)).train
    sizes = list(map(records.size, range(len(records))))
    usual = max(sizes, key=sizes.count)
    items = [item for item, size in enumerate(sizes) if size == usual]
    items = [items[n * len(items) // count] for n in range(count)]
    rows = [np.reshape(records.rows(item), (-1, 6)) for item in items]
    return [records.read(item).numpy() for item in items], rows


def _stitched(images: list[Any], rows: list[Any], side: int) -> tuple[Any, Any]:
    """With a border above and on the left, so that the tiles' seams are not those of the frames."""
    height, width = images[0].shape[:2]
    page = np.full((side * height + height // 3, side * width + width // 3, 3), 110, np.uint8)
    moved = []
    for number in range(side**2):
        top, left = height // 3 + number // side * height, width // 3 + number % side * width
        page[top : top + height, left : left + width] = images[number % len(images)]
        moved.append(rows[number % len(rows)] + np.array([left, top, left, top, 0, 0]))
    return page, np.concatenate(moved)


def _by_sahi(location: str, frame: tuple[int, int]) -> Any:
    """The same weights, in slices of a training image's size."""
    sahi, opened = import_extra("sahi", "--sahi"), open_model(location)
    predictor: Any = opened.predictor("cpu")
    first = predictor.network.head_layout.background
    model = sahi.AutoDetectionModel.from_pretrained(
        "torchvision",
        model=opened.task.export(opened.saved, predictor).module,
        confidence_threshold=predictor.threshold,
        category_mapping={str(n): c.name for n, c in enumerate(predictor.classes, first)},
        device="cpu",
    )
    sliced = import_extra("sahi.predict", "--sahi").get_sliced_prediction

    def predict(page: Any) -> Any:
        found = sliced(page, model, *frame, verbose=0).object_prediction_list
        rows = [[*x.bbox.to_xyxy(), x.score.value, x.category.id - first] for x in found]
        return np.reshape(rows, (-1, 6))

    return predict


@main.command()
@click.argument("model")
@click.argument("source")
@click.option("--sahi", is_flag=True, help="Also time SAHI, which must be installed.")
def mosaic(model: str, source: str, sahi: bool) -> None:
    """Nine images of SOURCE, one by one and stitched into one."""
    images, rows = _frames(source, 9)
    page, all_rows = _stitched(images, rows, 3)
    tiled, whole = detvis.load(model), detvis.load(model, tiles=False)

    def show(name: str, truth: list[Any], predict: Any) -> None:
        found: list[Any] = []
        (seconds,) = in_turns(lambda: found.append(predict()))
        analysis = _analysis(tiled, truth, found[0])
        counts, twice = (
            analysis.outcomes.at(analysis.threshold),
            analysis.error_counts()["duplicate"],
        )
        click.echo(f"RESULT {name}: {counts}, {twice} duplicates, {seconds:.1f} s")

    show("one by one", rows, lambda: [tiled(image).rows for image in images])
    show("whole", [all_rows], lambda: [whole(page).rows])
    show("tiles", [all_rows], lambda: [tiled(page).rows])
    if sahi:
        peer = _by_sahi(model, images[0].shape[:2])
        show("SAHI", [all_rows], lambda: [peer(page)])
    for side in (3, 8):
        click.echo(in_new_process(_memory, model, source, side))


@main.command()
@click.argument("model")
@click.argument("source")
@click.option("--times", default=3, show_default=True, help="The side, over a training image's.")
@click.option("--count", default=20, show_default=True)
def choice(model: str, source: str, times: int, count: int) -> None:
    """The default beside `--tiles` and `--no-tiles`, on mosaics and on enlarged photos."""
    splits, rng = load_detection(DetectionData(source=source)), np.random.default_rng(0)
    records, usual = splits.validation, np.median(splits.train.sizes, 0).astype(int)

    def at_size(item: int, size: Any) -> tuple[Any, Any]:
        rows = np.reshape(records.rows(item), (-1, 6))
        rows[:, :4] *= np.tile((size / records.sizes[item])[::-1], 2)
        return resize(records.read(item), as_size(size), "bicubic", antialias=True).numpy(), rows

    def enlarged(item: int) -> tuple[Any, Any]:
        size = records.sizes[item]
        return at_size(item, size * times * usual.min() // size.min())

    def stitched(items: Any) -> tuple[Any, Any]:
        images, rows = zip(*(at_size(item, usual) for item in items), strict=True)
        return _stitched(list(images), list(rows), times)

    cases = {
        "enlarged": list(map(enlarged, rng.permutation(len(records))[:count])),
        "mosaics": list(map(stitched, rng.integers(len(records), size=(count, times**2)))),
    }
    for name, examples in cases.items():
        images, truth = map(list, zip(*examples, strict=True))
        for tiles in (False, True, None):
            predictor: Any = detvis.load(model, tiles=tiles)
            found = list(predictor.stream(images))
            metrics = _analysis(predictor, truth, [each.rows for each in found]).metrics()
            click.echo(f"RESULT {name}, {tiles=}: map {metrics['map']:.3f}, f1 {metrics['f1']:.3f}")


def _memory(location: str, source: str, side: int) -> str:
    page, _ = _stitched(*_frames(source, 9), side)
    model: Any = detvis.load(location)
    image = model.read(page)
    before, began = private_bytes(), time.perf_counter()
    with watching_peak() as peak:
        (found,) = model.run([model.prepare(0, image)])
    seconds, more = time.perf_counter() - began, (peak[0] - before) / 1e9
    return f"RESULT {found.tiles} tiles: {seconds:.0f} s, {more:.2f} GB beside the image"


if __name__ == "__main__":
    main()
