"""Large images: in tiles for prediction and validation, and in crops for training."""

import json
import os
import runpy
import shutil
import weakref

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou, masks_to_boxes

import detvis
from benchmarks.records import boxed
from detvis import UserError
from detvis.images import as_pixels
from detvis.settings import RetinaNetHyperparameters
from detvis.stock.tiling import TiledResult, Tiling, TrainedScale
from detvis.tasks.detection import scales
from detvis.tasks.detection.canvas import Resizing, resizing_of
from detvis.tasks.detection.fit import crops_per_image, fitted, shrinking_notes
from detvis.tasks.detection.search import Finder, Search
from tests.support import Tiny, optional

CPU = torch.device("cpu")
AUTO = dict.fromkeys(("min_size", "max_size", "crop_size", "anchor_size"), "auto")


def blobs(images, sizes, limit):
    """A detector of each shade of grey, which is as sure of a piece as of a whole object."""
    found = torch.zeros(len(images), 255, 6)
    for rows, image in zip(found, images[..., 0], strict=True):
        shades = image.unique()[1:]
        boxes = masks_to_boxes(image == shades[:, None, None]) + torch.tensor([0, 0, 1, 1])
        rows[: len(shades), :4], rows[: len(shades), 4] = boxes, 0.9
    return found


def scene(rng, size, largest):
    image, boxes = torch.zeros(*size, 3, dtype=torch.uint8), []
    for shade in range(1, 60):
        sides = np.minimum(rng.integers(3, largest + 1, 2), size)
        (top, left), (height, width) = rng.integers(0, size - sides + 1), sides
        if not (place := image[top : top + height, left : left + width]).any():
            place[:] = shade
            boxes.append([left, top, left + width, top + height])
    return image, torch.tensor(boxes, dtype=torch.float32)


@given(seed=st.integers(0, 10_000), height=st.integers(20, 300), width=st.integers(20, 400))
def test_each_object_is_found_once_wherever_the_seams_fall(seed, height, width):
    image, expected = scene(np.random.default_rng(seed), np.array([height, width]), largest=24)

    rows, *_ = Finder(blobs, CPU).in_tiles(image, Tiling(1, 48, 64, overlap=30))

    assert sorted(rows[:, :4].tolist()) == sorted(expected.tolist())


def test_an_object_larger_than_a_tile_comes_from_the_whole_image():
    image = torch.zeros(300, 300, 3, dtype=torch.uint8)
    image[20:230, 30:250], image[270:280, 10:20] = 1, 2
    finder = Finder(blobs, CPU)

    def with_a_rim(images, sizes, limit):
        images[:, -1, -1] = 0  # `blobs` takes the darkest shade for the background.
        return blobs(images, sizes, limit)

    (of_whole,) = finder.detect_crops([image], (300, 300))
    rows, *_, tiles = Finder(with_a_rim, CPU).in_tiles(image, Tiling(1, 64, 64, 24), of_whole)

    assert tiles == 25
    assert sorted(rows[:, :4].tolist()) == [[10, 270, 20, 280], [30, 20, 250, 230]]


def test_only_one_batch_of_tiles_is_held():
    held, most = [], []

    def detect(images, sizes, limit):
        held.append(weakref.ref(images))
        most.append(sum(len(batch()) for batch in held if batch() is not None))
        return torch.zeros(len(images), 1, 6)

    image = torch.zeros(1000, 1000, 3, dtype=torch.uint8)
    *_, tiles = Finder(detect, CPU).in_tiles(image, Tiling(2, 64, 64, 16))

    assert tiles > 900 and max(most) == 16


@pytest.mark.parametrize("channels", [1, 3])
def test_a_large_image_is_read_whole(channels):
    pixels = np.random.default_rng(0).integers(256, size=(2100, 4000, channels), dtype=np.uint8)

    assert np.array_equal(as_pixels(pixels.squeeze(), channels, None), pixels)


@pytest.mark.parametrize(("top", "expected_count"), [(300, 13), (20, 1)])
def test_merge_scales_counts_small_boxes_as_objects_unless_they_are_fragments(top, expected_count):
    whole_rows = np.array([[0, 0, 240, 160, 0.8, 0]])
    tile_rows = np.array([[20 * n, top, 20 * n + 18, top + 18, 0.9, 0] for n in range(12)])
    result = TiledResult(np.vstack([tile_rows, whole_rows]), tile_rows, whole_rows, 9)

    assert np.array_equal(result.merge_scales(0.4), result.rows[-expected_count:])


def test_merge_scales_adds_small_objects_and_drops_fragments_when_large_objects_dominate():
    large = [[300 * n, 0, 300 * n + 200, 200, 0.7, 0] for n in range(3)]
    small, fragment = [0, 300, 20, 320, 0.95, 1], [10, 10, 60, 60, 0.9, 1]
    weak_duplicate, noise = [1, 301, 22, 322, 0.2, 1], [90, 300, 99, 320, 0.5, 1]
    of_whole = np.array([*large, weak_duplicate])

    tile_rows = np.array([small, fragment, noise])

    rows = TiledResult(tile_rows, tile_rows, of_whole, 9).merge_scales(0.4)

    assert rows[:, :4].tolist() == [row[:4] for row in (*large, small)]
    assert rows[:3, 4].tolist() == [0.7] * 3 and rows[3, 4] >= 0.4


def test_search_returns_only_the_objects_of_an_enlarged_photo():
    image, expected = torch.zeros(288, 288, 3, dtype=torch.uint8), []
    for index, start in enumerate((15, 165)):
        image[start : start + 90, start : start + 90] = 10 + index
        image[start + 30 : start + 39, start + 30 : start + 39] = 20 + index  # texture
        expected.append([start, start, start + 90, start + 90])

    def detect(images, sizes, limit):
        images[:, -1, -1] = 0
        rows = blobs(images, sizes, limit)
        sides = rows[..., 2:4] - rows[..., :2]
        return rows * ((sides > 5) & (sides < 40)).all(2, keepdim=True)  # the trained sizes

    search = Search(detect, CPU, Resizing(96, 96), TrainedScale(1, 96, 96, 40, 1, 10**6))
    result = search.detect_image(image, (288, 288), 100)

    assert result.get_rows(0.5)[:, :4].tolist() == expected
    assert len(result.rows) > len(expected)


@pytest.fixture(scope="module")
def learnt(boxes, tmp_path_factory):
    """A detector that finds most shapes. All xdist workers share one run."""
    keys = {"min_size": 96, "min_scale": 1, "lr": 0.001, "epochs": 14, "validate_every": 14}
    keys |= {"backbone": "resnet18"}
    base = tmp_path_factory.getbasetemp()
    out = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "learnt"
    with FileLock(f"{out}.lock"):
        return Tiny("retinanet", boxes).train(out, **keys).folder.model  # Unless it has finished.


def stitched(boxes, folder, side=4):
    """A data set of one image, and one of its parts."""
    document = json.loads((boxes / "annotations/instances_train.json").read_text())
    cell = max(max(image["height"], image["width"]) for image in document["images"])
    page, parts, moved = Image.new("RGB", (side * cell,) * 2, "grey"), [], []
    for number, image in enumerate(document["images"][: side**2]):
        left, top = number % side * cell, number // side * cell
        parts.append(boxes / "train" / image["file_name"])
        page.paste(Image.open(parts[-1]), (left, top))
        for box in (box for box in document["annotations"] if box["image_id"] == image["id"]):
            x, y, width, height = box["bbox"]
            moved.append(box | {"image_id": 1, "bbox": [x + left, y + top, width, height]})
    folder.mkdir()
    page.save(folder / "all.png")
    images = [{"id": 1, "file_name": "all.png", "width": page.width, "height": page.height}]
    (folder / "all.json").write_text(
        json.dumps(document | {"images": images, "annotations": moved})
    )
    return folder


def test_a_mosaic_is_predicted_in_tiles_by_default(learnt, boxes, tmp_path):
    data = stitched(boxes, tmp_path / "mosaic")

    one_by_one = detvis.evaluate(learnt, split="train").metrics
    tiled, whole = (detvis.evaluate(learnt, data, tiles=tiles) for tiles in (None, False))

    assert tiled.metrics["map_50"] > 0.75 * one_by_one["map_50"] > 0.2
    assert whole.metrics["map_50"] < 0.3 * tiled.metrics["map_50"]
    notes = detvis.predict(learnt, data, tmp_path / "out").notes
    assert "1 images, such as all.png, were predicted in tiles" in notes[-1]
    found = detvis.load(learnt)(data / "all.png")
    overlaps = box_iou(*[torch.from_numpy(found.boxes)] * 2).triu(1).numpy()
    assert (overlaps * (found.rows[:, 5, None] == found.rows[:, 5])).max() <= 0.501
    assert detvis.load(learnt)(boxes / "val/val_00001.jpg").tiles == 1


def test_predictor_finds_objects_of_both_sizes_in_one_image(learnt, boxes):
    model = detvis.load(learnt, threshold="best")
    photos = [Image.open(file).resize((128, 96)) for file in sorted(boxes.glob("train/*.jpg"))[:8]]
    photo = max(photos, key=lambda photo: model(photo).scores.max(initial=0))
    scene = Image.new("RGB", (512, 384), photo.getpixel((0, 0)))
    scene.paste(photo.resize((384, 288)))
    scene.paste(photo, (384, 288))
    best = model(photo).boxes[0]

    found = model(scene)

    expected = np.array([3 * best, best + np.tile([384, 288], 2)], np.float32)
    assert box_iou(torch.from_numpy(expected), torch.from_numpy(found.boxes)).amax(1).min() > 0.5


def test_validation_equals_evaluate_on_images_far_larger_than_training(learnt, boxes, tmp_path):
    data = stitched(boxes, tmp_path / "mosaic", 3)
    keys = {"min_size": 96, "min_scale": 1, "max_batches": 1, "backbone": "resnet18"}

    run = Tiny("retinanet", boxes).train(
        tmp_path / "run", {"data.validation_source": str(data)}, init_from=str(learnt), **keys
    )

    for source in (None, data):
        metrics = detvis.evaluate(run.folder.path, source).metrics
        assert metrics == pytest.approx({name: run.best[name] for name in metrics}, abs=1e-5)
    assert metrics["map_50"] > 2 * detvis.evaluate(run.folder.path, tiles=False).metrics["map_50"]


def test_predictor_keeps_every_confident_box_of_a_crowded_image(learnt, boxes, tmp_path):
    mosaic = np.array(Image.open(stitched(boxes, tmp_path / "mosaic") / "all.png"))
    image = np.tile(mosaic, (2, 2, 1))
    options = {"threshold": 0.1, "input_size": len(image)}

    default, unlimited = (
        detvis.load(learnt, max_detections=limit, **options)(image) for limit in (None, 20_000)
    )

    assert len(default.rows) == len(unlimited.rows) > 300
    assert not default.remarks


@pytest.mark.parametrize("export_format", ["torch", "onnx"])
def test_export_instructions_give_predicts_boxes_in_tiles(export_format, learnt, boxes, tmp_path):
    mosaic = Image.open(stitched(boxes, tmp_path / "mosaic", 3) / "all.png")
    photo = Image.open(boxes / "val/val_00001.jpg")
    file = tmp_path / "m"
    description = detvis.export(learnt, export_format, file).description
    assert "resize_enabled" in description["left_to_you"]
    detect_image = runpy.run_path(tmp_path / description["tiling_script"])["detect_image"]
    if export_format == "onnx":
        session = optional("onnxruntime").InferenceSession(file)

        def run_model(pixels):
            inputs = {"images": pixels[None], "resize_enabled": np.zeros((), np.float32)}
            return [output[0] for output in session.run(None, inputs)]
    else:
        build = runpy.run_path(tmp_path / description["builder"])["build"]
        model = build(**description["arguments"]).requires_grad_(False)
        model.load_state_dict(torch.load(file, weights_only=True))
        model.transform.resize_enabled = 0

        def run_model(pixels):
            (found,) = model([torch.from_numpy(pixels)])
            return found["boxes"], found["scores"], found["labels"]

    predictor, threshold = detvis.load(learnt), description["threshold"]
    for image in (mosaic, photo, photo.resize((3 * photo.width, 3 * photo.height))):
        rows = detect_image(np.array(image), run_model, description)

        expected = predictor(image).rows
        assert (expected[:, 4] >= threshold).any()
        # Pixels can differ by one level after resizing, which moves a score across the threshold.
        for first, second in ((rows, expected), (expected, rows)):
            confident = first[first[:, 4] >= threshold + 0.01]
            distances = np.abs((confident[:, None] - second) / [1, 1, 1, 1, 0.01, 0.01]).max(2)
            assert (distances.min(1) < 1).all()
    with pytest.raises(ValueError, match=r"Raise inference\.max_detections"):
        detect_image(np.array(photo), run_model, description | {"row_limit": 1})


def test_an_earlier_model_says_how_to_get_tiles(learnt, boxes, tmp_path):
    photo = stitched(boxes, tmp_path / "mosaic") / "all.png"
    model = shutil.copytree(learnt, tmp_path / "model")
    description = json.loads((model / "model.json").read_text())
    del description["preprocessing"]["tiles"], description["inference"]["threshold"]
    (model / "model.json").write_text(json.dumps(description))

    whole = detvis.load(model)(photo)

    assert whole.tiles == 1 and "give --tile-size" in whole.remarks[0]
    assert detvis.load(model, tile_size=128)(photo).tiles > 9
    for options in ({"tiles": True}, {"threshold": "best"}):
        with pytest.raises(UserError, match=r"Give --tile-size|has no best threshold"):
            detvis.load(model, **options)


def test_validation_in_tiles_is_what_evaluate_repeats(learnt, boxes, tmp_path, monkeypatch):
    monkeypatch.setattr(scales, "_MOST_WHOLE_PIXELS", 200**2)
    monkeypatch.setattr(scales, "LARGEST_STEP", 128)
    data = stitched(boxes, tmp_path / "mosaic")
    keys = {"min_size": 480, "max_size": 480, "crop_size": 96, "min_scale": 1, "max_batches": 1}
    keys |= {"backbone": "resnet18"}
    more = {"data.validation_source": str(stitched(boxes, tmp_path / "other", 3))}

    run = Tiny("retinanet", data).train(tmp_path / "run", more, init_from=str(learnt), **keys)

    metrics = detvis.evaluate(run.folder.path).metrics
    assert metrics == pytest.approx({name: run.best[name] for name in metrics}, abs=1e-5)
    assert metrics["map_50"] > 0.05
    assert detvis.load(run.folder.path)(data / "all.png").tiles > 9


def with_objects(size, side):
    return boxed([[[5, 5, 5 + side, 5 + side, 0]]] * 4, "a", size)


@pytest.mark.parametrize(
    ("size", "side", "scale"),
    [((4000, 6000), 16, 1), ((4000, 6000), 48, 0.5), ((1080, 20_000), 30, 0.8)],
)
def test_auto_keeps_the_small_objects_of_large_images(size, side, scale):
    records = with_objects(size, side)
    usual = fitted(
        RetinaNetHyperparameters(global_batch_size=1, **AUTO | {"max_size": 1333}), records
    )

    hparams = fitted(RetinaNetHyperparameters(global_batch_size=1, **AUTO), records)

    assert scales.scales_of(records.sizes, resizing_of(hparams)) == pytest.approx(scale, abs=0.03)
    assert hparams.crop_size == 512 and crops_per_image(hparams, records, True) > 10
    assert shrinking_notes(hparams, records) == []
    assert "set hyperparameters.min_size, .max_size" in shrinking_notes(usual, records)[0]


@pytest.mark.parametrize(
    ("size", "side"), [((480, 640), 8), ((1080, 1920), 45), ((4000, 6000), 900)]
)
def test_auto_leaves_other_images_as_they_were(size, side):
    records = with_objects(size, side)

    auto, usual = (
        fitted(RetinaNetHyperparameters(global_batch_size=1, **AUTO | {"max_size": most}), records)
        for most in ("auto", 1333)
    )

    assert auto == usual
    assert shrinking_notes(auto, records) == []
