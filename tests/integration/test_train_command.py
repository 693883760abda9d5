"""`detvis train` and the run folder that it leaves."""

import json
import shutil
import stat
import subprocess

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detvis
from detvis.tasks.detection.analysis import DETECTION_METRICS
from tests.support import DETVIS, ROOT, last_weights, metric_lines, weights


def test_the_command_prints_a_plan_and_leaves_a_run_folder(retinanet, tmp_path):
    (tmp_path / ".env").write_text("TOKEN=private")
    # With no --out, the run lies inside the working folder.
    command = retinanet.command("", {"environment.registry_auth.password": "private"}, epochs=2)[
        :-1
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    run = tmp_path / "runs" / "retinanet-demo"

    assert done.returncode == 0, done.stderr
    for fact in ("1 on cpu", "4 per slot", "lr         0.000354", "6 updates", "fp32"):
        assert fact in done.stdout
    assert "tensorboard --logdir runs/retinanet-demo/tensorboard" in done.stdout
    assert "6/6 [" in done.stderr
    assert "images/s, loss " in done.stderr
    assert "Warning" not in done.stderr
    train, validation = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert (train["split"], train["batches"], train["epoch"]) == ("train", 6, 2)
    assert train["images_per_second"] > 0
    assert list(validation) == ["split", "batches", "epoch", *DETECTION_METRICS, "threshold"]
    model = json.loads((run / "model" / "model.json").read_text())
    assert (model["format_version"], model["task"]) == (4, "detection")
    assert model["classes"][0] == {"id": 1, "name": "disc"}
    (checkpoint,) = (run / "checkpoints").iterdir()
    assert {path.name for path in (checkpoint / "code").iterdir()} == {"data.py", "model_def.py"}
    assert "private" not in (checkpoint / "load_data.json").read_text()
    assert "private" not in (run / "config.yaml").read_text()
    assert not (run / "checkpoints").stat().st_mode & stat.S_IWOTH
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    assert {"Determined/loss", "Determined/lr", "Determined/val_map"} <= set(tags["scalars"])
    samples = [f"truth and detections/{number}" for number in range(3)]
    worst = [tag for tag in tags["images"] if tag.startswith("worst images/")]
    assert worst and set(tags["images"]) == {*samples, "confusion matrix", *worst}


def test_the_best_model_is_published_and_other_checkpoints_are_pruned(cyclegan, tmp_path):
    # This metric swings, so the best is not the last. In fp64 it swings alike on every machine.
    more = {"searcher.metric": "loss_real_D", "hyperparameters.precision": "fp64"}
    result = cyclegan.train(tmp_path / "run", more, validate_every=0.33, epochs=6, lr=0.02)

    lines = [line for line in metric_lines(tmp_path / "run") if line["split"] == "validation"]
    assert result.best == min(lines, key=lambda line: line["loss_real_D"]) != lines[-1]
    best, latest = result.folder.best(), result.folder.latest()
    assert set(result.folder.checkpoints.iterdir()) == {best.path, latest.path}
    assert best.steps == result.best["batches"]
    assert weights(tmp_path / "run").equal(weights(best.path))


def test_the_resolved_config_repeats_the_run(cyclegan, tmp_path):
    first = cyclegan.train(tmp_path / "first")
    again = detvis.train(tmp_path / "first" / "config.yaml", out=tmp_path / "again")

    assert last_weights(again).equal(last_weights(first))


def test_a_folder_with_other_files_or_a_bare_model_is_left_alone(cyclegan, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(detvis.UserError, match="holds other files"):
        cyclegan.train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]

    folder = cyclegan.train(tmp_path / "run", max_batches=1).folder
    shutil.rmtree(folder.checkpoints)
    with pytest.raises(detvis.UserError, match="holds a trained model but no checkpoint"):
        cyclegan.train(folder.path)


def test_the_trial_comes_from_the_configs_own_project(cyclegan, tmp_path):
    for name in ("model_def.py", "data.py"):
        shutil.copy(ROOT / name, tmp_path)
    edited = tmp_path / "model_def.py"
    edited.write_text(edited.read_text().replace('{"lr": lr}', '{"lr": lr, "edited": 1.0}'))
    (tmp_path / "configs").mkdir()
    config = shutil.copy(cyclegan.config, tmp_path / "configs")

    detvis.train(config, cyclegan.overrides(max_batches=1), out=tmp_path / "run")

    assert metric_lines(tmp_path / "run")[0]["edited"] == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_truncated_image_is_named_in_one_line(workers, cyclegan, tmp_path):
    source = shutil.copytree(cyclegan.source, tmp_path / "data")
    broken = source / "trainA" / "A_00003.jpg"
    broken.write_bytes(broken.read_bytes()[:900])

    with pytest.raises(detvis.UserError, match=r"^Cannot read the image \S+A_00003\.jpg: [^\n]+$"):
        cyclegan.train(tmp_path / "run", {"data.source": str(source), "data.n_cpu": workers})


def test_fewer_images_than_the_batch_train(tiny, tmp_path):
    assert tiny.train(tmp_path / "run", global_batch_size=12, epochs=2).steps.after == 2


def test_a_mistake_is_one_line_and_status_1():
    command = [DETVIS, "train", ROOT / "const.yaml", "--set", "resorces.slots_per_trial=1"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 1
    assert done.stderr == "Error: resorces is not a known key. Did you mean resources?\n"
