"""How the values of a 10-, 12- or 16-bit image become the 256 levels that a network gets."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The values for black and white. With two more between them, most levels go to that inner range,
# and the rare values outside it share the rest on a log scale.
Window = tuple[int, ...]
# A CycleGAN's may differ by domain.
Windows = Window | Mapping[str, Window | None] | None

FULL_WINDOW = (0, 65535)
_TAIL_LEVELS = 48
_DEPTHS = (8, 10, 12, 14, 16, 32)


def to_levels(values: NDArray[Any], window: Sequence[int]) -> NDArray[np.uint8]:
    if values.dtype.kind == "u" and values.itemsize == 2:
        return np.asarray(_table(tuple(window))[values])
    return _levels(values.astype(np.int64), window)


@lru_cache(maxsize=8)
def _table(window: Window) -> NDArray[np.uint8]:
    return _levels(np.arange(65536), window)


def _levels(values: NDArray[np.int64], window: Sequence[int]) -> NDArray[np.uint8]:
    least, low, high, most = window if len(window) == 4 else np.repeat(window, 2)
    below, above = _TAIL_LEVELS * (least < low), _TAIL_LEVELS * (high < most)
    levels = below + (values.clip(low, high) - low) * (256 - below - above) // (high - low + 1)

    def tail(distances: NDArray[np.int64], longest: int) -> NDArray[np.int64]:
        shares = np.log1p(distances.clip(0, longest) / (high - low)) / np.log1p(
            longest / (high - low)
        )
        return np.asarray(np.ceil(_TAIL_LEVELS * shares), np.int64)

    if below:
        levels -= tail(low - values, low - least)
    if above:
        levels += tail(values - high, most - high)
    return np.asarray(levels.clip(0, 255), np.uint8)


def compute_thresholds(window: Sequence[int]) -> NDArray[np.int64]:
    """Return the least value of each level from 1 to that of `window[-1]`, by bisection."""
    levels = np.arange(1, 256)
    low, high = np.full(255, window[0], np.int64), np.full(255, window[-1] + 1, np.int64)
    while (low < high).any():
        middle = (low + high) // 2
        is_below = (_levels(middle, window) < levels) & (low < high)
        low, high = np.where(is_below, middle + 1, low), np.where(is_below, high, middle)
    return low[low <= window[-1]]


@lru_cache(maxsize=8)
def compute_level_values(window: Window) -> NDArray[np.float64]:
    """Return the middle value of each of the 256 levels, which inverts `to_levels`."""
    starts = [window[0], *compute_thresholds(window)]
    edges = np.array(starts + [window[-1] + 1] * (257 - len(starts)))
    return np.asarray(((edges[:-1] + edges[1:] - 1) / 2).clip(window[0], window[-1]))


def fitted_window(facts: NDArray[np.void]) -> Window | None:
    """For a set's images. It clips nothing, as rare bright values may be the objects."""
    deep = facts[facts["low"] <= facts["high"]]
    if 2 * len(deep) <= len(facts):  # These must look like the 8-bit images around them.
        return depth_window(int(deep["most"].max())) if len(deep) else None
    least, most = int(deep["least"].min()), int(deep["most"].max())
    low = int(np.quantile(deep["low"], 0.01))
    high = max(int(np.quantile(deep["high"], 0.99)), low + 1)
    # A tail that is no longer than the rest costs one bit at most, and needs no scale of its own.
    low, high = (
        least if low - least <= high - low else low,
        most if most - high <= high - low else high,
    )
    if (low, high) == (least, most) or most <= least + 1:
        return least, max(most, least + 1)
    return least, low, high, max(most, high)


def depth_window(brightest: int) -> Window:
    """The whole range of the least bit depth that holds the value."""
    return 0, next(2**bits - 1 for bits in _DEPTHS if brightest < 2**bits)


def window_of(windows: Windows, domain: str) -> Window | None:
    return windows[domain] if isinstance(windows, Mapping) else windows
