"""A larger batch gets the updates that it needs, and the plan says what it still gains."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import detvis
from detvis import UserError
from detvis.config.plan import make_plan, plan_lines
from detvis.tasks.detection.task import RETINANET
from detvis.training.schedule import warmup_then_decay
from tests.experiments import experiment_of
from tests.support import ROOT, SHIPPED, checkpoint_state, last_weights, metric_lines

RULE = {"batch_rule": True, "reference_batch_size": 1}


def planned(images, batch, searcher=None, **hparams):
    config = {"data": {"source": "shapes"}}
    config["searcher"] = {"metric": "map", "smaller_is_better": False} | (searcher or {})
    hparams = {"global_batch_size": batch, "reference_batch_size": 2, "epochs": 20} | hparams
    experiment = RETINANET.schema.read(config, hparams, 1)
    return experiment.hparams, make_plan(experiment, images)


@given(st.integers(30, 200_000), st.integers(1, 4096), st.integers(1, 4096))
def test_a_larger_batch_never_takes_more_updates_or_sees_fewer_images(images, batch, more):
    (_, small), (_, large) = planned(images, batch), planned(images, batch + more)

    assert large.steps <= small.steps
    assert large.steps * (batch + more) >= 20 * images
    assert large.steps >= 0.9 * min(0.28 * planned(images, 2)[1].steps, 10_000)


@given(st.integers(30, 200_000), st.integers(1, 4096), st.integers(1, 300))
def test_epochs_change_only_the_length(images, batch, epochs):
    short, long = (planned(images, batch, epochs=count)[1] for count in (epochs, 2 * epochs))

    assert (long.steps, long.stretch) == (2 * short.steps, short.stretch)


def test_plan_keeps_the_cap_on_updates_for_an_earlier_run():
    experiment = experiment_of(
        ROOT / "configs/retinanet/demo.yaml",
        "data.reader_version=2",
        "hyperparameters.global_batch_size=512",
        "hyperparameters.epochs=100",
    )

    assert make_plan(experiment, 20_000).steps == 10_000


@pytest.mark.parametrize("images", [60, 205, 400, 3000])
def test_the_updates_at_8_and_32_times_the_batch(images):
    one, eight, thirty_two = (planned(images, batch)[1].steps for batch in (2, 16, 64))

    assert one == 20 * math.ceil(images / 2)
    assert one / 3.2 < eight <= one / 2
    assert one / 3.7 < thirty_two <= one / 3


@pytest.mark.parametrize("name", ["const.yaml", "distributed.yaml", "configs/*/64-gpus.yaml"])
def test_coco_keeps_its_published_length(name):
    experiment = experiment_of(sorted(ROOT.glob(name))[-1])

    steps = math.ceil(118_287 / experiment.hparams.global_batch_size)
    assert make_plan(experiment, 118_287).steps == 26 * steps


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_shipped_recipe_follows_the_rule(path):
    assert make_plan(experiment_of(path), 500).stretch.applies


def test_the_rate_follows_the_updates_that_are_saved_and_the_warm_up_keeps_its_own():
    keys = {"lr": 1e-3, "warmup_epochs": 0.5, "decay_epochs": [99]}
    (small, reference), (large, plan) = planned(400, 2, **keys), planned(400, 512, **keys)
    schedule = warmup_then_decay(large, plan)

    assert schedule.peak == pytest.approx(1e-3 * math.sqrt(reference.steps / plan.steps))
    for each in (schedule, warmup_then_decay(small, reference)):
        assert each.lr(98) < each.lr(99) == each.peak


def test_rungs_are_at_the_same_shares_of_a_run_and_lengths_in_batches_stay():
    asha = {"name": "async_halving", "num_rungs": 3, "divisor": 3, "max_time": 9}
    plans = [
        planned(400, batch, asha | {"time_metric": unit}, epochs=None)[1]
        for batch, unit in ((2, "epochs"), (16, "epochs"), (16, "batches"))
    ]

    assert [plan.rungs for plan in plans] == [(200, 600, 1800), (74, 222, 666), (1, 3, 9)]


@pytest.mark.parametrize(
    ("batch", "keys", "text"),
    [
        (16, {}, "2.7x fewer updates than at batch 2. A larger batch on more slots can reach 3.6x"),
        (128, {}, "3.4x fewer updates than at batch 2. A larger batch on more slots buys nothing"),
        (16, {"batch_rule": False}, "8.0x fewer updates than at batch 2. The batch rule is not"),
    ],
)
def test_the_plan_says_what_is_gained(batch, keys, text):
    assert plan_lines(*planned(400, batch, **keys), 1, 1)["speed-up"].startswith(text)


def test_a_run_takes_the_longer_epochs_on_any_slots(tiny, tmp_path, capsys):
    tiny.train(tmp_path / "run", **RULE, slots=2, max_batches=4)
    result = tiny.train(tmp_path / "run", **RULE)

    assert "1.67 passes over the data" in capsys.readouterr().out
    assert result.steps == (4, 15, 15)
    assert metric_lines(tmp_path / "run")[-1]["epoch"] == 3
    (group, *_) = checkpoint_state(result.folder.latest().path)["optimizers_state_dict"][0][
        "param_groups"
    ]
    assert group["betas"] == pytest.approx((0.5 if tiny.model == "cyclegan" else 0.81, 0.999**2))


def test_a_run_from_before_the_rule_keeps_its_length(classifier, tmp_path):
    keys = classifier.overrides(reference_batch_size=1)
    del keys["hyperparameters.batch_rule"]
    expected = classifier.train(tmp_path / "whole", reference_batch_size=1)
    folder = classifier.train(tmp_path / "run", reference_batch_size=1, max_batches=4).folder
    state, file = checkpoint_state(folder.latest().path), folder.latest().path / "load_data.json"
    stored = json.loads(file.read_text())
    del stored["hparams"]["batch_rule"], state["callbacks"]["patience"]
    del state["callbacks"]["start"]["fixed"]["hyperparameters.batch_rule"]
    file.write_text(json.dumps(stored))
    torch.save(state, folder.latest().path / "state_dict.pth")

    with pytest.raises(UserError, match="batch_rule false, and the config now says true"):
        classifier.train(folder.path, **RULE)
    resumed = detvis.train(classifier.config, keys, slots=0, out=folder.path)

    assert resumed.steps == (4, 9, 9)
    assert last_weights(resumed).equal(last_weights(expected))
