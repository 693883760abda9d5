"""Generated ground-truth boxes and detections."""

import numpy as np
import torch
from torchvision import tv_tensors


def generated(seed):
    rng = np.random.default_rng(seed)
    images = [{"id": 7 * n, "file_name": "", "width": 400, "height": 400} for n in range(1, 7)]
    annotations, results = [], []
    for number in range(1, rng.integers(2, 40)):
        box = np.append(rng.integers(0, 200, 2), rng.integers(0, 200, 2))
        keys = {"image_id": 7 * int(rng.integers(1, 6)), "category_id": int(rng.choice([0, 3, 90]))}
        extra = {"area": float(box[2] * box[3] * 0.8), "iscrowd": int(rng.random() < 0.15)}
        annotations.append({"id": number, "bbox": box.tolist(), **keys, **extra})
        # Up to 130 for a box, which passes the cap of 100, with scores that tie.
        for _ in range(rng.choice([0, 1, 3, 130], p=[0.2, 0.5, 0.28, 0.02]) + (number == 1)):
            near = np.abs(box + rng.integers(-12, 12, 4)).tolist()
            results.append({"bbox": near, "score": round(rng.random(), 1), **keys})
    categories = [{"id": id_, "name": str(id_)} for id_ in (0, 3, 5, 90)]
    return {"images": images, "annotations": annotations, "categories": categories}, results


def white_box(box_format="XYXY"):
    """A sample whose box is the white part of its image."""
    image = torch.zeros(3, 60, 100, dtype=torch.uint8)
    image[:, 10:30, 20:70] = 255
    corners = {"XYXY": [20, 10, 70, 30], "XYWH": [20, 10, 50, 20]}[box_format]
    boxes = tv_tensors.BoundingBoxes([corners], format=box_format, canvas_size=(60, 100))
    return image, {"boxes": boxes, "labels": torch.tensor([7])}
