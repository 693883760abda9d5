"""Checkpoints and pictures hold up no step, and are of the step that they are named for."""

import shutil
import threading

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detvis
from detvis.runtime import board, controller
from detvis.runtime.local.run_folder import RunFolder
from tests.support import checkpoint_state, flat, weights


@pytest.fixture
def until_step_5(monkeypatch):
    """Makes a function wait for the fifth step, which so must not wait for it."""
    reached, plain = threading.Event(), controller._Controller._step_batch

    def step(self):
        plain(self)
        if self.state.batches_trained == 5:
            reached.set()

    def delayed(function):
        def call(*arguments):
            assert reached.wait(60)
            return function(*arguments)

        return call

    monkeypatch.setattr(controller._Controller, "_step_batch", step)
    return delayed


def state_of(checkpoint):
    state = checkpoint_state(checkpoint)
    parts = [state[key] for key in ("models_state_dict", "optimizers_state_dict")]
    leaves = torch.utils._pytree.tree_leaves([*parts, state["callbacks"]["replay"]])
    return flat([*filter(torch.is_tensor, leaves), weights(checkpoint)])


def test_a_slow_checkpoint_holds_the_step_that_it_was_begun_at(
    cyclegan, until_step_5, tmp_path, monkeypatch
):
    expected = cyclegan.train(tmp_path / "short", max_batches=3).folder.latest().path
    monkeypatch.setattr(controller, "_copy", until_step_5(controller._copy))
    monkeypatch.setattr(RunFolder, "tidy", lambda _: None)

    run = cyclegan.train(tmp_path / "run", checkpoint_every=1, max_batches=6).folder

    early, _ = sorted(run._saved())
    assert early.steps == 3
    assert state_of(early.path).equal(state_of(expected))


def test_a_checkpoint_that_fails_is_not_marked_whole_and_ends_the_run(
    cyclegan, tmp_path, monkeypatch
):
    def fail(*_):
        raise OSError("the disk is gone")

    cyclegan.train(tmp_path / "run", max_batches=2)
    monkeypatch.setattr("detvis.runtime.trial.write_model", fail)

    with pytest.raises(detvis.UserError, match="the disk is gone"):
        cyclegan.train(tmp_path / "run", checkpoint_every=1, epochs=10_000, validate_every=10_000)

    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 1
    assert RunFolder(tmp_path / "run", "", True).latest().steps == 2


READING_TRIAL = """
import pathlib
import model_def
from determined import pytorch

class Reader(pytorch.PyTorchCallback):
    def on_checkpoint_write_end(self, checkpoint_dir):
        names = sorted(one.name for one in pathlib.Path(checkpoint_dir).iterdir())
        pathlib.Path(checkpoint_dir, "seen").write_text(" ".join(names))

class Reading(model_def.CycleGANTrial):
    def build_callbacks(self):
        return super().build_callbacks() | {"reader": Reader()}
"""


def test_a_users_callback_finds_the_checkpoint_written(cyclegan, tmp_path):
    (tmp_path / "reading.py").write_text(READING_TRIAL)
    keys = cyclegan.overrides({"entrypoint": "reading:Reading"}, max_batches=1)

    run = detvis.train(shutil.copy(cyclegan.config, tmp_path), keys, slots=0, out=tmp_path / "run")

    seen = (run.folder.latest().path / "seen").read_text().split()
    assert {"state_dict.pth", "model", "code"} <= set(seen)


def test_a_slow_picture_is_filed_under_its_own_step(cyclegan, until_step_5, tmp_path, monkeypatch):
    monkeypatch.setattr(board, "_encoded", until_step_5(board._encoded))

    run = cyclegan.train(tmp_path / "run", {"data.sample_interval": 12})

    pictures = EventAccumulator(str(run.folder.tensorboard)).Reload().Images("translations")
    assert [picture.step for picture in pictures] == [3, 6, 9]


def test_several_gpus_draw_seldom(cyclegan, tmp_path):
    with cyclegan.trial(tmp_path) as trial:
        trial.context.device, trial.context.distributed.size = torch.device("cuda"), 2
        interval = board.Board(trial.context, trial.experiment, 1, trial.losses, dict).interval
        trial.context.distributed.size = 1

    assert interval == 500 * trial.hparams.global_batch_size
