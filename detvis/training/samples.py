"""Any torch Dataset and any random transform, with the same samples on any number of slots."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from detvis.errors import UserError
from detvis.images.transforms import seed_generators, seeded_objects
from detvis.training.batches import DatasetBatch
from detvis.training.sampling import Draw

_STACKED = (Tensor, np.ndarray, np.number, int, float)


class Seeded:
    """Seeds the global generators before each sample: by its draw, or in validation by its item."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples
        self.objects = seeded_objects()

    def __getitem__(self, key: Draw | int) -> Any:
        seed_generators(key.global_seed() if isinstance(key, Draw) else key, self.objects)
        return self.samples[key]


class DatasetSamples:
    """A Dataset whose samples are tensors, arrays and numbers, in any tuples and dicts."""

    def __init__(self, dataset: Any, precision: str = "fp32", any_shapes: bool = False) -> None:
        """With `any_shapes`, `collate` gives a list, with one batch for each shape."""
        self.dataset, self.any_shapes = dataset, any_shapes
        self.dtype = torch.float64 if precision == "fp64" else torch.float32
        self.buckets = [np.arange(len(dataset))]
        first = tuple(getattr(tree_leaves(Seeded(dataset)[0])[0], "shape", ()))
        self.input_shape = first if len(first) == 3 else None
        self.kinds = self.pixels = [math.prod(first[-2:])] * len(dataset)

    def __getitem__(self, key: Draw | int) -> tuple[int, Any]:
        item = key.item if isinstance(key, Draw) else key
        return item, self.dataset[item]

    def collate(self, samples: list[tuple[int, Any]]) -> Any:
        groups: dict[Any, list[tuple[int, Any]]] = {}
        for sample in samples:
            shapes = tuple(getattr(leaf, "shape", ()) for leaf in tree_leaves(sample[1]))
            groups.setdefault(shapes, []).append(sample)
        first, *others = batches = list(map(self._batch, groups.values()))
        if others and not self.any_shapes:
            raise UserError(
                f"The training samples {first.items[0]} and {others[0].items[0]} differ in shape. "
                "Resize or crop all of them to one size."
            )
        return batches if self.any_shapes else first

    def _batch(self, samples: list[tuple[int, Any]]) -> DatasetBatch:
        items, values = zip(*samples, strict=True)
        columns = [self._column(leaves) for leaves in zip(*map(tree_leaves, values), strict=True)]
        numbers = iter(range(len(columns)))
        layout = tree_map(lambda _: next(numbers), values[0])
        return DatasetBatch([f"sample {item}" for item in items], list(items), columns, layout)

    def _column(self, leaves: Any) -> Any:
        if not isinstance(leaves[0], _STACKED):
            return list(leaves)
        column = default_collate(list(leaves)).as_subclass(Tensor)
        return column.to(self.dtype) if column.is_floating_point() else column
