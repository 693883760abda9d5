"""Whatever happens to a run folder's files, its model never gets worse, and a user's files stay."""

import json
import os
import shutil
import subprocess
import uuid
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import detvis
from detvis import UserError
from detvis.runtime.local.checkpoints import has_whole_weights
from tests.support import contents, last_weights, metric_lines, weights

# This metric swings, so the best is not the last. In fp64 it swings alike on every machine.
METRIC = {"searcher.metric": "loss_real_D"}
KEYS = {"validate_every": 1, "checkpoint_every": 1, "epochs": 9, "lr": 0.02, "precision": "fp64"}
IN_CHECKPOINT = [
    *("metadata.json", "state_dict.pth", "trial_state.pkl", "load_data.json"),
    *("model/model.json", "model/model.safetensors"),
]
FILES = [
    *("config.yaml", "metrics.jsonl", "best.json", "id", ".detvis-run"),
    *("model/model.json", "model/model.safetensors"),
    *(f"{which}/{name}" for which in ("best", "latest") for name in IN_CHECKPOINT),
]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """A torn config.yaml may end in `downloaded_path: nu`, which is a relative path."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def whole(cyclegan, tmp_path_factory):
    run = cyclegan.train(tmp_path_factory.mktemp("whole"), METRIC, max_batches=18, **KEYS)
    assert run.best["batches"] < 18
    return run


def damaged(whole, out, shares):
    """A copy in which each named file keeps a share of its bytes, or with None is gone."""
    shutil.copytree(whole.folder.path, out)
    for name, share in shares.items():
        which, _, inner = name.partition("/")
        if inner and which in ("best", "latest"):
            name = f"checkpoints/{getattr(whole.folder, which)().path.name}/{inner}"
        file = out / name
        file.unlink() if share is None else os.truncate(file, int(share * file.stat().st_size))
    return out


def resume(cyclegan, out):
    return cyclegan.train(out, METRIC, max_batches=19, **KEYS)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(FILES), st.none() | st.floats(0, 0.99), max_size=9))
@example({"best/metadata.json": None})
@example({"metrics.jsonl": None, "best.json": None})
@example({"model/model.safetensors": 0.5, "best/metadata.json": 0.0, "metrics.jsonl": None})
@example(dict.fromkeys(FILES))
def test_no_damage_gives_a_traceback_or_a_worse_model(whole, cyclegan, tmp_path_factory, shares):
    out = damaged(whole, tmp_path_factory.mktemp("damaged") / "run", shares)
    had_model = has_whole_weights(out / "model")
    with suppress(UserError):
        detvis.evaluate(out)

    try:
        result = resume(cyclegan, out)
    except UserError:
        assert not had_model or weights(out).equal(weights(whole.folder.path))
        return

    has_a_copy = "best/model/model.safetensors" not in shares and (
        "best.json" not in shares or not shares.keys() & {"metrics.jsonl", "best/metadata.json"}
    )
    if had_model or (has_a_copy and "best/model/model.json" not in shares):
        assert result.best["loss_real_D"] <= whole.best["loss_real_D"]
    assert detvis.evaluate(out).metrics["loss_real_D"] == pytest.approx(result.best["loss_real_D"])
    shutil.rmtree(out)


@pytest.mark.parametrize(
    "shares",
    [
        {f"best/{name}": None for name in IN_CHECKPOINT},
        {"metrics.jsonl": None},
        {"best.json": None},
        {"model/model.safetensors": 0.5, "model/model.json": None, "id": 0.5},
    ],
)
def test_a_run_with_one_record_left_goes_on_with_its_best_model(shares, whole, cyclegan, tmp_path):
    result = resume(cyclegan, out := damaged(whole, tmp_path / "run", shares))

    assert (result.steps.before, result.best) == (18, whole.best)
    assert weights(out).equal(weights(whole.folder.path))


@pytest.mark.parametrize(
    "shares", [{"latest/state_dict.pth": 0.3}, {"latest/trial_state.pkl": None}]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(shares, whole, cyclegan, tmp_path):
    unbroken = resume(cyclegan, damaged(whole, tmp_path / "unbroken", {}))
    result = resume(cyclegan, damaged(whole, tmp_path / "run", shares))

    assert result.steps.before == whole.best["batches"]
    assert last_weights(result).equal(last_weights(unbroken))
    assert metric_lines(tmp_path / "run") == metric_lines(tmp_path / "unbroken")


def test_a_model_of_unknown_worth_is_not_replaced(whole, cyclegan, tmp_path):
    out = damaged(whole, tmp_path / "run", {"metrics.jsonl": None, "best.json": None})
    before = contents(out)

    with pytest.raises(UserError, match="no record of how good the model"):
        resume(cyclegan, out)
    assert contents(out) == before


def test_a_users_files_among_the_checkpoints_stay(whole, cyclegan, tmp_path):
    out = damaged(whole, tmp_path / "run", {})
    latest = out / "checkpoints" / whole.folder.latest().path.name
    shutil.copytree(latest, out / "checkpoints" / "keep-this-one-for-me")
    shutil.copytree(out / "model", out / "checkpoints" / str(uuid.uuid4()))
    other = shutil.copytree(latest, out / "checkpoints" / str(uuid.uuid4()))
    (other / "metadata.json").write_text(json.dumps({"steps_completed": 99, "run": "another"}))
    (latest / "notes.txt").write_text("mine")
    best = out / "checkpoints" / whole.folder.best().path.name
    mine = {
        k: v
        for k, v in contents(out / "checkpoints").items()
        if {best, latest}.isdisjoint(k.parents)
    }

    assert resume(cyclegan, out).steps.before == 18
    assert contents(out).items() >= mine.items()
    assert [file.name for file in latest.iterdir()] == ["notes.txt"]


def test_steps_are_counted_with_no_progress_bar(classifier, tmp_path):
    command = classifier.command(tmp_path / "run", validate_every=1, epochs=2)
    output = subprocess.check_output(command, text=True, env=os.environ | {"TQDM_DISABLE": "1"})

    assert [line.split(":")[0] for line in output.splitlines() if line.startswith("Step")] == [
        "Step 3",
        "Step 6",
    ]
