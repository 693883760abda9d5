"""The slot count and the micro-batch do not change the result."""

import shutil
import subprocess
import sys

import psutil
import pytest
import torch

import detvis
from detvis.commands.train import prepare
from detvis.system import hardware
from tests.support import (
    FP64,
    ROOT,
    checkpoint_state,
    flat,
    last_weights,
    metric_lines,
    relative_error,
    started,
    wait_until,
)

# Slots, and the micro-batch.
SPLITS = [(2, "auto"), (4, "auto"), (1, 1), (2, 1)]


def first_gradients(result):
    """After one step, Adam's first moment is the gradient times a constant."""
    optimizers = checkpoint_state(result.folder.latest().path)["optimizers_state_dict"]
    return [
        flat(state["exp_avg"] for state in optimizer["state"].values()) for optimizer in optimizers
    ]


def test_first_gradients_agree_in_fp32(tiny, tmp_path):
    expected = first_gradients(tiny.train(tmp_path / "one", max_batches=1))

    for slots, micro in SPLITS:
        out = tmp_path / f"{slots}-{micro}"
        result = tiny.train(out, slots=slots, micro_batch_size=micro, max_batches=1)
        for ours, theirs in zip(first_gradients(result), expected, strict=True):
            assert relative_error(ours, theirs) < 1e-4, (slots, micro)


@pytest.fixture(scope="module")
def on_one_slot(tiny, tmp_path_factory):
    """The first weights and the last, and the metrics, of nine steps in fp64."""
    out = tmp_path_factory.mktemp("one-slot")
    with tiny.trial(out / "trial", FP64) as trial:
        state = trial.network.state_dict()
        first = flat(state[name] for name in sorted(state))
    last, lines = last_weights(tiny.train(out / "run", FP64)), metric_lines(out / "run")
    shutil.rmtree(out)
    return first, last, lines


def assert_same_run(result, on_one_slot):
    first, last, lines = on_one_slot
    assert relative_error(last_weights(result) - first, last - first) < 1e-6
    # Three validation images for RetinaNet and two for CycleGAN, which is fewer than four slots.
    assert metric_lines(result.folder.path)[-1] == pytest.approx(lines[-1], abs=1e-7)


@pytest.mark.parametrize(
    ("slots", "micro"), [pytest.param(*SPLITS[0], marks=pytest.mark.core), *SPLITS[1:]]
)
def test_weights_and_metrics_agree_in_fp64(tiny, slots, micro, on_one_slot, tmp_path):
    result = tiny.train(tmp_path / "run", FP64, slots=slots, micro_batch_size=micro)

    assert_same_run(result, on_one_slot)
    assert metric_lines(tmp_path / "run")[0] == pytest.approx(on_one_slot[2][0], abs=1e-7)


def test_resnet_detector_trains_the_same_on_two_slots(faster_rcnn, tmp_path):
    def train(name, **keys):
        return last_weights(faster_rcnn.train(tmp_path / name, FP64, backbone="resnet18", **keys))

    first = train("one", max_batches=1)
    expected, actual = train("one", max_batches=3), train("two", max_batches=3, slots=2)

    assert relative_error(actual - first, expected - first) < 1e-6


def test_the_comparison_fails_for_another_seed(tiny, on_one_slot, tmp_path):
    first, last, _ = on_one_slot
    with tiny.trial(tmp_path / "first", FP64) as trial:
        trial.build_callbacks()["model"].on_checkpoint_write_end(tmp_path)
    # From the same first weights, so that only the order and the augmentation differ.
    other = FP64 | {"reproducibility.experiment_seed": 1}
    result = tiny.train(tmp_path / "run", other, init_from=str(tmp_path))

    assert relative_error(last_weights(result) - first, last - first) > 1e-2


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_a_run_resumes_on_other_slots(tiny, before, after, on_one_slot, tmp_path):
    tiny.train(tmp_path / "run", FP64, slots=before, max_batches=4)
    result = tiny.train(tmp_path / "run", FP64 | {"data.n_cpu": 1}, slots=after)

    assert result.steps == (4, 9, 9)
    assert_same_run(result, on_one_slot)


def test_a_run_resumes_bit_for_bit_on_four_slots(cyclegan, tmp_path):
    """Beyond two slots the order of a sum matters, and DDP likes to change it after one step."""
    wide = {"hyperparameters.filters": 32}  # Enough weights for several of DDP's buckets.
    unbroken = cyclegan.train(tmp_path / "unbroken", wide, slots=4, max_batches=5)
    cyclegan.train(tmp_path / "run", wide, slots=4, max_batches=2)
    resumed = cyclegan.train(tmp_path / "run", wide, slots=4, max_batches=5)

    assert last_weights(resumed).equal(last_weights(unbroken))


COUNTING_TRIAL = """
import json, pathlib
import model_def
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

def count(log, bucket):
    with log.open("a") as file:
        print(bucket.buffer().numel(), file=file)
    return allreduce_hook(None, bucket)

class Counting(model_def.{base}):
    def __init__(self, context):
        super().__init__(context)
        log = pathlib.Path(__file__).with_name(f"reduced-{{context.distributed.rank}}")
        for model in context.models:
            model.register_comm_hook(log, count)
"""


def test_each_gradient_is_reduced_once_a_step(tiny, tmp_path):
    with tiny.trial(tmp_path / "trial") as trial:
        trainable = sum(
            weight.numel() for weight in trial.network.parameters() if weight.requires_grad
        )
        (tmp_path / "counting.py").write_text(COUNTING_TRIAL.format(base=type(trial).__name__))
    config = shutil.copy(tiny.config, tmp_path)
    settings = tiny.overrides(
        {"entrypoint": "counting:Counting"}, micro_batch_size=1, max_batches=3
    )

    detvis.train(config, settings, slots=2, out=tmp_path / "run")

    assert sum(map(int, (tmp_path / "reduced-0").read_text().split())) == 3 * trainable


def test_two_runs_share_a_machine_and_listen_on_loopback_only(cyclegan, tmp_path):
    runs = [tmp_path / "first", tmp_path / "second"]
    commands = [cyclegan.command(out, slots=2, epochs=10_000) for out in runs]
    with started(commands[0]) as first, started(commands[1]) as second:
        for out, process in zip(runs, (first, second), strict=True):
            wait_until((out / "model" / "model.json").exists, process)
        family = psutil.Process(first.pid).children(recursive=True)
        sockets = [socket for process in family for socket in process.net_connections("inet")]

        assert sum(socket.status == psutil.CONN_LISTEN for socket in sockets) >= 2  # gloo's
        assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
        assert len(family) >= 2
        assert first.poll() is second.poll() is None


def test_a_script_needs_no_main_guard(cyclegan, tmp_path):
    call = f"detvis.train({str(cyclegan.config)!r}, {cyclegan.overrides()!r}, slots=2, out='run')"
    (tmp_path / "script.py").write_text(f"import detvis\nprint('steps', {call}.steps.after)")

    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.stdout.count("steps 9") == 1, done.stderr


def test_more_slots_than_gpus_are_refused(cyclegan, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(detvis.UserError, match=r"4 slots .* has 2\. Add --slots 1"):
        cyclegan.train(tmp_path, slots=4)


@pytest.mark.parametrize("model", ["retinanet", "cyclegan"])
def test_a_config_for_64_gpus_is_refused_on_a_laptop_before_any_download(model, monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 32_000_000_000)
    with pytest.raises(detvis.UserError, match=r"64 CPU slots .* has 32\. Add --slots 1"):
        prepare(ROOT / "configs" / model / "64-gpus.yaml", {}, None, None)


def test_a_batch_that_does_not_divide_is_refused_with_the_nearest(cyclegan, tmp_path):
    with pytest.raises(detvis.UserError, match=r"10 does not divide among 4 slots\. Use 8 or 12"):
        cyclegan.train(tmp_path, slots=4, global_batch_size=10)


def test_auto_splits_a_batch_that_does_not_fit(retinanet, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "host_memory", lambda: 2_000_000_000)
    large = {"global_batch_size": 128, "min_size": 320, "max_size": 400, "backbone": "resnet18"}
    with retinanet.trial(tmp_path, **large) as trial:
        assert trial.stepper.tuning.micro_batch_size in (2, 4, 8)
    # Batch norm is never split unasked, so the batch fits whole or is refused.
    with retinanet.trial(tmp_path, **large | {"global_batch_size": 16}, norm="batch") as trial:
        assert trial.stepper.tuning.micro_batch_size == 16
    with pytest.raises(detvis.UserError, match=r"needs at least 11 GB.*micro_batch_size"):
        retinanet.train(tmp_path / "run", **large, norm="batch")
    assert "depends on its slots" not in capsys.readouterr().out


def test_the_plan_says_when_batch_norm_breaks_the_promise(retinanet, tmp_path):
    command = retinanet.command(tmp_path / "run", slots=2, norm="batch", max_batches=1)
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "depends on its slots" in done.stdout


def test_gradients_in_16_bits_differ_by_their_rounding(cyclegan, tmp_path):
    exact, rounded = (
        first_gradients(
            cyclegan.train(tmp_path / f"{on}", slots=2, compress_gradients=on, max_batches=1)
        )
        for on in (False, True)
    )

    assert 1e-4 < relative_error(flat(rounded), flat(exact)) < 2**-7
