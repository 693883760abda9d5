"""A fast kernel is checked on each machine before it is used there."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from detvis.errors import first_line, warn
from detvis.system import hardware

NORM_TILE = 32  # The channels that one program of the norm kernel takes.


@cache
def works(name: str, agrees: Callable[..., bool], device: torch.device, *arguments: Any) -> bool:
    """`agrees` runs it on `device`, and compares its result with that of plain PyTorch."""
    if not hardware.can_compile(device):
        return False

    def attempt() -> bool:
        with torch.cuda.device(device):
            return agrees(device, *arguments)

    try:
        # A new thread has none of the caller's modes, such as autocast or `no_grad`.
        with ThreadPoolExecutor(1) as thread:
            if thread.submit(attempt).result():
                return True
        reason = "its result is wrong"
    except Exception as error:  # Triton, its C compiler and the driver have no common base.
        reason = first_line(error)
    warn(f"the fast {name} is off, and a slower one is used: {reason}.")
    return False


def are_close(found: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    """As close as bfloat16 allows."""
    pairs = zip(found, expected, strict=True)
    return all((ours.cpu() - other).norm() <= 0.01 * other.norm() for ours, other in pairs)
