"""Exports, predictions, searches and `check` replace only what detvis wrote."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

import detvis
from detvis import UserError
from tests.support import contents

RANDOM = {
    "searcher.name": "random",
    "hyperparameters.lr": {"type": "double", "minval": 1e-4, "maxval": 1e-2},
    "hyperparameters.epochs": 1,
}


@pytest.mark.parametrize("name", ["flowers", "flowers.json", "build_flowers.py"])
@pytest.mark.parametrize("after_an_export", [False, True])
def test_an_export_leaves_a_users_file(name, after_an_export, trained, tmp_path):
    run, out = trained("classifier").folder.path, tmp_path / "out"
    out.mkdir()
    if after_an_export:
        detvis.export(run, "torch", out / "flowers")
    (out / name).write_text('{"task": "mine"}')
    before = contents(out)

    with pytest.raises(UserError, match=f"{name} exists, and is not as detvis wrote it"):
        detvis.export(run, "torch", out / "flowers")
    assert contents(out) == before


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_an_export_that_is_cut_off_can_be_repeated(renames, trained, tmp_path, monkeypatch):
    file, left, replace = tmp_path / "g.pt", iter(range(renames)), Path.replace
    detvis.export(trained("classifier").folder.path, "torch", file)

    def until_the_kill(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(Path, "replace", until_the_kill)
        detvis.export(trained("cyclegan").folder.path, "torch", file)

    assert detvis.export(trained("cyclegan").folder.path, "torch", file).description["direction"]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("classifier", "predictions.csv"),
        ("retinanet", "pictures/val_00001.jpg"),
        ("cyclegan", "A_to_B/val_00002.png"),
    ],
)
def test_predictions_replace_their_own_files_and_not_an_edited_one(
    model, name, trained, boxes, tmp_path
):
    run, out = trained(model).folder.path, tmp_path / "out"
    for _ in range(2):
        assert detvis.predict(run, boxes / "val", out).images == 12
    (out / ".detvis-written").unlink()  # As an earlier release left the folder.
    assert detvis.predict(run, boxes / "val", out).images == 12
    (out / name).write_text("corrected by a user")
    before = contents(out)

    with pytest.raises(UserError, match="is not as detvis wrote it"):
        detvis.predict(run, boxes / "val", out)
    assert contents(out) == before


def test_check_replaces_only_its_own_sheet_and_dump(retinanet, tmp_path):
    files = {"sheet": tmp_path / "a.png", "dump": tmp_path / "a.json"}
    for _ in range(2):
        result = detvis.check(retinanet.config, retinanet.overrides(), **files)
        assert (result.contact_sheet, result.dump) == tuple(map(str, files.values()))
    for file in files.values():
        file.write_text("mine")

    result = detvis.check(retinanet.config, retinanet.overrides(), **files)

    assert not result.ok
    assert [file.read_text() for file in files.values()] == ["mine", "mine"]


def test_runs_and_sheets_in_the_source_are_no_class(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(classifier.source / "train", tmp_path / "data"))
    keys = classifier.overrides({"data.source": ".", "data.downloaded_path": "."}, epochs=1)
    first = detvis.check(classifier.config, keys)
    run = detvis.train(classifier.config, keys).folder
    detvis.predict(run.path, "disc", "guesses")

    assert detvis.check(classifier.config, keys).classes == first.classes
    saved = json.loads((run.model / "model.json").read_text())
    assert [category["name"] for category in saved["classes"]] == ["disc", "square", "triangle"]


def test_a_search_keeps_to_its_data_and_its_own_files(classifier, tmp_path):
    source, out = shutil.copytree(classifier.source, tmp_path / "data"), tmp_path / "out"

    def search(trials):
        keys = RANDOM | {"data.source": source, "searcher.max_trials": trials}
        return detvis.search(classifier.config, classifier.overrides(keys), out=out)

    search(1)
    before = contents(out)
    photo = next(source.glob("val/*/*.jpg"))
    photo.write_bytes((original := photo.read_bytes())[:-9] + bytes(7) + original[-2:])
    with pytest.raises(UserError, match="not those that the search in"):
        search(2)
    photo.write_bytes(original)
    source.rename(tmp_path / "away")
    with pytest.raises(UserError, match="does not exist"):
        search(2)
    assert contents(out) == before

    (tmp_path / "away").rename(source)
    assert [trial.state for trial in search(2).trials] == ["completed"] * 2
    (out / "best.yaml").write_text(
        edited := (out / "best.yaml").read_text() + "description: mine\n"
    )
    with pytest.raises(UserError, match=r"best\.yaml exists"):
        search(2)
    assert (out / "best.yaml").read_text() == edited
    (out / "search.json").write_text("{")
    with pytest.raises(UserError, match=r"search\.json is missing or damaged"):
        search(2)


@pytest.mark.parametrize("edited_name", [None, "m.pt", "build_m.py"])
def test_export_replaces_an_export_without_checksums_unless_edited(
    edited_name, trained, tmp_path, monkeypatch
):
    run, builder = trained("classifier").folder.path, b"def build(): ...\n"
    checksums = {hashlib.sha256(builder).hexdigest()}
    monkeypatch.setattr("detvis.commands.export._EARLY_BUILDER_CHECKSUMS", checksums)
    files = {"m.pt": b"weights", "build_m.py": builder, "m.pt.json": b'{"left_to_you": ""}'}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        os.utime(tmp_path / name, (1e9, 1e9))

    if edited_name:
        (tmp_path / edited_name).write_text("edited")
        with pytest.raises(UserError, match=f"{edited_name} exists"):
            detvis.export(run, "torch", tmp_path / "m.pt")
    else:
        detvis.export(run, "torch", tmp_path / "m.pt")

    assert ((tmp_path / "m.pt.json").read_bytes() == files["m.pt.json"]) == bool(edited_name)


def test_export_rejects_an_edited_description(trained, tmp_path):
    run, path = trained("classifier").folder.path, tmp_path / ("m" * 247 + ".pt")
    description = detvis.export(run, "torch", path).files[-1]
    description.write_text(description.read_text().replace("disc", "circle"))

    with pytest.raises(UserError, match=r"\.json exists, and is not as detvis wrote it"):
        detvis.export(run, "torch", path)
