"""Other libraries' transforms: their random numbers, and their forms of images and boxes."""

import gc
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from detvis.errors import UserError
from detvis.images import Boxes, as_pixels


def seeded_objects() -> list[Any]:
    """albumentations keeps generators in each transform, and a Dataset may hide those anywhere."""
    kinds = _albumentations_types()
    objects = gc.get_objects() if kinds else ()
    # There are millions of objects, and few types.
    types = {type_ for type_ in set(map(type, objects)) if issubclass(type_, kinds)}
    return [item for item in objects if type(item) in types and hasattr(item, "py_random")]


def seed_generators(seed: int, objects: Sequence[Any]) -> None:
    """Python's, NumPy's and PyTorch's global generators, and those of `seeded_objects`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    own = (np.random.default_rng(seed), random.Random(seed + 1)) if objects else ()
    for transform in objects:
        transform.set_random_state(*own)


def _albumentations_types() -> Any:
    library = sys.modules.get("albumentations")
    return (library.BaseCompose, library.BasicTransform) if library else ()


def transform_image(transform: Any, image: Tensor) -> Tensor:
    """uint8 [H, W, C] in and out. torchvision's transforms and plain functions get a PIL image."""
    if transform is None:
        return image
    if isinstance(transform, _albumentations_types()):
        return as_uint8(transform(image=image.numpy())["image"], image.shape[2])
    return as_uint8(transform(Image.fromarray(image.squeeze(2).numpy())), image.shape[2])


def transform_with_boxes(transform: Any, image: Tensor, boxes: Boxes) -> tuple[Tensor, Boxes]:
    if transform is None:
        return image, boxes
    if isinstance(transform, _albumentations_types()):
        if "bboxes" not in getattr(transform, "processors", ()):
            raise UserError(
                "For a detector, give albumentations.Compose "
                "bbox_params=BboxParams('pascal_voc', label_fields=['labels'])."
            )
        result = transform(image=image.numpy(), bboxes=boxes[0], labels=boxes[1].tolist())
        picture, target = result["image"], {"boxes": result["bboxes"], "labels": result["labels"]}
    else:
        corners = tv_tensors.BoundingBoxes(boxes[0], format="XYXY", canvas_size=image.shape[:2])
        target = {"boxes": corners, "labels": torch.from_numpy(boxes[1])}
        try:
            picture, target = transform(Image.fromarray(image.numpy()), target)
        except TypeError as error:
            raise UserError(
                f"A detector's transform gets an image and its boxes, and this one failed: {error}."
                " Use torchvision.transforms.v2, which moves the boxes too."
            ) from error
    return (image := as_uint8(picture)), as_boxes(target, image.shape[:2])


def as_uint8(image: Any, channels: int = 3) -> Tensor:
    """[H, W, channels], from a PIL image, an array [H, W, C] or a tensor [C, H, W]."""
    if isinstance(image, Tensor):
        image = image.movedim(0, 2).numpy() if image.dim() == 3 else image.numpy()
    if isinstance(image, np.ndarray):
        if image.dtype.kind == "f":
            if not -0.01 <= image.min() <= image.max() <= 1.01:
                raise UserError(
                    "An image has values outside 0 to 1. Leave Normalize out of your transform: "
                    "the network does that itself."
                )
            image = (255 * image.clip(0, 1)).round().astype(np.uint8)
        image = image[..., 0] if image.shape[2:] == (1,) else image
    try:
        return as_pixels(image, channels, None, use_exif=False)
    except (TypeError, AttributeError, ValueError):
        raise UserError(
            "An image must be a PIL image, an array [H, W, C] or a tensor [C, H, W], with uint8 "
            f"values or floats from 0 to 1. It is {getattr(image, 'shape', type(image).__name__)}."
        ) from None


def as_boxes(target: Any, size: Sequence[int]) -> Boxes:
    """Clipped to an image of this height and width. Those left with no area are dropped."""
    if not (isinstance(target, Mapping) and {"boxes", "labels"} <= target.keys()):
        raise UserError("A detector's target must be a dict with `boxes` and `labels`.")
    if isinstance(boxes := target["boxes"], tv_tensors.BoundingBoxes):
        boxes = convert_bounding_box_format(boxes, new_format=tv_tensors.BoundingBoxFormat.XYXY)
    corners = np.asarray(boxes, np.float64).reshape(-1, 4)
    if not (corners[:, 2:] >= corners[:, :2]).all():
        raise UserError("`boxes` must be x1, y1, x2, y2 in pixels, but one ends before it starts.")
    corners = corners.clip(0, [size[1], size[0]] * 2)
    kept = (corners[:, 2:] > corners[:, :2]).all(1)
    return corners[kept], np.asarray(target["labels"], np.int64)[kept]
