"""Generated pictures of discs, squares and triangles, for demos and tests with no network."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

# Part of the cached folder's name: raise it when the pictures change.
VERSION = 1
CLASSES = ("disc", "square", "triangle")

_SIZES = ((128, 128), (160, 128), (128, 160))
# An object's side, as a share of its image's short side.
_SIDES = (0.18, 0.45)
_TRANSLATION_SIZE = (72, 72)

Box = tuple[int, int, int, int]


def write_detection(
    folder: Path,
    train: int = 1000,
    validation: int = 100,
    sizes: Sequence[tuple[int, int]] = _SIZES,
    sides: tuple[float, float] = _SIDES,
) -> None:
    """A data set in COCO's layout. Some images have no object."""
    rng = np.random.default_rng(0)
    (folder / "annotations").mkdir(parents=True)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
    for split, count in (("train", train), ("val", validation)):
        (folder / split).mkdir()
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            width, height = sizes[int(rng.integers(len(sizes)))]
            # A split with no box at all could not be scored.
            attempts = max(int(rng.integers(5)), image_id == count and not annotations)
            picture, objects = _scene(rng, (width, height), attempts, True, sides)
            name = f"{split}_{image_id:05}.jpg"
            picture.save(folder / split / name, quality=92)
            images.append({"id": image_id, "file_name": name, "width": width, "height": height})
            for label, (left, top, right, bottom) in objects:
                box = [left, top, right - left, bottom - top]
                keys = {"image_id": image_id, "category_id": label + 1, "bbox": box}
                annotations.append({"id": len(annotations) + 1, **keys})
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))


def write_translation(folder: Path, train: int = 200, validation: int = 20) -> None:
    """Domain A has filled shapes on a dark ground, and B has outlines on a light one."""
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("test", validation)):
        for domain in "AB":
            (folder / (split + domain)).mkdir(parents=True)
            for number in range(count):
                picture, _ = _scene(rng, _TRANSLATION_SIZE, 3, filled=domain == "A")
                picture.save(folder / (split + domain) / f"{domain}_{number:05}.jpg", quality=92)


def write_classification(folder: Path, train: int = 600, validation: int = 90) -> None:
    """One shape a picture, in a folder for each split and class."""
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", validation)):
        for number in range(count):
            name = CLASSES[number % len(CLASSES)]
            picture, _ = _scene(rng, _TRANSLATION_SIZE, 0, filled=True)
            side = int(rng.integers(28, 48))
            left, top = rng.integers(6, _TRANSLATION_SIZE[0] - 5 - side, size=2).tolist()
            colour = tuple(rng.integers(140, 245, size=3).tolist())
            _draw(picture, name, (left, top, left + side, top + side), colour, filled=True)
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            picture.save(folder / split / name / f"{split}_{number:05}.jpg", quality=92)


def _scene(
    rng: np.random.Generator,
    size: tuple[int, int],
    attempts: int,
    filled: bool,
    sides: tuple[float, float] = _SIDES,
) -> tuple[Image.Image, list[tuple[int, Box]]]:
    dark, light = (0, 90), (140, 245)
    ground = rng.integers(*(dark if filled else light), size=3)
    grain = rng.integers(10, size=(size[1], size[0], 1))
    picture = Image.fromarray((ground + grain).astype(np.uint8))
    objects: list[tuple[int, Box]] = []
    for _ in range(attempts):
        side = int(rng.uniform(*sides) * min(size))
        left, top = (int(rng.integers(length - side)) for length in size)
        box = (left, top, left + side, top + side)
        if not any(_overlap(box, other) for _, other in objects):
            label = int(rng.integers(len(CLASSES)))
            colour = tuple(rng.integers(*(light if filled else dark), size=3).tolist())
            _draw(picture, CLASSES[label], box, colour, filled)
            objects.append((label, box))
    return picture, objects


def _draw(
    picture: Image.Image, shape: str, box: Box, colour: tuple[int, ...], filled: bool
) -> None:
    pen = ImageDraw.Draw(picture)
    style: dict[str, Any] = {"fill": colour} if filled else {"outline": colour, "width": 2}
    left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1
    if shape == "disc":
        pen.ellipse((left, top, right, bottom), **style)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), **style)
    else:
        pen.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], **style)


def _overlap(box: Box, other: Box) -> bool:
    return box[0] < other[2] and other[0] < box[2] and box[1] < other[3] and other[1] < box[3]
