"""`det experiment create`, with everything real but the master."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from determined.common import context
from huggingface_hub import hf_hub_download
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detvis
from benchmarks.matches import as_keys
from detvis.nn.model_folder import read_model
from detvis.tasks.detection.analysis import DETECTION_METRICS
from tests.cluster.submit import own_trial, submit
from tests.scenes import generate_scene, save_image
from tests.support import FP64, ROOT, last_weights, relative_error, weights

SLOTS = "resources.slots_per_trial"
long = pytest.mark.long


@pytest.mark.parametrize(
    ("model", "slots"),
    [
        ("cyclegan", 0),
        ("faster_rcnn", 1),
        ("classifier", 1),
        pytest.param("retinanet", 2, marks=pytest.mark.core),
    ],
)
def test_metrics_checkpoints_and_tensorboard_arrive(model, slots, request, tmp_path):
    tiny = request.getfixturevalue(model)
    keys = {SLOTS: slots, "environment.environment_variables": ["TOKEN=a-secret"]}
    experiment = submit(tmp_path, tiny.config, tiny.overrides(keys, epochs=1))

    assert f"slots      {max(slots, 1)} on cpu" in experiment.log
    (training,), (validation,) = map(experiment.reported, ["training", "validation"])
    assert training["steps"] == validation["steps"] == 3
    assert training["images_per_second"] > 0
    assert {"map", "loss_cycle", "accuracy"} & validation.keys()
    checkpoint = experiment.last_checkpoint
    assert weights(checkpoint).isfinite().all()
    assert (checkpoint / "code" / "detvis" / "launch.py").exists()
    assert "a-secret" not in (checkpoint / "load_data.json").read_text()
    (events,) = {path.parent for path in experiment.storage.rglob("*tfevents*")}
    tags = EventAccumulator(str(events)).Reload().Tags()
    assert tags["images"]
    assert {f"Determined/val_{name}" for name in ("map", "loss_cycle", "accuracy")} & set(
        tags["scalars"]
    )
    assert not Path("/run/determined").exists()


def test_distributed_yaml_trains_on_real_photos_on_two_slots(shared, tmp_path):
    """Its own network and scales, at a size and length that two cores can bear."""
    changes = {SLOTS: 2, "data.source": str(shared / "data" / "coco2017_subset")}
    changes |= {"data.downloaded_path": str(tmp_path)}
    small = as_keys(global_batch_size=4, max_batches=2, min_size=64, max_size=107)
    # The container has no way to the hub.
    weights_file = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    changes |= small | as_keys(pretrained=str(shutil.copy(weights_file, tmp_path)))

    experiment = submit(tmp_path, ROOT / "distributed.yaml", changes)

    (validation,) = experiment.reported("validation")
    assert validation["steps"] == 2
    local = detvis.train(ROOT / "distributed.yaml", changes, out=tmp_path / "local")
    assert weights(experiment.last_checkpoint).equal(last_weights(local))
    assert {name: validation[name] for name in DETECTION_METRICS} == {
        name: local.best[name] for name in DETECTION_METRICS
    }


def test_the_test_flag_stops_after_one_batch(retinanet, tmp_path):
    experiment = submit(tmp_path, retinanet.config, retinanet.overrides(), flags=["--test"])

    assert "test succeeded" in experiment.log
    assert [line["steps"] for line in experiment.trial.metrics] == [1, 1]
    assert experiment.saved_steps == [1]


@pytest.mark.parametrize(("name", "slots"), [("1-gpu", 1), ("64-gpus", 2)])
def test_the_posts_configs_run(name, slots, cyclegan, shared, tmp_path):
    shutil.copytree(cyclegan.source, tmp_path / "monet2photo")
    changes = {
        "entrypoint": "model_def:CycleGANTrial",
        "data.downloaded_path": str(tmp_path),
        "data.img_height": 32,
        "data.img_width": 32,
        "hyperparameters.filters": 4,
        "hyperparameters.n_residual_blocks": 1,
        "hyperparameters.global_batch_size": 10,
        "searcher.max_length.epochs": 2,
        SLOTS: slots,
    }
    experiment = submit(tmp_path, shared / "background" / f"cyclegan-post-{name}.yaml", changes)

    assert "records_per_epoch is not used" in experiment.log
    assert [line["epochs"] for line in experiment.reported("validation")] == [1, 2]
    assert experiment.saved_steps == [1, 2]
    five = {"loss_D", "loss_G", "loss_GAN", "loss_cycle", "loss_identity"}
    assert five <= experiment.reported("training")[-1].keys()


@pytest.mark.parametrize(
    ("model", "allocations", "entrypoint"),
    [
        ("cyclegan", [[2, 2], [1]], None),
        ("retinanet", [[1], [1]], "model_def:RetinaNetTrial"),
        ("classifier", [[2], [1]], None),
        ("faster_rcnn", [[1], [2]], None),
        pytest.param("classifier", [[2, 2], [2, 2]], None, marks=long),
        pytest.param("faster_rcnn", [[2, 2], [2, 2]], None, marks=long),
        pytest.param("cyclegan", [[1], [2]], None, marks=long),
        pytest.param("cyclegan", [[2], [2], [2]], None, marks=long),
        pytest.param("cyclegan", [[2, 2], [2, 2]], None, marks=long),
        pytest.param("retinanet", [[2], [1]], None, marks=long),
        pytest.param("retinanet", [[1], [2]], None, marks=long),
        pytest.param("retinanet", [[2, 2], [2, 2]], None, marks=long),
    ],
    ids=str,
)
def test_a_preempted_trial_ends_as_an_unbroken_local_run(
    model, allocations, entrypoint, request, tmp_path
):
    tiny = request.getfixturevalue(model)
    settings = FP64 | {"scheduling_unit": 4} | ({"entrypoint": entrypoint} if entrypoint else {})
    overrides = tiny.overrides(settings | {"checkpoint_storage.save_trial_latest": 3})
    experiment = submit(tmp_path, tiny.config, overrides, allocations=allocations)

    assert experiment.saved_steps == [*[4, 8][: len(allocations) - 1], 9]
    assert [line["steps"] for line in experiment.reported("training")] == [4, 8, 9]
    slots = {sum(allocation) for allocation in allocations}
    unbroken = last_weights(tiny.train(tmp_path / "unbroken", settings, slots=max(slots)))
    resumed = weights(experiment.last_checkpoint)
    if len(slots) == 1:
        assert resumed.equal(unbroken)
    else:
        early = weights(experiment.storage / experiment.trial.checkpoints[0]["uuid"])
        assert relative_error(resumed - early, unbroken - early) < 1e-6


PRINTING_RANKS = """
import os
import model_def

class Own(model_def.ClassifierTrial):
    def __init__(self, context):
        print("rank", context.distributed.rank, "on", os.environ["DET_AGENT_ID"])
        super().__init__(context)
"""


def test_nodes_of_unequal_sizes_start_one_process_for_each_local_slot(classifier, tmp_path):
    keys, flags = own_trial(tmp_path, PRINTING_RANKS)
    overrides = classifier.overrides(keys | {SLOTS: 4}, max_batches=1)

    experiment = submit(
        tmp_path, classifier.config, overrides, flags=flags, allocations=[[1, 1, 2]]
    )

    nodes_by_rank = dict(re.findall(r"rank (\d) on node-(\d)", experiment.log))
    assert nodes_by_rank == {"0": "0", "1": "1", "2": "2", "3": "2"}


def test_a_master_refuses_what_check_says_it_would(cyclegan, tmp_path):
    overrides = cyclegan.overrides({"resources.shm_size": "16 gb"})
    experiment = submit(tmp_path, cyclegan.config, overrides, ok=False)

    assert not experiment.accepted
    assert "shm_size" in experiment.log


def test_yes_and_no_stay_words_on_their_way_through_a_master(classifier, tmp_path):
    images = [file.read_bytes() for file in sorted(classifier.source.rglob("*.jpg"))]
    labels = [("yes", "no")[item % 2] for item in range(len(images))]
    table = pa.table({"n": images, "y": labels, "label": range(len(images))})
    pq.write_table(table, tmp_path / "table.parquet")
    keys = {"data.source": str(tmp_path / "table.parquet"), SLOTS: 2}
    keys |= {"data.image_column": "n", "data.label_column": "y", "hyperparameters.flip": "no"}

    experiment = submit(tmp_path, classifier.config, classifier.overrides(keys, epochs=1))

    local = classifier.train(tmp_path / "local", keys, slots=2, epochs=1)
    assert weights(experiment.last_checkpoint).equal(last_weights(local))
    assert {"accuracy_yes", "accuracy_no"} & experiment.reported("validation")[0].keys()
    assert read_model(str(experiment.last_checkpoint)).description.class_names == ["no", "yes"]
    assert detvis.evaluate(experiment.last_checkpoint).metrics["loss"] == pytest.approx(
        local.best["loss"]
    )


def test_the_metrics_of_many_classes_go_to_tensorboard_alone(classifier, tmp_path):
    classes = 30
    for seed, (split, label) in enumerate(itertools.product(("train", "val"), range(classes))):
        save_image(generate_scene(seed), tmp_path / "data" / split / f"kind{label}" / "a.jpg")
    keys = classifier.overrides({"data.source": str(tmp_path / "data")}, max_batches=1)

    experiment = submit(tmp_path, classifier.config, keys)

    (validation,) = experiment.reported("validation")
    assert validation.keys() == {"group", "steps", "accuracy", "loss", "batches", "epochs"}
    assert "kind7" not in experiment.log
    (events,) = {path.parent for path in experiment.storage.rglob("*tfevents*")}
    scalars = EventAccumulator(str(events)).Reload().Tags()["scalars"]
    assert sum("val_accuracy_kind" in tag for tag in scalars) == classes


def test_only_code_and_configs_are_uploaded(tmp_path):
    wanted = ["model_def.py", "data.py", "startup-hook.sh", "pyproject.toml", "detvis/launch.py"]
    private = [
        *(".env", ".env.local", "detvis/.env", "secrets.yaml", "labels.json", "weights.pth"),
        *(".venv/lib/a.py", "my-env/lib/a.py", "runs/a/model/model.json", "out/metrics.jsonl"),
        *("data/a.jpg", "holiday photos/a.jpg", "detvis/__pycache__/launch.pyc"),
    ]
    for name in wanted + private:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(name))
    shutil.copy(ROOT / ".detignore", tmp_path)

    uploaded = {file.path for file in context.read_v1_context(tmp_path)}

    assert uploaded == {*wanted, "detvis"}
