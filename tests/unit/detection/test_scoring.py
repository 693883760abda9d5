"""COCO's twelve figures."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import batched_nms, box_iou

from benchmarks.records import boxed
from detvis.settings import DetectionData
from detvis.sources.boxes.assembly import as_records
from detvis.sources.boxes.coco import read_coco
from detvis.tasks.detection import metrics
from detvis.tasks.detection.analysis import Analysis
from detvis.tasks.detection.metrics import match, metrics_of
from detvis.tasks.detection.postprocess import class_nms
from tests.box_samples import generated

SCORERS = ["hotcoco", "pycocotools"]


def score(document, results, scorer, folder, most=100):
    """Through our reader, with no images."""
    (folder / "truth.json").write_text(json.dumps(document))
    (stated,) = read_coco(str(folder / "truth.json"), DetectionData(source=".")).values()
    truth = as_records(stated, stated.files)
    labels = {category.id: label for label, category in enumerate(truth.classes)}
    rows = {image["id"]: [] for image in sorted(document["images"], key=lambda entry: entry["id"])}
    for entry in results:
        x, y, w, h = entry["bbox"]
        rows[entry["image_id"]].append(
            [x, y, x + w, y + h, entry["score"], labels[entry["category_id"]]]
        )
    detections = [np.reshape(rows[image["id"]], (-1, 6)) for image in document["images"]]
    return list(metrics_of(match(truth, detections, scorer, most)).values())


def oracle(document, results):
    truth = COCO()
    truth.dataset = json.loads(json.dumps(document)) | {"info": {}}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats.tolist()


@pytest.mark.parametrize("scorer", SCORERS)
def test_the_coco_apis_example_gives_its_published_figures(scorer, shared, tmp_path):
    folder = shared / "data" / "cocoeval_reference"
    document = json.loads((folder / "instances_val2014_100.json").read_text())
    results = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    text = (folder / "val2014_fake_eval_res.txt").read_text().partition("type=bbox")[2]

    figures = score(document, results, scorer, tmp_path)

    assert [f"{value:.3f}" for value in figures] == re.findall(r"\] = (\S+)", text)[:12]


@pytest.mark.parametrize("scorer", SCORERS)
@given(seed=st.integers(0, 10_000))
def test_generated_cases_agree_with_pycocotools(scorer, tmp_path_factory, seed):
    document, results = generated(seed)
    expected = oracle(document, results)
    for annotation in document["annotations"]:
        annotation["id"] = 0  # pycocotools itself would score these lower.

    figures = score(document, results, scorer, tmp_path_factory.getbasetemp())

    assert figures == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("scorer", SCORERS)
def test_no_detections_score_0(scorer, tmp_path):
    document, _ = generated(0)

    assert score(document, [], scorer, tmp_path)[:3] == [0, 0, 0]


@pytest.mark.parametrize("scorer", SCORERS)
def test_the_cap_on_detections_is_a_setting(scorer, tmp_path):
    boxes = [[10 * (n % 20), 10 * (n // 20), 8, 8] for n in range(200)]
    rows = [{"image_id": 1, "category_id": 1, "bbox": box, "score": 0.9} for box in boxes]
    document = {"images": [{"id": 1, "file_name": ""}], "annotations": rows}

    assert score(document, rows, scorer, tmp_path)[0] == pytest.approx(0.5, abs=0.01)
    assert score(document, rows, scorer, tmp_path, most=200)[0] == pytest.approx(1)


def generate_crowded_images(seed, box_counts, side):
    """Overlapping boxes of two classes, some of them crowds, and detections with tied scores."""
    rng, truth, detections = np.random.default_rng(seed), [], []
    for count in box_counts:
        corners, labels = rng.integers(side, size=(count, 2)), rng.integers(2, size=count)
        rows = np.c_[corners, corners + rng.integers(20, 45, (count, 2)), labels]
        truth.append(rows)
        rows = np.insert(rows.repeat(3, 0) * 1.0, 4, rng.integers(1, 20, 3 * count) / 20, axis=1)
        rows[:, :4] += rng.integers(-7, 8, (len(rows), 4))
        detections.append(rows)
    records = boxed(truth, "ab")
    return replace(records, crowd=rng.random(len(records.boxes)) < 0.05), detections


@pytest.mark.parametrize("limit", [100, 2000])
@pytest.mark.parametrize("seed", range(3))
def test_match_equals_unsplit_scoring_on_crowded_images(seed, limit, monkeypatch):
    truth, detections = generate_crowded_images(seed, [400, 0, 30, 150], side=150)

    curves = match(truth, detections, most=limit)

    monkeypatch.setattr(metrics, "MAX_UNSPLIT_BOXES", 1000)
    for actual, expected in zip(curves, match(truth, detections, most=limit), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_analysis_gives_the_scorer_linear_work_on_a_crowded_image(monkeypatch):
    truth, detections = generate_crowded_images(0, [2000], side=2000)
    run_scorer, pair_counts = metrics._run_scorer, []

    def count_pairs(records, rows, *arguments):
        pair_counts.append(np.diff(records.offsets) @ list(map(len, rows)))
        return run_scorer(records, rows, *arguments)

    monkeypatch.setattr(metrics, "_run_scorer", count_pairs)
    analysis = Analysis(truth, detections, 6000)

    assert analysis.metrics()["mar_100"] > 0.3 and analysis.error_costs()["duplicate"] > 0
    assert sum(pair_counts) < 50 * len(detections[0])


@pytest.mark.parametrize("min_score", [0.05, 0.4])
def test_best_threshold_is_at_least_min_score_when_the_lowest_score_is_right(min_score):
    rows = np.array([[0, 0, 9, 9, min_score + 0.004, 0]])

    analysis = Analysis(boxed([rows], "a"), [rows], 100, min_score=min_score)

    assert min_score <= analysis.best_threshold <= rows[0, 4]
    assert analysis.outcomes.of_each_class()[0].best_threshold() == analysis.best_threshold


@pytest.mark.parametrize(("count", "classes"), [(300, 80), (3000, 80), (3000, 2)])
def test_suppression_keeps_what_torchvision_keeps(count, classes):
    torch.manual_seed(0)
    boxes = (50 * torch.rand(count, 2, 2, dtype=torch.float64)).cumsum(1).flatten(1)
    scores, labels = 0.1 + torch.rand(count).double(), torch.randint(classes, (count,))
    kept = batched_nms(boxes, scores, labels, 0.5)

    (rows,) = class_nms(boxes[None], scores[None], labels[None], torch.tensor([[100, 100]]), count)

    assert len(kept) < count
    assert rows[: len(kept)].equal(torch.column_stack([boxes, scores, labels])[kept])
    assert not rows[len(kept) :].any()


def test_voting_moves_each_kept_box_to_the_mean_of_its_neighbours():
    torch.manual_seed(0)
    boxes = (50 * torch.rand(2, 900, 2, 2, dtype=torch.float64)).cumsum(2).flatten(2)
    scores, labels = torch.rand(2, 900).double(), torch.randint(2, (2, 900))
    candidates = boxes, scores, labels, torch.tensor([[100, 100]] * 2), 900

    plain, found = class_nms(*candidates), class_nms(*candidates, box_voting=True)

    expected = plain.clone()
    for image, row in (plain[..., 4] > 0).nonzero():
        is_near = box_iou(plain[image, row, None, :4], boxes[image])[0] > 0.6
        voters = is_near & (labels[image] == plain[image, row, 5]) & (scores[image] > 0.05)
        weights = scores[image, voters] ** 3
        expected[image, row, :4] = weights @ boxes[image, voters] / weights.sum()
    assert (found != plain).any(2).sum() > 200
    torch.testing.assert_close(found, expected)
