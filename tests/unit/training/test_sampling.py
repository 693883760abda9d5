"""Samplers, as Determined deals them to 1 to 64 slots, and the canvases of their batches."""

import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
from determined.pytorch import adapt_batch_sampler
from hypothesis import given
from hypothesis import strategies as st

from detvis.config.files import read_config
from detvis.tasks.detection.anchors import padded_count
from detvis.tasks.detection.canvas import (
    MAX_BUCKETS,
    MAX_SHAPES,
    Canvases,
    Resizing,
    padded,
    short_sides,
)
from detvis.training.sampling import Draw, TrainingSampler, validation_batches
from tests.support import ROOT

slot_counts = st.integers(1, 64)
seeds = st.integers(0, 2**32)
bucket_sizes = st.lists(st.integers(1, 150), min_size=1, max_size=4)
image_sizes = st.lists(
    st.tuples(st.integers(1, 3000), st.integers(1, 3000)), min_size=1, max_size=90
)


def buckets_of(sizes):
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


def choose(canvases, draw):
    return canvases.choose(draw, draw.sample_rng(), canvases.sizes[draw.item])


def dealt(buckets, batch, slots, seed, steps, skip=0):
    """The global batches that the slots see between them, and the epoch length that each finds."""
    sampler = TrainingSampler(buckets, batch, slots, seed)
    ranks = [adapt_batch_sampler(sampler, True, skip, slots, rank) for rank in range(slots)]
    parts = list(itertools.islice(zip(*ranks, strict=True), steps))
    assert {len(part) for step in parts for part in step} == {batch // slots}
    return [list(itertools.chain(*step)) for step in parts], {len(rank) for rank in ranks}


@given(bucket_sizes, slot_counts, st.integers(1, 3), seeds)
def test_any_slots_take_equal_steps_through_the_same_batches(sizes, slots, per_slot, seed):
    buckets, batch = buckets_of(sizes), slots * per_slot
    epoch = sum(math.ceil(size / batch) for size in sizes)

    batches, lengths = dealt(buckets, batch, slots, seed, 2 * epoch)

    assert lengths == {epoch}
    assert batches == dealt(buckets, batch, 1, seed, 2 * epoch)[0]
    for draws in batches:
        assert [draw.position for draw in draws] == list(range(batch))
        assert {draw.item for draw in draws} <= set(buckets[draws[0].bucket].tolist())
    for one_epoch in (batches[:epoch], batches[epoch:]):
        seen = Counter(draw.item for draws in one_epoch for draw in draws)
        for items in buckets:
            counts = [seen[item] for item in items]
            assert 1 <= min(counts) >= max(counts) - 1


@given(bucket_sizes, slot_counts, seeds, st.integers(1, 12))
def test_a_resumed_order_continues_on_any_slots(sizes, slots, seed, done):
    buckets = buckets_of(sizes)
    unbroken, _ = dealt(buckets, slots, 1, seed, done + 3)

    assert dealt(buckets, slots, slots, seed, 3, skip=done)[0] == unbroken[done:]


def test_epochs_seeds_and_samples_have_their_own_randomness():
    runs = [dealt(buckets_of([40]), 40, 1, seed, 2)[0] for seed in (0, 1)]
    epochs = list(itertools.chain(*runs))

    assert len({tuple(draw.item for draw in draws) for draws in epochs}) == 4
    assert len({draw.sample_rng().random() for draws in epochs for draw in draws}) == 160
    assert len({draw.batch_rng().random() for draws in epochs for draw in draws}) == 4


@given(st.integers(1, 60), st.integers(0, 60), seeds)
def test_an_epoch_reaches_every_image_of_the_smaller_domain(smaller, more, seed):
    draws = [Draw(item, 0, seed, 0, 0, 0) for item in range(smaller + more)]

    assert {draw.item_among(smaller, domain=1) for draw in draws} == set(range(smaller))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=100), slot_counts)
def test_validation_batches_do_not_depend_on_slots_and_leave_none_idle(kinds, slots):
    pixels = [10 ** (4 + kind) for kind in kinds]
    alone, batches = (validation_batches(kinds, pixels, count) for count in (1, slots))

    assert sorted(itertools.chain(*alone)) == list(range(len(kinds)))
    assert all(len({kinds[item] for item in batch}) == 1 for batch in alone)
    assert set(map(tuple, batches)) == set(map(tuple, alone))
    assert all(len(adapt_batch_sampler(batches, False, 0, slots, rank)) for rank in range(slots))


@given(image_sizes, st.integers(1, 20), st.sampled_from([0.6, 1.0]), seeds)
def test_a_batch_shares_a_canvas_that_holds_its_images(sizes, batch, min_scale, seed):
    canvases = Canvases(np.array(sizes), batch, Resizing(800, 1333), min_scale)
    steps = math.ceil(len(sizes) / batch)
    batches, lengths = dealt(canvases.buckets, batch, 1, seed, steps)

    assert lengths == {steps}
    assert {draw.item for draws in batches for draw in draws} == set(range(len(sizes)))
    assert len(canvases.shapes()) <= (MAX_SHAPES if min_scale < 1 else MAX_BUCKETS)
    for draws in batches:
        chosen = [choose(canvases, draw) for draw in draws]
        (canvas,) = {canvas for _, canvas in chosen}
        assert canvas in canvases.shapes()
        assert canvas[0] % 32 == canvas[1] % 32 == 0
        assert all(1 <= h <= canvas[0] and 1 <= w <= canvas[1] for (h, w), _ in chosen)


def test_portraits_and_landscapes_do_not_share_a_canvas():
    sizes = np.array([(480, 640), (640, 480)] * 16)

    assert Canvases(sizes, 8, Resizing(800, 1333), 1).shapes() == set(
        map(tuple, padded(Resizing(800, 1333).apply(sizes)).tolist())
    )


def test_short_sides_spread_evenly_over_the_range():
    canvases = Canvases(np.array([(480, 640)]), 1, Resizing(800, 1333), 0.6)
    draws = [Draw(0, 0, 0, epoch, 0, 0) for epoch in range(2000)]
    sides = [choose(canvases, draw)[0][0] for draw in draws]

    counts, _ = np.histogram(sides, bins=8, range=(480, 800))
    assert counts.sum() == 2000
    assert counts.min() > 200


def test_small_images_keep_their_size_or_the_plan_says_that_they_do_not():
    sizes = np.array([(240, 240), (240, 320), (1600, 2000)])
    kept = Resizing(800, 1333, upscale=False)

    assert kept.apply(sizes).tolist() == [[240, 240], [240, 320], [800, 1000]]
    assert kept.apply(sizes, 400).tolist() == [[120, 120], [120, 160], [400, 500]]
    assert Canvases(sizes, 1, kept, 1).notes() == []
    assert "enlarged 3.3 times" in Canvases(sizes, 1, Resizing(800, 1333), 1).notes()[0]


@pytest.mark.parametrize("batch", [16, 64, 256])
def test_the_coco_recipe_pads_little(batch, shared):
    files = (shared / "data/coco2017_subset/annotations").glob("*.json")
    images = [image for file in sorted(files) for image in json.loads(file.read_text())["images"]]
    sizes = np.array([(image["height"], image["width"]) for image in images] * 100)
    keys = read_config(ROOT / "const.yaml")["hyperparameters"]
    resizing = Resizing(keys["min_size"], keys["max_size"])
    canvases = Canvases(sizes, batch, resizing, keys["min_scale"], keys["scale_steps"])

    batches, _ = dealt(canvases.buckets, batch, 1, 0, 10_000 // batch)
    chosen = np.array([choose(canvases, draw) for draws in batches for draw in draws])

    assert len(canvases.shapes()) <= 24
    assert (chosen[:, 0] <= chosen[:, 1]).all()
    used, whole = chosen.prod(2).sum(0)
    assert 1 - used / whole < 0.08


@given(st.integers(32, 2000), st.floats(0.1, 1), st.integers(2, 32))
def test_steps_of_scale_end_at_the_full_size_and_fill_their_canvas(largest, min_scale, steps):
    *smaller, last = short_sides(largest, min_scale, steps)

    assert last == largest
    assert len(smaller) < steps
    assert all(side % 32 == 0 and side >= min_scale * largest - 16 for side in smaller)


def test_box_counts_take_few_sizes():
    assert all(padded_count(count) >= count for count in range(5000))
    assert {padded_count(count) for count in range(101)} == {16, 32, 64, 128}
