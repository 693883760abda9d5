"""Labels of custom Datasets, whose lists of classes differ between training and validation."""

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from detvis import UserError
from detvis.sources.datasets import boxed_splits, labelled_splits

IMAGE = torch.zeros(3, 8, 8)
TRAINING_CLASSES = ["ash", "elm", "oak"]


class NamedDataset(Dataset):
    def __init__(self, classes, labels=None, has_boxes=False, target_transform=None):
        self.classes, self.has_boxes, self.target_transform = classes, has_boxes, target_transform
        self.labels = labels or range(len(classes))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        label = self.labels[index]
        return IMAGE, {"boxes": [[1, 1, 5, 5]], "labels": [label]} if self.has_boxes else label


class OpaqueWrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        lambda dataset: Subset(Subset(dataset, range(len(dataset))), range(len(dataset))),
        lambda dataset: ConcatDataset([dataset]),
    ],
)
@pytest.mark.parametrize("has_boxes", [False, True])
def test_splits_match_validation_labels_by_name(has_boxes, wrap):
    train = wrap(NamedDataset(TRAINING_CLASSES, has_boxes=has_boxes))
    validation = wrap(NamedDataset(["Oak", "elm"], has_boxes=has_boxes))
    create_splits = boxed_splits if has_boxes else labelled_splits

    splits = create_splits(train, validation)

    assert [name for _, name in splits.classes] == TRAINING_CLASSES
    assert splits.validation.labels.tolist() == [2, 1]
    _, target = splits.validation.example(0)
    assert (target[1][0] if has_boxes else target) == 2
    assert create_splits(train, validation, reader_version=2).validation.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("train", "validation", "message"),
    [
        (NamedDataset(TRAINING_CLASSES), NamedDataset(["elm", "yew"]), "training lacks: yew"),
        (NamedDataset(["elm", "oak", "Elm"]), NamedDataset(["oak"]), "'elm' of label 0"),
        (NamedDataset(TRAINING_CLASSES), NamedDataset(["oak", "oak"]), "in the validation Dataset"),
        (NamedDataset(["elm", ""]), NamedDataset(["elm"]), "'' of label 1"),
        (NamedDataset(TRAINING_CLASSES), OpaqueWrapper(NamedDataset(["oak"])), "a wrapper"),
        (NamedDataset(TRAINING_CLASSES), NamedDataset(["oak"], target_transform=abs), "a wrapper"),
        (NamedDataset(["ash"]) + NamedDataset(["elm"]), NamedDataset(["elm"]), "ConcatDataset"),
    ],
)
def test_labelled_splits_rejects_labels_that_cannot_be_matched(train, validation, message):
    with pytest.raises(UserError, match=message):
        labelled_splits(train, validation)


def test_labelled_splits_keeps_labels_when_wrapped_datasets_share_their_classes():
    names = ["N/A", "elm", "N/A", "oak"]

    splits = labelled_splits(NamedDataset(names, [1, 3]), OpaqueWrapper(NamedDataset(names, [3])))

    assert splits.validation.labels.tolist() == [3]
