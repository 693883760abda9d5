"""All of a source of boxes is used or counted, and what could change the result is refused."""

import json
import random
import re
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import detvis
from detvis import UserError
from detvis.settings import DetectionData
from detvis.sources.detection import survey_detection
from tests import exports
from tests.exports import (
    CLASSES,
    WRITERS,
    counted,
    expected,
    load,
    loaded,
    noise,
    photos,
    row_of_photos,
)

SET = row_of_photos(12) + row_of_photos(4, "val", prefix="v")


def survey(source, **keys):
    return survey_detection(DetectionData(source=str(source), **keys))


def edit(file, old, new):
    file.write_text(re.sub(old, new, file.read_text(), flags=re.MULTILINE))


def edit_boxes(source, change):
    for file in (source / "annotations").iterdir():
        document = json.loads(file.read_text())
        for number, annotation in enumerate(document["annotations"]):
            annotation |= change(number, *annotation["bbox"])
        file.write_text(json.dumps(document))


@pytest.mark.parametrize("format_", WRITERS)
@settings(max_examples=8)
@given(seed=st.integers(0, 10_000), meaning=st.sampled_from(["auto", "background", "skip"]))
def test_used_and_counted_add_up_to_what_is_there(format_, seed, meaning, tmp_path_factory):
    source, rng = tmp_path_factory.mktemp("set"), random.Random(seed)
    own = photos(seed) + row_of_photos(3, "test", prefix="t")
    own = [replace(photo, boxes=photo.boxes + photo.boxes[: rng.randrange(2)]) for photo in own]
    WRITERS[format_](source, own)
    folders = [file.parent for file in source.rglob("*.png")] + [source, source / "more" / "photos"]
    for n in range(rng.randrange(8)):
        noise(rng.choice(folders) / f"stray {n}.png")
    others = [rng.choice(folders) / name for name in ("a.pdf", "b.mp4", "c.dcm")[: seed % 4]]
    for file in others:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()

    found = survey(source, unlabelled=meaning, classes={CLASSES[2]: None} if seed % 2 else None)
    splits = [*found.used.values(), *(read(found.problems) for read in found.unused.values())]
    found.problems.count_left_over(splits)

    def total(*starts):
        return sum(count for (_, kind), count in counted(found).items() if kind.startswith(starts))

    images = [file for file in source.rglob("*") if file.suffix.lower() in (".png", ".jpg")]
    unread = total("image in a format")
    assert sum(map(len, splits)) + total("image") - unread == len(images)
    assert unread == (len(others) == 3)
    # data.yaml names no folder for the test split, so its label files are among the other files.
    unlisted = 3 * (format_ == "yolo")
    assert total("other file") + unread == len(others) + unlisted
    boxes = sum(len(photo.boxes) for photo in own[: len(own) - unlisted])
    assert sum(len(split.boxes) for split in splits) + total("box") == boxes


@pytest.mark.parametrize("format_", WRITERS)
def test_a_dump_holds_what_was_read_and_is_a_source(format_, retinanet, tmp_path):
    WRITERS[format_](source := tmp_path / "set", photos())
    keys = retinanet.overrides({"data.source": source, "data.unlabelled": "background"})
    dump = source / "as read.json"

    assert detvis.check(retinanet.config, keys, sheet=tmp_path / "a.jpg", dump=dump).ok

    assert {image["split"] for image in json.loads(dump.read_text())["images"]} == {
        "train",
        "validation",
    }
    assert loaded(dump) == loaded(source, unlabelled="background") == expected(photos())
    assert ("unused", "other file") in counted(survey(source))  # The labels still come first.


@pytest.mark.parametrize("format_", ["yolo", "voc", "csv"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_load_detection_requires_unlabelled_key_when_one_image_has_no_labels(
    format_, split, tmp_path
):
    WRITERS[format_](source := tmp_path / "set", SET)
    noise(next(source.rglob("p0.png" if split == "train" else "v0.png")).with_name("new.png"))

    def count_images(**keys):
        splits = load(source, **keys)
        return len(splits.train) + len(splits.validation)

    with pytest.raises(UserError, match=r"no labels for 1 of .*new\.png.*data\.unlabelled"):
        load(source)
    assert count_images(unlabelled="background") == 17
    assert count_images(unlabelled="skip") == 16
    assert count_images(reader_version=2) == (16 if format_ == "csv" else 17)


def test_load_detection_rejects_an_image_with_two_coco_entries(tmp_path):
    exports.write_coco(source := tmp_path / "set", SET)
    file = source / "annotations/train.json"
    document = json.loads(file.read_text())
    document["images"].append(document["images"][0] | {"id": 999})
    file.write_text(json.dumps(document))

    with pytest.raises(UserError, match=r"p0\.png more than once.*data\.skip_bad_files"):
        load(source)
    assert len(load(source, skip_bad_files=True).train) == 11
    assert len(load(source, reader_version=2).train) == 13


@pytest.mark.parametrize("second", ["yolo", "coco", "csv"])
def test_a_second_set_in_the_folder_is_not_passed_over(second, tmp_path):
    source = tmp_path / "both"
    exports.write_voc(source / "first", SET)
    WRITERS[second](
        source / "second", row_of_photos(8, prefix="s") + row_of_photos(2, "val", prefix="w")
    )

    with pytest.raises(
        UserError, match=r"is not among the \w+ labels.*`labels` to data\.leave_out"
    ):
        load(source)
    assert len(load(source, leave_out=["labels"]).train) in (8, 12)
    both = survey_detection(DetectionData(source=[str(file) for file in source.iterdir()]))
    assert list(map(len, both.checked())) == [20, 6]


def test_an_image_whose_label_file_is_skipped_is_no_background(tmp_path):
    exports.write_voc(source := tmp_path / "set", SET)
    (source / "train/p0.xml").write_text("<annotation><object>")

    found = survey(source, skip_bad_files=True)

    assert len(found.used["train"]) == 11
    assert counted(found) == {
        ("skipped", "bad annotation"): 1,
        ("unused", "image with bad labels"): 1,
    }


def test_a_labelled_folder_that_data_yaml_forgot_is_not_passed_over(tmp_path):
    exports.write_yolo(source := tmp_path / "set", SET + row_of_photos(3, "train2", prefix="q"))

    with pytest.raises(UserError, match=r"train2/q0\.png has labels, and is in no split"):
        load(source)
    assert (
        len(load(source / "data.yaml").train) == len(load(source, leave_out="labels").train) == 12
    )


def test_an_image_labelled_in_another_format_is_no_background(tmp_path):
    exports.write_yolo(source := tmp_path / "set", SET)
    (source / "labels/train/p0.txt").unlink()
    (source / "images/train/p0.json").write_text('{"version": "5", "shapes": []}')

    with pytest.raises(UserError, match=r"p0\.json is LabelMe JSON.*labelme2coco"):
        load(source)
    assert len(load(source, leave_out="labels").train) == 11


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("{}.json", '{"shapes": [], "imagePath": "a.png"}', "LabelMe"),
        (
            "annotations.xml",
            "<annotations>\n<image name='0.png'/></annotations>",
            "CVAT XML.*COCO 1.0",
        ),
        ("export.json", '[{"annotations": [{"result": [{"from_name": "x"}]}]}]', "Label Studio"),
        ("{}.txt", "Car" + " 0.00" * 14, "KITTI"),
    ],
)
def test_a_format_that_is_not_read_is_named(name, text, message, tmp_path):
    for n in range(3):
        noise(tmp_path / "set" / f"{n}.png")
        (tmp_path / "set" / name.format(n)).write_text(text)
    (tmp_path / "set" / "classes.txt").write_text("Car")

    with pytest.raises(UserError, match=message):
        load(tmp_path / "set")


@pytest.mark.parametrize(
    ("old", "new", "message", "keys"),
    [
        (",class,", ",Species,", None, {}),
        (",split", ",partition", None, {}),
        (",class,", ",kind,", "column kind.*data.label_column", {"label_column": "Kind"}),
        ("width,", "angle,", "column angle.*may turn the boxes", {"leave_out": "columns"}),
        (",split", ",usage", "column usage.*data.split_column", {"split_column": "usage"}),
        (
            "filename(.*)xmin,ymin,xmax,ymax",
            r"photo\1a,b,c,d",
            "data.box_columns",
            {"image_column": "photo", "box_columns": list("abcd"), "box_format": "xyxy"},
        ),
    ],
)
def test_a_column_is_used_or_refused_by_name(old, new, message, keys, tmp_path):
    exports.write_csv(source := tmp_path / "set", SET)
    edit(source / "boxes.csv", old, new)

    if message:
        with pytest.raises(UserError, match=message):
            load(source)
    assert loaded(source, **keys) == expected(SET)


@pytest.mark.parametrize(
    ("box", "auto", "as_xywh"),
    [([5, 6, 40, 30], None, [5, 6, 45, 36]), ([50, 6, 70, 30], [50, 6, 70, 30], [50, 6, 120, 36])],
)
def test_four_numbers_in_a_cell_are_read_only_where_one_reading_fits(box, auto, as_xywh, tmp_path):
    rows = [f'{noise(tmp_path / f"set/{n}.png", (80, 60)).name},"{box}"' for n in range(30)]
    (tmp_path / "set/boxes.csv").write_text("\n".join(["image,bbox", *rows]))

    if auto:
        assert load(tmp_path / "set").train.rows(0)[0][:4] == auto
    else:
        with pytest.raises(UserError, match=r"fit both.*data\.box_format"):
            load(tmp_path / "set")
    assert load(tmp_path / "set", box_format="xywh").train.rows(0)[0][:4] == as_xywh


def test_another_convention_is_refused_and_then_read_by_its_key(tmp_path):
    exports.write_coco(coco := tmp_path / "coco", SET)
    edit_boxes(coco, lambda _, x, y, w, h: {"bbox": [x, y, x + w, y + h]})
    wide = [replace(photo, boxes=[(CLASSES[0], 4, 6, 72, 54)]) for photo in SET]
    exports.write_yolo(yolo := tmp_path / "yolo", wide)
    for file in yolo.rglob("*.txt"):
        file.write_text("0 0.05 0.1 0.85 0.8")

    for source, name, truth in ((coco, "xyxy", SET), (yolo, "xywh", wide)):
        with pytest.raises(UserError, match=rf"look like .*\({name}\)"):
            load(source)
        assert loaded(source, box_format=name) == expected(truth)


def test_boxes_that_are_reversed_or_turned_or_marked_by_cvat_are_objects(tmp_path):
    def change(number, x, y, w, h):
        turned = [x + (w - h) / 2, y + (h - w) / 2, h, w]
        return [
            {"bbox": [x + w, y + h, -w, -h]},
            {"bbox": turned, "attributes": {"rotation": 270}},
            {"iscrowd": 1, "attributes": {"occluded": False}},
            {"attributes": []},
        ][number % 4]

    exports.write_coco(source := tmp_path / "set", SET)
    edit_boxes(source, change)

    assert loaded(source) == expected(SET)
    assert not load(source).train.crowd.any()


def test_many_crowds_need_a_key_and_difficult_objects_are_not_scored(tmp_path):
    exports.write_coco(coco := tmp_path / "coco", SET)
    edit_boxes(coco, lambda number, *_: {"iscrowd": number % 2})
    exports.write_voc(voc := tmp_path / "voc", SET)
    for file in voc.rglob("*[02468].xml"):
        edit(file, "</object>", "<difficult>1</difficult></object>")

    with pytest.raises(UserError, match=r"6 of the 12 boxes.*data\.crowd"):
        load(coco)
    assert [load(coco, crowd=meaning).train.crowd.sum() for meaning in ("objects", "ignore")] == [
        0,
        6,
    ]
    assert load(voc).validation.crowd.tolist() == [True, False, True, False]


@pytest.mark.parametrize("points", [" 0.6 0.3 0.7 0.4 0 0", " 0.6 0.3 2 0.7 0.4 1"])
def test_keypoints_after_a_box_are_no_polygon(points, tmp_path):
    exports.write_yolo(source := tmp_path / "set", SET)
    for file in source.rglob("*.txt"):
        edit(file, r"(\d)$", rf"\g<1>{points}")

    assert loaded(source) == expected(SET)
    assert counted(survey(source)) == {("unused", "keypoints"): 16}


def test_yolo_files_with_misleading_names(tmp_path):
    names = ["train", "test1", "notes", "LICENSE plate", "val-2", "readme"]
    flat = [replace(photo, name=f"{name}.png") for photo, name in zip(SET, names, strict=False)]
    for photo in flat:
        photo.save(source := tmp_path / "set")
        (source / f"{photo.stem}.txt").write_text(exports.yolo_text(photo))
    (source / "data.yaml").write_text("names: [007, 1.10, 1.1]")
    (source / "camera.yml").write_text("%YAML:1.0\nmatrix: !!opencv-matrix\n  rows: 3")

    splits = load(source)

    assert len(splits.train.boxes) + len(splits.validation.boxes) == 6
    assert [category.name for category in splits.classes] == ["007", "1.10"]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("data.yaml", "images/val", "images/vall", "names ../images/vall, which does not exist"),
        ("data.yaml", "^val:.*\ntest: gone", "", "has no `val`"),
        ("labels/train/classes.txt", r"\A", "road sign\ncafé", "Several files could be meant"),
        ("data.yaml", "^names.*", "names: " + "[" * 999, "nested over 32 levels"),
    ],
)
def test_a_description_that_leaves_doubt_is_refused(file, old, new, message, tmp_path):
    exports.write_yolo(source := tmp_path / "set", SET)
    (source / file).touch()
    edit(source / file, old, new)

    with pytest.raises(UserError, match=message):
        load(source)


def test_a_description_with_old_mac_line_ends_is_found(tmp_path):
    exports.write_yolo(source := tmp_path / "set", SET)
    (source / "cars.yaml").write_text((source / "data.yaml").read_text(), newline="\r")
    (source / "data.yaml").unlink()

    assert loaded(source) == expected(SET)


def test_a_missing_image_is_blamed_on_the_list_that_names_it(tmp_path):
    exports.write_yolo(source := tmp_path / "set", SET, polygons=True)
    (source / "train.txt").write_text("images/train/p0.png\nimages/train/gone.png")

    with pytest.raises(UserError, match=r"train\.txt lists an image that is missing"):
        load(source)


def test_classes_are_kept_renamed_and_merged(tmp_path):
    every = [(name, 9 * n, 5, 9 * n + 8, 30) for n, name in enumerate(CLASSES)]
    exports.write_coco(source := tmp_path / "set", row_of_photos(20, boxes=every))

    def names(classes):
        train = load(source, classes=classes).train
        return [train.classes[row[5]].name for row in train.rows(0)]

    assert names([CLASSES[1]]) == [CLASSES[1]]
    assert names({CLASSES[0]: 7, CLASSES[1]: 7}) == ["7", "7", CLASSES[2]]
    assert names({CLASSES[0]: CLASSES[1], CLASSES[1]: None}) == CLASSES[1:]
    with pytest.raises(UserError, match=r"data\.classes names cafe, but the data has"):
        names(["cafe", CLASSES[1]])


def test_a_folder_named_train_among_other_things_is_no_split(tmp_path):
    for name in ("bus", "train", "tram"):
        exports.write_voc(tmp_path / "set", row_of_photos(4, name, [(name, 5, 5, 30, 30)]))

    splits = load(tmp_path / "set")
    assert (len(splits.train), len(set(splits.validation.labels))) == (9, 3)
    shutil.rmtree(tmp_path / "set/tram")
    with pytest.raises(UserError, match=r"data\.train_split"):
        load(tmp_path / "set")


def test_anchors_that_auto_chose_are_not_warned_of(retinanet, tmp_path):
    exports.write_coco(tmp_path / "set", row_of_photos(9, boxes=[("café", 1, 1, 3, 3)]))

    def kinds(size):
        keys = retinanet.overrides({"data.source": tmp_path / "set"}, anchor_size=size)
        return [
            problem["kind"]
            for problem in detvis.check(retinanet.config, keys, sheet=tmp_path / "a.jpg").problems
        ]

    assert (kinds(32), kinds("auto")) == (["anchors do not fit"], [])
