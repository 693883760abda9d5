"""Avoids garbage collection where it only scans the million objects that PyTorch creates."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pausing_gc() -> Iterator[None]:
    """For the first import of PyTorch, a quarter of whose time is otherwise spent collecting."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
