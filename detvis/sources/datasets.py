"""A user's own torch Datasets, as the splits and records that the built-in sources give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset
from tqdm import tqdm

from detvis.errors import UserError, first_few
from detvis.images import Boxes
from detvis.images.transforms import as_boxes, as_uint8, seed_generators, seeded_objects
from detvis.sources.classes import ClassedSplits
from detvis.sources.dataset_classes import match_dataset_classes
from detvis.sources.detection import DetectionSplits
from detvis.sources.records import FACTS, BoxedImages, Category, Images, LabelledImages, pack_paths
from detvis.sources.unpaired import UnpairedSplits


@dataclass(frozen=True)
class DatasetSplits:
    """Nothing is known of their samples, so only a change of length is noticed."""

    train: Any
    validation: Any
    classes: Sequence[Category] = ()
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        _length(self.train), _length(self.validation)

    @property
    def validation_images(self) -> int:
        return len(self.validation)

    def __len__(self) -> int:
        return len(self.train)

    def digest(self) -> str:
        return "/".join(self.content_digests())

    def content_digests(self) -> tuple[str, str]:
        return str(len(self.train)), str(len(self.validation))

    def summary(self) -> str:
        return f"{len(self.train)} training images, {len(self.validation)} validation images"


@dataclass(frozen=True)
class _FromDataset(Images):
    dataset: Any = field(default=None, kw_only=True)
    # From the Dataset's labels to indices into `classes`.
    label_indices: Mapping[int, int] = field(default_factory=dict, kw_only=True)

    def read(self, item: int, channels: int = 3) -> Tensor:
        sample = self.dataset[item]
        return as_uint8(sample[0] if isinstance(sample, tuple | list) else sample, channels)


@dataclass(frozen=True)
class _Labelled(_FromDataset, LabelledImages):
    def example(self, item: int) -> tuple[Tensor, int]:
        image, label = self.dataset[item]
        return as_uint8(image), int(_indices([int(label)], self.label_indices)[0])


@dataclass(frozen=True)
class _Boxed(_FromDataset, BoxedImages):
    def example(self, item: int) -> tuple[Tensor, Boxes]:
        image, target = self.dataset[item]
        corners, labels = as_boxes(target, (image := as_uint8(image)).shape[:2])
        return image, (corners, _indices(labels, self.label_indices))


def labelled_splits(
    train: Any, validation: Any, reader_version: int = 3
) -> ClassedSplits[LabelledImages]:
    """From samples of an image and a class number."""
    labels = []
    for dataset in (train, validation):
        is_known = hasattr(dataset, "targets") and not getattr(dataset, "target_transform", None)
        known = dataset.targets if is_known else [label for _, label in _samples(dataset)]
        labels.append(list(map(int, known)))
    classes, mappings = match_dataset_classes(
        train, validation, labels[0], labels[1], reader_version
    )
    first, second = (
        _Labelled(
            **_fields(dataset, name),
            labels=_indices(own, mapping),
            classes=classes,
            label_indices=mapping,
        )
        for dataset, own, name, mapping in zip(
            (train, validation), labels, _NAMES, mappings, strict=True
        )
    )
    return ClassedSplits(first, second)


def boxed_splits(train: Any, validation: Any, reader_version: int = 3) -> DetectionSplits:
    """From samples of an image and a dict with `boxes` and `labels`, as torchvision has them."""
    splits = []
    for dataset in (train, validation):
        found = []
        for image, target in _samples(dataset):
            found.append((size := as_uint8(image).shape[:2], *as_boxes(target, size)))
        splits.append(tuple(zip(*found, strict=True)))
    train_labels, validation_labels = (np.concatenate(labels) for *_, labels in splits)
    classes, mappings = match_dataset_classes(
        train, validation, train_labels, validation_labels, reader_version, allow_new_labels=True
    )

    def records(
        dataset: Any, name: str, mapping: dict[int, int], sizes: Any, corners: Any, labels: Any
    ) -> BoxedImages:
        boxes = np.concatenate(corners)
        boxes[:, 2:] -= boxes[:, :2]
        return _Boxed(
            **_fields(dataset, name),
            sizes=np.array(sizes),
            upright=np.ones(len(sizes), np.int8),
            offsets=np.cumsum([0, *map(len, labels)]),
            boxes=boxes,
            labels=_indices(np.concatenate(labels), mapping),
            label_indices=mapping,
            crowd=np.zeros(len(boxes), np.bool_),
            areas=boxes[:, 2] * boxes[:, 3],
            classes=classes,
        )

    if not all(sum(map(len, labels)) for *_, labels in splits):
        raise UserError("The training Dataset and the validation Dataset both need boxes.")
    return DetectionSplits(
        records(train, _NAMES[0], mappings[0], *splits[0]),
        records(validation, _NAMES[1], mappings[1], *splits[1]),
    )


def unpaired_splits(train: Any, validation: Any) -> UnpairedSplits:
    """Each is a pair of Datasets, of A and of B. A sample is an image, or starts with one."""
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in (train, validation)):
        raise UserError("A CycleGAN needs four Datasets: (train_A, train_B), (test_A, test_B).")
    if min(map(_length, validation)) < 2:
        raise UserError("Each validation Dataset of a CycleGAN needs two images or more.")
    first, second = (
        (_FromDataset(**_fields(A, f"{name} A")), _FromDataset(**_fields(B, f"{name} B")))
        for (A, B), name in zip((train, validation), _NAMES, strict=True)
    )
    return UnpairedSplits(first, second)


_NAMES = ("training", "validation")


def _length(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(
            f"{type(dataset).__name__} needs __len__ and __getitem__. Slots and resumed runs ask "
            "for samples by number, so an IterableDataset cannot be used."
        )
    if not len(dataset):
        raise UserError(f"{type(dataset).__name__} has no samples. Check data.source.")
    return len(dataset)


def _fields(dataset: Any, name: str) -> dict[str, Any]:
    names = pack_paths(f"{name} sample {item}" for item in range(_length(dataset)))
    return {"paths": names, "facts": np.zeros(len(names), FACTS), "dataset": dataset}


def _samples(dataset: Any) -> Iterator[Any]:
    """Seeded as validation will seed them, so that every slot finds the same."""
    objects = seeded_objects()
    for item in tqdm(range(_length(dataset)), "Reading the Dataset", delay=5, leave=False):
        seed_generators(item, objects)
        if not isinstance(sample := dataset[item], tuple | list) or len(sample) != 2:
            raise UserError(f"A sample of {type(dataset).__name__} must be (image, target).")
        yield sample


def _indices(labels: Any, mapping: Mapping[int, int]) -> NDArray[np.int64]:
    labels = np.asarray(labels).tolist()
    if unknown := sorted(set(labels).difference(mapping)):
        raise UserError(
            f"A sample has the label {first_few(unknown)}, which is no class of the training "
            "Dataset. Give that Dataset a list `classes`, with a name for each label from 0."
        )
    return np.array([mapping[label] for label in labels], np.int64)
