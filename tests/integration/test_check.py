"""`detvis check`, and the same checks at the start of training."""

import json

import numpy as np
import pytest
from PIL import Image

import detvis
from detvis.images import read_image
from detvis.sources import inspection
from tests import exports
from tests.support import ROOT, run_cli

CONFIGS = ROOT / "configs"


def checked(model, source, tmp_path, **data):
    keys = {f"data.{key}": value for key, value in (data | {"source": source}).items()}
    return detvis.check(CONFIGS / model / "demo.yaml", keys, sheet=tmp_path / "sheet.jpg")


def kinds(result):
    return {(problem["severity"], problem["kind"]): problem["count"] for problem in result.problems}


def total(result, key):
    return sum(counts.get(key, 0) for counts in result.splits.values())


@pytest.mark.parametrize(
    ("model", "name", "images", "boxes"),
    [
        ("retinanet", "coco2017_subset", [137, 80], 1063 + 815),
        # This set and monet2photo each have one near duplicate of a training image.
        ("faster_rcnn", "bccd", [205, 86, 72], 2805 + 1138 - 30 + 945),
        ("retinanet", "export_roboflow_coco", [3, 2], 36 + 22),
        ("faster_rcnn", "export_roboflow_yolo", [12, 5, 3], 42),
        ("retinanet", "export_labelstudio_coco", [5, 2], 18),
        ("retinanet", "export_cvat_coco", [1, 1], 28),
        ("retinanet", "export_labelme2coco", [2, 1], 12),
        ("cyclegan", "monet2photo", [500, 59], 0),
        ("classifier", "flower_photos", 500, 0),
        ("classifier", "flowers_spark_parquet", 95, 0),
    ],
)
def test_real_sets_pass_with_their_counts_and_train(
    model, name, images, boxes, shared, request, tmp_path
):
    source = shared / "data" / name
    result = checked(model, source, tmp_path)

    assert result.ok, result.problems
    counted = [counts["images"] for counts in result.splits.values()]
    assert (counted if isinstance(images, list) else sum(counted)) == images
    assert total(result, "boxes") == boxes
    assert sum(sum(row["counts"].values()) for row in result.classes) == (boxes or sum(counted))
    assert Image.open(result.contact_sheet).width > 600
    assert (
        request.getfixturevalue(model)
        .train(tmp_path / "run", {"data.source": source}, max_batches=2)
        .finished
    )


def test_a_set_with_no_training_split_says_so_and_trains_on_another(retinanet, shared, tmp_path):
    source = shared / "data" / "deeplesion"
    result = checked("retinanet", source, tmp_path)

    assert not result.ok
    assert "has no training split" in result.problems[0]["examples"][0]["message"]
    assert (total(result, "images"), total(result, "boxes")) == (6, 6)
    keys = {"data.source": source, "data.train_split": "test"}
    model = retinanet.train(tmp_path / "run", keys, max_batches=2).folder.model
    saved = json.loads((model / "model.json").read_text())
    assert saved["preprocessing"]["intensity_window"] == [32593, 33043]


@pytest.fixture
def damaged(tmp_path):
    """One image is cut off past its header, one is gone, and one is in both splits."""
    source = tmp_path / "set"
    exports.write_coco(source, exports.photos(5))
    first, second, third, *_ = sorted((source / "images" / "train").iterdir())
    Image.effect_noise(Image.open(first).size, 50).save(first, "JPEG")
    first.write_bytes(first.read_bytes()[:-300])
    second.unlink()
    next((source / "images" / "val").iterdir()).write_bytes(third.read_bytes())
    return source, first


def test_the_command_lists_every_problem_and_prints_counts_either_way(
    damaged, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source, broken = damaged
    command = ["check", CONFIGS / "retinanet/demo.yaml", f"--set=data.source={source}"]
    before = {file: file.stat().st_mtime_ns for file in source.rglob("*")}

    text, data = (
        run_cli(*command, *more)
        for more in ([], ["--json", "--slots=8", "--set=data.skip_bad_files=true"])
    )

    assert (text.exit_code, data.exit_code) == (1, 0)
    assert f"Cannot read the image {broken}" in text.stdout
    assert "Training cannot start" in text.stdout
    report = json.loads(data.stdout)
    assert {(problem["severity"], problem["kind"]) for problem in report["problems"]} >= {
        ("skipped", "unreadable image"),
        ("skipped", "missing image"),
        ("unused", "validation image that training contains"),
    }
    assert (
        report["splits"]["train"]["images"]
        == sum(p.split == "train" for p in exports.photos(5)) - 2
    )
    assert report["plan"]["per_slot_batch_size"] == 1
    assert (tmp_path / "runs" / "retinanet-demo-check.jpg").exists()
    assert {file: file.stat().st_mtime_ns for file in source.rglob("*")} == before


def test_training_stops_at_the_start_or_skips_and_counts(damaged, retinanet, tmp_path, capsys):
    keys = {"data.source": damaged[0]}
    with pytest.raises(detvis.UserError, match=r"missing.*lists 1 more.*data\.skip_bad_files"):
        retinanet.train(tmp_path / "run", keys)

    assert retinanet.train(
        tmp_path / "run", keys | {"data.skip_bad_files": True}, epochs=1
    ).finished
    assert "unreadable image: 1 skipped" in capsys.readouterr().out


def test_only_changed_images_are_decoded_again(tmp_path, monkeypatch):
    exports.write_voc(tmp_path / "set", exports.photos())
    exports.load(tmp_path / "set")
    examined, examine = [], inspection.examine
    monkeypatch.setattr(inspection, "examine", lambda file: examined.append(file) or examine(file))
    changed = tmp_path / "set" / "train" / exports.photos()[0].name
    changed.write_bytes(changed.read_bytes()[:60])

    with pytest.raises(detvis.UserError, match="Cannot read the image"):
        exports.load(tmp_path / "set")
    assert examined == [str(changed)]


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    exports.write_voc(tmp_path / "set", exports.photos())
    (tmp_path / "file").touch()

    found = exports.loaded(tmp_path / "set", downloaded_path=str(tmp_path / "file" / "cache"))
    assert found == exports.expected(exports.photos())


def test_small_boxes_and_crowded_images_are_pointed_out(tmp_path):
    tiny = [
        exports.Photo(
            split, "a.png", 90, 90, [("café", n / 2, 1, n / 2 + 2, 3) for n in range(150)]
        )
        for split in ("train", "val")
    ]
    exports.write_coco(tmp_path / "set", tiny)

    result = checked("faster_rcnn", tmp_path / "set", tmp_path)

    assert kinds(result) == {("warning", "anchors do not fit"): 1}
    assert result.anchors["box_sides"]["median"] == pytest.approx(2 * 96 / 90, abs=0.05)
    assert any("max_detections is 300" in note for note in result.notes)


@pytest.mark.parametrize(
    ("keys", "slots", "message"),
    [
        ({"hyperparameters.epoch": 1}, None, "Did you mean"),
        ({"hyperparameters.pretrained": "gone.safetensors"}, None, "Cannot load the weights"),
        ({}, 3, "does not divide among 3 slots"),
    ],
)
def test_a_config_that_cannot_start_fails_the_check(keys, slots, message, retinanet, tmp_path):
    result = detvis.check(
        retinanet.config, retinanet.overrides(keys), slots=slots, sheet=tmp_path / "a.png"
    )

    assert not result.ok
    assert message in result.problems[0]["examples"][0]["message"]


def test_a_search_config_is_checked_too(classifier, tmp_path):
    keys = {
        "data.source": classifier.source,
        "data.downloaded_path": None,
        "hyperparameters.pretrained": None,
    }

    assert (
        detvis.check(CONFIGS / "classifier/adaptive.yaml", keys, sheet=tmp_path / "a.png").plan[
            "epochs"
        ]
        == 9
    )


def test_the_window_follows_12_bit_data_and_a_setting_overrides_it(tmp_path):
    exports.write_coco(tmp_path / "set", exports.photos())
    for seed, file in enumerate((tmp_path / "set" / "images").rglob("*.*")):
        values = np.random.default_rng(seed).permutation(np.linspace(0, 4095, 100 * 100))
        Image.fromarray(values.reshape(100, 100).astype("u2")).save(file, "PNG")

    assert len(exports.load(tmp_path / "set").validation.read(0).unique()) == 256
    assert exports.load(tmp_path / "set", intensity_window=(0, 65535)).train.read(0).max() == 15


def test_a_drawing_that_is_all_in_its_alpha_is_seen(tmp_path):
    image = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    image.putpixel((1, 1), (0, 0, 0, 255))
    image.save(tmp_path / "a.png")

    assert (read_image(str(tmp_path / "a.png"))[..., 0] == 0).nonzero().tolist() == [[1, 1]]


def test_every_exif_orientation_comes_out_upright(shared):
    first, *rest = (
        read_image(str(file)).float()
        for file in sorted((shared / "data/exif_orientation").glob("*.jpg"))
    )

    assert len(rest) == 4
    assert all((file - first).abs().mean() < 5 for file in rest)


def test_files_that_would_be_run_or_fill_memory_are_refused(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "script.jpg", "EPS")
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(detvis.UserError, match="no known format"):
        read_image(str(tmp_path / "script.jpg"))
    with pytest.raises(detvis.UserError, match="over 175,000,000 pixels"):
        read_image(str(tmp_path / "huge.ppm"))
