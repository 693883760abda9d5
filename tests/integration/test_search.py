"""`detvis search`: Determined's searchers on one machine."""

import json
import os
import runpy
import shutil
import signal
import subprocess

import pytest

import detvis
from detvis.config.determined_keys import read_determined_keys
from detvis.config.files import read_config
from detvis.config.search_space import filled
from detvis.runtime.local.study import Study
from tests.support import last_weights, started, wait_until

RATE = {"type": "log", "base": 10, "minval": -6, "maxval": -2}
ASHA = {
    "searcher.name": "adaptive_asha",
    "searcher.metric": "loss",
    "searcher.smaller_is_better": True,
    "searcher.max_trials": 8,
    "searcher.time_metric": "epochs",
    "searcher.max_time": 4,
    "searcher.divisor": 2,
    "hyperparameters.epochs": None,
    "hyperparameters.lr": RATE,
}
EVERY_TYPE = {
    "plain": 5,
    "fixed": {"type": "const", "val": [1, 2]},
    "whole": {"type": "int", "minval": 1, "maxval": 4, "count": 3},
    "outer": {
        "real": {"type": "double", "minval": 0, "maxval": 1, "count": 1},
        "inner": {"rate": RATE | {"count": 2}},
    },
    "choice": {"type": "categorical", "vals": [[1], {"a": None}]},
}


def tried(hparams, **searcher):
    config, seen = {"searcher": searcher, "hyperparameters": hparams}, []
    study = Study(config, read_determined_keys(config))
    study.run(lambda _number, chosen, _judge: seen.append(filled(hparams, chosen)) or 0.0)
    return seen


def test_a_grid_tries_each_point_of_every_type_once():
    expected = [
        {
            "plain": 5,
            "fixed": [1, 2],
            "whole": whole,
            "outer": {"real": 0.5, "inner": {"rate": rate}},
            "choice": choice,
        }
        for whole in (1, 3, 4)
        for rate in (1e-6, 1e-2)
        for choice in ([1], {"a": None})
    ]

    assert sorted(tried(EVERY_TYPE, name="grid"), key=str) == sorted(expected, key=str)


def test_a_random_search_is_seeded_and_covers_its_ranges():
    seen = tried(EVERY_TYPE, name="random", max_trials=200)

    assert seen == tried(EVERY_TYPE, name="random", max_trials=200)
    assert {chosen["whole"] for chosen in seen} == {1, 2, 3, 4}
    rates = sorted(chosen["outer"]["inner"]["rate"] for chosen in seen)
    assert 1e-6 <= rates[0] < 3e-5 < rates[100] < 3e-4 < rates[-1] <= 1e-2


@pytest.mark.parametrize(
    ("value", "searcher", "message"),
    [
        (RATE, {"name": "grid"}, "needs a count"),
        (RATE, {"name": "random"}, "max_trials must be from 1"),
        (RATE, {"name": "bayes"}, "Set it to one of"),
        (RATE, {"name": "adaptive_asha", "max_trials": 3}, "max_time needs a length"),
        (RATE | {"count": 10_001}, {"name": "grid"}, "The grid's size must be"),
        (RATE | {"minval": 0}, {}, "minval above its maxval"),
        ({"type": "log", "minval": 0, "maxval": 1}, {}, "hyperparameters.x.base: Field required"),
        ({"type": "float"}, {}, "hyperparameters.x: .*'double'"),
        (3, {}, "No hyperparameter is a range"),
    ],
)
def test_a_mistake_in_a_search_is_named(value, searcher, message):
    with pytest.raises(detvis.UserError, match=message):
        tried({"x": value}, **searcher)


@pytest.mark.parametrize(
    ("keys", "rungs"),
    [
        ({"name": "async_halving", "num_rungs": 3, "max_time": 100}, [6, 25, 100]),
        ({"name": "adaptive_asha", "max_time": 9, "divisor": 3, "max_trials": 99}, [1, 3, 9]),
        ({"name": "adaptive_asha", "max_time": 81, "divisor": 3, "max_trials": 4}, [27, 81]),
    ],
)
def test_rungs_lie_where_a_master_puts_them(keys, rungs):
    found = read_determined_keys({"searcher": keys | {"time_metric": "batches"}}).rungs

    assert [trial.amount for trial in found] == rungs


def test_a_trial_validates_by_the_lowest_rung_whatever_the_config_says(classifier):
    from detvis.config.plan import make_plan
    from model_def import ClassifierTrial

    config = read_config(classifier.config, classifier.overrides(ASHA, validate_every=50))
    experiment = ClassifierTrial.task.schema.read(config, config["hyperparameters"] | {"lr": 1}, 1)

    assert make_plan(experiment, 40).validation_period == 10


def ledger(out):
    return json.loads((out / "search.json").read_text())["trials"]


def test_a_search_stops_poor_trials_and_survives_kills_and_signals(classifier, shared, tmp_path):
    out = tmp_path / "search"
    command = classifier.command(out, ASHA)
    command[1] = "search"
    unbroken = detvis.search(classifier.config, classifier.overrides(ASHA), out=tmp_path / "whole")

    with started(command) as process:
        wait_until((out / "trials" / "003" / "config.yaml").exists, process)
        os.killpg(process.pid, signal.SIGKILL)
    finished = {p: p.stat().st_mtime_ns for p in out.glob("trials/00[12]/**/*")}
    with started(command) as process:
        wait_until((out / "trials" / "005" / "config.yaml").exists, process)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    assert len(ledger(out)) == 5
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout

    assert ledger(out) == ledger(tmp_path / "whole")
    assert {p: p.stat().st_mtime_ns for p in finished} == finished
    lengths = [trial.epochs for trial in unbroken.trials]
    assert set(lengths) <= {1, 2, 4}
    assert sum(trial.state == "stopped" for trial in unbroken.trials) >= 2
    at_first_rung = [trial["at_rungs"][0] for trial in ledger(out)]
    for number, trial in enumerate(ledger(out), 1):
        place = sorted(at_first_rung[:number]).index(trial["at_rungs"][0])
        assert (trial["epochs"] > 1) == (place < max(1, number // 2))
    rows = output.split("\n\n")[-2].splitlines()[1:]
    assert [int(row.split()[0]) for row in rows] == [trial.number for trial in unbroken.trials]
    assert [trial.best for trial in unbroken.trials] == sorted(
        trial.best for trial in unbroken.trials
    )

    best = unbroken.trials[0]
    schemas = runpy.run_path(shared / "tools" / "validate_expconf.py")["Schemas"]()
    assert schemas.check(read_config(out / "best.yaml")) == []
    cap = {"hyperparameters.max_batches": round(3 * best.epochs)}
    again = detvis.train(out / "best.yaml", cap, out=tmp_path / "again")
    cap = {"hyperparameters.validate_every": 9}
    kept = detvis.train(
        out / "trials" / f"{best.number:03}" / "config.yaml",
        cap,
        out=out / "trials" / f"{best.number:03}",
    )
    assert last_weights(again).equal(last_weights(kept))

    launched_otherwise = classifier.overrides(ASHA | {"entrypoint": "model_def:ClassifierTrial"})
    assert detvis.search(classifier.config, launched_otherwise, out=out).trials[0].best == best.best
    with pytest.raises(detvis.UserError, match=r"has hyperparameters\.flip null.*new --out"):
        detvis.search(classifier.config, classifier.overrides(ASHA, flip=False), out=out)


CRASHING_TRIAL = """
import os
import model_def

class Crashing(model_def.ClassifierTrial):
    def train_batch(self, *arguments, **named):
        if self.hparams.lr == 0.2:
            os.kill(os.getpid(), 9)
        if self.hparams.lr == 0.3:
            raise ValueError("a bug")
        return super().train_batch(*arguments, **named)
"""


def test_failed_trials_cost_no_others(classifier, tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING_TRIAL)
    keys = {"entrypoint": "crashing:Crashing", "searcher.name": "grid"}
    rates = {"type": "categorical", "vals": [-1, 0.2, 0.3, 1e39, 0.001]}
    overrides = classifier.overrides(keys, lr=rates, epochs=1)

    found = detvis.search(shutil.copy(classifier.config, tmp_path), overrides, out=tmp_path / "out")

    errors = {trial.chosen["lr"]: trial.error for trial in found.trials}
    assert errors[0.001] is None
    causes = {-1: "greater than 0", 0.2: "died", 0.3: "a bug", 1e39: "not finite"}
    assert all(cause in errors[rate] for rate, cause in causes.items())
    assert read_config(found.best_config)["hyperparameters"]["lr"] == 0.001


def test_a_mistake_that_every_trial_meets_ends_the_search_and_can_be_mended(classifier, tmp_path):
    keys = {"searcher.name": "random", "searcher.max_trials": 500, "hyperparameters.lr": RATE}
    for wrong, message in (
        ({"data.source": "nowhere"}, "^The data source nowhere does not exist"),
        ({"hyperparameters.backbone": "nothing"}, "Every trial failed.*timm has no nothing"),
    ):
        with pytest.raises(detvis.UserError, match=message):
            detvis.search(
                classifier.config, classifier.overrides(keys | wrong), out=tmp_path / "out"
            )

    mended = classifier.overrides(keys | {"searcher.max_trials": 1}, epochs=1)
    assert detvis.search(classifier.config, mended, out=tmp_path / "out").best_config
