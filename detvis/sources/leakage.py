"""Images that a model was trained on do not count in a metric. Every command applies this rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detvis.errors import UserError
from detvis.settings import Data
from detvis.sources.image_index import ImageIndex, Matches, build_index, match_images
from detvis.sources.memo import compute_cached
from detvis.sources.problems import Problems
from detvis.sources.records import Classed, Images

# Fewer near duplicates than this are excluded without asking, whatever their fraction.
_MIN_AMBIGUOUS_COUNT = 5


def find_seen_images(images: ImageIndex, seen: ImageIndex, data: Data) -> NDArray[np.bool_]:
    """Return the mask of the `images` that match `seen`."""
    return _apply_policy(match_images(images, seen), data)


def exclude_leaked_images(
    validation: Classed, train: Classed, data: Data, problems: Problems
) -> Classed:
    """Remove from a supplied split what `train` or the model of `init_from` contains."""

    def match() -> dict[str, Any]:
        seen = np.concatenate([build_index([train]), *data.inherited_indexes])
        return match_images(build_index([validation]), seen)._asdict()

    inputs = [*get_identity_arrays([validation, train]), *data.inherited_indexes]
    subject = f"leakage of {validation.path(0)}"
    cached = compute_cached(data.downloaded_path, subject, inputs, match)
    is_leaked = select_leaked(Matches(*map(cached.__getitem__, Matches._fields)), validation, data)
    if data.group_by and train.groups is not None and validation.groups is not None:
        is_leaked |= np.isin(validation.groups, train.groups) & (validation.groups != b"")
    problems.left_over(
        "validation image that training contains",
        list(map(validation.path, np.flatnonzero(is_leaked).tolist())),
        "is a copy or a near duplicate of a training image, or in its group, so it is not scored.",
    )
    return validation.select(~is_leaked)


def get_identity_arrays(splits: Sequence[Any]) -> list[NDArray[Any]]:
    """Return what an index of `splits` depends on, as the key of a cache."""
    return [array for split in splits for array in (split.paths, split.facts["fingerprint"])]


def _apply_policy(matches: Matches, data: Data) -> NDArray[np.bool_]:
    return matches.is_copy | (matches.is_near_duplicate & (data.near_duplicates != "keep"))


def select_leaked(matches: Matches, images: Images, data: Data) -> NDArray[np.bool_]:
    """Return the mask of the supplied `images` that must not be scored."""
    # If the images merely look alike, excluding most of them would leave a biased sample.
    count, total = int(matches.is_near_duplicate.sum()), int((~matches.is_copy).sum())
    if data.near_duplicates == "auto" and count >= _MIN_AMBIGUOUS_COUNT and 2 * count > total:
        raise UserError(
            f"{count} of {len(images)} images to score, such as "
            f"{images.path(int(matches.is_near_duplicate.argmax()))}, are near duplicates of "
            "training images or frames of the same videos. Set data.near_duplicates to exclude to "
            "score the others, or to keep if they are independent samples."
        )
    return _apply_policy(matches, data)
