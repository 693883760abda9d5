"""Boxes stay on their objects, whatever is done to an image."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional as F

import data
import detvis
from detvis.images.augment import recoloured
from detvis.settings import RetinaNetHyperparameters
from detvis.sources.records import BoxedImages, categories, pack_paths
from detvis.training.sampling import TrainingSampler, repeat_factors

SIZES = [(120, 200), (200, 120), (90, 90), (300, 420)]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Each image is black, with one rectangle in the channel of its class."""
    folder, boxes = tmp_path_factory.mktemp("rectangles"), []
    for item, (height, width) in enumerate(SIZES):
        boxes.append([width // 8, height // 2, width // 2, height // 3])
        (x, y, w, h), pixels = boxes[-1], np.zeros((height, width, 3), np.uint8)
        pixels[y : y + h, x : x + w, item % 3] = 255
        Image.fromarray(pixels).save(folder / f"{item}.png")
    return BoxedImages(
        pack_paths([str(folder / f"{item}.png") for item in range(4)]),
        sizes=np.array(SIZES),
        upright=np.ones(4, np.int8),
        offsets=np.arange(5),
        boxes=np.array(boxes, float),
        labels=np.arange(4) % 3,
        crowd=np.zeros(4, bool),
        areas=np.ones(4),
        classes=categories("rgb"),
    )


def samples(records, count, seed=0, steps=1000, **keys):
    hparams = RetinaNetHyperparameters(global_batch_size=1, min_size=128, **keys)
    images = data.DetectionTraining(records, hparams, steps)
    found = [images[draw] for (draw,) in islice(TrainingSampler(images.buckets, 1, 1, seed), count)]
    assert {sample.canvas for sample in found} <= images.canvases.shapes()
    return found


@given(
    st.integers(0, 999),
    st.fixed_dictionaries(
        {
            "vertical_flip": st.booleans(),
            "quarter_turns": st.booleans(),
            "zoom": st.sampled_from([1, 2]),
            "mosaic": st.sampled_from([0, 1]),
            "crop_size": st.sampled_from([None, 96]),
            "min_scale": st.sampled_from([0.7, 1]),
        }
    ),
)
def test_boxes_fit_their_objects(records, seed, keys):
    for sample in samples(records, 4, seed, **keys):
        assert (np.array(sample.image.shape[:2]) <= sample.canvas).all()
        for box, label in zip(sample.boxes.round().long().tolist(), sample.labels, strict=True):
            x1, y1, x2, y2 = box
            assert x2 <= sample.image.shape[1] and y2 <= sample.image.shape[0]
            lit = sample.image[..., label] > 127
            assert lit[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].all()
            if not keys["mosaic"]:
                assert lit[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1].sum() == lit.sum()


def test_mosaics_end_before_the_run_does(records):
    counts = [len(sample.boxes) for sample in samples(records, 40, steps=40, mosaic=1, zoom=1.01)]

    assert np.mean(counts[:32]) > 2
    assert max(counts[32:]) == 1


def test_a_crop_keeps_the_scale(records):
    (whole, cut) = (samples(records, 12, crop_size=size, flip=False) for size in (None, 96))

    assert {sample.canvas for sample in cut} == {(96, 96)}
    sides = [
        (part.boxes[0, 2:] - part.boxes[0, :2]) / (full.boxes[0, 2:] - full.boxes[0, :2])
        for full, part in zip(whole, cut, strict=True)
        if len(part.boxes)
    ]
    assert torch.stack(sides).amax(0).tolist() == pytest.approx([1, 1], abs=0.02)


def test_turns_reach_all_eight_orientations(records):
    first = [sample for sample in samples(records, 240, quarter_turns=True) if sample.item == 2]

    assert len({tuple(sample.boxes[0].round().tolist()) for sample in first}) == 8


@pytest.mark.parametrize("which", range(3))
def test_colour_changes_as_torchvisions_does(which):
    class Fixed:
        def uniform(self, low, high, size=None):
            return np.eye(3)[which] if size else 0

    image = torch.randint(60, 160, (128, 128, 3), generator=torch.Generator().manual_seed(0)).byte()
    adjust = [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation][which]

    expected = adjust(image.permute(2, 0, 1), 1.4).permute(1, 2, 0)
    assert (recoloured(image, 0.4, Fixed()).int() - expected).abs().max() <= 2


def test_images_of_a_rare_class_are_drawn_more_often():
    items, labels = np.r_[np.arange(100), 7, 7], np.r_[np.zeros(100, int), 1, 1]
    factors = repeat_factors(101, items, labels, threshold=0.0625 * 100 / 101)
    sampler = TrainingSampler([np.arange(101)], 2, 1, 0, repeats=factors)

    drawn = Counter(draw.item for batch in islice(sampler, 10_000) for draw in batch)
    assert factors.tolist() == pytest.approx([1] * 7 + [2.5] + [1] * 93)
    assert drawn[7] / drawn[8] == pytest.approx(2.5, rel=0.1)


def test_the_contact_sheet_can_show_augmented_samples(tiny, tmp_path):
    sheets = [
        detvis.check(tiny.config, tiny.overrides(), sheet=tmp_path / f"{on}.png", augmented=on)
        for on in (False, True)
    ]

    assert all(result.ok and not result.problems for result in sheets)
    plain, augmented = (np.array(Image.open(result.contact_sheet)) for result in sheets)
    assert augmented.std() > 10 and not np.array_equal(plain, augmented)
