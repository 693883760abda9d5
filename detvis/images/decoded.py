"""Decoded images on disk, for training on crops: a crop then reads only its own rows.

The file has no name, so it goes when the run ends in any way. Forked loader workers share it, and
the system keeps as much of it in memory as there is room for.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detvis.system import hardware

_LEAST_PIXELS = 1_000_000  # A smaller image is quick to decode.
_SHARE_OF_MEMORY = 0.25
_SHARE_OF_FREE_DISK = 0.25  # for all slots and runs together
_KEPT = b"\1"


class DecodedImages:
    """The file has a byte for each image that says if it is there, and then their pixels."""

    def __init__(self, sizes: NDArray[np.int64]) -> None:
        self.sizes = sizes * (sizes.prod(1, keepdims=True) >= _LEAST_PIXELS)
        self.starts = np.cumsum([len(sizes), *(3 * self.sizes.prod(1))])
        self.room = _SHARE_OF_MEMORY * hardware.host_memory()
        self.least_free = (1 - _SHARE_OF_FREE_DISK) * _free_disk()
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def read(self, item: int, decode: Callable[[int], Tensor]) -> Tensor:
        """uint8 [H, W, 3]. Writing to it changes nothing that is kept."""
        shape, (start, end) = (*self.sizes[item], 3), self.starts[item : item + 2].tolist()
        descriptor = self.file.fileno()
        if os.pread(descriptor, 1, item) == _KEPT:
            return torch.from_numpy(np.memmap(self.file, np.uint8, "c", start, shape))
        image = decode(item)
        if image.shape == shape and end <= self.room and _free_disk() > self.least_free:
            with suppress(OSError):  # A full disk only costs speed.
                if os.pwrite(descriptor, image.contiguous().numpy().data, start) == end - start:
                    os.pwrite(descriptor, _KEPT, item)
        return image


def _free_disk() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free
