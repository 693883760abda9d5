"""A validation figure can be trusted: what is related stays on one side."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detvis import UserError
from detvis.settings import ClassifierData, CycleGANData, Data, DetectionData
from detvis.sources.classification import load_classification
from detvis.sources.detection import load_detection, survey_detection
from detvis.sources.hold_out import hold_out
from detvis.sources.records import FACTS, LabelledImages, categories, pack_paths
from detvis.sources.unpaired import load_unpaired
from tests import exports
from tests.exports import CLASSES, noise, row_of_photos


def classes_of(source, **keys):
    return load_classification(ClassifierData(source=str(source), **keys))


def sides(splits, key):
    return [
        {key(split.path(n)) for n in range(len(split))}
        for split in (splits.train, splits.validation)
    ]


def assert_apart(splits, key, most=0.14):
    train, validation = sides(splits, key)
    assert validation and not train & validation
    assert 0.06 < len(splits.validation) / (len(splits.train) + len(splits.validation)) <= most


@given(st.lists(st.integers(2, 60), min_size=2, max_size=6), st.integers(1, 4), st.randoms())
def test_it_has_a_tenth_and_every_class_and_parts_no_group_or_copy(group_counts, most, rng):
    rows = [
        (
            f"{rng.randrange(3)}.jpg" if most == 2 else f"{rng.random()}.jpg",
            label,
            f"{label}-{group}",
        )
        for label, count in enumerate(group_counts)
        for group in range(count)
        for _ in range(rng.randint(1, most))
    ]
    names, labels, groups = map(list, zip(*rows, strict=True))
    facts = np.zeros(len(rows), FACTS)
    facts["fingerprint"] = [hash((index, rng.randrange(2))) for index in map(groups.index, groups)]
    images = LabelledImages(
        pack_paths(names),
        np.array(labels),
        categories(map(str, labels)),
        facts=facts,
        groups=pack_paths(groups),
    )

    held = hold_out(
        images, np.ones(len(rows), bool), Data(source="set", group_by="id"), 1, "set"
    ).held

    assert not set(images.groups[held]) & set(images.groups[~held])
    assert set(images.labels[~held]) == set(labels)
    if len(rows) >= 2 * most * len(group_counts):
        assert set(images.labels[held]) == set(labels)
    assert 0.08 * len(rows) - most <= held.sum() <= max(0.13 * len(rows), most * len(group_counts))


def test_copies_stay_together_whatever_their_names(tmp_path):
    for n in range(40):
        first = noise(tmp_path / "set" / "ab"[n % 2] / f"{n}.png")
        shutil.copy(first, first.with_name(f"Copy of {99 - n}.png"))

    assert_apart(classes_of(tmp_path / "set"), lambda path: Path(path).read_bytes())


@pytest.mark.parametrize(
    "layout", ["{c}/patient{p}/{n}.png", "{c}/id {p}/study{n}/images/left.png"]
)
def test_a_patients_folder_stays_together(layout, tmp_path):
    for patient in range(20):
        for n in range(3):
            noise(tmp_path / "set" / layout.format(c="ab"[patient % 2], p=patient, n=n))

    splits = classes_of(tmp_path / "set")

    assert_apart(splits, lambda path: path.split("/set/")[1].split("/")[1])
    assert set(splits.validation.labels) == {0, 1}


def test_too_few_folders_are_refused_until_a_key_says_what_they_are(tmp_path):
    for n in range(40):
        noise(tmp_path / "set" / "ab"[n % 2] / f"video{n % 4}" / f"{n}.png")

    with pytest.raises(UserError, match=r"too few folders such as video0.*data\.group_by"):
        classes_of(tmp_path / "set")
    assert len(classes_of(tmp_path / "set", group_by=".*/").validation) == 20
    assert_apart(classes_of(tmp_path / "set", group_by=".*"), str)


def test_roboflows_twins_and_a_videos_frames_stay_together(tmp_path):
    photos = row_of_photos(90)
    twins = [replace(photo, name=f"{n // 3}_jpg.rf.{n}f.png") for n, photo in enumerate(photos)]
    exports.write_voc(tmp_path / "twins", twins)
    frames = [replace(photo, split=f"clip_{n // 9}") for n, photo in enumerate(photos)]
    exports.write_voc(tmp_path / "frames", frames)

    assert_apart(exports.load(tmp_path / "twins"), lambda path: path.split(".rf.")[0])
    assert_apart(exports.load(tmp_path / "frames"), lambda path: path.split("/")[-2])


def test_a_pattern_or_a_column_names_the_groups(tmp_path):
    photos = [
        replace(photo, name=f"s{n % 10}_{n}.png") for n, photo in enumerate(row_of_photos(60))
    ]
    exports.write_coco(tmp_path / "coco", photos)
    document = json.loads((file := tmp_path / "coco/annotations/train.json").read_text())
    for image in document["images"]:
        image["Video_ID"] = image["file_name"][1]
    file.write_text(json.dumps(document))
    rows = [[photo.name, photo.name[:2], *photo.boxes[0]] for photo in photos]
    for name, width in (("boxes", 7), ("classes", 3)):
        with (tmp_path / f"coco/{name}.csv").open("w") as table:
            header = ["file", "Site", "label", "xmin", "ymin", "xmax", "ymax"]
            csv.writer(table).writerows(row[:width] for row in [header, *rows])

    for splits in (
        exports.load(file, group_by=r"(s\d)_"),
        exports.load(file, group_by="video_id"),
        exports.load(tmp_path / "coco/boxes.csv", group_by="site"),
        classes_of(tmp_path / "coco/classes.csv", group_by="site"),
    ):
        assert_apart(splits, lambda path: path.split("/")[-1][:2], most=0.2)
    with pytest.raises(UserError, match="no column, and as a pattern it is not found"):
        exports.load(file, group_by="patient")


def test_it_has_a_box_and_a_given_split_with_none_is_refused(tmp_path):
    photos = [
        replace(photo, boxes=photo.boxes[: n < 2]) for n, photo in enumerate(row_of_photos(40))
    ]
    exports.write_coco(tmp_path / "a", photos)
    exports.write_coco(
        tmp_path / "b", photos + [replace(photo, split="val") for photo in photos[5:9]]
    )

    splits = exports.load(tmp_path / "a")
    assert (len(splits.train.boxes), len(splits.validation.boxes)) == (1, 1)
    with pytest.raises(UserError, match=r"No validation image.*has a box"):
        exports.load(tmp_path / "b")


def test_several_sources_share_classes_and_no_copy_crosses_between_them(tmp_path):
    given = row_of_photos(20) + row_of_photos(4, "val")
    exports.write_yolo(tmp_path / "a", given)
    exports.write_voc(tmp_path / "b", row_of_photos(20, boxes=[(CLASSES[2], 1, 2, 30, 40)]))
    exports.write_voc(tmp_path / "c", row_of_photos(20, prefix="other"))

    def survey(*names):
        return survey_detection(DetectionData(source=[str(tmp_path / name) for name in names]))

    train, validation = survey("a", "c").checked()
    assert (len(train), len(validation)) == (38, 6)
    assert [category.name for category in train.classes] == CLASSES[:2]
    assert train.rows(25)[0][:4] in [list(entry.boxes[0][1:]) for entry in given]
    with pytest.raises(UserError, match="too few images"):  # Those of b are copies of a's.
        survey("a", "b").checked()
    classes = survey("b", "c").checked()[0].classes
    assert len({category.id for category in classes}) == len(classes) == 3


def test_no_split_that_we_choose_or_merge_brings_training_images_into_validation(tmp_path):
    exports.write_yolo(first := tmp_path / "a", row_of_photos(20) + row_of_photos(4, "val"))
    shutil.copytree(first, second := tmp_path / "b")
    (second / "data.yaml").write_text(f"train: images/val\nval: images/val\nnames: {CLASSES}")

    alone = exports.load(second / "data.yaml")
    assert (len(alone.train), len(alone.validation)) == (3, 1)
    both = survey_detection(
        DetectionData(
            source=[
                str(first),
                str(second / "data.yaml"),
            ]
        )
    )
    assert list(map(len, both.checked())) == [20, 4]


def test_kid_never_validates_on_a_training_image(cyclegan):
    splits = load_unpaired(CycleGANData(source=str(cyclegan.source))).with_pairs()

    assert [len(domain) for domain in splits.train + splits.validation] == [9, 9, 2, 2]
    assert not set(splits.train[0].paths) & set(splits.validation[0].paths)


def test_the_earlier_hold_out_is_still_there_for_its_runs(shared):
    """The digests are those that the release of format 2 gives."""
    data = shared / "data"
    flowers = classes_of(data / "flowers_spark_parquet", reader_version=1)
    cars = load_detection(DetectionData(source=str(data / "aerial_cars"), reader_version=1))

    assert (flowers.digest()[:12], cars.digest()[:12]) == ("a58bb95b38f4", "98021f4b051a")
