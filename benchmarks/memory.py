"""Memory that no other process shares, as Linux counts it."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def private_bytes() -> int:
    """Less mapped files, whose pages the kernel takes back when it needs them."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))


@contextmanager
def watching_peak() -> Iterator[list[int]]:
    """Its one entry is the most `private_bytes` so far, sampled every 10 ms."""
    peak, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def copied_bytes(pid: int, array: NDArray[Any]) -> int:
    """Of an array's pages, those that a forked process no longer shares."""
    first, count = array.ctypes.data // mmap.PAGESIZE, array.nbytes // mmap.PAGESIZE + 1
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pages:
        pages.seek(8 * first)
        entries = np.frombuffer(pages.read(8 * count), np.int64)
    return mmap.PAGESIZE * int((entries >> 56 & 1).sum())  # The bit for "mapped exclusively".
