"""The best threshold, and the options of a detector's `load`, `predict` and `evaluate`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import detvis
from detvis import UserError
from tests.support import Tiny, contents, get_cli_output

detectors = pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])


def inference_of(model):
    return json.loads((model / "model.json").read_text())["inference"]


@detectors
def test_the_model_keeps_the_threshold_with_the_best_f1(model, trained):
    run = trained(model)
    best = inference_of(run.folder.model)["threshold"]

    result = detvis.evaluate(run.folder.path)

    assert best == run.best["threshold"] == result.metrics["threshold"]
    for other in (best - 0.01, best + 0.01, 0.5):
        worse = detvis.evaluate(run.folder.path, threshold=other)
        assert worse.metrics["f1"] <= result.metrics["f1"]


def test_a_checkpoint_after_a_resume_keeps_the_last_threshold(trained, boxes, tmp_path):
    keys = {"min_scale": 1, "lr": 0.002, "upscale": True, "epochs": 4}
    first = Tiny("retinanet", boxes).train(tmp_path, max_batches=30, **keys)

    with Tiny("retinanet", boxes).trial(tmp_path / "again", **keys) as trial:
        state = torch.load(first.folder.latest().path / "state_dict.pth", weights_only=False)
        trial.build_callbacks()["model"].load_state_dict(state["callbacks"]["model"])
        trial._write_model(tmp_path / "written")

    assert inference_of(tmp_path / "written")["threshold"] == first.best["threshold"]


def test_pictures_go_by_the_best_threshold_and_the_table_keeps_all(trained, boxes, tmp_path):
    run = trained("retinanet")

    def predict(threshold):
        out = tmp_path / str(threshold)
        table, pictures = detvis.predict(
            run.folder.path, boxes / "val", out, threshold=threshold
        ).written
        return json.loads(table.read_text()), sorted(contents(pictures).values())

    (every, usual), (best, drawn), (none, bare) = map(predict, (None, "best", 1))

    assert best == [row for row in every if row["score"] >= run.best["threshold"]]
    assert len(every) > len(best) > len(none) == 0
    assert usual == drawn != bare


@detectors
def test_each_option_does_what_it_says(model, trained, boxes):
    def found(**options):
        return detvis.load(trained(model).folder.path, **options)(boxes / "val/val_00002.jpg")

    def overlap(detections, any_class):
        rows = torch.from_numpy(detections.rows)
        counted = (rows[:, 5, None] == rows[:, 5]) | any_class
        ious = box_iou(rows[:, :4], rows[:, :4]).nan_to_num()  # Two empty boxes give 0 / 0.
        return (ious * counted).triu(1).max()

    usual = found(threshold=0)
    assert usual.scores.min() <= found().scores.min()
    assert overlap(found(threshold=0, nms_iou=0.2), False) <= 0.201 < overlap(usual, False) <= 0.501
    assert overlap(found(threshold=0, nms_iou=0.9), False) > 0.51
    assert overlap(found(threshold=0, agnostic_nms=True), True) <= 0.501 < overlap(usual, True)
    assert np.array_equal(found(max_detections=2).rows, found().rows[:2])


def test_the_input_size_is_the_short_side(trained, tmp_path):
    model = shutil.copytree(trained("retinanet").folder.model, tmp_path / "model")

    for size, expected in [(None, (64, 96)), (160, (160, 240))]:
        predictor = detvis.load(model, input_size=size)
        assert predictor.prepare(0, torch.zeros(80, 120, 3).byte()).image.shape[:2] == expected


def test_the_command_line_gives_them_to_evaluate(trained):
    run = trained("retinanet").folder.path
    options = {"threshold": 0.06, "nms_iou": 0.3, "max_detections": 5, "input_size": 96}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]

    printed = get_cli_output("evaluate", run, "--json", "--agnostic-nms", *flags)

    expected = detvis.evaluate(run, agnostic_nms=True, **options).metrics
    assert json.loads(printed).items() >= expected.items()
    assert expected != detvis.evaluate(run).metrics


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("retinanet", {"threshold": 50}, "--threshold is 50"),
        ("retinanet", {"threshold": float("nan")}, "--threshold is nan"),
        ("retinanet", {"nms_iou": -1}, "--nms-iou is -1"),
        ("retinanet", {"max_detections": 0}, "--max-detections is 0"),
        ("retinanet", {"input_size": 10**6}, "--input-size is 1000000"),
        ("retinanet", {"tiles": False, "tile_size": 64}, "do not go together"),
        ("classifier", {"threshold": 0.5}, "--threshold is not for a classification model"),
    ],
)
def test_a_wrong_option_is_refused(model, options, message, trained):
    with pytest.raises(UserError, match=message):
        detvis.load(trained(model).folder.path, **options)


@pytest.mark.parametrize("has_class_filter", [False, True])
def test_evaluate_scores_only_declared_classes(has_class_filter, trained, boxes, tmp_path):
    run = trained("retinanet").folder.path
    data = shutil.copytree(boxes / "val", tmp_path / "data")
    document = json.loads((boxes / "annotations/instances_val.json").read_text())
    found = detvis.load(run, threshold=0.06).stream(sorted(data.iterdir()))
    counts = Counter(name for detections in found for name in detections.names)
    categories = sorted(document["categories"], key=lambda category: -counts[category["name"]])
    labelled, unlabelled, _ = categories
    boxes = [box for box in document["annotations"] if box["category_id"] == labelled["id"]]

    def get_precision(*declared):
        renamed = [category | {"name": category["name"].upper()} for category in declared]
        labels = document | {"categories": renamed, "annotations": boxes}
        (data / "labels.json").write_text(json.dumps(labels))
        keys = {"data.classes": [c["name"] for c in renamed]} if has_class_filter else {}
        return detvis.evaluate(run, data, overrides=keys, threshold=0.06).metrics["precision"]

    right_count = get_precision(labelled) * counts[labelled["name"]]

    assert right_count == pytest.approx(round(right_count)) and right_count > 0.5
    assert counts[unlabelled["name"]] > 0
    expected = right_count / (counts[labelled["name"]] + counts[unlabelled["name"]])
    assert get_precision(labelled, unlabelled) == pytest.approx(expected)


def test_load_raises_a_stored_threshold_to_the_minimum_score(trained, tmp_path):
    model = shutil.copytree(trained("retinanet").folder.model, tmp_path / "model")
    description = json.loads((model / "model.json").read_text())
    description["inference"]["threshold"] = 0.027
    (model / "model.json").write_text(json.dumps(description))

    assert detvis.load(model, threshold="best").threshold == 0.05
