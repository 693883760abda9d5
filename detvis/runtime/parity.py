"""Comparing a faster pass with the plain one, on a real batch, before it is trusted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class Outcome(NamedTuple):
    loss: Tensor
    gradient: Tensor  # flat

    def is_finite(self) -> bool:
        return bool(self.loss.isfinite() & self.gradient.isfinite().all())


class Tolerance(NamedTuple):
    """As shares of the expected loss, and of the expected gradient's norm."""

    loss: float
    gradient: float


def difference(found: Outcome, expected: Outcome, tolerance: Tolerance) -> str | None:
    """In words, or None if they agree."""
    for name, ours, other, share in zip(Outcome._fields, found, expected, tolerance, strict=True):
        error, size = (ours - other).double().norm(), other.double().norm()
        if not error <= share * size:
            return f"its {name} is off by {float(error / size):.1%}"
    return None


@contextmanager
def restoring(state: Sequence[Tensor]) -> Iterator[None]:
    """Undo what happens to these tensors, which stay where they are in memory."""
    before = [tensor.clone() for tensor in state]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, value in zip(state, before, strict=True):
                tensor.copy_(value)
