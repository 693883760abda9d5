"""`predict` on several slots and on a cluster, and models that a master knows."""

import json
import re
import shutil
import subprocess
import uuid

import pytest

import detvis
from detvis.runtime import harness
from detvis.runtime.batch_store import BatchStore
from tests.cluster.master import EXPERIMENT_ID
from tests.cluster.scenario import DET
from tests.cluster.submit import submit
from tests.support import ROOT, contents, optional, run_cli

CONFIG = ROOT / "configs" / "predict.yaml"
SLOTS = "resources.slots_per_trial"
NO_RETENTION = {f"checkpoint_storage.save_trial_{name}": 0 for name in ("best", "latest")}
UUIDS = [str(uuid.UUID(int=number)) for number in (1, 2)]


@pytest.fixture(scope="module")
def photos(boxes, tmp_path_factory):
    """In two folders, with equal names, and one that is broken."""
    folder = tmp_path_factory.mktemp("photos")
    shutil.copytree(boxes / "train", folder / "a")
    shutil.copytree(boxes / "val", folder / "b")
    shutil.copy(folder / "b/val_00001.jpg", folder / "b/val_00001.png")
    (folder / "b/broken.jpg").write_bytes(b"\xff\xd8")
    return folder


def results(folder):
    files = {str(path.relative_to(folder)): data for path, data in contents(folder).items()}
    return {
        name: data for name, data in files.items() if name[0] != "." and name != "metadata.json"
    }


def read_provenance(directory):
    return json.loads((directory / "provenance.json").read_text())


def stored(run, storage, name=UUIDS[0]):
    return shutil.copytree(run.folder.best().path, storage / name)


def test_several_slots_write_what_one_does(tiny, trained, photos, tmp_path):
    run = trained(tiny.model).folder.path

    one, three = (detvis.predict(run, photos, tmp_path / str(n), slots=n) for n in (1, 3))

    assert results(tmp_path / "3") == results(tmp_path / "1") != {}
    assert (three.images, three.failed, three.notes) == (53, one.failed, one.notes)
    assert list(three.failed) == [str(photos / "b/broken.jpg")]


def test_slots_replace_only_what_detvis_wrote(trained, photos, tmp_path):
    command = ["predict", trained("cyclegan").folder.path, photos / "a"]
    command += ["--out", tmp_path / "out", "--slots", "2"]
    assert run_cli(*command).exit_code == 0
    detvis.predict(command[1], photos / "a", tmp_path / "out")
    (edited := next((tmp_path / "out/A_to_B").iterdir())).write_text("mine")

    done = run_cli(*command)

    assert "is not as detvis wrote it" in done.stderr
    assert edited.read_text() == "mine"


@pytest.mark.parametrize(
    ("model", "named_by", "allocations", "interruption"),
    [
        ("retinanet", "uuid", [[1], [1]], "preempt"),
        ("retinanet", "path", [[2], [2]], "preempt"),
        ("classifier", "name", [[1], [2, 1]], "preempt"),
        ("cyclegan", "uuid", [[2], [0]], "kill"),
    ],
)
def test_a_cluster_writes_what_predict_does(
    model, named_by, allocations, interruption, trained, photos, tmp_path
):
    checkpoint = stored(trained(model), tmp_path / "storage")
    source = shutil.copytree(photos, tmp_path / "photos")
    options = {"threshold": 0.06, "agnostic_nms": True} if model == "retinanet" else {}
    name = {"uuid": checkpoint.name, "path": str(checkpoint), "name": "my model"}[named_by]
    data = {"model": name, "source": str(source), "downloaded_path": str(tmp_path)} | options
    keys = {f"data.{key}": value for key, value in data.items()} | {SLOTS: sum(allocations[0])}
    plan = {"allocations": allocations, "interruption": interruption}

    experiment = submit(tmp_path, CONFIG, keys, models={"my model": [checkpoint.name]}, **plan)

    detvis.predict(checkpoint, source, tmp_path / "local", **options)
    assert results(experiment.last_checkpoint) == results(tmp_path / "local") != {}
    first, second = (line for line in experiment.log.splitlines() if " are done." in line)
    assert first.endswith(": 0 are done.") and 0 < int(second.split()[-3]) < 20
    assert experiment.trial.restarts == (interruption == "kill")
    (validation,) = experiment.reported("validation")
    assert (validation["images"], validation["unreadable_images"]) == (53, 1)
    assert experiment.saved_steps == [validation["steps"]]
    reported_bytes = sum(map(int, experiment.trial.checkpoints[0]["resources"].values()))
    assert reported_bytes == sum(map(len, contents(experiment.last_checkpoint).values()))
    assert read_provenance(experiment.last_checkpoint)["checkpoint_uuid"] == checkpoint.name
    assert f"Model: checkpoint {checkpoint.name}" in experiment.log
    assert (checkpoint.name in experiment.trial.source_uuids) == (named_by != "path")
    assert "broken.jpg" in experiment.log
    assert f"det checkpoint download {experiment.last_checkpoint.name}" in experiment.log
    assert experiment.last_checkpoint.stat().st_mode & 0o005 == 0o005
    assert not list(experiment.storage.glob("detvis-*"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.source": "/nowhere"}, "only if bind_mounts lists it"),
        ({"data.model": UUIDS[1]}, "has no checkpoint or registered model"),
        (NO_RETENTION, "the master would delete the results"),
    ],
)
def test_a_wrong_config_is_tried_once(keys, message, photos, tmp_path):
    keys = {"data.source": str(photos), "data.downloaded_path": str(tmp_path), SLOTS: 2} | keys

    experiment = submit(tmp_path, CONFIG, keys, ok=False)

    assert message in experiment.log.splitlines()[-1]
    assert experiment.trial.restarts == 0


@pytest.fixture
def classifier_keys(trained, boxes, tmp_path):
    """The overrides of a job that classifies 12 images."""
    model = stored(trained("classifier"), tmp_path / "storage").name
    data = {"model": model, "source": str(boxes / "val"), "downloaded_path": str(tmp_path)}
    return {f"data.{key}": value for key, value in data.items()}


def list_job_directories(storage):
    """Return all but the model's checkpoint and the TensorBoard files, shortest name first."""
    paths = (path for path in storage.iterdir() if not (path / "tensorboard").exists())
    return sorted(
        (path for path in paths if path.name != UUIDS[0]), key=lambda path: len(path.name)
    )


def test_download_commands_of_two_jobs_give_their_own_results(
    classifier_keys, boxes, master, tmp_path
):
    other_source = {"data.source": str(boxes / "train")}
    experiments = [
        submit(tmp_path / f"job-{number}", CONFIG, classifier_keys | keys, storage=master.storage)
        for number, keys in enumerate([{}, other_source])
    ]

    for experiment in experiments:
        (command,) = re.findall("To get the results: det (.*)", experiment.log)
        subprocess.run([DET, "-m", master.url, *command.split()], cwd=tmp_path, check=True)
        assert results(tmp_path / command.split()[-1]) == results(experiment.last_checkpoint)
    assert results(experiments[0].last_checkpoint) != results(experiments[1].last_checkpoint)


def test_continuing_a_finished_job_with_other_data_is_refused(classifier_keys, boxes, tmp_path):
    larger = [f"--config=data.source={boxes}"]

    experiment = submit(tmp_path, CONFIG, classifier_keys, continue_arguments=larger, ok=False)

    assert experiment.trial.exit_codes == [[0], [1]]
    assert "Submit a new experiment" in experiment.log.splitlines()[-1]
    assert len(experiment.trial.checkpoints) == 1
    assert len((experiment.last_checkpoint / "predictions.csv").read_text().splitlines()) == 13


def test_job_without_a_readable_image_fails_and_leaves_nothing(classifier_keys, photos, tmp_path):
    keys = classifier_keys | {"data.source": str(photos / "b/broken.jpg"), SLOTS: 2}

    experiment = submit(tmp_path, CONFIG, keys, ok=False)

    assert experiment.trial.exit_codes == [[1]]
    assert re.search("None of the 1 images .*broken.jpg", experiment.log.splitlines()[-1])
    assert list_job_directories(experiment.storage) == []


def test_directories_of_a_failed_job_name_their_experiment(classifier_keys, tmp_path):
    plan = {"allocations": [[1], [1]], "interruption": "kill"}

    experiment = submit(tmp_path, CONFIG, classifier_keys | {"max_restarts": 0}, ok=False, **plan)

    unfinished_results, work = list_job_directories(experiment.storage)
    assert f"experiment-{EXPERIMENT_ID}-" in work.name
    metadata = json.loads((unfinished_results / "metadata.json").read_text())
    assert metadata["experiment_id"] == EXPERIMENT_ID
    assert f"directories {work.name} and {unfinished_results.name} " in experiment.log


def test_the_store_works_in_a_bucket(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "a-key")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    config = {"checkpoint_storage": {"type": "s3", "bucket": "models", "prefix": "ours"}}
    monkeypatch.setattr(harness, "experiment_config", lambda: config)
    with optional("moto").mock_aws():
        bucket = optional("boto3").resource("s3", "us-east-1").create_bucket(Bucket="models")
        store = BatchStore("a trial", experiment_id=7)
        assert store.whole_work() == set()
        with store.adding_work() as folder, store.adding_results() as writing:
            (folder / "7").write_text("[1]")
            with writing("pictures/a.jpg") as path:
                path.touch()
        bucket.put_object(Key=f"ours/{store.work}/8", Body=b"[cut sho")

        assert store.whole_work() == {"7"}
        assert store.read_json(store.work, "7") == [1]
        store.discard_work()
        keys = [entry.key for entry in bucket.objects.all() if not entry.key.endswith("/")]
    assert keys == [f"ours/{store.results}/pictures/a.jpg"]
