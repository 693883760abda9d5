"""A stopped run continues exactly, and no fault costs more than the steps since a checkpoint."""

import json
import os
import random
import shutil
import signal
import subprocess
import time

import psutil
import pytest

import detvis
from detvis.runtime.local.run_folder import RunFolder
from tests.cluster.submit import ISOLATED, can_isolate
from tests.support import (
    TINY,
    contents,
    last_weights,
    metric_lines,
    started,
    unavailable,
    wait_until,
    weights,
)

ENDLESS = 10_000
long = pytest.mark.long


def latest(out):
    return RunFolder(out, "", True).latest()


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(running, processes)):
        assert time.monotonic() < deadline, [process for process in processes if running(process)]
        time.sleep(0.05)


@pytest.mark.core
@pytest.mark.parametrize(
    ("model", "keys"),
    [*((model, {}) for model in TINY), ("retinanet", {"backbone": "resnet18"})],
    ids=str,
)
def test_a_run_resumes_mid_epoch_bit_for_bit(model, keys, request, tmp_path):
    tiny = request.getfixturevalue(model)
    unbroken = tiny.train(tmp_path / "unbroken", **keys)
    tiny.train(tmp_path / "run", max_batches=4, **keys)
    resumed = tiny.train(tmp_path / "run", {"data.n_cpu": 2}, **keys)

    assert last_weights(resumed).equal(last_weights(unbroken))


@pytest.mark.parametrize(
    ("model", "slots", "kills"),
    [
        ("cyclegan", 1, 4),
        *(pytest.param(m, s, 20, marks=long) for m in TINY for s in (1, 2)),
    ],
)
def test_a_run_that_is_killed_at_random_ends_as_an_unbroken_one(
    model, slots, kills, request, tmp_path
):
    tiny, out, rng = request.getfixturevalue(model), tmp_path / "run", random.Random(kills)
    settings = {"epochs": 2 * kills, "validate_every": 1, "checkpoint_every": 0.67, "slots": slots}
    began = time.monotonic()
    unbroken = tiny.train(tmp_path / "unbroken", {"scheduling_unit": 1}, **settings)
    seconds_a_step = (time.monotonic() - began) / unbroken.steps.after
    command = tiny.command(out, {"scheduling_unit": 1}, **settings)

    saved, metrics = [], out / "metrics.jsonl"
    for kill in range(kills):
        with started(command) as process:
            assert any(line.startswith("Plan for") for line in process.stdout)
            # However slow the start, later kills meet a run that has moved on.
            while kill and not (metrics.exists() and metrics.read_text().count("\n") > 2 * kill):
                assert process.poll() is None
                time.sleep(0.01)
            # The waits add up to under half of the run, and fall in steps, saves and validations.
            time.sleep(rng.uniform(0, 3 * seconds_a_step))
            family = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            assert process.wait() == -signal.SIGKILL
            assert_all_end(family)
        saved.append(latest(out).steps if latest(out) else 0)
    subprocess.run(command, check=True, capture_output=True)

    assert saved == sorted(saved)
    assert saved[-1] > 0
    assert weights(latest(out).path).equal(last_weights(unbroken))
    assert weights(out).equal(weights(tmp_path / "unbroken"))
    assert metric_lines(out) == metric_lines(tmp_path / "unbroken")
    assert len(list((out / "checkpoints").iterdir())) <= 2


@pytest.mark.parametrize(
    ("number", "slots"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGTERM, 2), (2, 2)]
)
def test_a_signal_to_the_process_group_saves_and_exits(number, slots, cyclegan, tmp_path):
    out = tmp_path / "run"
    rarely = {"epochs": ENDLESS, "validate_every": ENDLESS, "checkpoint_every": ENDLESS}
    settings = {"data.n_cpu": 1, "scheduling_unit": 7}
    with started(cyclegan.command(out, settings, slots=slots, **rarely)) as process:
        metrics = out / "metrics.jsonl"
        wait_until(lambda: metrics.exists() and metrics.stat().st_size, process)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        reported = metric_lines(out)[-1]["batches"]
        output = process.communicate(timeout=60)[0]
        assert_all_end(family)

    assert process.returncode == 128 + number, output
    assert "Traceback" not in output
    stopped = latest(out).steps
    assert f"Stopped and saved at step {stopped} " in output
    assert stopped <= reported + 7 + 4
    ends = {"slots": slots, "max_batches": stopped + 2, **rarely}
    resumed, unbroken = (cyclegan.train(run, **ends) for run in (out, tmp_path / "unbroken"))
    assert resumed.steps.before == stopped
    assert last_weights(resumed).equal(last_weights(unbroken))


def test_when_one_slot_dies_the_rest_end(cyclegan, tmp_path):
    out = tmp_path / "run"
    with started(cyclegan.command(out, {"data.n_cpu": 1}, slots=2, epochs=ENDLESS)) as process:
        wait_until((out / "model" / "model.json").exists, process)
        parent = psutil.Process(process.pid)
        family = parent.children(recursive=True)
        slots = [slot for server in parent.children() for slot in server.children()]
        slots[-1].kill()
        output = process.communicate(timeout=60)[0]
        assert_all_end(family)

    assert process.returncode == 1
    assert "died (exit code -9)" in output
    assert latest(out).steps > 0


def test_a_second_command_on_a_folder_is_refused(cyclegan, tmp_path):
    out = tmp_path / "run"
    with started(cyclegan.command(out, epochs=ENDLESS)) as process:
        wait_until((out / "config.yaml").exists, process)
        with pytest.raises(detvis.UserError, match="Another command is writing"):
            cyclegan.train(out, epochs=ENDLESS)
        assert process.poll() is None


@pytest.mark.parametrize("mark", [None, b"", b'{"steps_completed": 9'])
def test_a_torn_checkpoint_and_a_torn_line_are_passed_over(mark, cyclegan, tmp_path):
    unbroken = cyclegan.train(tmp_path / "unbroken")
    out = cyclegan.train(tmp_path / "run", max_batches=4).folder.path
    torn = out / "checkpoints" / "ffffffff-ffff-ffff-ffff-ffffffffffff"
    torn.mkdir()
    (torn / "state_dict.pth").touch()
    if mark is not None:
        (torn / "metadata.json").write_bytes(mark)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"split": "train", "batches": 6}\n{"split": "valid')

    resumed = cyclegan.train(out)

    assert last_weights(resumed).equal(last_weights(unbroken))
    assert [line["batches"] for line in metric_lines(out)] == [4, 4, 9, 9]
    assert not torn.exists()


def test_a_full_disk_keeps_the_checkpoint_before(cyclegan, tmp_path):
    if not can_isolate():
        unavailable("needs Linux namespaces to mount a small disk")
    out, disk = tmp_path / "run", tmp_path / "disk"
    before = last_weights(cyclegan.train(out, filters=16, max_batches=4))
    room = int(1.4 * sum(map(len, contents(out).values())))
    script = f'mount -t tmpfs -o size={room} tmpfs "$0"; cp -a "$1/." "$0"; "${{@:2}}"; '
    script += 'status=$?; rm -r "$1"; cp -a "$0" "$1"; exit $status'
    disk.mkdir()
    command = [*ISOLATED, "bash", "-c", script, disk, out, *cyclegan.command(disk, filters=16)]

    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 1
    assert "make room" in done.stderr
    assert "Traceback" not in done.stderr
    assert weights(latest(out).path).equal(before)
    assert cyclegan.train(out, filters=16).steps == (4, 9, 9)


@pytest.mark.parametrize("slots", [1, 2])
def test_a_loss_that_is_not_finite_stops_the_run(slots, retinanet, tmp_path):
    # Each step multiplies the weights by about -1e6, until they overflow.
    wild = {"optimizer": "sgd", "weight_decay": 1e9, "warmup_epochs": 0, "checkpoint_every": 0.33}
    with pytest.raises(
        detvis.UserError, match=r"not finite at step \d, on \S+train_\d+\.jpg"
    ) as error:
        retinanet.train(tmp_path / "run", slots=slots, **wild)

    good = latest(tmp_path / "run")
    assert f"step {good.steps + 1}," in str(error.value)
    assert str(error.value).count(".jpg") == 4
    assert weights(good.path).isfinite().all()


def test_weights_that_are_not_finite_are_never_saved(cyclegan, tmp_path):
    with pytest.raises(detvis.UserError, match="weights are not finite after step 1"):
        cyclegan.train(tmp_path / "run", lr=1e39, checkpoint_every=0.33)

    assert latest(tmp_path / "run") is None


def test_raising_epochs_continues_a_finished_run(cyclegan, tmp_path):
    unbroken = cyclegan.train(tmp_path / "unbroken", decay_epoch=1, epochs=4)
    cyclegan.train(tmp_path / "run", decay_epoch=1, epochs=1)
    continued = cyclegan.train(tmp_path / "run", decay_epoch=1, epochs=4)

    assert continued.steps == (3, 12, 12)
    assert last_weights(continued).equal(last_weights(unbroken))


def test_a_finished_run_is_left_as_it_is(cyclegan, tmp_path):
    out = cyclegan.train(tmp_path / "run").folder.path
    before = contents(out)

    assert cyclegan.train(out).steps == (9, 9, 9)
    assert cyclegan.train(out, epochs=1).finished
    assert contents(out) == before


@pytest.mark.parametrize(
    "change",
    [
        {"hyperparameters.lr": 0.1},
        {"hyperparameters.global_batch_size": 2},
        {"hyperparameters.filters": 8},
        {"data.img_width": 64},
        {"reproducibility.experiment_seed": 5},
    ],
    ids=str,
)
def test_a_changed_config_does_not_resume(change, cyclegan, tmp_path):
    out = cyclegan.train(tmp_path / "run", max_batches=1).folder.path
    before = contents(out)
    ((key, value),) = change.items()

    with pytest.raises(detvis.UserError, match=f"trained with {key} .* now says {value}.*--out"):
        cyclegan.train(out, change)
    assert contents(out) == before


def test_another_trial_does_not_resume(cyclegan, retinanet, tmp_path):
    cyclegan.train(tmp_path / "run", max_batches=1)
    with pytest.raises(detvis.UserError, match=r"entrypoint .CycleGANTrial."):
        retinanet.train(tmp_path / "run")


def test_data_may_move_but_not_change(retinanet, tmp_path):
    retinanet.train(tmp_path / "run", max_batches=1)
    moved = shutil.copytree(retinanet.source, tmp_path / "moved")
    assert retinanet.train(tmp_path / "run", {"data.source": str(moved)}, max_batches=2).finished

    labels = moved / "annotations" / "instances_train.json"
    document = json.loads(labels.read_text())
    document["annotations"][0]["bbox"][0] += 1
    labels.write_text(json.dumps(document))
    with pytest.raises(detvis.UserError, match="not those that this run was trained with"):
        retinanet.train(tmp_path / "run", {"data.source": str(moved)})


def test_a_resumed_run_keeps_what_auto_chose(cyclegan, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as older_machine:
        older_machine.setattr("detvis.nn.precision.fastest_precision", lambda _: "fp32")
        older_machine.setattr("detvis.training.tuning._samples_that_fit", lambda *_: 2)
        cyclegan.train(tmp_path / "run", precision="auto", max_batches=1)
    capsys.readouterr()
    monkeypatch.setattr("detvis.nn.precision.fastest_precision", lambda _: "bf16")

    cyclegan.train(tmp_path / "run", precision="auto", max_batches=2)

    plan = capsys.readouterr().out
    assert "fp32" in plan
    assert "2 micro-batches of 2" in plan


def test_a_checkpoint_of_two_slots_starts_another_run(tiny, tmp_path):
    source = tiny.train(tmp_path / "source", slots=2, max_batches=2).folder.latest().path
    # A rate this small leaves the weights where they start.
    result = tiny.train(tmp_path / "run", init_from=str(source), lr=1e-30, max_batches=1)

    assert result.steps == (0, 1, 1)
    assert (last_weights(result) - weights(source)).abs().max() < 1e-20
