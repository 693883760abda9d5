"""Which folders are classes, classes from a CSV, and what is left over of both."""

import json
import os
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import detvis
from detvis import UserError
from detvis.settings import ClassifierData, CycleGANData
from detvis.sources.classification import survey_classification
from detvis.sources.unpaired import survey_unpaired
from tests.exports import counted, noise

NAMES = ("cat", "dog")


def write(folder, *layouts, count=12):
    """`{c}` is a class, and `{n}` a number."""
    for layout in layouts:
        for n in range(count):
            noise(folder / layout.format(c=NAMES[n % 2], n=n))
    return folder


def survey(source, **keys):
    sources = list(map(str, source)) if isinstance(source, list) else str(source)
    return survey_classification(ClassifierData(source=sources, **keys))


def read(source, **keys):
    """Each split's size, and the classes of all images by the number in their name."""
    splits = survey(source, **keys).checked()
    labels = {
        (int(re.search(rb"\d+", name)[0]), split.classes[label].name)
        for split in splits
        for name, label in zip(split.names(), split.labels, strict=True)
    }
    return list(map(len, splits)), labels


RIGHT = {(n, NAMES[n % 2]) for n in range(12)}


def write_table(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file


def rows_of(folder):
    files = sorted(folder.rglob("*.png"))
    return [{"path": str(f), "image": f.read_bytes(), "label": f.parent.name} for f in files]


@pytest.mark.parametrize(
    ("layouts", "sizes"),
    [
        (["zip/train/train/{c}/{n}.png", "zip/val/val/{c}/{n}.png", "zip/pred/{n}.png"], [12, 12]),
        (["train/{c}/images/{n}.png", "holdout/{c}/{n}.png", "test/images/{n}.png"], [12, 12]),
        (["{c}/train/{n}.png", "{c}/val/{n}.png"], [12, 12]),
        (["{c}/train/{n}.png", "{c}/test/{n}.png"], [10, 2]),
        (["{c}/images/{n}.png", "{c}/masks/{n}.png"], [10, 2]),
        (["{c}/img/{n}.png", "{c}/labels/{n}.png"], [10, 2]),
        (["images/{c}/{n}.jpg", "lung masks/{c}/{n}.png"], [10, 2]),
        (["{c}/scan ({n}).png", "{c}/scan ({n})_mask.png"], [10, 2]),
    ],
)
def test_layouts_that_leave_no_doubt(layouts, sizes, tmp_path):
    assert read(write(tmp_path / "set", *layouts)) == (sizes, RIGHT)


@pytest.mark.parametrize(
    ("layouts", "message", "keys"),
    [
        (["colour/{c}/{n}.png", "grey/{c}/{n}.png"], "data.class_depth", {"class_depth": 2}),
        (["{c}/day/{n}.png", "{c}/night/{n}.png"], "data.class_depth", {"class_depth": 1}),
        (
            ["train/{c}/{n}.png", "check/{c}/{n}.png"],
            "a split, or a class",
            {"train_split": "train"},
        ),
        (["train/{c}/{n}.png", "val/{n}.png"], "folder for each class", {"leave_out": "images"}),
        (["{c}/{n}.png", "{n}.png"], "is beside the folders", {"leave_out": "images"}),
    ],
)
def test_layouts_that_need_a_key(layouts, message, keys, tmp_path):
    source = write(tmp_path / "set", *layouts)

    with pytest.raises(UserError, match=message):
        read(source)
    assert read(source, **keys)[1] == RIGHT


def test_parts_of_a_download_and_images_with_no_suffix_are_not_passed_over(tmp_path):
    with pytest.raises(UserError, match="look like parts of a download"):
        read(write(tmp_path / "a", "images_part_1/{n}.png", "images_part_2/{n}.png"))
    (write(tmp_path / "b", "{c}/{n}.png") / "cat/0.png").rename(tmp_path / "b/cat/download")
    with pytest.raises(UserError, match="download is an image whose name has no image suffix"):
        read(tmp_path / "b")


def test_classes_may_be_named_train_or_mask_or_in_latin_1(classifier, tmp_path):
    names = ("bus", "train", "car")
    vehicles = write(
        tmp_path / "a", *(f"{name}/{t}/{{n}}.png" for name in names for t in ("day", "night"))
    )
    with pytest.raises(UserError, match=r"train may be a split, or a class like bus, car"):
        read(vehicles)
    assert {name for _, name in read(vehicles, class_depth=1)[1]} == set(names)

    faces = write(
        tmp_path / "b", "mask/{n}.png", "no_mask/{n}.png", os.fsdecode(b"caf\xe9/{n}.png")
    )
    model = classifier.train(tmp_path / "run", {"data.source": faces}, max_batches=1).folder.model
    classes = json.loads((model / "model.json").read_text())["classes"]
    assert [category["name"] for category in classes] == ["caf\\xe9", "mask", "no_mask"]


@pytest.mark.parametrize(
    ("name", "start"), [("{n}.dcm", b""), ("IM{n}", bytes(128) + b"DICM"), ("{n}.HEIC", b"")]
)
def test_images_in_a_format_that_is_not_read_are_named(name, start, tmp_path):
    source = write(tmp_path / "set", "{c}/{n}.png")
    (source / "fox").mkdir()
    for n in range(20, 23):
        (source / "fox" / name.format(n=n)).write_bytes(start)

    with pytest.raises(UserError, match=r"is (DICOM|HEIC), which detvis does not read\. Convert"):
        read(source)
    assert counted(survey(source, leave_out="images")) == {
        ("unused", "image in a format that is not read"): 3
    }


@pytest.mark.parametrize(
    ("header", "row", "keys"),
    [
        ("image_id,label", "{n}.png,{c}", {}),
        ("Labels of 2026\n\nBreed;ID\n", "{c};{n}", {}),
        ("file\tanimal", "train\\{n}.PNG\t{c}", {}),
        ("", "{n}.png,{c}", {}),
        (",id,label", "{back},{n},{c}", {}),
        ("image,cat,dog", "{n},{is_cat}.0,{is_dog}.0", {}),
        ("image,animal,age", "{n},{c},3", {"label_column": "Animal"}),
    ],
)
def test_classes_from_a_csv_as_kaggle_has_them(header, row, keys, tmp_path):
    source = write(tmp_path / "set", "train/{n}.png", "test/{n}.png")
    rows = [
        row.format(n=n, c=NAMES[n % 2], back=11 - n, is_cat=1 - n % 2, is_dog=n % 2)
        for n in range(12)
    ]
    (source / "train.csv").write_text("\r\n".join([header, *rows]), encoding="utf-8-sig")
    (source / "test.csv").write_text("id\n" + "\n".join(map(str, range(12))))
    (source / "sample_submission.csv").write_text("id,label\n0,cat")

    if keys:
        with pytest.raises(UserError, match=r"Set data\.label_column to one of: animal, age"):
            read(source)
    assert read(source, **keys) == read(source / "train.csv", **keys) == ([10, 2], RIGHT)
    found = survey(source, **keys)
    assert all(b"/train/" in path for path in found.used["train"].paths)
    assert counted(found)["unused", "image with no labels"] == 12


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("3.png,cat", "row 14 gives 3.png a second class"),
        ("99.png,cat", "99.png is missing"),
        ("3.png,", "row 14 has no class"),
    ],
)
def test_a_faulty_row_is_named(more, message, tmp_path):
    source = write(tmp_path / "set", "images/{n}.png")
    rows = ["file,class", *(f"{n}.png,{name}" for n, name in sorted(RIGHT)), more]
    (source / "labels.csv").write_text("\n".join(rows))

    with pytest.raises(UserError, match=message):
        read(source)


def test_a_csv_beside_class_folders_is_refused_only_if_it_disagrees(tmp_path):
    source = write(tmp_path / "set", "{c}/{n}.png")

    def with_table(header, cell):
        (source / "meta.csv").write_text(
            "\n".join([header, *(f"{n}.png,{cell(n)}" for n in range(12))])
        )
        return source

    assert read(with_table("file,author", lambda n: n % 9))[1] == RIGHT
    assert read(with_table("file,label", lambda n: n % 2))[1] == RIGHT
    with pytest.raises(UserError, match=r"data\.class_depth.*data\.label_column"):
        read(with_table("file,finding", lambda n: "xyz"[n % 3]))
    assert read(source, label_column="finding")[1] == {(n, "xyz"[n % 3]) for n in range(12)}


def test_a_dump_shows_each_images_class_and_split(classifier, tmp_path):
    keys = classifier.overrides({"data.source": write(tmp_path / "set", "{c}/{n}.png")})
    detvis.check(classifier.config, keys, sheet=tmp_path / "a.jpg", dump=tmp_path / "a.json")

    dump = json.loads((tmp_path / "a.json").read_text())
    names = {category["id"]: category["name"] for category in dump["categories"]}
    for image, entry in zip(dump["images"], dump["annotations"], strict=True):
        assert image["file_name"].startswith(f"set/{names[entry['category_id']]}/")
    assert [image["split"] for image in dump["images"]] == ["train"] * 10 + ["validation"] * 2


def test_a_tables_column_of_splits_is_not_passed_over(tmp_path):
    rows = rows_of(write(tmp_path / "set", "{c}/{n}.png"))
    table = write_table(
        tmp_path / "t.parquet", [r | {"is_valid": n % 3 == 0} for n, r in enumerate(rows)]
    )

    with pytest.raises(UserError, match=r"column is_valid.*data\.split_column"):
        read(table)
    keys = {"split_column": "is_valid", "train_split": False, "validation_split": True}
    assert read(table, **keys) == ([8, 4], RIGHT)


def test_a_table_with_its_old_size_and_time_is_read_again(tmp_path):
    rows = rows_of(write(tmp_path / "set", "{c}/{n}.png"))
    for name in ("fox", "owl"):
        own = [row | {"label": row["label"].replace("cat", name)} for row in rows]
        os.utime(table := write_table(tmp_path / "t.parquet", own), (1e9, 1e9))

        assert {rows for _, rows in read(table)[1]} == {"dog", name}


def test_tables_and_folders_merge_by_class_name(tmp_path):
    parts = [write(tmp_path / name, "{c}/{n}.png") for name in "abc"]
    (parts[2] / "cat").rename(parts[2] / "kitten")
    sources = [
        write_table(tmp_path / f"{n}.parquet", rows_of(part)) for n, part in enumerate(parts[:2])
    ]

    found = survey([sources[0], parts[2], sources[1]], classes={"kitten": "cat"})

    sums = [
        sorted(
            (split.classes[label].name, int(split.read(n).sum()))
            for split in s.checked()
            for n, label in enumerate(split.labels)
        )
        for s in (found, survey(parts, classes={"kitten": "cat"}))
    ]
    assert sums[0] == sums[1]
    assert [name for name, _ in sums[0]] == ["cat"] * 18 + ["dog"] * 18


@pytest.mark.parametrize("kind", ["folders", "csv", "parquet", "unpaired"])
@settings(max_examples=10)
@given(seed=st.integers(0, 10_000))
def test_used_and_counted_add_up_to_what_is_there(kind, seed, tmp_path_factory):
    source, rng = tmp_path_factory.mktemp("set"), random.Random(seed)
    strays = ["{n}.png", "extra/deep/{n}.png", "test/{n}.png", "train/{c}/masks/{n}.png"]
    layouts = ["train/{c}/{n}.png", "train/fox/{n}.png", *rng.sample(strays, rng.randrange(4))]
    layouts += ["trainA/{n}.png", "trainB/{n}.png"] * (kind == "unpaired")
    write(source, *layouts, count=rng.randint(6, 12))
    there, listed = len(list(source.rglob("*.png"))), sorted(source.glob("train/*/*.png"))[1:]
    keys = {"classes": NAMES if seed % 2 else None, "leave_out": "images", "train_split": "train"}
    if kind == "csv":
        rows = [f"{entry.relative_to(source)},{entry.parent.name}" for entry in listed]
        (source / "train.csv").write_text("\n".join(["file,label", *rows]))
        keys["label_column"] = "label"
    elif kind == "parquet":
        rows = [
            {"image": entry.read_bytes(), "label": entry.parent.name, "split": "train"}
            for entry in listed
        ]
        rows[0] |= {"label": None, "split": "test"}
        source, there = write_table(source / "t.parquet", rows), len(rows)

    found = (
        survey_unpaired(CycleGANData(source=str(source)))
        if kind == "unpaired"
        else survey(source, **keys)
    )

    left = sum(
        count for (_, name), count in counted(found).items() if name.startswith(("image", "row"))
    )
    assert sum(map(len, found.checked())) + left == there
