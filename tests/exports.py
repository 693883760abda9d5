"""One small labelled set, written as each kind of tool would export it."""

import csv
import json
import random
from dataclasses import dataclass
from functools import partial
from xml.sax.saxutils import escape

from PIL import Image

from detvis.settings import DetectionData
from detvis.sources.detection import load_detection

CLASSES = ["café", "road sign", "R&D, <misc>"]


@dataclass(frozen=True)
class Photo:
    split: str
    name: str
    width: int
    height: int
    boxes: list  # class, x1, y1, x2, y2

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        colour = tuple(random.Random(self.split + self.name).randbytes(3))
        Image.new("RGB", (self.width, self.height), colour).save(folder / self.name, "PNG")

    @property
    def stem(self):
        return self.name.rpartition(".")[0]


def photos(seed=0):
    """The splits reuse names, and some images have no objects."""
    rng, found = random.Random(seed), []
    for split in ("train", "val"):
        for number in range(rng.randint(3, 5)):
            width, height = rng.randint(40, 90), rng.randint(40, 90)
            boxes = []
            for _ in range(rng.randint(0, 3) if number else 2):
                x, y = rng.randrange(2 * width - 20) / 2, rng.randrange(height - 10)
                boxes.append(
                    (rng.choice(CLASSES), x, y, x + rng.randint(2, 9), y + rng.randint(2, 9))
                )
            name = rng.choice(["{}.png", "été {}.JPG", "a.b_{}.jpg"]).format(number)
            found.append(Photo(split, name, width, height, boxes))
    return found


def expected(photos):
    return {(photo.split, photo.name): sorted(photo.boxes) for photo in photos}


def load(source, **keys):
    return load_detection(DetectionData(source=str(source), **keys))


def loaded(source, **keys):
    splits, found = load(source, **keys), {}
    for split, records in (("train", splits.train), ("val", splits.validation)):
        for item, name in enumerate(records.names()):
            rows = records.rows(item)
            boxes = [
                (records.classes[row[5]].name, *(round(x, 3) for x in row[:4])) for row in rows
            ]
            found[split, name.decode()] = sorted(boxes)
    return found


def write_coco(folder, photos, written=lambda photo: photo.name):
    (folder / "annotations").mkdir(parents=True)
    for split in {photo.split for photo in photos}:
        own = [photo for photo in photos if photo.split == split]
        images = [{"id": n, "file_name": written(photo)} for n, photo in enumerate(own)]
        annotations = [
            {
                "image_id": n,
                "category_id": 5 * CLASSES.index(name),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for n, photo in enumerate(own)
            for name, x1, y1, x2, y2 in photo.boxes
        ]
        categories = [{"id": 5 * n, "name": name} for n, name in enumerate(CLASSES)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"{split}.json").write_text(json.dumps(document, indent=1))
    for shot in photos:
        shot.save(folder / "images" / shot.split)


def voc_text(photo):
    def tags(**values):
        return "".join(f"<{tag}>{value}</{tag}>\n" for tag, value in values.items())

    # A part has a box of its own, which is no object.
    part = tags(name="head", bndbox=tags(xmin=0, ymin=0, xmax=1, ymax=1))
    objects = "".join(
        tags(
            object=tags(
                part=part, name=escape(name), bndbox=tags(xmin=x1, ymin=y1, xmax=x2, ymax=y2)
            )
        )
        for name, x1, y1, x2, y2 in photo.boxes
    )
    size = tags(width=photo.width, height=photo.height)
    return tags(annotation=tags(filename="before renaming.jpg", size=size) + objects)


def write_voc(folder, photos):
    for photo in photos:
        photo.save(folder / photo.split)
        (folder / photo.split / f"{photo.stem}.xml").write_text(voc_text(photo))


def yolo_text(photo, polygons=False):
    lines = []
    for name, *corners in photo.boxes:
        x1, y1, x2, y2 = (
            a / b for a, b in zip(corners, [photo.width, photo.height] * 2, strict=True)
        )
        box = (
            [x1, y2, x2, y2, (x1 + x2) / 2, y1]
            if polygons
            else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        )
        lines.append(" ".join(map(str, [CLASSES.index(name), *box])) + "\n")
    return "".join(lines)


def write_yolo(folder, photos, polygons=False):
    for photo in photos:
        photo.save(folder / "images" / photo.split)
        (folder / "labels" / photo.split).mkdir(parents=True, exist_ok=True)
        if photo.boxes:
            (folder / "labels" / photo.split / f"{photo.stem}.txt").write_text(
                yolo_text(photo, polygons)
            )
    if polygons:
        (folder / "classes.txt").write_text("\n".join(CLASSES))
    else:
        places = "path: /content/elsewhere\ntrain: images/train\nval: ../images/val\ntest: gone\n"
        (folder / "data.yaml").write_text(f"{places}names: {json.dumps(CLASSES)}\n")


def write_csv(folder, photos, delimiter=","):
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax", "split"]]
    for photo in photos:
        photo.save(folder / photo.split)
        rows += [
            [photo.name, photo.width, photo.height, *box, photo.split]
            for box in photo.boxes or [[""] * 5]
        ]
    if delimiter == ";":
        rows = [[str(x).replace(".", ",") if type(x) is float else x for x in row] for row in rows]
    with (folder / "boxes.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


WRITERS = {
    "coco": write_coco,
    "voc": write_voc,
    "yolo": write_yolo,
    "yolo polygons": partial(write_yolo, polygons=True),
    "csv": write_csv,
    "csv with decimal commas": partial(write_csv, delimiter=";"),
    "tsv": partial(write_csv, delimiter="\t"),
}


def noise(path, size=(24, 16), **options):
    """A picture that no other path has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = random.Random(str(path).encode(errors="replace")).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, pixels).save(path, **options)
    return path


def row_of_photos(count, split="train", boxes=None, prefix="p"):
    """Of 80 x 60, each with a box."""
    return [
        Photo(split, f"{prefix}{n}.png", 80, 60, boxes or [(CLASSES[n % 2], 40, 5 + n % 9, 70, 30)])
        for n in range(count)
    ]


def counted(survey):
    """How many problems of each severity and kind."""
    return {(group.severity, group.kind): group.count for group in survey.problems.listed()}
