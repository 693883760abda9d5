"""Resolves `hyperparameters.flip: auto`: no flip if one class is the mirror image of another.

A class's handedness is the mean difference between the features of its samples and those of their
mirror images. It is near zero for most photos, and opposite for `b` and `d`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detvis.images import resize
from detvis.images.transforms import seed_generators, seeded_objects
from detvis.settings import Data, SupervisedHyperparameters
from detvis.sources.leakage import get_identity_arrays
from detvis.sources.memo import compute_cached
from detvis.sources.records import BoxedImages, Classed
from detvis.training.sampling import spread

H = TypeVar("H", bound=SupervisedHyperparameters)

_SAMPLE_SIZE = (48, 48)
_SAMPLE_BUDGET, _MIN_CLASS_SAMPLES, _MAX_CLASS_SAMPLES = 256, 16, 48
_CHANNELS = (3, 32, 64, 128)
# The squared length of a class's mean, over what sampling noise alone would give.
_MIN_SIGNAL_TO_NOISE = 2.5
_MAX_COSINE = -0.5


def resolve_flip(hparams: H, train: Classed, data: Data) -> H:
    if hparams.flip != "auto":
        return hparams
    is_mirrored = len(train.classes) > 1 and (
        _has_left_right_pair([category.name for category in train.classes])
        or _has_mirrored_content(train, data)
    )
    return hparams.model_copy(update={"flip": not is_mirrored})


def _has_left_right_pair(names: Sequence[str]) -> bool:
    patterns = {re.sub("left|right", "*", name.casefold()) for name in names}
    return len(patterns) < len({name.casefold() for name in names})


def _has_mirrored_content(train: Classed, data: Data) -> bool:
    def compute() -> dict[str, Any]:
        images, labels = zip(*_list_samples(train), strict=True)
        return {"result": has_opposite_handedness(torch.stack(images), torch.tensor(labels))}

    if hasattr(train, "dataset"):  # Its content has no digest to cache by.
        return bool(compute()["result"])
    inputs = [*get_identity_arrays([train]), train.labels]
    subject = f"mirrored classes of {train.path(0)}"
    return bool(compute_cached(data.downloaded_path, subject, inputs, compute)["result"])


def _list_samples(train: Classed) -> Iterator[tuple[Tensor, int]]:
    """Yield small images, or a detector's box crops, with their labels."""
    owners = train.box_images() if isinstance(train, BoxedImages) else np.arange(len(train))
    per_class = np.clip(
        _SAMPLE_BUDGET // len(train.classes), _MIN_CLASS_SAMPLES, _MAX_CLASS_SAMPLES
    )
    order = train.labels.argsort(kind="stable")
    labels_by_image = defaultdict(set)
    for rows in np.split(order, np.flatnonzero(np.diff(train.labels[order])) + 1):
        for row in rows[spread(len(rows), int(per_class))]:
            labels_by_image[int(owners[row])].add(int(train.labels[row]))
    generators = seeded_objects()
    for index, labels in sorted(labels_by_image.items()):
        seed_generators(index, generators)
        image, target = train.example(index)
        if isinstance(target, int):
            crops = {target: image}
        else:
            corners = np.hstack([np.floor(target[0][:, :2]), np.ceil(target[0][:, 2:])])
            boxes = zip(corners.astype(int).tolist(), target[1].tolist(), strict=True)
            # One box of a class, as those of one image are correlated.
            crops = {k: image[y1:y2, x1:x2] for (x1, y1, x2, y2), k in boxes if k in labels}
        for label, crop in crops.items():
            yield resize(crop.contiguous(), _SAMPLE_SIZE, "bilinear", antialias=True), label


def has_opposite_handedness(images: Tensor, labels: Tensor) -> bool:
    """`images` is uint8 [N, H, W, 3]."""
    differences = torch.cat(
        [_extract_features(part) - _extract_features(part.flip(2)) for part in images.split(16)]
    )
    differences /= differences.square().mean(0).sqrt() + 1e-6
    directions = []
    for label in labels.unique():
        rows = differences[labels == label]
        mean = rows.mean(0)
        if len(rows) > 2 and len(rows) * mean @ mean > _MIN_SIGNAL_TO_NOISE * rows.var(0).sum():
            directions.append(F.normalize(mean, dim=0))
    return bool(directions) and bool(
        (torch.stack(directions) @ torch.stack(directions).T).min() < _MAX_COSINE
    )


def _extract_features(images: Tensor) -> Tensor:
    """Pooled activations of a fixed random network. Pooling makes them tolerate translation."""
    generator = torch.Generator().manual_seed(0)
    x = images.permute(0, 3, 1, 2).float()
    x = (x - x.mean((2, 3), keepdim=True)) / (x.std((1, 2, 3), keepdim=True) + 1)
    features = []
    for in_channels, out_channels in pairwise(_CHANNELS):
        weight = torch.randn(out_channels, in_channels, 3, 3, generator=generator)
        x = F.max_pool2d(
            F.conv2d(x, weight - weight.mean((2, 3), keepdim=True), padding=1).relu(), 2
        )
        horizontal_moment = (x * torch.linspace(-1, 1, x.shape[3])).mean((2, 3))
        features += [x.mean((2, 3)), x.amax((2, 3)), horizontal_moment]
    return torch.cat(features, 1)
