"""Models that a master knows, by checkpoint UUID and by registered name."""

import json
import shutil
import uuid
from types import SimpleNamespace

import numpy as np
import pytest

import detvis
from detvis import UserError
from detvis.runtime.registry import Registry
from detvis.system.files import checksum
from tests.support import get_cli_output

UUIDS = [str(uuid.UUID(int=number)) for number in (1, 2)]


def stored(run, storage, name=UUIDS[0]):
    return shutil.copytree(run.folder.best().path, storage / name)


def test_load_takes_a_uuid_or_a_registered_name(master, trained, boxes, monkeypatch):
    for model, name in zip(("retinanet", "faster_rcnn"), UUIDS, strict=True):
        stored(trained(model), master.storage, name)
    master.models = {"shapes": UUIDS}
    photo = boxes / "val/val_00002.jpg"

    def network(name, **options):
        return detvis.load(name, **options).network.name

    assert network("shapes", master=master.url) == "faster_rcnn"
    assert network("shapes:1", master=master.url) == "retinanet"
    expected = detvis.load(trained("retinanet").folder.path)(photo).rows
    shutil.rmtree(master.storage)  # It is downloaded once.
    monkeypatch.setenv("DET_MASTER", master.url)
    assert np.array_equal(detvis.load(UUIDS[0].upper())(photo).rows, expected)
    printed = json.loads(get_cli_output("evaluate", "shapes:1", "--json"))
    assert printed["map"] == pytest.approx(trained("retinanet").best["map"], abs=1e-5)


def test_what_a_master_lacks_is_explained(master):
    master.models = {"empty": []}
    (master.storage / UUIDS[0]).mkdir(parents=True)
    for name, message in [
        ("other", "has no checkpoint or registered model"),
        ("empty", "has no version"),
        ("empty:3", "has no checkpoint or registered model"),
        (UUIDS[1], "has no checkpoint or registered model"),
        (UUIDS[0], "has no model of detvis"),
        ("runs/gone", "does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            detvis.load(name, master=master.url)
    with pytest.raises(UserError, match="--master"):
        detvis.load(UUIDS[0])


@pytest.mark.parametrize(
    ("name", "expected_uuid"),
    [
        ("shapes:latest", UUIDS[1]),
        ("yolo:8", UUIDS[1]),
        ("yolo:8:latest", UUIDS[1]),
        ("yolo:8:1", UUIDS[0]),
        ("net:tiny", UUIDS[0]),
    ],
)
def test_name_with_a_colon_resolves(name, expected_uuid, master):
    master.models = {"shapes": UUIDS, "yolo:8": UUIDS, "yolo": UUIDS[:1], "net:tiny": UUIDS[:1]}

    assert Registry(master.url, None).checkpoint_of(name) == expected_uuid


def test_name_that_is_also_a_version_is_rejected(master):
    master.models = {"yolo": UUIDS[:1], "yolo:1": UUIDS[1:]}

    with pytest.raises(UserError, match=f"both a model's name and a version.*{UUIDS[1]}"):
        detvis.load("yolo:1", master=master.url)


def test_predictions_and_exports_identify_a_registered_model(master, trained, boxes, tmp_path):
    checkpoint = stored(trained("classifier"), master.storage)
    master.models = {"shapes": UUIDS[:1]}
    commands = [
        ["predict", "shapes", str(boxes / "val"), f"--out={tmp_path}/out"],
        ["export", "shapes", "--format=torch", f"--out={tmp_path}/model.pt"],
    ]

    for command in commands:
        assert UUIDS[0] in get_cli_output(*command, f"--master={master.url}")

    digest = checksum(checkpoint / "model/model.safetensors")
    expected = {"checkpoint_uuid": UUIDS[0], "weights_sha256": digest}
    assert json.loads((tmp_path / "out/provenance.json").read_text()) == expected
    assert json.loads((tmp_path / "model.pt.json").read_text())["model"] == expected


def test_task_downloads_through_the_master_if_the_storage_is_not_mounted(
    master, trained, tmp_path, monkeypatch
):
    stored(trained("classifier"), master.storage)
    master.storage_host_path = tmp_path / "absent"
    monkeypatch.setenv("DET_SESSION_TOKEN", "token")
    monkeypatch.setattr(
        "determined.get_cluster_info", lambda: SimpleNamespace(master_url=master.url)
    )

    assert (Registry(master.url, None).fetch(UUIDS[0]) / "model/model.json").exists()


def test_evaluate_names_the_options_if_the_training_data_is_at_a_container_path(
    master, trained, classifier
):
    record = stored(trained("classifier"), master.storage) / "load_data.json"
    record.write_text(record.read_text().replace(str(classifier.source), "/data/shapes"))

    with pytest.raises(UserError, match=r"/data/shapes does not .*--set data.source=.*--source"):
        detvis.evaluate(UUIDS[0], master=master.url)
    moved = detvis.evaluate(
        UUIDS[0], master=master.url, overrides={"data.source": classifier.source}
    )
    assert moved.metrics["accuracy"] == trained("classifier").best["accuracy"]
