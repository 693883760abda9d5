"""Graph replay, with `tests/recording.py` in place of CUDA capture.

It has no streams, so only `test_gpu.py` can find a stream synchronization bug.
"""

import itertools
import shutil

import pytest
import torch

import detvis
from detvis.runtime import graphs
from tests import recording
from tests.support import FP64, flat, last_weights, relative_error

STEPS = 8


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", recording.Recorder)


def trained(tiny, out, change=lambda trial: None, steps=STEPS, **keys):
    """The weights, buffers and losses after some steps, and the stepper."""
    with tiny.trial(out, **keys) as trial:
        change(trial)
        for step, batch in enumerate(itertools.islice(trial.build_training_data_loader(), steps)):
            trial.train_batch(batch, 0, step)
        return flat([*trial.network.state_dict().values(), *trial.losses.values]), trial.stepper


@pytest.mark.parametrize("keys", [{}, {"micro_batch_size": 2}], ids=str)
def test_emulated_replays_train_the_same_model(tiny, keys, recorder, tmp_path, capsys):
    expected, _ = trained(tiny, tmp_path, **keys)
    found, used = trained(tiny, tmp_path, cuda_graphs=True, **keys)

    assert used.graphs.replays >= 2
    assert used.update.replays == STEPS - 2
    assert found.equal(expected)
    printed = capsys.readouterr()
    assert "replayed as CUDA graphs" in printed.out
    assert "Warning" not in printed.err


@pytest.mark.parametrize(
    "keys",
    [{"norm": "batch"}, *({"precision": "fp16", "optimizer": o} for o in ("adamw", "sgd", "muon"))],
    ids=str,
)
def test_the_check_leaves_statistics_alone_and_outlasts_overflows(
    classifier, keys, recorder, tmp_path
):
    expected, _ = trained(classifier, tmp_path, steps=16, **keys)
    found, used = trained(classifier, tmp_path, steps=16, cuda_graphs=True, **keys)

    assert used.graphs.replays >= 2
    assert used.update.replays == 14
    assert found.equal(expected)


def with_loss_times(factor):
    def change(trial):
        plain = trial.compute_losses
        trial.compute_losses = lambda batch: {"loss": plain(batch)["loss"] * factor(batch)}

    return change


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda batch: 1 + batch.items[0], "a replay differs from the plain pass: its loss is off"),
        (lambda batch: 1 + batch.labels[0].item(), "cannot be captured: called a synchronizing"),
    ],
    ids=["a value from Python", "a wait"],
)
def test_a_pass_that_cannot_be_replayed_costs_one_line(
    factor, reason, classifier, recorder, tmp_path, capsys
):
    expected, _ = trained(classifier, tmp_path, with_loss_times(factor))
    found, used = trained(classifier, tmp_path, with_loss_times(factor), cuda_graphs=True)

    assert used.graphs.replays == 0
    assert found.equal(expected)
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line


def test_changed_python_value_is_replayed_stale_until_the_next_check(
    classifier, recorder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(graphs, "PASSES_BETWEEN_CHECKS", 7)

    def double_loss_from(step):
        return lambda trial: with_loss_times(lambda _: 1 + (len(trial.losses.values) >= step))(
            trial
        )

    eager, _ = trained(classifier, tmp_path, double_loss_from(3))
    doubled_at_check, _ = trained(classifier, tmp_path, double_loss_from(6))
    actual, stepper = trained(classifier, tmp_path, double_loss_from(3), cuda_graphs=True)

    assert stepper.graphs.replays == 4
    assert actual.equal(doubled_at_check)
    assert not actual.equal(eager)
    assert "a replay differs" in capsys.readouterr().err


def in_each_step(act):
    def change(trial):
        plain = trial.train_batch
        trial.train_batch = lambda batch, epoch, step: (act(trial, step), plain(batch, epoch, step))

    return change


def raise_the_decay(trial, step):
    trial.context.optimizers[0].param_groups[0]["weight_decay"] = 0.5 * (step > 3)


def add_a_hook(trial, step):
    weight = next(trial.network.parameters()).detach()
    if step == 4:
        trial.context.optimizers[0].register_step_post_hook(lambda *_: weight.mul_(0.9))


@pytest.mark.parametrize(
    "act",
    [
        raise_the_decay,
        add_a_hook,
        lambda trial, _: trial.network.zero_grad(),
        lambda trial, _: trial.network.load_state_dict(trial.network.state_dict()),
    ],
    ids=["a setting", "a hook", "zero_grad", "load_state_dict"],
)
def test_what_a_trial_does_between_steps_still_counts(act, classifier, recorder, tmp_path):
    expected, _ = trained(classifier, tmp_path, in_each_step(act), norm="frozen")
    found, _ = trained(classifier, tmp_path, in_each_step(act), norm="frozen", cuda_graphs=True)

    assert found.equal(expected)


RECORDED_TRIAL = """
import model_def
from detvis.runtime import gradients, graphs
from tests import recording

class Recorded(model_def.CycleGANTrial):
    def __init__(self, context):
        graphs.recorder_for = recording.Recorder
        gradients.BUCKET_WEIGHTS = 5000
        super().__init__(context)

    def train_batch(self, batch, epoch_idx, batch_idx):
        used, rank = self.stepper.graphs, self.context.distributed.rank
        if batch_idx == 8:
            assert len(self.stepper._flat.buckets) >= 4
            assert used.replays == (4 if rank == 0 else 1)
        if batch_idx == 5 and rank == 1:
            used._turn_off("the test says so")
        return super().train_batch(batch, epoch_idx, batch_idx)
"""


def test_slots_stay_in_step_when_one_falls_back(cyclegan, tmp_path):
    (tmp_path / "recorded.py").write_text(RECORDED_TRIAL)
    config = shutil.copy(cyclegan.config, tmp_path)
    keys = cyclegan.overrides(FP64 | {"entrypoint": "recorded:Recorded"}, cuda_graphs=True)
    early = last_weights(cyclegan.train(tmp_path / "plain", FP64, max_batches=2))
    expected = last_weights(cyclegan.train(tmp_path / "plain", FP64))

    detvis.train(config, keys | {"hyperparameters.max_batches": 2}, slots=2, out=tmp_path / "run")
    found = last_weights(detvis.train(config, keys, slots=2, out=tmp_path / "run"))

    assert relative_error(found - early, expected - early) < 1e-6


def test_auto_replays_no_subclass_of_the_users(tiny, recorder, tmp_path):
    with tiny.trial(tmp_path, cuda_graphs="auto") as trial:
        assert trial.stepper.graphs
        trial.__class__ = type("Own", (type(trial),), {"__module__": "own"})
        assert not trial.workload().can_replay


def test_a_cpu_trains_without_them_and_says_so(cyclegan, tmp_path, capsys):
    found, used = trained(cyclegan, tmp_path, steps=1, cuda_graphs=True)

    assert used.graphs is None
    assert torch.isfinite(found).all()
    assert "cuda_graphs is off: it needs a GPU" in capsys.readouterr().out
