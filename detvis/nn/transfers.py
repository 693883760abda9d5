"""Copies between the host and a GPU that do not make the host wait."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

T = TypeVar("T")


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def fetched(finish: Callable[..., Iterable[T]], *tensors: Tensor) -> Iterator[T]:
    """What `finish` makes of host copies. Only reading it waits: queue the next batch first."""
    device = tensors[0].device
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def results() -> Iterator[T]:
        if arrived:
            arrived.synchronize()
        yield from finish(*copies)

    return results()


def snapshot(state: T) -> T:
    """A deep copy on the host, which training no longer changes. This does wait."""
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]
    return deepcopy(state, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors})
