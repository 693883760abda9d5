"""What identifies an image wherever it is stored, and the rule that says whether it was seen.

A model directory holds the index of its run, so later commands need no access to the run's data.
"""

import hashlib
import re
import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detvis.images.perceptual_hash import Hashes, compute_distances, mirror_hashes, unpack_hashes
from detvis.sources.neighbors import find_neighbors
from detvis.sources.records import Images

ImageIndex = NDArray[np.void]
INDEX_DTYPE = np.dtype(
    [
        ("fingerprint", "<i8"),  # The file's size and CRC-32.
        ("perceptual_hash", "V32"),
        ("chroma", "<c8"),
        ("original", "<i8"),  # A hash of the name before Roboflow's `.rf.`, or 0.
        ("frame", "<i8"),  # A hash of the name's prefix << 32 | its last number, or 0.
        ("role", "u1"),
    ]
)
# Successive frames of a video are within this Hamming distance, and unrelated photos are not.
MAX_FRAME_DISTANCE = 80

_MAX_COPY_DISTANCE = 12
# A crop or a recolored copy is farther, but much nearer to its original than to any other image.
# Images that merely look alike, such as digits or inspected parts, fail this ratio test.
_MAX_DISTANCE_RATIO, _UNRELATED_DISTANCE = 0.45, 96
# A copy keeps its mean chroma, up to rounding and a change of exposure.
_CHROMA_ATOL, _CHROMA_RTOL = 3, 0.3
# In a video, successive frames differ by less than this fraction of what distant frames do.
_MAX_SUCCESSIVE_RATIO = 0.75
_NUMBER = re.compile(rb"\d{1,18}")


class Role(IntEnum):
    VALIDATION = 0
    TRAINING = 1
    INHERITED = 2  # It trained the model of `init_from`, or an ancestor of that.


class Matches(NamedTuple):
    is_copy: NDArray[np.bool_]  # The same bytes.
    is_near_duplicate: NDArray[np.bool_]  # And not a copy.


def split_frame_name(name: bytes) -> tuple[bytes, int] | None:
    """Return the text before the last number of a file name, and that number."""
    stem = name.rpartition(b".rf.")[0] or name.rpartition(b".")[0]
    reversed_stem = stem[::-1]
    match = _NUMBER.search(reversed_stem)
    return (reversed_stem[match.end() :][::-1], int(match[0][::-1])) if match else None


def build_index(splits: Iterable[Images], role: Role = Role.TRAINING) -> ImageIndex:
    parts = [np.zeros(0, INDEX_DTYPE)]
    for images in splits:
        assert images.facts is not None
        parts.append(index := np.zeros(len(images), INDEX_DTYPE))
        for field in ("fingerprint", "perceptual_hash", "chroma"):
            index[field] = images.facts[field]
        names = images.names()
        index["original"] = list(map(_get_original_key, names))
        index["frame"] = list(map(_get_frame_key, names))
        index["role"] = role
    return np.concatenate(parts)


def _get_original_key(name: bytes) -> int:
    original = name.rpartition(b".rf.")[0]
    return int.from_bytes(hashlib.sha256(original).digest()[:7], "big") if original else 0


def _get_frame_key(name: bytes) -> int:
    parts = split_frame_name(name)
    return (zlib.crc32(parts[0]) >> 1 | 1) << 32 | parts[1] % 2**32 if parts else 0


def match_images(queries: ImageIndex, references: ImageIndex) -> Matches:
    """Find the queries that are copies, near duplicates or video frames of the references."""
    is_copy = np.isin(queries["fingerprint"], references["fingerprint"])
    is_twin = (queries["original"] != 0) & np.isin(queries["original"], references["original"])
    is_similar = _match_hashes(queries, references) | _match_frames(queries, references)
    return Matches(is_copy, (is_twin | is_similar) & ~is_copy)


def _match_hashes(queries: ImageIndex, references: ImageIndex) -> NDArray[np.bool_]:
    hashes = unpack_hashes(queries["perceptual_hash"])
    # Copies among the references would fail each other's ratio test.
    appearances = references[np.unique(references["perceptual_hash"], return_index=True)[1]]
    indices, distances = find_neighbors(
        np.vstack([hashes, mirror_hashes(hashes)]), unpack_hashes(appearances["perceptual_hash"])
    )
    second = distances[:, 1:2].clip(max=_UNRELATED_DISTANCE)
    rows, columns = np.nonzero(
        distances <= np.maximum(_MAX_COPY_DISTANCE, _MAX_DISTANCE_RATIO * second)
    )
    chromas = appearances["chroma"][indices[rows, columns]], queries["chroma"][rows % len(queries)]
    matched = rows[np.isclose(*chromas, _CHROMA_RTOL, _CHROMA_ATOL)] % len(queries)
    return np.isin(np.arange(len(queries)), matched)


def _match_frames(queries: ImageIndex, references: ImageIndex) -> NDArray[np.bool_]:
    """Match a frame whose number lies between those of two similar frames with its prefix."""
    frames = references[references["frame"].argsort(kind="stable")]
    if not len(frames):
        return np.zeros(len(queries), np.bool_)
    frame_hashes = unpack_hashes(frames["perceptual_hash"])
    sequences = np.unique(frames["frame"] >> 32, return_inverse=True)[1]
    following = frames["frame"].searchsorted(queries["frame"])
    before, after = ((following + step).clip(0, len(frames) - 1) for step in (-1, 0))
    is_match = (frames["frame"][before] < queries["frame"]) & (
        queries["frame"] < frames["frame"][after]
    )
    is_match &= sequences[before] == sequences[after]
    is_match &= changes_gradually(frame_hashes, sequences)[sequences[before]]
    hashes = unpack_hashes(queries["perceptual_hash"])
    for neighbors in (before, after):
        is_match &= compute_distances(hashes, frame_hashes[neighbors]) <= MAX_FRAME_DISTANCE
    return np.asarray(is_match)


def changes_gradually(hashes: Hashes, sequences: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether each sequence is a video, and not independent images that all look alike.

    `sequences` numbers the sequence of each hash from 0, in rising order.
    """
    lengths = np.bincount(sequences)
    starts, lengths = (lengths.cumsum() - lengths)[sequences], lengths[sequences]
    offsets = np.arange(len(hashes)) - starts
    has_successor = offsets + 1 < lengths
    successive, distant = (
        np.bincount(
            sequences, has_successor * compute_distances(hashes, hashes[starts + others % lengths])
        )
        for others in (offsets + 1, offsets + lengths // 2)
    )
    return np.asarray(successive < _MAX_SUCCESSIVE_RATIO * distant)
