"""What the loaders hand to a trial. Images stay uint8 [N, H, W, C] until they are on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

B = TypeVar("B", bound="Batch")

_MOST_BYTES_BY_VALUE = 32_000


@dataclass(frozen=True)
class Batch:
    """Every field has one entry a sample."""

    files: list[str]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self: B, samples: slice) -> B:
        return replace(self, **{name: field[samples] for name, field in vars(self).items()})

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker sends small tensors by value: sharing one costs a connection to the worker."""
        small = {
            name: tensor.numpy()
            for name, tensor in self.tensors().items()
            if tensor.is_cpu
            and tensor.nbytes <= _MOST_BYTES_BY_VALUE
            and tensor.dtype != torch.bfloat16
        }
        return _rebuilt, (type(self), vars(self) | small, list(small))

    def pin_memory(self: B) -> B:
        """Called by PyTorch's loader."""
        return self.map(lambda _, tensor: tensor.pin_memory())

    def to(self: B, device: torch.device) -> B:
        """Called by Determined, whose own copy would block."""
        return self.map(lambda _, tensor: tensor.to(device, non_blocking=True))

    def tensors(self) -> dict[str, Tensor]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Tensor)}

    def map(self: B, function: Callable[[Any, Tensor], Tensor]) -> B:
        """With each tensor replaced by a function of its name and itself."""
        tensors: Any = {name: function(name, tensor) for name, tensor in self.tensors().items()}
        return replace(self, **tensors)


def _rebuilt(kind: type[B], fields: dict[str, Any], arrays: list[str]) -> B:
    fields.update({name: torch.from_numpy(fields[name]) for name in arrays})
    return kind(**fields)


@dataclass(frozen=True)
class DetectionBatch(Batch):
    items: list[int]
    images: Tensor
    sizes: Tensor  # [N, 2]: the height and width that each image fills, from the top left
    boxes: Tensor  # [N, M, 4]: x1, y1, x2, y2, padded with zeros
    labels: Tensor  # [N, M]
    seeds: Tensor  # [N]: for what is drawn at random on the device


@dataclass(frozen=True)
class LabelledBatch(Batch):
    items: list[int]
    images: Tensor
    labels: Tensor  # [N]


@dataclass(frozen=True)
class UnpairedBatch(Batch):
    images_A: Tensor
    images_B: Tensor
    lanes: Tensor  # [N]: positions in the global batch
    pool_draws: Tensor  # [N, 2]: uniform in 0 to 1, for the replay pools of A and B
    view_draws: Tensor  # [N, 2, K]: likewise, for the views that projected discriminators get
    steps: Tensor  # [N]: the steps that the run has behind it


@dataclass(frozen=True)
class DomainBatch(Batch):
    """Validation images that all come from A, or all from B."""

    items: list[int]
    domains: list[str]
    images: Tensor  # their centres, at the training size
    sources: list[Any]  # the whole images, on the CPU


@dataclass(frozen=True)
class DatasetBatch(Batch):
    """Samples of a user's own Dataset."""

    items: list[int]
    columns: list[Any]
    layout: Any  # a sample, with the number of its column in place of each value

    @property
    def values(self) -> Any:
        """What a plain DataLoader would give."""
        return tree_map(self.columns.__getitem__, self.layout)

    def __getitem__(self, samples: slice) -> "DatasetBatch":
        columns = [column[samples] for column in self.columns]
        return DatasetBatch(self.files[samples], self.items[samples], columns, self.layout)

    def map(self, function: Callable[[Any, Tensor], Tensor]) -> "DatasetBatch":
        numbered = enumerate(self.columns)
        columns = [
            function(n, column) if torch.is_tensor(column) else column for n, column in numbered
        ]
        return replace(self, columns=columns)
