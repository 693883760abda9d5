"""Each model's work, set up for detvis and for the peers: the same files, recipe and sizes."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torchvision
from PIL import Image

from benchmarks import peers
from detvis.config.files import read_config
from detvis.images import IMAGE_SUFFIXES
from detvis.settings import ClassifierData, Data, DetectionData
from detvis.sources.classification import load_classification
from detvis.sources.detection import load_detection
from detvis.sources.listing import files_under
from detvis.sources.records import BoxedImages
from detvis.sources.unpaired import load_unpaired
from detvis.tasks.detection.canvas import short_sides
from detvis.training.sampling import spread

ROOT = Path(__file__).parent.parent
TASKS = {
    "retinanet": "detection",
    "faster_rcnn": "detection",
    "cyclegan": "translation",
    "classifier": "classification",
}
_CLASSES = 5
# Its extractor would have to be downloaded.
WITHOUT_KID = {
    "hyperparameters.extractor": None,
    "searcher.metric": "loss_cycle",
    "searcher.smaller_is_better": True,
}


class Scale(NamedTuple):
    """How large a match is."""

    short_side: int  # of a detector's input
    side: int  # of CycleGAN's
    batches: dict[str, int]
    # By task: the most images of an epoch, and the steps of a turn.
    images: dict[str, int]
    steps: dict[str, int]


def gpu_scale(recipe_name: str) -> Scale:
    batches = {model: per_slot_batch(model, recipe_name) for model in TASKS}
    return Scale(800, 256, batches, _by_task(128, 96, 4096), _by_task(32, 48, 200))


def _by_task(*values: int) -> dict[str, int]:
    return dict(zip(("detection", "translation", "classification"), values, strict=True))


CPU_SCALE = Scale(
    320,
    256,
    dict(zip(TASKS, (2, 2, 1, 32), strict=True)),
    _by_task(12, 2, 96),
    _by_task(6, 2, 3),
)
REHEARSAL_SCALE = Scale(96, 32, dict.fromkeys(TASKS, 1), _by_task(2, 2, 5), _by_task(1, 1, 2))


class Match(NamedTuple):
    model: str
    name: str
    batch: int
    images: int  # in an epoch
    steps: int  # in a turn
    warm_up: int  # steps
    overrides: dict[str, Any]  # of the recipe
    peer: Callable[[peers.Tricks], None]

    @property
    def config(self) -> Path:
        return recipe(self.model, "const")

    @property
    def lead_in(self) -> int:
        """Steps before a turn, which use up most of what a loader has read ahead."""
        return max(8, self.steps // 5) if peers.ON_GPU else 0

    @property
    def has_one_shape(self) -> bool:
        return TASKS[self.model] != "detection"


# A match's name, the images of its epoch, its overrides and its peer.
_Work = tuple[str, int, dict[str, Any], Callable[[peers.Tricks], None]]


def as_keys(**hparams: object) -> dict[str, Any]:
    return {f"hyperparameters.{key}": value for key, value in hparams.items()}


def recipe(model: str, name: str) -> Path:
    own = ROOT / "configs" / model / f"{name}.yaml"
    return ROOT / own.name if model == "retinanet" and not own.exists() else own


def per_slot_batch(model: str, name: str) -> int:
    """A model with no recipe for 64 GPUs halves its batch for 8, as RetinaNet does."""
    if not recipe(model, name).exists():
        return per_slot_batch(model, "distributed") // 2
    config = read_config(recipe(model, name))
    return int(
        config["hyperparameters"]["global_batch_size"] // config["resources"]["slots_per_trial"]
    )


def make(model: str, source: str, folder: Path, scale: Scale) -> Match:
    task, batch = TASKS[model], scale.batches[model]
    builders = {"detection": _detector, "translation": _cyclegan, "classification": _classifier}
    name, images, overrides, peer = builders[task](model, source, folder, scale)
    warm_up = steps = scale.steps[task]
    if task == "detection":  # Each batch at each scale.
        scales = read_config(recipe(model, "const"))["hyperparameters"].get("scale_steps", 1)
        warm_up = images // batch * scales
    return Match(model, f"{name}, batch {batch}", batch, images, steps, warm_up, overrides, peer)


def _epoch(model: str, scale: Scale, at_hand: int) -> tuple[int, int]:
    """Its images, which make whole batches, and the batch."""
    batch = scale.batches[model]
    return min(scale.images[TASKS[model]], at_hand) // batch * batch, batch


def write_coco(records: BoxedImages, items: list[int], folder: Path) -> Path:
    """Copies of these images, beside a file of their usable boxes."""
    folder.mkdir(parents=True)
    owners, usable = records.box_images(), ~(records.crowd | records.empty())
    boxes = [
        {"image_id": item, "category_id": int(records.labels[n]), "bbox": records.boxes[n].tolist()}
        for item in items
        for n in ((owners == item) & usable).nonzero()[0]
    ]
    document = {
        "images": [
            {"id": item, "file_name": Path(shutil.copy(records.path(item), folder)).name}
            | dict(zip(("height", "width"), records.size(item), strict=True))
            for item in items
        ],
        "annotations": [box | {"id": id_} for id_, box in enumerate(boxes, 1)],
        "categories": [
            {"id": n, "name": category.name} for n, category in enumerate(records.classes)
        ],
    }
    (folder / "boxes.json").write_text(json.dumps(document))
    return folder / "boxes.json"


def _detector(model: str, source: str, folder: Path, scale: Scale) -> _Work:
    splits = load_detection(DetectionData(source=source))
    records = splits.train
    images, batch = _epoch(model, scale, len(records))
    train = write_coco(records, spread(len(records), images), folder / "train")
    # Validation has a box of each class, so that our heads are as wide as the peers'.
    validation = write_coco(splits.validation, [0], folder / "validation")
    every = [
        {"id": n, "image_id": 0, "category_id": n, "bbox": [0, 0, 32, 32]}
        for n in range(len(records.classes))
    ]
    validation.write_text(json.dumps(json.loads(validation.read_text()) | {"annotations": every}))

    # Frozen norms need tame weights. Generated ones need no network, and cost the same.
    weights = torchvision.models.resnet50().state_dict()
    for name, value in weights.items():
        value *= 0.1 if name.endswith("bn3.weight") else 1
    torch.save(weights, file := folder / "resnet50.pth")

    sizes = {"min_size": scale.short_side, "max_size": scale.short_side * 1333 // 800}
    shipped = read_config(recipe(model, "const"))["hyperparameters"]
    sides = short_sides(
        scale.short_side, shipped.get("min_scale", 1), shipped.get("scale_steps", 1)
    )
    title = {"retinanet": "RetinaNet v2", "faster_rcnn": "Faster R-CNN"}[model]
    keys = as_keys(**sizes, pretrained=str(file), lr=1e-5, warmup_epochs=0)
    return (
        f"{title}, ResNet-50, short sides {sides}",
        images,
        keys | {"data.source": train, "data.validation_source": validation},
        partial(getattr(peers, model), file, train, batch, sizes | {"min_size": tuple(sides)}),
    )


def _classifier(model: str, source: str, folder: Path, scale: Scale) -> _Work:
    """Any photos will do, and their classes are made up."""
    if Path(source).is_dir():
        files = list(map(str, files_under(Path(source), IMAGE_SUFFIXES)))
    else:
        records = load_classification(ClassifierData(source=source)).train
        files = list(map(records.path, range(len(records))))
    images, batch = _epoch(model, scale, len(files))
    for place, item in enumerate(spread(len(files), images)):
        (own := folder / "train" / f"class{place % _CLASSES}").mkdir(parents=True, exist_ok=True)
        shutil.copy(files[item], own / f"{place}{Path(files[item]).suffix}")
    # A copy of a training image would be replaced by a hold-out, which shortens the epoch.
    (folder / "val/class0").mkdir(parents=True)
    Image.new("RGB", (224, 224)).save(folder / "val/class0/blank.png")

    # One pass gives the norms statistics that fit, so that no activation dwindles away.
    network = timm.create_model("mobilenetv2_100", bn_momentum=1.0)
    with torch.no_grad():
        network(torch.randn(4, 3, 128, 128))
    torch.save(network.state_dict(), file := folder / "mobilenetv2_100.pth")
    return (
        "MobileNetV2, whole network, 224 px",
        images,
        as_keys(pretrained=str(file), lr=1e-5) | {"data.source": folder},
        partial(peers.classifier, file, folder / "train", batch),
    )


def _cyclegan(model: str, source: str, folder: Path, scale: Scale) -> _Work:
    splits = load_unpaired(Data(source=source))
    images, batch = _epoch(model, scale, min(map(len, splits.train)))
    for split, domains, count in (("train", splits.train, images), ("test", splits.validation, 2)):
        for name, domain in zip("AB", domains, strict=True):
            (folder / (split + name)).mkdir(parents=True)
            for item in range(min(count, len(domain))):
                shutil.copy(domain.path(item), folder / (split + name))
    side = scale.side
    return (
        f"CycleGAN, the post's networks, {side} px",
        images,
        WITHOUT_KID | {"data.source": folder, "data.img_height": side, "data.img_width": side},
        partial(peers.cyclegan, folder, side, batch),
    )
