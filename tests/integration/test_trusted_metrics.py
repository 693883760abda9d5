"""`init_from` and `evaluate` recognize the images that a model has seen."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import detvis
from detvis import UserError
from tests.scenes import save_image, write_class_directories
from tests.support import Tiny

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    write_class_directories(directory / "data", range(60))
    Tiny("classifier", directory / "data").train(directory / "run", max_batches=1)
    return directory


def list_validation_scenes(directory, source, **hparams):
    tiny, dump = Tiny("classifier", source), directory / "dump.json"
    result = detvis.check(
        tiny.config, tiny.overrides(**hparams), sheet=directory / "s.jpg", dump=dump
    )
    assert result.ok, result.problems
    images = json.loads(dump.read_text())["images"]
    return {
        Path(row["file_name"]).stem.strip("x") for row in images if row["split"] == "validation"
    }


def write_reencoded_copy(source, destination):
    for file in source.glob("*/*.png"):
        save_image(
            Image.open(file), destination / file.parent.name / f"x{file.stem}x.jpg", quality=90
        )
    return destination


def test_init_from_validates_on_unseen_images_after_renaming_and_resumes_without_parent(
    parent, tmp_path
):
    renamed = write_reencoded_copy(parent / "data", tmp_path / "renamed")
    shutil.copytree(parent / "run/model", start := tmp_path / "start")
    unseen = list_validation_scenes(tmp_path, parent / "data")

    inherited = list_validation_scenes(tmp_path, renamed, init_from=str(start))

    assert len(inherited) >= 5 and inherited <= unseen
    assert not list_validation_scenes(tmp_path, renamed) <= unseen
    tiny = Tiny("classifier", renamed)
    tiny.train(tmp_path / "child", init_from=str(start), max_batches=1)
    shutil.rmtree(start)
    assert tiny.train(tmp_path / "child", init_from=str(start), max_batches=2).steps.before == 1
    assert detvis.evaluate(tmp_path / "child").images == len(inherited)
    assert detvis.evaluate(tmp_path / "child", parent / "data").images == len(inherited)


@pytest.mark.parametrize("has_index", [True, False])
def test_evaluate_excludes_training_images_from_a_source(has_index, parent, tmp_path):
    shutil.copytree(parent / "run", run := tmp_path / "run")
    if not has_index:
        (run / "model/image_index.npy").unlink()
    expected = detvis.evaluate(run)

    actual = detvis.evaluate(run, parent / "data")

    assert (actual.images, actual.metrics) == (expected.images, pytest.approx(expected.metrics))
    assert f"{60 - expected.images} images trained the model" in " ".join(actual.notes)
    assert "not an independent test" in " ".join(actual.notes)


def test_evaluate_scores_the_named_sides_of_a_hold_out(parent):
    counts = [detvis.evaluate(parent / "run", split=name).images for name in ("train", "val", None)]

    assert counts[0] + counts[1] == 60 and counts[1] == counts[2]


def test_evaluate_rejects_a_test_split_that_selected_the_model(tmp_path):
    write_class_directories(tmp_path / "data/train", range(20))
    write_class_directories(tmp_path / "data/test", range(20, 26))
    tiny = Tiny("classifier", tmp_path / "data")
    tiny.train(tmp_path / "default", max_batches=1)
    tiny.train(tmp_path / "selected", {"data.validation_split": "test"}, max_batches=1)

    assert detvis.evaluate(tmp_path / "default", split="test").images == 6
    with pytest.raises(UserError, match="0 trained the model, and 6 selected it"):
        detvis.evaluate(tmp_path / "selected", split="test")
