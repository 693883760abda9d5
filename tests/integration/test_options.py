"""The average of the weights, early stopping, and the promises with every option on."""

from copy import deepcopy

import pytest
import safetensors.torch
import torch

import detvis
from detvis.runtime.stepper import Stepper
from tests.options import all_options
from tests.support import FP64, checkpoint_state, last_weights, metric_lines, relative_error


def test_slots_and_a_resume_change_nothing_with_every_option_on(tiny, tmp_path):
    keys = all_options(tiny)
    early = last_weights(tiny.train(tmp_path / "early", FP64, max_batches=1, **keys))
    whole = tiny.train(tmp_path / "whole", FP64, **keys)
    tiny.train(tmp_path / "slots", FP64, slots=2, micro_batch_size=1, max_batches=12, **keys)
    tiny.train(tmp_path / "resumed", FP64, max_batches=12, **keys)
    slots, resumed = (
        tiny.train(tmp_path / name, FP64 | {"data.n_cpu": 1}, **keys)
        for name in ("slots", "resumed")
    )

    assert last_weights(resumed).equal(last_weights(whole))
    assert relative_error(last_weights(slots) - early, last_weights(whole) - early) < 1e-6
    assert metric_lines(slots.folder.path)[-1] == pytest.approx(
        metric_lines(whole.folder.path)[-1], abs=1e-7
    )


def saved_weights(result):
    return safetensors.torch.load_file(result.folder.latest().path / "model/model.safetensors")


def test_the_average_is_what_is_validated_and_saved(classifier, tmp_path, monkeypatch):
    keys = {"epochs": 9, "validate_every": 9, "norm": "batch"}
    averaged = classifier.train(tmp_path / "averaged", ema_epochs=0.5, **keys)
    states, step_optimizers = [], Stepper.step

    def step_and_record(stepper, *arguments):
        step_optimizers(stepper, *arguments)
        states.append(deepcopy(stepper.network.state_dict()))

    monkeypatch.setattr(Stepper, "step", step_and_record)
    last = classifier.train(tmp_path / "plain", **keys)
    plain, expected = saved_weights(last), {}
    for step in range(10, 28):  # Up to step 10, the average is the last weights.
        state, share = states[step - 1], 1 / min(1.5, step / 10)
        floats = {name: value for name, value in state.items() if value.is_floating_point()}
        expected = {k: expected.get(k, v).lerp(v, share) for k, v in floats.items()}

    found = saved_weights(averaged)
    torch.testing.assert_close({name: found[name] for name in expected}, expected)
    (trained,) = checkpoint_state(averaged.folder.latest().path)["models_state_dict"]
    assert all(trained[name].equal(plain[name]) for name in plain)
    score = detvis.evaluate(averaged.folder.path).metrics["loss"]
    assert score == pytest.approx(averaged.best["loss"], rel=1e-5)
    assert score != pytest.approx(metric_lines(last.folder.path)[-1]["loss"], rel=1e-5)


@pytest.mark.parametrize("slots", [0, 2])
def test_a_run_that_stops_improving_is_finished(classifier, slots, tmp_path, capfd):
    # Nothing is learnt at this rate, so the first validation stays the best.
    keys = {"lr": 1e-20, "epochs": 50, "validate_every": 1, "patience": 2, "slots": slots}
    classifier.train(tmp_path, max_batches=4, **keys)
    ended = classifier.train(tmp_path, **keys)
    again = classifier.train(tmp_path, **keys | {"slots": 0})

    assert (ended.steps, again.steps) == ((4, 9, 9), (9, 9, 9))
    assert ended.finished and again.finished
    assert "accuracy has not improved since step 3" in capfd.readouterr().out
    assert classifier.train(tmp_path, **keys | {"patience": 3}).steps == (9, 12, 12)
