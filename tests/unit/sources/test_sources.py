"""Reading COCO JSON and folders of unpaired images, and decoding what is in them."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import data
from detvis import UserError
from detvis.images import read_image
from detvis.settings import Data, DetectionData, RetinaNetHyperparameters
from detvis.sources.detection import load_detection
from detvis.sources.unpaired import load_unpaired

BOX = [30, 5, 20, 10]


def picture(path, orientation=1):
    """60 x 40 when upright, black but for the white BOX."""
    image = Image.new("RGB", (60, 40))
    image.paste("white", (30, 5, 50, 15))
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = image.transpose(Image.Transpose.ROTATE_90) if orientation == 6 else image
    exif[0x010E] = str(path)  # No two files are copies.
    stored.save(path, "PNG", exif=exif)


def write_coco(path, images="images", count=4, edit=lambda document: None, encoding="utf-8"):
    for number in range(count):
        picture(path.parent / images / f"{number}.jpg")
    document = {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": 60, "height": 40} for n in range(count)
        ],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 7, "bbox": list(BOX)} for n in range(count)
        ],
        "categories": [{"id": 0, "name": "unused"}, {"id": 7, "name": "café"}],
    }
    edit(document)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, ensure_ascii=False), encoding=encoding)
    return path


def load(source, validation=None):
    """All files show one picture, so they are declared to be independent samples."""
    sources = {"source": str(source), "validation_source": validation and str(validation)}
    return load_detection(DetectionData(**sources, near_duplicates="keep"))


def training_samples(records, **keys):
    hparams = RetinaNetHyperparameters(global_batch_size=1, **{"min_size": 80} | keys)
    dataset = data.DetectionTraining(records, hparams)
    sampler = iter(data.TrainingSampler(dataset.buckets, 1, 1, seed=0))
    return [dataset[next(sampler)[0]] for _ in range(12)]


def assert_boxes_land_on_white(samples):
    for sample in samples:
        rows, columns = torch.where(sample.image[..., 0] > 127)
        white = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        torch.testing.assert_close(sample.boxes, white[None].float(), atol=1.01, rtol=0)


def test_boxes_follow_their_objects_through_scaling_and_flipping(tmp_path):
    samples = training_samples(load(write_coco(tmp_path / "a.json")).train, min_scale=0.5)

    assert_boxes_land_on_white(samples)
    assert len({sample.image.shape for sample in samples}) > 3
    assert len({bool(sample.boxes[0, 0] < sample.image.shape[1] / 3) for sample in samples}) == 2


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_boxes_land_on_photos_that_exif_turns(drawn_upright, tmp_path):
    def as_stored(document):
        document["images"][0] |= {"width": 40, "height": 60}
        document["annotations"][0]["bbox"] = [5, 10, 10, 20]

    edit = {} if drawn_upright else {"edit": as_stored}
    path = write_coco(tmp_path / "first/a.json", count=1, **edit)
    picture(path.parent / "images/0.jpg", orientation=6)

    assert_boxes_land_on_white(
        training_samples(load(path, write_coco(tmp_path / "other/a.json")).train)
    )


def test_crowd_and_empty_boxes_are_scored_but_not_trained_on(tmp_path):
    def edit(document):
        key = document["annotations"][0]
        odd = [
            {"iscrowd": 1},
            {"bbox": [5, 5, 0, 9]},
            {"bbox": [70, 5, 9, 9]},
            {"bbox": [9, 9, -4, 0]},
        ]
        document["annotations"] += [key | keys for keys in odd]

    path = write_coco(tmp_path / "first/a.json", count=1, edit=edit)
    splits = load(path, write_coco(tmp_path / "other/a.json", count=1, edit=edit))

    assert_boxes_land_on_white(training_samples(splits.train))
    assert splits.validation.crowd.tolist() == [False, True, False, False, False]
    assert "5 boxes (1 crowd and 3 empty ones left out)" in splits.summary()


def test_classes_come_from_the_data_and_agree_by_name(tmp_path):
    def other_ids(document):
        document["categories"] = [{"id": 7, "name": "bus"}, {"id": 1, "name": "café"}]
        document["annotations"][1]["category_id"] = 1

    splits = load(
        write_coco(tmp_path / "first/a.json"), write_coco(tmp_path / "other/b.json", edit=other_ids)
    )

    assert [category.name for category in splits.classes] == ["bus", "café"]
    assert splits.train.labels.tolist() == [1, 1, 1, 1]
    assert splits.validation.labels.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    def windows(document):
        for image in document["images"]:
            image["file_name"] = "C:\\Users\\me\\images\\" + image["file_name"]
            del image["width"], image["height"]

    clean = load(write_coco(tmp_path / "a.json"))
    saved = load(write_coco(tmp_path / "b.json", edit=windows, encoding=encoding))

    assert saved.digest() == clean.digest()


@pytest.mark.parametrize(
    "layout",
    [
        ("annotations/instances_{}2017.json", "../{}2017"),
        ("{}/_annotations.coco.json", "."),
        ("Annotations/{}.JSON", "../images/{}"),
    ],
)
def test_a_folders_own_splits_are_found_though_they_reuse_names(layout, tmp_path):
    for split, count in (("train", 2), ("valid", 3), ("test", 4)):
        write_coco(tmp_path / layout[0].format(split), layout[1].format(split), count)

    splits = load(tmp_path)

    assert (len(splits.train), len(splits.validation)) == (2, 3)
    assert "train" in splits.train.path(0).removeprefix(str(tmp_path))
    assert "valid" in splits.validation.path(0).removeprefix(str(tmp_path))


def test_the_hold_out_is_never_empty_and_stays_when_images_are_added(tmp_path):
    few, some, more = (load(write_coco(tmp_path / f"{n}/a.json", count=n)) for n in (2, 800, 1000))

    assert (len(few.train), len(few.validation)) == (1, 1)
    assert set(some.validation.names()) < set(more.validation.names())
    assert set(some.train.names()) < set(more.train.names())
    assert len(more.train) + len(more.validation) == 1000
    assert len(more.validation.boxes) == len(more.validation) < 130


def every(section, **keys):
    return lambda document: [entry.update(keys) for entry in document[section]]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda document: document.pop("images"), "missing required field `images`"),
        (lambda document: document["annotations"].clear(), "no boxes to train on"),
        (lambda document: document["images"][2].update(file_name="x.jpg"), r"is missing: x\.jpg"),
        (every("images", file_name="x.jpg"), "Cannot find the images"),
        (every("images", id=1), "declares image_id 1 twice"),
        (every("images", width=120, height=80), r"0\.jpg is 60x40, but \S+ says 120x80"),
        (every("annotations", image_id=99), "image_id 99, which it does not declare"),
        (every("annotations", category_id=3), "category_id 3, which it does not declare"),
        (every("annotations", bbox=[1, 2, 3]), "A bbox is four numbers"),
        (every("annotations", bbox=[1, 2, 3, None]), "A bbox is four numbers"),
        (every("annotations", bbox=[0.1, 0.2, 0.3, 0.4]), "are fractions"),
        (every("annotations", bbox=[30, 5, 50, 15]), "look like x1, y1, x2, y2"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(edit, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(write_coco(tmp_path / "data" / "a.json", edit=edit))


def test_two_folders_that_could_hold_the_images_are_refused(tmp_path):
    path = write_coco(tmp_path / "a.json")
    shutil.copytree(tmp_path / "images", tmp_path / "previews")

    with pytest.raises(UserError, match=r"could be any of \S+images/0.jpg, \S+previews/0.jpg"):
        load(path)


@pytest.mark.parametrize(
    ("source", "validation", "summary"),
    [
        ("coco2017_subset", None, "137 training images with 1063 boxes (11 crowd"),
        ("bccd/coco/instances_train.json", "bccd/coco/instances_val.json", "2805 boxes"),
        ("bccd", None, "87 validation images, 3 classes"),
        ("export_roboflow_coco", None, "3 training images with 36 boxes, 2 validation"),
        ("export_labelstudio_coco", None, "2 validation images"),
        ("export_cvat_coco", None, "1 validation images"),
        ("export_labelme2coco", None, "1 validation images"),
    ],
)
def test_real_data_sets_load(source, validation, summary, shared):
    folder = shared / "data"

    assert summary in load(folder / source, validation and folder / validation).summary()


@pytest.mark.parametrize(
    "names",
    [
        ("trainA", "trainB", "testA", "testB"),
        ("train/A", "train/B", "test/A", "test/B"),
        ("Train_A", "Train_B", "val_a", "val_b"),
    ],
)
def test_unpaired_folders_in_each_layout(names, tmp_path):
    for count, name in enumerate(names, 1):
        for number in range(count):
            picture(tmp_path / name / f"photo {number}.JPG")
        for stray in (".DS_Store", "._photo 0.JPG", "LICENSE.txt"):
            (tmp_path / name / stray).write_text("no image")

    splits = load_unpaired(Data(source=str(tmp_path), near_duplicates="keep"))

    assert [len(domain) for domain in splits.train + splits.validation] == [1, 2, 3, 4]


def test_unpaired_folders_with_faults(tmp_path):
    def refused(message):
        with pytest.raises(UserError, match=message):
            load_unpaired(Data(source=str(tmp_path)))

    refused("trainA and trainB")
    picture(tmp_path / "trainA" / "0.png")
    refused("trainA has no counterpart")
    (tmp_path / "trainB").mkdir()
    refused("trainB holds no images")
    (tmp_path / "trainB" / "0.png").write_text("no image")
    refused(r"Cannot read the image \S+trainB/0\.png")
    picture(tmp_path / "trainB" / "0.png")
    refused("too few images to hold some out")


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("P", "png"), ("RGBA", "png"), ("CMYK", "jpg"), ("I;16", "png"), ("I", "tif")],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_grey_stays_that_grey_in_every_mode(mode, suffix, channels, tmp_path):
    image = Image.new("RGB", (8, 6), (102,) * 3).convert(mode) if "I" not in mode else None
    image = image or Image.fromarray(np.full((6, 8), 102 * 257, "i4" if mode == "I" else "u2"))
    image.save(tmp_path / f"a.{suffix}")

    pixels = read_image(str(tmp_path / f"a.{suffix}"), channels)

    assert pixels.shape == (6, 8, channels)
    assert pixels.unique().tolist() == [102]
