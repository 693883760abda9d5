"""The labels as they were read, as COCO JSON with each image's split."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detvis.images.unread_formats import start_of
from detvis.sources.classes import classes_in_use
from detvis.sources.records import BoxedImages, relabel

_INFO = {"info": {"description": "Written by detvis check"}}


def is_dump(path: str | Path) -> bool:
    return start_of(str(path)).startswith(json.dumps(_INFO)[:-1].encode())


def coco_document(splits: Mapping[str, Any], folder: Path) -> bytes:
    """Paths start at `folder`. An image with a class has an annotation with no box."""
    classes = classes_in_use(*splits.values())
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for split, own in splits.items():
        own, first = relabel(own, classes), len(images) + 1
        is_boxed = isinstance(own, BoxedImages)
        sizes = own.sizes if is_boxed else own.facts[["height", "width"]]
        for item, (height, width) in enumerate(sizes.tolist()):
            path = own.path(item)
            name = os.path.relpath(path, folder) if os.path.isabs(path) else path
            size = {"width": width, "height": height}
            images.append({"id": first + item, "file_name": name, **size, "split": split})
        owners = own.box_images().tolist() if is_boxed else range(len(own))
        for row, (item, label) in enumerate(zip(owners, own.labels.tolist(), strict=True)):
            entry = {"id": len(annotations) + 1, "image_id": first + item}
            annotations.append(entry | {"category_id": classes[label].id})
            if is_boxed:
                annotations[-1] |= {"bbox": own.boxes[row].tolist(), "area": float(own.areas[row])}
                annotations[-1]["iscrowd"] = int(own.crowd[row])
    categories = [category._asdict() for category in classes]
    parts = {"images": images, "annotations": annotations, "categories": categories}
    return json.dumps(_INFO | parts).encode()
