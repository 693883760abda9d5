"""`evaluate --report`: its counts, what it finds, and the page."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detvis
from benchmarks.records import boxed
from detvis import UserError
from detvis.sources.records import Category, LabelledImages, pack_paths
from detvis.tasks.classification import metrics as classifier_metrics
from detvis.tasks.confusion import Confusion
from detvis.tasks.detection.analysis import Analysis
from detvis.tasks.detection.error_kinds import ERRORS
from detvis.tasks.detection.label_mistakes import label_mistakes
from detvis.tasks.detection.report import sections
from detvis.tasks.translation.metrics import Measured
from detvis.tasks.translation.report import strangers
from tests.box_samples import generated
from tests.exports import noise
from tests.support import get_cli_output

HOSTILE = "</td><script>alert(1)</script>\"'&猫"


class Page(HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.links, self.texts, self.tables = Counter(), [], [], []
        self.in_cell = False
        self.feed(content)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, text):
        self.texts.append(text)
        if self.in_cell:
            self.tables[-1][-1][-1] += text

    def table(self, first_column):
        head, *rows = next(table for table in self.tables if table[0][0] == first_column)
        return {row[0]: dict(zip(head, row, strict=True)) for row in rows}


def pycocotools_counts(document, results, threshold):
    """By category id: right, wrong and missed."""
    truth = COCO()
    truth.dataset = json.loads(json.dumps(document)) | {"info": {}}
    truth.createIndex()
    scoring = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), "bbox")
    scoring.evaluate()
    counts = {id_: np.zeros(3, int) for id_ in truth.cats}
    for image in filter(None, scoring.evalImgs):
        if image["aRng"] == scoring.params.areaRng[0]:
            kept = (np.array(image["dtScores"]) >= threshold) & ~image["dtIgnore"][0].astype(bool)
            right = (kept & (image["dtMatches"][0] > 0)).sum()
            objects = (image["gtIgnore"] == 0).sum()
            counts[image["category_id"]] += [right, kept.sum() - right, objects - right]
    return {id_: own.tolist() for id_, own in counts.items()}


@given(seed=st.integers(0, 10_000), threshold=st.sampled_from([0, 0.3, 0.55]))
def test_counts_are_those_of_pycocotools(seed, threshold):
    document, results = generated(seed)
    ids = [category["id"] for category in document["categories"]]

    def rows(entries, *more):
        return [
            [
                [x, y, x + w, y + h, *map(entry.get, more), ids.index(entry["category_id"])]
                for entry in entries
                for x, y, w, h in [entry["bbox"]]
                if entry["image_id"] == image["id"]
            ]
            for image in document["images"]
        ]

    crowd = [row[4] for own in rows(document["annotations"], "iscrowd") for row in own]
    truth = replace(boxed(rows(document["annotations"]), "abcd"), crowd=np.array(crowd, bool))
    detections = [np.reshape(own, (-1, 6)) for own in rows(results, "score")]

    analysis = Analysis(truth, detections, 100, threshold, min_score=0)

    expected = list(pycocotools_counts(document, results, threshold).values())
    assert np.transpose(analysis.outcomes.by_class(threshold)).tolist() == expected
    matrix, _ = analysis.confusion().counts(5)
    right = matrix.diagonal()
    in_matrix = np.transpose([right, matrix.sum(0) - right, matrix.sum(1) - right])
    assert in_matrix[:4].tolist() == expected
    kinds = analysis.error_counts()
    assert sum(kinds.values()) - kinds["undetected"] == sum(wrong for _, wrong, _ in expected)
    assert kinds["wrong class"] == matrix[:4, :4].sum() - right[:4].sum()
    f1 = [analysis.outcomes.at(score).f1 for score in {entry["score"] for entry in results}]
    assert analysis.outcomes.at(analysis.best_threshold or 0).f1 == max(f1)


def perfect(images=20):
    """Six objects an image, far apart, and a detection of each."""
    own = [[100 * n, 50, 100 * n + 60, 110, n % 3] for n in range(6)]
    truth = np.array([own] * images, dtype=float)
    return truth, list(np.insert(truth, 4, 0.9, axis=2))


def plant(kind, rows):
    """An error in one image's detections. Its score is the highest, so that it has a cost."""
    if kind == "undetected":
        return rows[1:]
    added = np.array([[0, 50, 60, 110, 0.95, "class" in kind]])
    added[0, [1, 3]] += 30 * ("poor box" in kind) + 200 * (kind == "background")
    if kind == "duplicate":
        return np.vstack([rows[1:], added, added * [1, 1, 1, 1, 0.99, 1]])
    return np.vstack([rows[1:] if kind in ("wrong class", "poor box") else rows, added])


@pytest.mark.parametrize("kind", ERRORS)
def test_planted_errors_are_counted_and_cost_the_most(kind, tmp_path):
    truth, detections = perfect()
    for item in (3, 8, 15):
        detections[item] = plant(kind, detections[item])
    records = boxed(truth, "abc", path=noise(tmp_path / "a.png", (640, 480)))

    analysis = Analysis(records, detections, 100, 0.5)

    assert {name: n for name, n in analysis.error_counts().items() if n} == {kind: 3}
    costs = analysis.error_costs()
    assert costs[kind] == pytest.approx(1 - analysis.metrics()["map_50"]) != 0
    assert [item for item, *_ in analysis.worst_images(8)] == [3, 8, 15]
    page = Page("".join(block for section in sections(analysis) for block in section.blocks))
    assert next(iter(page.table("Error"))) == kind
    assert page.table("")["a"]["b"] == ("3" if kind == "wrong class" else "")


def test_report_counts_agree_across_sections_with_every_kind_of_error(tmp_path):
    truth, detections = perfect()
    for item, kind in enumerate([*ERRORS, "second class", "poor box"]):
        detections[item] = plant(kind, detections[item])
    records = boxed(truth, "abc", path=noise(tmp_path / "a.png", (640, 480)))

    report = list(sections(Analysis(records, detections, 100, 0.55)))

    page = Page("".join(block for section in report for block in section.blocks))
    counts = {name: int(row["Count at 0.55"]) for name, row in page.table("Error").items()}
    assert counts["wrong class"] == int(page.table("")["a"]["b"]) == 1
    assert counts["second class"] == 2
    for name, expected in [("Missed", 4), ("Wrong", sum(counts.values()) - counts["undetected"])]:
        assert int(page.table("Threshold")["0.550"][name]) == expected
        assert sum(int(row[name]) for row in page.table("Class").values()) == expected
    assert "4 objects are missed" in "".join(page.texts)
    assert all("0.55" in "".join(section.blocks) for section in report[:-1])


def test_wrong_labels_are_found_each_under_its_kind():
    truth, detections = perfect()
    truth = truth.tolist()
    truth[2][0][4] = 1
    del truth[5][3]
    truth[7][1][:4] = 100, 80, 160, 140
    truth[9].append([300, 300, 360, 360, 2])

    found = label_mistakes(Analysis(boxed(truth, "abc"), detections, 100).matches, 0.5)

    assert {kind: [suspect.image for suspect in own] for kind, own in found.items()} == {
        "wrong class": [2],
        "missing label": [5],
        "misplaced box": [7],
        "nothing there": [9],
    }


def test_a_classifiers_wrong_labels_are_told_from_its_doubts():
    labels = np.arange(40) % 2
    chances = np.where(labels[:, None] == [0, 1], 0.9, 0.1)
    chances[[4, 7]] = [0.03, 0.97], [0.92, 0.08]
    chances[10] = 0.45, 0.55
    truth = LabelledImages(pack_paths("x" * 40), labels, (Category(0, "a"), Category(1, "b")))
    predictions = [
        classifier_metrics.Prediction(row.argmax(), row.max(), -np.log(row[label]))
        for row, label in zip(chances, labels, strict=True)
    ]

    assert classifier_metrics.label_mistakes(truth, predictions) == [4, 7]
    assert classifier_metrics.worst_mistakes(truth, predictions) == [4, 7, 10]


def test_an_image_in_the_wrong_domain_comes_first():
    features = np.random.default_rng(0).normal(size=(2, 30, 16)) + np.array([[[0]], [[2]]])
    features[0, 11], features[1, 4] = features[1, 0], features[0, 0]
    losses = np.full((2, 30), 0.1)
    losses[0, [11, 20]] = losses[1, [4, 20]] = 0.6, 0.7
    measured = [
        [Measured("A", 0, loss, 0, row) for loss, row in zip(*own, strict=True)]
        for own in zip(losses, features, strict=True)
    ]

    assert [strangers(measured, domain)[0] for domain in (0, 1)] == [11, 4]
    without_features = [[image._replace(real=None) for image in own] for own in measured]
    assert strangers(without_features, 0)[:2].tolist() == [20, 11]


def test_of_many_classes_the_matrix_has_those_with_mistakes():
    true = np.arange(50_000)
    predicted = np.where(true == 40_000, 7, true)

    counts, names = Confusion(true, predicted, list(map(str, true))).counts(2)

    assert (counts.tolist(), names) == ([[1, 0], [1, 0]], ["7", "40000"])


def test_each_task_gets_one_page_that_needs_nothing_else(tiny, trained, tmp_path):
    run = trained(tiny.model).folder.path

    printed = json.loads(get_cli_output("evaluate", run, "--report", tmp_path / "new", "--json"))

    (file,) = (tmp_path / "new").iterdir()
    page = Page(file.read_text())
    assert printed["report"] == str(file)
    assert page.tags["image"] and page.tags["path"] and page.tags["section"] > 4
    assert all(link.startswith(("#", "data:image/jpeg;")) for link in page.links)
    assert not page.tags.keys() & {"script", "link", "img", "iframe"}
    name, row = next(iter(page.table("Metric").items()))
    assert row["Value"] == f"{printed[name]:.3f}"


def test_the_pages_counts_are_those_of_predict_and_pycocotools(trained, boxes, tmp_path):
    run = trained("retinanet").folder.path
    table = detvis.predict(run, boxes / "val", tmp_path / "out", pictures=False).written[0]
    document = json.loads((boxes / "annotations/instances_val.json").read_text())
    for box in document["annotations"]:
        box |= {"iscrowd": 0, "area": box["bbox"][2] * box["bbox"][3]}

    result = detvis.evaluate(run, report=tmp_path)

    rows = Page(result.report.read_text()).table("Class")
    counts = pycocotools_counts(document, json.loads(table.read_text()), detvis.load(run).threshold)
    assert sum(right for right, *_ in counts.values()) > 0
    for category in document["categories"]:
        shown = [int(rows[category["name"]][key]) for key in ("Right", "Wrong", "Missed")]
        assert shown == counts[category["id"]]


def test_names_stay_text(trained, boxes, tmp_path):
    model = shutil.copytree(trained("retinanet").folder.model, tmp_path / "<b>model")
    data = shutil.copytree(boxes / "val", tmp_path / "<img src=x>")
    shutil.copy(boxes / "annotations/instances_val.json", data / "labels.json")
    for file in (model / "model.json", data / "labels.json"):
        file.write_text(file.read_text().replace('"disc"', json.dumps(HOSTILE)))

    page = Page(detvis.evaluate(model, data, report=tmp_path).report.read_text())

    assert HOSTILE in page.table("Class")
    assert any("<img src=x>" in text for text in page.texts)
    assert not page.tags.keys() & {"script", "img"}


def test_a_report_replaces_only_an_unedited_one(trained, tmp_path):
    run = trained("classifier").folder.path
    for _ in range(2):
        file = detvis.evaluate(run, report=tmp_path).report
    file.write_text(edited := file.read_text().replace("Summary", "Mine"))

    with pytest.raises(UserError, match="is not as detvis wrote it"):
        detvis.evaluate(run, report=tmp_path)
    with pytest.raises(UserError, match="Change --report"):
        detvis.evaluate(run, report=file)
    assert file.read_text() == edited


def test_a_model_that_finds_nothing_gets_a_report(trained, tmp_path):
    result = detvis.evaluate(trained("retinanet").folder.path, threshold=1, report=tmp_path)

    rows = Page(result.report.read_text()).table("Class").values()
    assert {row["Right"] for row in rows} == {"0"}
    assert result.metrics["map"] == result.metrics["f1"] == 0
