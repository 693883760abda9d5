"""Other libraries' Datasets and transforms, on their way into a batch."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset
from torchvision.transforms import v2

import data
import detvis
from detvis import UserError
from detvis.images.transforms import as_uint8
from detvis.settings import CycleGANData, RetinaNetHyperparameters
from detvis.sources.datasets import DatasetSplits, boxed_splits, labelled_splits, unpaired_splits
from detvis.training.samples import DatasetSamples, Seeded
from detvis.training.sampling import Draw
from tests.box_samples import white_box
from tests.support import last_weights, optional

HPARAMS = RetinaNetHyperparameters(global_batch_size=2, min_size=96, max_size=200)


def draw(item, step=0):
    return Draw(item, 0, 0, 0, step, 0)


def by_torchvision():
    return v2.Compose(
        [v2.RandomRotation((90, 90), expand=True), v2.RandomZoomOut(side_range=(1, 2))]
    )


def by_albumentations():
    A = optional("albumentations")
    boxes = A.BboxParams("pascal_voc", label_fields=["labels"])
    return A.Compose([A.RandomRotate90(p=1), A.RandomCropFromBorders(0.1, 0.1, 0.1, 0.1)], boxes)


@pytest.mark.parametrize("box_format", ["XYXY", "XYWH"])
@pytest.mark.parametrize("make", [by_torchvision, by_albumentations])
def test_boxes_follow_a_transform_that_changes_the_shape(make, box_format, monkeypatch):
    monkeypatch.setattr(data, "training_transform", lambda _: make())
    records = boxed_splits([white_box(box_format)] * 2, [white_box()]).train
    first, second = (Seeded(data.DetectionTraining(records, HPARAMS)) for _ in range(2))

    samples = [first[draw(0, step)] for step in range(12)]

    assert len({tuple(sample.boxes[0].tolist()) for sample in samples}) > 3
    for step, sample in reversed(list(enumerate(samples))):
        batch = data.DetectionSet.collate([sample])
        rows, columns = (batch.images[0, ..., 0] > 127).nonzero().T
        white = torch.tensor([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (batch.boxes[0, 0] - white).abs().max() < 2
        assert second[draw(0, step)].image.equal(sample.image)
    assert [category.id for category in records.classes] == [7]


class Random:
    def __len__(self):
        return 4

    def __getitem__(self, item):
        values = [random.random(), np.random.rand(), torch.rand(()).item()]
        return {"values": np.array(values), "more": (item, f"name {item}")}


def test_a_sample_depends_on_its_draw_alone():
    samples = DatasetSamples(Random())
    seeded = Seeded(samples)

    batch = samples.collate([seeded[draw(1)], seeded[draw(2, step=1)], seeded[draw(1)]])

    first, other, again = batch.values["values"]
    assert first.dtype == torch.float32 and first.equal(again) and (first != other).all()
    numbers, names = batch[1:].values["more"]
    assert (numbers.tolist(), names) == ([2, 1], ["name 2", "name 1"])


def test_every_form_of_an_image_gives_the_same_pixels():
    pixels = torch.randint(256, (5, 7, 3), dtype=torch.uint8)
    channels_first, array = pixels.permute(2, 0, 1), pixels.numpy()

    for form in (Image.fromarray(array), array, array / 255, channels_first, channels_first / 255):
        assert as_uint8(form).equal(pixels)
    assert as_uint8(channels_first[:1]).equal(pixels[..., :1].expand(-1, -1, 3))


def test_a_cyclegan_takes_four_datasets():
    dark, light = ([Image.new("RGB", (40, 50), colour)] * 2 for colour in ("black", "white"))
    splits = unpaired_splits((dark, [(image, 0) for image in light]), (dark, light))
    sizes = CycleGANData(source="none", img_height=32, img_width=32)

    _, A, B, *_ = data.UnpairedTraining(splits.train, sizes, None)[draw(0)]

    assert (A.shape, A.max(), B.min()) == ((32, 32, 3), 0, 255)


class Stream(IterableDataset):
    def __iter__(self):
        yield IMAGE


IMAGE = torch.zeros(3, 8, 8)
REVERSED = {"boxes": [[5, 5, 2, 2]], "labels": [0]}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: as_uint8(IMAGE - 2), "Leave Normalize out"),
        (lambda: as_uint8("a.jpg"), "must be a PIL image"),
        (lambda: DatasetSplits(Stream(), [IMAGE]), "Stream needs __len__"),
        (lambda: DatasetSplits([], [IMAGE]), "has no samples"),
        (lambda: labelled_splits([IMAGE], [IMAGE]), r"must be \(image, target\)"),
        (lambda: labelled_splits([(IMAGE, 0)], [(IMAGE, 3)]), "has the label 3"),
        (lambda: boxed_splits([(IMAGE, 0)], [(IMAGE, 0)]), "dict with `boxes` and `labels`"),
        (lambda: boxed_splits([(IMAGE, REVERSED)], [white_box()]), "must be x1, y1, x2, y2"),
        (lambda: unpaired_splits([IMAGE], [IMAGE]), "needs four Datasets"),
        (lambda: DatasetSamples([IMAGE]).collate([(0, IMAGE), (1, IMAGE[:1])]), "differ in shape"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_a_dataset_given_to_a_loader_is_sent_to_the_task(classifier, tmp_path):
    with classifier.trial(tmp_path) as trial, pytest.raises(UserError, match="method `datasets`"):
        data.training_loader(Random(), trial)


OWN = """
import torch
from torchvision.transforms import v2
from detvis.tasks.detection.retinanet import RetinaNet
from detvis.tasks.detection.task import Detection
from detvis.tasks.translation.task import Translation
from model_def import CycleGANTrial, RetinaNetTrial
from tests.box_samples import white_box

class Turning(list):
    def __getitem__(self, item):
        return v2.RandomRotation(90, expand=True)(*super().__getitem__(item))

class Boxes(Detection):
    def datasets(self, data):
        return Turning([white_box()] * 10), [white_box()] * 3

class Pairs(Translation):
    def datasets(self, data):
        return (Turning([white_box()] * 10), [white_box()[0]] * 7), ([white_box()] * 2,) * 2

class Own{trial}({trial}):
    task = {task}
"""


@pytest.mark.parametrize(
    ("model", "trial", "task", "metric"),
    [
        ("retinanet", "RetinaNetTrial", "Boxes(RetinaNet)", "map"),
        ("cyclegan", "CycleGANTrial", "Pairs()", "loss_cycle"),
    ],
)
def test_a_built_in_trial_takes_own_datasets(model, trial, task, metric, request, tmp_path):
    tiny = request.getfixturevalue(model)
    project = detvis.init(tmp_path / "project")
    (project / "own.py").write_text(OWN.format(trial=trial, task=task))
    config = project / "configs" / model / "demo.yaml"
    keys = tiny.overrides({"entrypoint": f"own:Own{trial}", "data.source": "not read"})

    whole = detvis.train(config, keys, out=tmp_path / "whole")
    detvis.train(config, keys | {"hyperparameters.max_batches": 2}, out=tmp_path / "broken")
    resumed = detvis.train(config, keys, out=tmp_path / "broken")

    assert whole.steps.after == 9 and last_weights(resumed).equal(last_weights(whole))
    assert detvis.evaluate(whole.folder.path).metrics[metric] == pytest.approx(whole.best[metric])
