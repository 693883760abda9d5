"""Spellings of one class, ids with one name, empty names and multi-label cells."""

import json
from collections import Counter

import pytest

import detvis
from detvis import UserError
from detvis.settings import ClassifierData, DetectionData
from detvis.sources.classification import load_classification
from detvis.sources.detection import load_detection
from tests import exports
from tests.exports import load, noise, row_of_photos


def count_labels(splits):
    return Counter(
        split.classes[label].name
        for split in (splits.train, splits.validation)
        for label in split.labels
    )


def load_classifier_splits(source, **keys):
    return load_classification(ClassifierData(source=str(source), **keys))


def write_boxes(directory, format_, names):
    """Four images for each of `names`, whose ids are their indices."""
    labels = list(range(len(names))) * 4
    files = [noise(directory / f"{directory.name}{n}.png", (80, 60)) for n in range(len(labels))]
    rows = list(zip(files, labels, strict=True))
    if format_ == "coco":
        document = {
            "images": [{"id": file.name, "file_name": file.name} for file in files],
            "annotations": [
                {"image_id": file.name, "category_id": label, "bbox": [40, 5, 30, 25]}
                for file, label in rows
            ],
            "categories": [{"id": id_, "name": name} for id_, name in enumerate(names)],
        }
        (directory / "labels.json").write_text(json.dumps(document))
    elif format_ == "csv":
        lines = [f"{file.name},{names[label]},40,5,70,30" for file, label in rows]
        (directory / "boxes.csv").write_text("\n".join(["file,class,x1,y1,x2,y2", *lines]))
    elif format_ == "voc":
        for file, label in rows:
            (photo,) = row_of_photos(1, boxes=[(names[label], 40, 5, 70, 30)])
            file.with_suffix(".xml").write_text(exports.voc_text(photo))
    else:
        for file, label in rows:
            file.with_suffix(".txt").write_text(f"{label} 0.5 0.5 0.3 0.3")
        is_yaml = format_ == "data.yaml"
        text = json.dumps({"names": names}) if is_yaml else "\n".join(names)
        (directory / format_).write_text(text)
    return directory


def write_directories(directory, names):
    for label, name in enumerate(names):
        for n in range(4):
            noise(directory / name / f"{label}_{n}.png")
    return directory


def write_label_csv(directory, cells):
    rows = [
        f'{noise(directory / f"leaf{n}.png").name},"{cell}"' for n, cell in enumerate(cells * 4)
    ]
    (directory / "labels.csv").write_text("\n".join(["image,label", *rows]))
    return directory


@pytest.mark.parametrize("format_", ["csv", "voc", "data.yaml", "classes.txt", "coco"])
def test_load_detection_merges_spellings_across_sources(format_, tmp_path):
    first = write_boxes(tmp_path / "a", "coco", ["pin\u0303a", "tank 5\u00a0m\u00b3", "Sea Lion"])
    second = write_boxes(tmp_path / "b", format_, ["sea_lion", "tank 5 m\u00b3", "pi\u00f1a"])
    sources = [str(first), str(second)]

    splits = load_detection(DetectionData(source=sources))

    assert count_labels(splits) == {"pi\u00f1a": 8, "tank 5 m\u00b3": 8, "Sea Lion": 8}
    assert len(load_detection(DetectionData(source=sources, reader_version=2)).classes) == 6


def test_load_detection_matches_validation_and_configured_classes_by_key(tmp_path):
    train = write_boxes(tmp_path / "a", "coco", ["Fox", "Owl", "Elk"])
    validation = write_boxes(tmp_path / "b", "voc", ["elk", "fox", "owl"])

    splits = load(train, validation_source=str(validation), classes={"OWL": "fox"})

    assert count_labels(splits) == {"fox": 16, "Elk": 8}


@pytest.mark.parametrize("format_", ["coco", "data.yaml", "classes.txt"])
def test_load_detection_requires_classes_key_when_two_ids_share_a_name(format_, tmp_path):
    source = write_boxes(tmp_path / "set", format_, ["seal", "gull", "seal "])

    with pytest.raises(UserError, match=r"ids 0, 2 .*'seal'.*data\.classes.*'seal#2'"):
        load(source)
    assert count_labels(load(source, classes={"seal#2": "gasket"})) == dict.fromkeys(
        ["seal", "gull", "gasket"], 4
    )
    merged = load(source, classes={"seal#0": "seal", "seal#2": "seal"})
    assert count_labels(merged) == count_labels(load(source, reader_version=2))
    assert count_labels(merged) == {"seal": 8, "gull": 4}
    assert count_labels(load(source, classes=["gull"])) == {"gull": 4}


def test_load_detection_ignores_a_duplicate_name_when_its_id_has_no_box(tmp_path):
    source = write_boxes(tmp_path / "set", "data.yaml", ["seal", "gull"])
    (source / "data.yaml").write_text("names: [seal, gull, seal, Gull]")

    assert load(source).classes == ((0, "seal"), (1, "gull"))


@pytest.mark.parametrize(
    ("format_", "name", "message"),
    [
        ("data.yaml", None, "class 1 in .* is empty"),
        ("data.yaml", " ", "class 1 in .* is empty"),
        ("classes.txt", "", "class 1 in .* is empty"),
        ("coco", "", "id 1 in .* has an empty name"),
        ("voc", "", "has an object with no name"),
    ],
)
def test_load_detection_rejects_an_empty_class_name(format_, name, message, tmp_path):
    source = write_boxes(tmp_path / "set", format_, ["seal", name, "gull", "tern"])

    with pytest.raises(UserError, match=message):
        load(source)


def test_load_classification_requires_classes_key_when_directories_differ_in_case(tmp_path):
    source = write_directories(tmp_path / "set", ["K", "k", "pawn"])

    def count(**keys):
        return count_labels(load_classifier_splits(source, **keys))

    with pytest.raises(UserError, match=r"'K' in .* from 'k'.*data\.classes"):
        count()
    with pytest.raises(UserError, match=r"'K' in .* from 'k'"):
        count(classes=["k", "pawn"])
    assert count(classes={"K": "k"}) == {"k": 8, "pawn": 4}
    assert count(classes={"K": "K", "k": "k"}) == dict.fromkeys(["K", "k", "pawn"], 4)
    assert count(classes=["K", "k"]) == {"K": 4, "k": 4}
    assert len(count(reader_version=2)) == 3


def test_load_classification_merges_directories_whose_names_render_alike(tmp_path):
    source = write_directories(tmp_path / "set", ["pin\u0303a", "pi\u00f1a ", "fig"])

    assert count_labels(load_classifier_splits(source)) == {"pi\u00f1a": 8, "fig": 4}


@pytest.mark.parametrize(
    "cells",
    [
        ["scab", "mould", "mould scab"],
        ["scab", "leaf curl", "scab; leaf curl"],
        ["['scab']", "['mould']", "['scab', 'mould']"],
    ],
)
def test_load_classification_rejects_a_cell_that_lists_other_classes(cells, tmp_path):
    source = write_label_csv(tmp_path / "set", cells)

    with pytest.raises(UserError, match=r"multi-label.*data\.classes"):
        load_classifier_splits(source)
    assert len(load_classifier_splits(source, classes={cells[2]: cells[2]}).classes) == 3
    assert len(load_classifier_splits(source, classes={cells[2]: None}).classes) == 2
    assert len(load_classifier_splits(source, reader_version=2).classes) == 3


def test_load_classification_accepts_a_cell_when_one_word_is_no_class(tmp_path):
    source = write_label_csv(tmp_path / "set", ["scab", "apple scab", "mould"])

    assert len(load_classifier_splits(source).classes) == 3


def test_load_detection_rejects_a_cell_that_lists_other_classes(tmp_path):
    with pytest.raises(UserError, match=r"'seal\|gull'.*multi-label"):
        load(write_boxes(tmp_path / "set", "csv", ["seal", "gull", "seal|gull"]))


def test_load_classification_rejects_unread_images_with_namesakes_in_another_class(tmp_path):
    source = write_directories(tmp_path / "set", ["fig", "pear"])
    (source / "plum").mkdir()
    (source / "fig/0_0.dcm").touch()
    assert len(load_classifier_splits(source).classes) == 2
    (source / "plum/0_1.dcm").touch()

    with pytest.raises(UserError, match=r"plum/0_1\.dcm.*data\.leave_out"):
        load_classifier_splits(source)


def test_evaluate_matches_classifier_classes_by_key(classifier, tmp_path):
    source = write_directories(tmp_path / "set", ["sea lion", "Gull"])
    other = write_directories(tmp_path / "other", ["gull", "Sea_Lion"])
    keys = classifier.overrides({"data.source": source, "hyperparameters.max_batches": 1})
    run = detvis.train(classifier.config, keys, out=tmp_path / "run").folder.path
    (other / "gull/0_0.png").unlink()

    result = detvis.evaluate(run, source=str(other))

    assert {row["name"]: row["images"] for row in result.classes} == {"Gull": 3, "sea lion": 4}
