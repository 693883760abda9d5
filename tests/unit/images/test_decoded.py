"""Crops of a large image decode it once, and are the same as if each had."""

import multiprocessing
import resource
import tempfile
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

import data
from benchmarks.records import boxed
from detvis.images import decoded
from detvis.settings import RetinaNetHyperparameters
from detvis.training.sampling import TrainingSampler

SIZE = (800, 1300)


@pytest.fixture
def photo(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.bmp")
    return tmp_path / "photo.bmp"


def crops_of(photo):
    keys = {"crop_size": 96, "mosaic": 0.5, "vertical_flip": True, "quarter_turns": True}
    records = boxed([[[10, 20, 60, 70, 0]]], "a", SIZE, photo)
    return data.DetectionTraining(records, RetinaNetHyperparameters(global_batch_size=1, **keys))


def drawn(crops):
    draws = islice(TrainingSampler(crops.buckets, 1, 1, 0), 12)
    return crops.collate([crops[draw] for (draw,) in draws]).images


def test_what_one_worker_has_decoded_serves_all(photo, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    crops, plain = crops_of(photo), crops_of(photo)
    plain.records = replace(plain.records, decoded=None)
    expected = drawn(plain)

    worker = multiprocessing.get_context("fork").Process(target=drawn, args=[crops])
    worker.start()
    worker.join()
    photo.unlink()

    assert torch.equal(drawn(crops), expected)
    assert list(tmp_path.iterdir()) == []


def test_a_transform_may_write_to_its_image(photo):
    records = crops_of(photo).records
    expected = records.read(0)

    for _ in range(3):
        image, _ = records.example(0)
        assert torch.equal(image, expected)
        image.zero_()


@pytest.mark.parametrize(
    "limit",
    [("_SHARE_OF_MEMORY", 0), ("_SHARE_OF_FREE_DISK", -1), ("_LEAST_PIXELS", 2_000_000)],
    ids=str,
)
def test_nothing_is_kept_past_a_limit(photo, limit, monkeypatch):
    monkeypatch.setattr(decoded, *limit)
    records = crops_of(photo).records

    assert torch.equal(records.example(0)[0], records.read(0))
    assert records.decoded.file.read() == b""


@pytest.mark.parametrize("most_bytes", [0, 1_000_000])
def test_an_image_that_cannot_be_written_whole_is_decoded_again(photo, most_bytes):
    records, before = crops_of(photo).records, resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, before[1]))
    try:
        images = [records.example(0)[0] for _ in range(2)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

    assert all(torch.equal(image, records.read(0)) for image in images)
