"""How many checkpoints are written, and what the plan says that they need."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import detvis
from detvis.commands.check import one_trial
from detvis.config.determined_keys import read_determined_keys
from detvis.config.files import read_config
from detvis.config.plan import make_plan
from detvis.config.search_space import count_trials
from detvis.runtime import controller
from detvis.runtime.project import load_trial_class, trial_spec
from detvis.training.storage import Storage, checkpoint_bytes
from tests.cluster.submit import submit
from tests.support import ROOT, SHIPPED, last_weights, metric_lines

RECIPES = [path for path in SHIPPED if path.stem not in ("demo", "finetune")]
IMAGES = {"coco2017": (118_287, 5000), "monet2photo": (6287, 872), "flowers": (3303, 367)}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_the_plan_knows_a_checkpoints_size(tiny, trained, tmp_path):
    plan = detvis.check(tiny.config, tiny.overrides(), sheet=tmp_path / "sheet.jpg").plan

    written = size_of(trained(tiny.model).folder.latest().path)
    # A local checkpoint lacks most of the code.
    assert written == pytest.approx(plan["checkpoint_bytes"] - 1e6, rel=0.02, abs=3e5)
    assert "MB on a cluster" in plan["text"]["storage"]


@pytest.mark.parametrize("gpus", [False, True])
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_recipe_fits_in_20_gb_and_a_search_in_50(path, gpus):
    config = read_config(path)
    trial_class, single = load_trial_class(trial_spec(config), ROOT), one_trial(config)
    experiment = trial_class.task.schema.read(single, single["hyperparameters"], 1)
    experiment = replace(experiment, determined=read_determined_keys(config))
    with torch.device("meta"):
        network = trial_class.task.build(experiment.data, experiment.hparams, 1)
    adam = SimpleNamespace(param_groups=[{"params": list(network.parameters()), "betas": ()}])
    # More than 80 classes or a replay pool add.
    size = checkpoint_bytes(network, [adam]) + 210_000_000 * (experiment.data.source != "flowers")
    storage = Storage(experiment, size, count_trials(config), "best")
    slots = config["resources"]["slots_per_trial"]
    plan = make_plan(experiment, *IMAGES[experiment.data.source], gpus * slots)

    assert storage.total_bytes(plan) <= (50e9 if plan.rungs else 20e9)
    fitted = storage.fitted(plan, on_cluster=True)
    assert all(map(fitted.validates_after, plan.rungs))
    assert fitted.validation_period == storage.fitted(plan, on_cluster=False).validation_period


@pytest.mark.slow
def test_a_cluster_gets_the_best_and_the_last_checkpoint_alone(classifier, tmp_path):
    keys = classifier.overrides(epochs=12, validate_every=None, checkpoint_every=None)
    experiment = submit(tmp_path, classifier.config, keys)

    lines, records = experiment.reported("validation"), []
    for line in lines:
        if not records or line["accuracy"] > records[-1]["accuracy"]:
            records.append(line)
    assert len(lines) == 12 > len(records) + 1
    assert experiment.saved_steps == sorted({*(line["steps"] for line in records), 36})
    (megabytes,) = re.findall(r"storage .* up to 12 checkpoints of (\d+) MB", experiment.log)
    assert size_of(experiment.last_checkpoint) / 1e6 == pytest.approx(int(megabytes), abs=1)


def test_a_checkpoint_comes_when_too_long_has_passed(cyclegan, tmp_path, monkeypatch):
    unbroken, saved = cyclegan.train(tmp_path / "unbroken"), []
    save = controller._Controller._save

    def noting(self, path):
        saved.append(self.state.batches_trained)
        save(self, path)

    def ten_minutes_a_step(self, step=controller._Controller._step_batch):
        self._saved_at -= 600
        step(self)

    monkeypatch.setattr(controller._Controller, "_save", noting)
    monkeypatch.setattr(controller._Controller, "_step_batch", ten_minutes_a_step)
    timed = cyclegan.train(tmp_path / "timed")

    assert saved == [3, 6, 9]
    assert last_weights(timed).equal(last_weights(unbroken))
    assert metric_lines(tmp_path / "timed")[-1] == metric_lines(tmp_path / "unbroken")[-1]
