"""Groups of images that show one scene, for a hold-out to keep together.

Each function returns one key for each image. Images with equal keys are related.
"""

import os
import re

import numpy as np
from numpy.typing import NDArray

from detvis.images.perceptual_hash import compute_distances, unpack_hashes
from detvis.sources.image_index import (
    MAX_FRAME_DISTANCE,
    ImageIndex,
    changes_gradually,
    split_frame_name,
)
from detvis.sources.neighbors import MAX_DISTANCE, find_neighbors, label_components
from detvis.sources.records import BoxedImages, Classed

Keys = NDArray[np.int64]

_MAX_UNNUMBERED_FRACTION = 0.13
# One video may be most of a class, as long as the rest can fill a hold-out.
_MAX_VIDEO_FRACTION = 0.9
_VIDEO_PREFIX = re.compile(rb"\d|frame", re.IGNORECASE)


def group_by_content(images: Classed, index: ImageIndex) -> list[Keys]:
    """Cluster the perceptual hashes at two radii: a wide cluster may have to be discarded."""
    distinct, inverse = np.unique(index["perceptual_hash"], return_inverse=True)
    hashes = unpack_hashes(distinct)
    indices, distances = find_neighbors(hashes, hashes)
    keys = []
    for radius in (MAX_DISTANCE // 2, MAX_DISTANCE):
        rows, columns = np.nonzero(distances <= radius)
        clusters = label_components(len(hashes), rows, indices[rows, columns])[inverse]
        keys.append(
            _dissolve(clusters, (hashes[inverse, 0] == 0) | _is_class_wide(images, clusters))
        )
    return keys


def group_by_name_prefix(images: Classed, index: ImageIndex) -> Keys:
    """Group files such as `clip7_0012.jpg` by the text before their last number."""
    _, first, prefixes, sizes = np.unique(
        index["frame"] >> 32, return_index=True, return_inverse=True, return_counts=True
    )
    names = (split_frame_name(os.path.basename(path)) for path in images.paths[first].tolist())
    # A large group with a prefix such as `IMG_` is a camera's, not a video's.
    is_video = np.array([bool(name and _VIDEO_PREFIX.search(name[0])) for name in names])
    is_group = (is_video | (sizes <= _MAX_UNNUMBERED_FRACTION * len(images)))[prefixes]
    is_group &= (index["frame"] != 0) & ~_is_class_wide(images, prefixes, _MAX_VIDEO_FRACTION)
    return _dissolve(prefixes, ~is_group)


def group_successive_frames(images: Classed, index: ImageIndex) -> Keys:
    """Group runs of similar files that are numbered in sequence in one directory."""
    directories = np.array([path.rpartition(b"/")[0] for path in images.paths.tolist()])
    directories = np.unique(directories, return_inverse=True)[1]
    order = np.lexsort([index["frame"], directories])
    hashes, prefixes = unpack_hashes(index["perceptual_hash"])[order], index["frame"][order] >> 32
    is_linked = (np.diff(directories[order]) == 0) & (np.diff(prefixes) == 0) & (prefixes[1:] != 0)
    is_linked &= compute_distances(hashes[:-1], hashes[1:]) <= MAX_FRAME_DISTANCE
    sorted_runs, runs = np.append(0, (~is_linked).cumsum()), np.empty(len(images), np.int64)
    runs[order] = sorted_runs
    is_class_wide = _is_class_wide(images, runs)
    return _dissolve(runs, is_class_wide & ~changes_gradually(hashes, sorted_runs)[runs])


def _is_class_wide(images: Classed, keys: Keys, max_fraction: float = 0.5) -> NDArray[np.bool_]:
    """Whether each image's group holds most of its classes: it then describes them, not a scene."""
    labels = np.zeros(len(images), np.int64) if isinstance(images, BoxedImages) else images.labels
    _, pairs, counts = np.unique(
        keys * (labels.max() + 1) + labels, return_inverse=True, return_counts=True
    )
    fractions = counts[pairs] / np.bincount(labels)[labels]
    return np.asarray(np.bincount(keys, fractions)[keys] > max_fraction * np.bincount(keys)[keys])


def _dissolve(keys: Keys, is_dissolved: NDArray[np.bool_]) -> Keys:
    return np.where(is_dissolved, -1 - np.arange(len(keys)), keys)
