"""Each box format gives the same records however it was saved, or an error with the cause."""

import csv
import json
import re
import shutil
import unicodedata
from dataclasses import replace
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detvis import UserError
from tests import exports
from tests.exports import WRITERS, expected, load, loaded, photos


@pytest.mark.parametrize("format_", WRITERS)
@settings(max_examples=8)
@given(seed=st.integers(0, 10_000))
def test_a_set_survives_each_format_and_the_cache(format_, seed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    WRITERS[format_](folder, photos(seed))

    assert loaded(folder, unlabelled="background") == expected(photos(seed))
    assert loaded(folder, unlabelled="background") == expected(photos(seed))


def other_case(text, suffix):
    keys = {".json": r'"\w+":', ".xml": r"</?\w+>", ".yaml": r"(?m)^\w+:", ".csv": r"\A.*"}
    return re.sub(keys.get(suffix, "$^"), lambda found: found[0].upper(), text)


@pytest.mark.parametrize("format_", WRITERS)
def test_files_as_people_save_them(format_, tmp_path):
    source = tmp_path / "set"
    WRITERS[format_](source, photos())
    for file in list(source.rglob("*.*")):
        if file.suffix in (".json", ".xml", ".yaml", ".csv", ".txt"):
            text = other_case(file.read_text(), file.suffix).replace("\n", "\n\n")
            text = ("Exported boxes\n,,\n" if file.suffix == ".csv" else "") + text
            file.write_text(text, encoding="utf-8-sig", newline="\r\n")
            shutil.copy(file, file.with_name(f"._{file.name}"))
            file.rename(file.with_suffix(file.suffix.upper()))
    shutil.copytree(source, tmp_path / "copy")
    (tmp_path / "copy").rename(source / "__MACOSX")
    for stray, text in {"LICENSE.txt": "MIT", "notes.json": "{}", "stats.csv": "a,b"}.items():
        (source / stray).write_text(text)

    assert loaded(source, unlabelled="background") == expected(photos())


@pytest.mark.parametrize(
    "written",
    [
        lambda photo: f"C:\\Users\\me\\{photo.split}\\{photo.name}",
        lambda photo: f"/data/upload/{len(photo.boxes)}/{photo.name}",
        lambda photo: f"../images/{photo.split}/{photo.name}",
        lambda photo: quote(photo.name),
        lambda photo: unicodedata.normalize("NFD", photo.name).swapcase(),
        lambda photo: f"{photo.stem}.bmp",
    ],
)
def test_image_paths_from_elsewhere_resolve(written, tmp_path):
    exports.write_coco(tmp_path / "set", photos(), written)
    annotations = tmp_path / "set" / "annotations"

    assert loaded(tmp_path / "set") == expected(photos())
    by_file = loaded(annotations / "train.json", validation_source=str(annotations / "val.json"))
    assert by_file == expected(photos())


@pytest.mark.parametrize(
    "written", [lambda photo: photo.name, lambda photo: f"x/{photo.split}/{photo.name}"]
)
def test_a_namesake_never_stands_in_for_a_missing_image(written, tmp_path):
    both = [
        replace(photo, split=split)
        for photo in photos()
        if photo.split == "train"
        for split in ("train", "val")
    ]
    exports.write_coco(tmp_path / "set", both, written)
    (tmp_path / "set" / "images" / "val" / both[0].name).unlink()

    with pytest.raises(UserError, match=r"val\.json lists an image that is missing"):
        load(tmp_path / "set")


def test_bare_names_may_be_spread_over_subfolders(tmp_path):
    exports.write_coco(tmp_path / "set", photos())
    for number, file in enumerate(list((tmp_path / "set/images/train").iterdir())):
        (file.parent / f"day {number}").mkdir()
        file.rename(file.parent / f"day {number}" / file.name)

    assert loaded(tmp_path / "set") == expected(photos())


@pytest.mark.parametrize("name", ["dev", "Eval", "holdout"])
def test_the_sources_own_split_is_used_whatever_it_is_called(name, tmp_path):
    renamed = [
        replace(photo, split=name, name=f"v{photo.name}") if photo.split == "val" else photo
        for photo in photos()
    ]
    for format_ in ("coco", "csv"):
        WRITERS[format_](tmp_path / format_, renamed)
        assert len(load(tmp_path / format_).validation) == sum(
            photo.split == name for photo in renamed
        )


def test_voc_image_sets_and_darknet_lists_give_the_splits(tmp_path):
    unique = [replace(photo, name=f"{photo.split[0]}{photo.name}") for photo in photos()]
    for folder in ("voc/Annotations", "voc/ImageSets/Main", "darknet"):
        (tmp_path / folder).mkdir(parents=True)
    for photo in unique:
        photo.save(tmp_path / "voc" / "JPEGImages")
        photo.save(tmp_path / "darknet" / "obj")
        (tmp_path / f"voc/Annotations/{photo.stem}.xml").write_text(exports.voc_text(photo))
        (tmp_path / f"darknet/obj/{photo.stem}.txt").write_text(exports.yolo_text(photo))
        with (tmp_path / f"voc/ImageSets/Main/{photo.split}.txt").open("a") as file:
            print(photo.stem, file=file)
        with (tmp_path / f"darknet/{photo.split}.txt").open("a") as file:
            print(f"data/obj/{photo.name}", file=file)
    (tmp_path / "voc/ImageSets/Main/cat_train.txt").write_text("t0 -1")
    (tmp_path / "darknet/obj.names").write_text("\n".join(exports.CLASSES))

    for source in ("voc", "voc/Annotations", "darknet"):
        assert loaded(tmp_path / source) == expected(unique)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        (None, lambda x1, y1, x2, y2, _: [x1, y1, x2, y2]),
        (["x", "y", "width", "height"], lambda x1, y1, x2, y2, _: [x1, y1, x2 - x1, y2 - y1]),
        (
            ["X Center", "Y Center", "W", "H"],
            lambda a, b, c, d, _: [(a + c) / 2, (b + d) / 2, c - a, d - b],
        ),
        (
            ["XMin", "XMax", "YMin", "YMax"],
            lambda a, b, c, d, p: [a / p.width, c / p.width, b / p.height, d / p.height],
        ),
        (["bbox"], lambda x1, y1, x2, y2, _: [[x1, y1, x2 - x1, y2 - y1]]),
    ],
)
def test_the_forms_of_a_csv_row(header, cells, tmp_path):
    for split in ("train", "val"):
        rows = [["Image", *header, "Label"]] if header else []
        for photo in (photo for photo in photos() if photo.split == split):
            photo.save(tmp_path / "set" / split)
            rows += [
                [f"{split}/{photo.name}", *cells(*box, photo), name] for name, *box in photo.boxes
            ]
            rows += (
                []
                if photo.boxes
                else [[f"{split}/{photo.name}", *[""] * (len(header or "1234") + 1)]]
            )
        with (tmp_path / "set" / f"{split}_labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)

    assert loaded(tmp_path / "set") == expected(photos())


def test_coco_with_no_categories_and_polygons_alone(tmp_path):
    exports.write_coco(tmp_path, photos())
    for file in (tmp_path / "annotations").iterdir():
        document = json.loads(file.read_text())
        for annotation in document["annotations"]:
            x, y, w, h = annotation.pop("bbox")
            annotation |= {
                "category_id": None,
                "area": float("nan"),
                "segmentation": [[x, y, x + w, y, x, y + h]],
            }
        file.write_text(json.dumps({key: document[key] for key in ("images", "annotations")}))

    one_class = {
        key: sorted(("object", *box[1:]) for box in boxes)
        for key, boxes in expected(photos()).items()
    }
    assert loaded(tmp_path) == one_class


BOMB = '<!DOCTYPE a [<!ENTITY x SYSTEM "notes.txt"><!ENTITY y "&x;&x;">]><annotation>'


@pytest.mark.parametrize(
    ("format_", "pattern", "old", "new", "message"),
    [
        ("voc", "train/*0.xml", "<annotation>", BOMB, "declares XML entities"),
        ("voc", "train/*0.xml", "</annotation>", "", r"0\.xml is not valid VOC XML"),
        ("voc", "train/*0.xml", "<width>", "<width>1", "so its boxes would miss"),
        ("yolo", "labels/train/*0.txt", r"\A\d", "7", r"line 1: class 7 is not in \S+data\.yaml"),
        ("yolo", "labels/train/*0.txt", r"\A(\d) \S+", r"\1 55", "look like pixels"),
        ("yolo", "labels/train/*0.txt", r"\A(\d) \S+", r"\1", "a line is a class, then"),
        ("yolo", "data.yaml", "images/train", "pictures", "names pictures, which does not exist"),
        ("yolo", "data.yaml", r"\Z", "x: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("csv", "boxes.csv", r"(?m)[\d.]+,train$", "n/a,train", "row 2: 'n/a' is not a coordinate"),
        ("csv", "boxes.csv", r"(?m)[\d.]+,train$", '"1,250",train', "thousands or a fraction"),
        ("csv", "boxes.csv", "xmin", "first", "has no header that names an image and a box"),
        ("csv", "boxes.csv", ",train", ",train,1", "row 2 has more cells than the header"),
        ("csv", "boxes.csv", ",train", ",tarin", "in the splits tarin and train"),
        ("csv", "boxes.csv", ",train", ",", "row 2 has no split"),
        ("coco", "annotations/train.json", r"\}\Z", "", "not valid JSON"),
    ],
)
def test_a_fault_is_named(format_, pattern, old, new, message, tmp_path):
    WRITERS[format_](tmp_path / "set", photos())
    keys = {"unlabelled": "background"} if format_ == "yolo" else {}
    load(tmp_path / "set", **keys)  # What is remembered of it must not hide the change.
    (file,) = (tmp_path / "set").glob(pattern)
    file.write_text(re.sub(old, new, file.read_text(), count=1))

    with pytest.raises(UserError, match=message):
        load(tmp_path / "set", **keys)


def test_widths_in_the_place_of_corners_are_refused(tmp_path):
    sized = [
        replace(photo, boxes=[(n, a, b, c - a, d - b) for n, a, b, c, d in photo.boxes * 3])
        for photo in photos()
    ]
    exports.write_csv(tmp_path, sized)

    with pytest.raises(UserError, match="look like x, y, width, height"):
        load(tmp_path)


def test_an_image_with_too_many_boxes_is_refused(tmp_path):
    first, *rest = photos()
    exports.write_yolo(
        tmp_path,
        [replace(first, boxes=[("café", 1, 1, 9, 9 + n / 1e3) for n in range(20_001)]), *rest],
    )

    with pytest.raises(UserError, match="has over 20,000 boxes"):
        load(tmp_path, unlabelled="background")


def test_bccd_as_voc_and_as_coco_has_the_same_boxes(shared):
    voc, coco = (
        loaded(shared / "data" / "bccd", format=name, near_duplicates="keep")
        for name in ("voc", "coco")
    )

    assert voc == coco
    assert sum(map(len, voc.values())) == 2805 + 1138


def test_deeplesion_is_read_through_its_own_window(shared):
    splits = load(shared / "data" / "deeplesion", train_split="test")

    assert splits.window == (32768 - 175, 32768 + 275)
    assert np.allclose(splits.validation.rows(0)[0][:4], [124.542, 241.541, 146.137, 268.405])
    assert len(splits.train.read(0).unique()) > 200
