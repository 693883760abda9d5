"""One picture of a data set, as training will see it."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from PIL import ExifTags, Image

from detvis.errors import UserError
from detvis.images.drawing import captioned, sheet, thumbnail, with_boxes
from detvis.images.unread_formats import start_of
from detvis.sources.records import BoxedImages, Images, LabelledImages
from detvis.training.batches import DetectionBatch, LabelledBatch, UnpairedBatch
from detvis.training.sampling import spread

_MAKER = "detvis check"
_SIDE = 320
_COLUMNS = 6
_IMAGES_PER_SPLIT = 12


def tiles_of_splits(splits: Mapping[str, Images]) -> Iterator[Image.Image]:
    for split, images in splits.items():
        for item in spread(len(images), _IMAGES_PER_SPLIT):
            yield _tile(images, item, split)


def tiles_of_training(trial: Any) -> Iterator[Image.Image]:
    """The first samples, as the network gets them."""
    loader, names = trial.build_training_data_loader(), trial.description.class_names
    for draw in islice(chain.from_iterable(loader.batch_sampler), 2 * _IMAGES_PER_SPLIT):
        batch = loader.collate_fn([loader.dataset[draw]])
        if isinstance(batch, DetectionBatch):
            objects = zip(batch.boxes[0].tolist(), batch.labels[0].tolist(), strict=True)
            rows = [[*box, 1, label] for box, label in objects if any(box)]
            picture, caption = with_boxes(batch.images[0], rows, names, _SIDE), "augmented"
        elif isinstance(batch, LabelledBatch):
            picture, caption = thumbnail(batch.images[0], _SIDE), names[batch.labels[0]]
        elif isinstance(batch, UnpairedBatch):
            pair = torch.cat([batch.images_A[0], batch.images_B[0]], 1).expand(-1, -1, 3)
            picture, caption = thumbnail(pair.contiguous(), _SIDE), "A and B"
        else:
            raise UserError("--augmented cannot draw the samples of a task of your own.")
        yield captioned(picture, [caption, os.path.basename(batch.files[0])])


def contact_sheet(tiles: Sequence[Image.Image], as_png: bool) -> bytes:
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Software] = _MAKER
    sheet(tiles, _COLUMNS).save(file, "PNG" if as_png else "JPEG", exif=exif)
    return file.getvalue()


def is_contact_sheet(file: Path) -> bool:
    return _MAKER.encode() in start_of(str(file))


def _tile(images: Images, item: int, split: str) -> Image.Image:
    if isinstance(images, BoxedImages):
        names = [category.name for category in images.classes]
        picture = with_boxes(images.read(item), images.rows(item), names, _SIDE)
    else:
        picture = thumbnail(images.read(item), _SIDE)
    if isinstance(images, LabelledImages):
        split += f": {images.classes[images.labels[item]].name}"
    return captioned(picture, [split, os.path.basename(images.path(item))])
