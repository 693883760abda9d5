"""Configs: those that ship, users' mistakes, Determined's keys, and the plan that follows."""

import re
import runpy

import pytest

from detvis import UserError
from detvis.commands.train import prepare
from detvis.config.files import parse_overrides, read_config
from detvis.config.plan import make_plan
from detvis.training.schedule import flat_then_linear, warmup_then_decay
from tests.experiments import experiment_of
from tests.support import ROOT, SHIPPED

RETINANET, CYCLEGAN = ROOT / "const.yaml", ROOT / "configs/cyclegan/const.yaml"
FASTER_RCNN, CLASSIFIER = (
    ROOT / f"configs/{model}/const.yaml" for model in ("faster_rcnn", "classifier")
)
COCO_IMAGES = 118_287


def plan_of(*assignments, images=1600):
    return make_plan(experiment_of(RETINANET, *assignments), images)


def test_a_master_would_accept_every_shipped_config(shared):
    schemas = runpy.run_path(shared / "tools" / "validate_expconf.py")["Schemas"]()

    assert {path: schemas.check(read_config(path)) for path in SHIPPED} == {p: [] for p in SHIPPED}


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_shipped_config_makes_a_plan_with_nothing_deprecated(path):
    experiment, config = experiment_of(path), read_config(path)
    plan, keys = make_plan(experiment, 6400), experiment.determined

    assert not any([keys.max_length, keys.min_validation_period, keys.min_checkpoint_period])
    assert not {"optimizations", "records_per_epoch", "scheduling_unit"} & config.keys()
    if keys.max_time:
        searcher = config["searcher"]
        lowest_rung = plan.steps / searcher["divisor"] ** (searcher["max_rungs"] - 1)
        assert plan.validation_period <= lowest_rung
    if path.stem not in ("demo", "finetune"):
        assert config["resources"]["shm_size"]
        assert config["bind_mounts"][0]["container_path"] == experiment.data.downloaded_path


@pytest.mark.parametrize(
    ("one_slot", "scaled"),
    [
        (RETINANET, "distributed.yaml"),
        (RETINANET, "configs/retinanet/64-gpus.yaml"),
        (CYCLEGAN, "configs/cyclegan/distributed.yaml"),
        (CYCLEGAN, "configs/cyclegan/64-gpus.yaml"),
        (FASTER_RCNN, "configs/faster_rcnn/distributed.yaml"),
        (CLASSIFIER, "configs/classifier/distributed.yaml"),
    ],
)
def test_scaled_configs_differ_in_name_slots_and_batch_alone(one_slot, scaled):
    lines = zip(*(p.read_text().splitlines() for p in (one_slot, ROOT / scaled)), strict=True)
    changed = [ours.split(":")[0].strip() for ours, other in lines if ours != other]

    assert changed == ["name", "global_batch_size", "slots_per_trial"]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("hyperparameters.epoch=3", "Did you mean hyperparameters.epochs?"),
        ("hyperparameters.LR=3", "Did you mean hyperparameters.lr?"),
        ("hyperparameters.learning_rate=3", "Did you mean hyperparameters.lr?"),
        ("lr=3", "Did you mean hyperparameters.lr or data.lr?"),
        ("data.zzz=3", "The keys there are: source"),
        ("data.sorce=x", "Did you mean data.source?"),
        ("hyperparameter.lr=1", "Did you mean hyperparameters?"),
        ("resources.slot_per_trial=2", "Did you mean resources.slots_per_trial?"),
        ("hyperparameters.lr=-1", "hyperparameters.lr is -1, but should be greater than 0"),
        ("hyperparameters.lr=0,001", "hyperparameters.lr is '0,001', but should be a valid number"),
        ("hyperparameters.min_size=1400", "max_size is 1333, but should be at least min_size"),
        ("hyperparameters.lr=.nan", "should be a finite number"),
        ("hyperparameters.optimizer=adam", "should be 'sgd', 'adamw' or 'muon'"),
        ("hyperparameters.compile=perhaps", "should be 'auto' or should be a valid boolean"),
        ("hyperparameters.lr={type: log, minval: 1}", "hyperparameters.lr is a range to search"),
        ("hyperparameters.lr.x=1", "lr is a value, with no keys under it"),
        ("hyperparameters.lr", "Write it as --set KEY=VALUE"),
        ("hyperparameters.lr=[1", "is not valid YAML"),
        ("data=null", "data.source is missing"),
        ("data=coco", "data must hold indented"),
        ("data.dataset_name=x", "another name for data.source"),
        ("entrypoint=python3 train.py", "python3 -m detvis.launch model_def:RetinaNetTrial"),
        ("entrypoint=model_def:Retina", "has only: RetinaNetTrial, FasterRCNNTrial, Classifier"),
        ("entrypoint=missing:Trial", "there is no missing.py"),
        ("searcher.metric=mAP", "Set it to one of: map, map_50"),
        ("searcher.smaller_is_better=true", "Set searcher.smaller_is_better to false"),
        ("searcher.name=random", "Run `detvis search`"),
        ("searcher.source_trial_id=4", "Use hyperparameters.init_from"),
        ("searcher.max_length=5", "whole number of batches, records or epochs"),
        ("resources.slots_per_trial=two", "must be a whole number"),
        ("optimizations.aggregation_frequency=4", "raise hyperparameters.global_batch_size"),
        ("optimizations.mixed_precision=O1", "use hyperparameters.precision"),
        ("optimizations.gradient_compression=true", "belongs to Horovod"),
    ],
)
def test_a_mistake_gets_the_key_and_advice(assignment, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(RETINANET, parse_overrides([assignment]), None, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_save_and_type_it(encoding, tmp_path):
    text = RETINANET.read_text().replace("adamw", "AdamW").replace("0.0001", "1e-4")
    text = text.replace("epochs: 26", "epochs: {type: const, val: 26}")
    (tmp_path / "a.yaml").write_text(text, encoding=encoding, newline="\r\n")

    assert prepare(tmp_path / "a.yaml", {}, 1, "").config == prepare(RETINANET, {}, 1, "").config


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not an experiment config"), ("a: 1\n\tb: 2", "line 2"), ("a: 1\na: 2", "duplicate key")],
)
def test_a_file_that_is_no_config(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_config(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("assignments", "schedule_steps", "steps"),
    [
        ([], 2600, 2600),
        (["hyperparameters.epochs=0.5"], 50, 50),
        (["hyperparameters.max_batches=7"], 2600, 7),
        (["searcher.max_length.records=160"], 2600, 10),
        (["searcher.max_length.epochs=99"], 2600, 2600),
        (["searcher.max_length.epochs=99", "hyperparameters.epochs="], 9900, 9900),
        (
            ["searcher.max_time=3", "searcher.time_metric=epochs", "hyperparameters.epochs="],
            300,
            300,
        ),
    ],
)
def test_the_length_and_its_caps(assignments, schedule_steps, steps):
    plan = plan_of(*assignments)

    assert (plan.schedule_steps, plan.steps) == (schedule_steps, steps)


def test_a_length_that_is_missing_or_contradicted_is_refused():
    with pytest.raises(UserError, match="epochs is missing"):
        plan_of("hyperparameters.epochs=")
    with pytest.raises(UserError, match=r"disagrees with searcher\.max_time"):
        plan_of("searcher.max_time=3", "searcher.time_metric=epochs")


def test_periods_honour_ours_and_determineds_but_not_a_masters_defaults():
    assert plan_of("min_validation_period.batches=0").validation_period == 100
    assert plan_of("min_validation_period.epochs=3").validation_period == 300
    assert plan_of("hyperparameters.checkpoint_every=0.25").checkpoint_period == 25
    both = plan_of("hyperparameters.checkpoint_every=2", "min_checkpoint_period.batches=7")
    assert both.checkpoint_period == 7
    assert plan_of("scheduling_unit=3").report_period == 3


def retinanet_rates(*assignments):
    experiment = experiment_of(RETINANET, *assignments)
    plan = make_plan(experiment, COCO_IMAGES)
    rate = warmup_then_decay(experiment.hparams, plan).lr
    return lambda epoch: rate(round(epoch * plan.steps_per_epoch))


def test_const_yaml_has_the_published_schedule():
    rate = retinanet_rates()

    assert rate(0) == pytest.approx(1e-7, rel=0.01)
    assert rate(500 * 16 / COCO_IMAGES) == pytest.approx(5e-5, rel=0.01)
    assert [rate(epoch) for epoch in (0.14, 15.99, 16, 21.99, 22)] == pytest.approx(
        [1e-4, 1e-4, 1e-5, 1e-5, 1e-6]
    )


@pytest.mark.parametrize(("optimizer", "factor"), [("sgd", 4), ("adamw", 2)])
@pytest.mark.parametrize("decay", ["step", "cosine"])
def test_without_the_rule_four_times_the_batch_scales_the_same_schedule(optimizer, factor, decay):
    keys = [f"hyperparameters.optimizer={optimizer}", f"hyperparameters.lr_decay={decay}"]
    keys.append("hyperparameters.batch_rule=false")
    small = retinanet_rates(*keys)
    large = retinanet_rates(*keys, "hyperparameters.global_batch_size=64")

    for epoch in (0.07, 1, 17, 25):
        assert large(epoch) == pytest.approx(factor * small(epoch), rel=0.01)


def test_cyclegan_has_the_papers_schedule():
    experiment = experiment_of(CYCLEGAN)
    rate = flat_then_linear(experiment.hparams, make_plan(experiment, 10)).lr

    rates = [rate(step) for step in (0, 1009, 1500, 1999)]
    assert rates == pytest.approx([2e-4, 2e-4, 1e-4, 2e-6])


def test_the_manual_lists_every_key_and_no_other():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    listed = set(re.findall(r"^\| `((?:data|hyperparameters)\.\w+)`", manual, re.MULTILINE))
    experiments = [experiment_of(path) for path in (RETINANET, FASTER_RCNN, CYCLEGAN, CLASSIFIER)]

    keys = {f"data.{key}" for experiment in experiments for key, _ in experiment.data}
    assert listed == keys | {
        f"hyperparameters.{k}" for experiment in experiments for k, _ in experiment.hparams
    }


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("configs/*/finetune.yaml")), ids=lambda p: p.parent.name
)
def test_finetune_config_requires_a_source(path, tmp_path):
    with pytest.raises(UserError, match=r"data\.source is missing"):
        prepare(path, {}, 0, tmp_path)
