"""Labelled images as an ordinary PyTorch dataset, for a training loop of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image
from torch.utils.data import Dataset
from torchvision.models import MobileNet_V2_Weights

from detvis.sources.records import LabelledImages


class PlainDataset(Dataset[tuple[Any, int]]):
    """With no transform, images are 224 px centre crops, normalised for ImageNet models."""

    def __init__(
        self, splits: Sequence[LabelledImages], transform: Callable[[Image.Image], Any] | None
    ) -> None:
        self.splits = splits
        self.classes = [category.name for category in splits[0].classes]
        self.transform = transform or MobileNet_V2_Weights.IMAGENET1K_V1.transforms()

    def __len__(self) -> int:
        return sum(map(len, self.splits))

    def __getitem__(self, index: int) -> tuple[Any, int]:
        item = range(len(self))[index]
        for split in self.splits:
            if item < len(split):
                break
            item -= len(split)
        image = Image.fromarray(split.read(item).numpy())
        return self.transform(image), int(split.labels[item])
