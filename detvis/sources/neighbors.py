"""Approximate nearest neighbors of perceptual hashes, at a constant cost for each query.

The references are sorted by several rotations of their 64 lowest frequencies. Similar hashes share
a long prefix in at least one order, so a query is compared only with the rows next to it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detvis.images.perceptual_hash import Hashes, compute_distances, count_bits

MAX_DISTANCE = 64

_ROTATIONS = range(4, 64, 4)
_WINDOW = np.arange(-8, 8)
_NEIGHBOR_COUNT = 8
_MAX_PREFIX_DISTANCE = 18
_QUERIES_PER_CHUNK = 4096
# A candidate is encoded as distance << 32 | index, so that sorting ranks it.
_NO_CANDIDATE = np.iinfo(np.int64).max


class Neighbors(NamedTuple):
    """[queries, 8], nearest first. Unused columns have a distance above `MAX_DISTANCE`."""

    indices: NDArray[np.int64]
    distances: NDArray[np.int64]


def find_neighbors(queries: Hashes, references: Hashes) -> Neighbors:
    """Find the references within `MAX_DISTANCE` bits of each query."""
    best = np.full((len(queries), _NEIGHBOR_COUNT), _NO_CANDIDATE)
    hashed = np.flatnonzero(references[:, 0])
    for rotation in _ROTATIONS if len(hashed) else ():
        keys = _rotate_left(references[hashed, 0], rotation)
        order = keys.argsort(kind="stable")
        keys, indices = keys[order], hashed[order]
        for start in range(0, len(queries), _QUERIES_PER_CHUNK):
            chunk = slice(start, start + _QUERIES_PER_CHUNK)
            query_keys = _rotate_left(queries[chunk, 0], rotation)
            positions = (keys.searchsorted(query_keys)[:, None] + _WINDOW).clip(0, len(keys) - 1)
            is_close = count_bits(keys[positions] ^ query_keys[:, None]) <= _MAX_PREFIX_DISTANCE
            rows, columns = np.nonzero(is_close)
            close = indices[positions[rows, columns]]
            distances = compute_distances(queries[chunk][rows], references[close])
            candidates = np.full(positions.shape, _NO_CANDIDATE)
            candidates[rows, columns] = np.where(
                distances <= MAX_DISTANCE, distances << 32 | close, _NO_CANDIDATE
            )
            _merge_candidates(best[chunk], candidates)
    return Neighbors(best & 0xFFFFFFFF, best >> 32)


def _rotate_left(words: NDArray[np.uint64], bits: int) -> NDArray[np.uint64]:
    return np.asarray(words << np.uint64(bits) | words >> np.uint64(64 - bits))


def _merge_candidates(best: NDArray[np.int64], candidates: NDArray[np.int64]) -> None:
    """Keep the nearest distinct entries of each row in `best`."""
    rows = np.flatnonzero(candidates.min(1) < best[:, -1])
    merged = np.sort(np.hstack([best[rows], candidates[rows]]))
    merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = _NO_CANDIDATE
    best[rows] = np.sort(merged)[:, :_NEIGHBOR_COUNT]


def label_components(
    count: int, first: NDArray[np.int64], second: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Label each of `count` nodes with the lowest node that the edges connect it to."""
    roots = np.arange(count)
    while (is_open := roots[first] != roots[second]).any():
        first, second = roots[first[is_open]], roots[second[is_open]]
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots
