"""For every task and kind of image, `evaluate` reports the metric of the files `predict` writes."""

import csv
import json
from typing import NamedTuple

import imagecodecs
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detvis
from detvis.sources import shapes
from detvis.tasks.translation.crops import crop
from detvis.tasks.translation.extractor import Extractor
from tests.translators import PROJECTED, random_model


class ImageKind(NamedTuple):
    """A grid of scenes, each with objects of the size that training had."""

    row_count: int = 1
    column_count: int = 1
    is_crowded: bool = False
    is_grey: bool = False
    is_deep: bool = False


IMAGE_KINDS = {
    "large": ImageKind(3, 3),
    "long": ImageKind(1, 6),
    "crowded": ImageKind(5, 5, is_crowded=True),
    "grey": ImageKind(is_grey=True),
    "16-bit": ImageKind(is_deep=True),
}
SCENE_SIDE = 128
image_kinds = pytest.mark.parametrize("kind", IMAGE_KINDS.values(), ids=IMAGE_KINDS)


def write_image(path, kind, seed):
    """Return its objects as (label, [x, y, width, height]). No training image has these seeds."""
    rng, objects = np.random.default_rng([1, seed]), []
    attempt_count, sides = (200, (0.18, 0.2)) if kind.is_crowded else (16, (0.18, 0.45))
    image = Image.new("RGB", (kind.column_count * SCENE_SIDE, kind.row_count * SCENE_SIDE))
    for top in range(0, image.height, SCENE_SIDE):
        for left in range(0, image.width, SCENE_SIDE):
            scene, boxes = shapes._scene(rng, (SCENE_SIDE, SCENE_SIDE), attempt_count, True, sides)
            image.paste(scene, (left, top))
            for label, (x1, y1, x2, y2) in boxes:
                objects.append((label, [left + x1, top + y1, x2 - x1, y2 - y1]))
    pixels = np.array(image.convert("L" if kind.is_grey else "RGB"))
    if kind.is_deep:  # Images of 12 and of 16 bits share a directory.
        pixels = pixels.astype(np.uint16) << (8 if seed % 2 else 4)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(pixels, level=1))
    return objects


@image_kinds
@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_evaluate_matches_predicted_detections(model, kind, trained, tmp_path):
    run, source = trained(model).folder.path, tmp_path / "data"
    categories = [{"id": label, "name": name} for label, name in enumerate(shapes.CLASSES)]
    document = {"info": {}, "images": [], "annotations": [], "categories": categories}
    for image_id in range(2 if kind.column_count == 1 else 1):
        for label, box in write_image(source / f"{image_id}.png", kind, image_id):
            ids = {"id": len(document["annotations"]) + 1, "image_id": image_id}
            fields = {"category_id": label, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            document["annotations"].append(ids | fields)
        size = {"width": kind.column_count * SCENE_SIDE, "height": kind.row_count * SCENE_SIDE}
        document["images"].append({"id": image_id, "file_name": f"{image_id}.png", **size})
    (source / "labels.json").write_text(json.dumps(document))

    (detections,) = detvis.predict(run, source, tmp_path / "out", pictures=False).written
    metrics = detvis.evaluate(run, source).metrics

    truth = COCO(source / "labels.json")
    scorer = COCOeval(truth, truth.loadRes(str(detections)), "bbox")
    scorer.params.areaRng, scorer.params.areaRngLbl = [[0, 1e10]], ["all"]
    # COCO's limit on the detections of a class, unless an image has more objects than that.
    assert kind.is_crowded == (len(document["annotations"]) > 100 * len(categories))
    scorer.params.maxDets = [10**6 if kind.is_crowded else 100]
    scorer.evaluate()
    scorer.accumulate()
    precision = np.ma.masked_less(scorer.eval["precision"], 0)
    assert metrics["map_50"] > 0
    assert metrics["map_50"] == pytest.approx(precision[0].mean(), abs=1e-6)
    assert metrics["map"] == pytest.approx(precision.mean(), abs=1e-6)


@image_kinds
def test_evaluate_matches_predicted_classes(kind, trained, tmp_path):
    run, source = trained("classifier").folder.path, tmp_path / "data"
    for seed, name in enumerate(shapes.CLASSES):
        write_image(source / name / f"{seed}.png", kind, seed)

    (table,) = detvis.predict(run, source, tmp_path / "out").written
    metrics = detvis.evaluate(run, source).metrics

    hits, losses = [], []
    for row in csv.DictReader(table.read_text().splitlines()):
        true_class = row["file"].partition("/")[0]
        confidences = {row[f"class{n}"]: float(row[f"confidence{n}"]) for n in ("", "_2", "_3")}
        hits.append(row["class"] == true_class)
        losses.append(-np.log(confidences[true_class]))
    assert metrics["accuracy"] == pytest.approx(np.mean(hits))
    # The table rounds a confidence p to 6 decimals, which changes its logarithm by under 1e-6 / p.
    assert metrics["loss"] == pytest.approx(np.mean(losses), abs=1e-6 * np.exp(max(losses)))


@pytest.fixture(scope="module")
def extractor_path(tmp_path_factory):
    torch.manual_seed(0)
    model = timm.create_model("test_efficientnet")
    for _ in range(30):  # Its norms need statistics to pass on what differs between images.
        model(torch.randn(4, 3, 32, 32))
    path = tmp_path_factory.mktemp("extractor") / "test_efficientnet.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    return str(path)


def read_crops(directory):
    """Return uint8 [N, 32, 32, 3]: the centres of the images, at the training size."""
    crops = []
    for path in sorted(directory.iterdir()):
        pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        pixels = (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8)
        crops.append(crop(torch.from_numpy(pixels).expand(-1, -1, 3).contiguous(), (32, 32)))
    return torch.stack(crops)


def compute_edges(images):
    grey = images.double().mean(3)
    return torch.cat([grey.diff(dim=1).flatten(1), grey.diff(dim=2).flatten(1)], 1)


def compute_kid(first, second):
    def mean_kernel(x, y):
        kernel = (x.double() @ y.double().T / x.shape[1] + 1) ** 3
        return kernel[~torch.eye(len(x), dtype=torch.bool)].mean() if x is y else kernel.mean()

    within = mean_kernel(first, first) + mean_kernel(second, second)
    return (within - 2 * mean_kernel(first, second)).item()


@image_kinds
@pytest.mark.parametrize("keys", [{"networks": "post"}, PROJECTED], ids=["post", "projected"])
def test_evaluate_matches_predicted_translations(keys, kind, extractor_path, tmp_path):
    window = [0, 65535] if kind.is_deep else None
    preprocessing = {"height": 32, "width": 32, "intensity_window": window}
    model, source = random_model(tmp_path, preprocessing=preprocessing, **keys), tmp_path / "data"
    for seed, domain in enumerate("AABB"):
        write_image(source / f"test{domain}/{seed}.png", kind, seed)

    (output_directory,) = detvis.predict(model, source / "testA", tmp_path / "out").written
    metrics = detvis.evaluate(model, source, extractor=extractor_path).metrics

    real_A, real_B, outputs = map(read_crops, [*sorted(source.iterdir()), output_directory])
    content = torch.cosine_similarity(compute_edges(real_A), compute_edges(outputs)).mean()
    extractor = Extractor(extractor_path, None, torch.device("cpu"))
    assert metrics["content_AB"] == pytest.approx(content.item(), abs=1e-4)
    assert metrics["kid_AB"] == pytest.approx(compute_kid(*map(extractor, [outputs, real_B])), 1e-4)
