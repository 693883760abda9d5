"""Choosing a detector's input size and anchors from the training boxes."""

import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from detvis.settings import MAX_IMAGE_SIDE, DetectorHyperparameters
from detvis.sources.problems import Problems
from detvis.sources.records import BoxedImages
from detvis.tasks.detection.anchors import LEVELS, AnchorLayout
from detvis.tasks.detection.canvas import Resizing, resizing_of

_MANY_UNMATCHED = 0.2
_BOXES_TO_MEASURE = 50_000
_LEAST_SHORT_SIDE = 256
# Crops pay only where they cut few objects, and save much work.
_CROP_OVER_LARGE_OBJECTS = 3
_LEAST_CROPS = 2
_MOST_PIXELS_OF_CROPS = 640 * 1024  # of one image in an epoch
_USUAL_LIMITS = Resizing(800, 1333)
_NOTABLE_GAIN = 1.25
_ROOM = 1.5  # for images that are longer than the typical one
# A large image takes long to decode, which a larger crop repays.
_LEAST_CROP_OF_LARGE_IMAGES, _LARGEST_CROP = 512, 1024
_TOO_SMALL = 16
_ANCHOR_SIZES = (12, 32)
_LEAST_ANCHOR = 8
_ANCHOR_REACH = 2 ** (LEVELS - 0.5)

H = TypeVar("H", bound=DetectorHyperparameters)


class _Aim(NamedTuple):
    """Of `min_size: auto`."""

    small_object_side: int
    most_short_side: int
    most_enlarging: int


# A crop costs the same at any scale. A run that resumes needs the aim that it began with.
_USUAL, _WHERE_CROPS_DO_NOT_PAY, _FOR_CROPS = _Aim(20, 640, 1), _Aim(24, 640, 1), _Aim(24, 800, 2)


def fitted(hparams: H, records: BoxedImages) -> H:
    """With its sizes settled by the training boxes, where they are `auto`."""
    may_crop = hparams.crop_size == "auto"
    if hparams.max_size == "auto":
        hparams = hparams.model_copy(update=_sizes_for_large_images(hparams, records))
    if hparams.crop_size == "auto":
        sharper = _with_min_size(hparams, records, _FOR_CROPS)
        _, large = _small_and_large(records, resizing_of(sharper))
        sharper = sharper.model_copy(update={"crop_size": _crop_for(large)})
        whole = _with_min_size(hparams, records, _WHERE_CROPS_DO_NOT_PAY)
        pays = _crops_that_cover(sharper, records) >= _LEAST_CROPS
        hparams = sharper if pays else whole.model_copy(update={"crop_size": None})
    hparams = _with_min_size(hparams, records, _USUAL)
    if hparams.anchor_size == "auto":
        small, large = _small_and_large(records, resizing_of(hparams))
        # With top-k matching, larger anchors send a box to finer feature maps.
        share = 1.6 if getattr(hparams, "matching", None) == "top_k" else 0.8
        size = float(np.clip(max(share * small, large / _ANCHOR_REACH), *_ANCHOR_SIZES))
        if may_crop:  # No larger than what small objects, and most boxes, overlap by half.
            sides = np.sqrt(extents_of(records, resizing_of(hparams))[0].prod(1))
            small = min(small, float(np.quantile(sides, 0.75 * _MANY_UNMATCHED)))
            size = min(size, max(_LEAST_ANCHOR, 4 * (2**0.5 * small // 4)))
        hparams = hparams.model_copy(update={"anchor_size": 4 * round(size / 4)})
    return hparams


def _sizes_for_large_images(
    hparams: DetectorHyperparameters, records: BoxedImages
) -> dict[str, Any]:
    """What `max_size: auto` sets. Only crops let an image be larger than usual."""
    usual = _USUAL_LIMITS
    if hparams.min_size != "auto":
        longer = hparams.min_size * usual.max_size // usual.min_size
        return {"max_size": int(np.clip(longer, usual.max_size, MAX_IMAGE_SIDE))}
    needed, large = _needed_resizing(records)
    if not hparams.crop_size or _gain(records, usual, needed) < _NOTABLE_GAIN:
        return {"max_size": usual.max_size}
    side = max(_LEAST_CROP_OF_LARGE_IMAGES, _crop_for(large))
    return needed._asdict() | ({"crop_size": side} if hparams.crop_size == "auto" else {})


def _needed_resizing(records: BoxedImages) -> tuple[Resizing, float]:
    """One that shrinks no further than small objects bear, and the side of large ones under it."""
    own = Resizing(MAX_IMAGE_SIDE, MAX_IMAGE_SIDE, upscale=False)
    small, large = _small_and_large(records, own)
    scale = min(_FOR_CROPS.small_object_side / small, _LARGEST_CROP / _crop_for(large))
    if scale >= 1:
        shortest, longest = np.sort(records.sizes).max(0).clip(max=MAX_IMAGE_SIDE).tolist()
        return Resizing(shortest, longest, upscale=False), large
    shorter = scale * np.median(records.sizes.min(1))
    longer = shorter * np.median(records.sizes.max(1) / records.sizes.min(1))
    min_size, max_size = (
        min(32 * math.ceil(side / 32), MAX_IMAGE_SIDE) for side in (shorter, _ROOM * longer)
    )
    return Resizing(min_size, max_size, upscale=False), large * scale


def _gain(records: BoxedImages, before: Resizing, after: Resizing) -> float:
    """How many times larger a typical image becomes."""
    return float(np.median(after.apply(records.sizes)[:, 0] / before.apply(records.sizes)[:, 0]))


def _crop_for(large_side: float) -> int:
    return max(_LEAST_SHORT_SIDE, 32 * math.ceil(_CROP_OVER_LARGE_OBJECTS * large_side / 32))


def shrinking_notes(hparams: DetectorHyperparameters, records: BoxedImages) -> list[str]:
    """`hparams` has been fitted."""
    if (records.crowd | records.empty()).all():
        return []
    resizing = resizing_of(hparams)
    small, _ = _small_and_large(records, resizing)
    if (
        small >= _TOO_SMALL
        or _gain(records, resizing, _needed_resizing(records)[0]) < _NOTABLE_GAIN
    ):
        return []
    return [
        f"resizing shrinks the small objects to {small:.0f} px, where they are hard to learn. "
        "To train on crops at a larger scale, set hyperparameters.min_size, .max_size, .crop_size "
        "and .anchor_size to auto"
    ]


def _with_min_size(hparams: H, records: BoxedImages, aim: _Aim) -> H:
    if hparams.min_size != "auto":
        return hparams
    most = aim.most_short_side
    small, _ = _small_and_large(records, Resizing(most, MAX_IMAGE_SIDE))
    wanted = np.clip(most * aim.small_object_side / small, _LEAST_SHORT_SIDE, most)
    side = float(min(wanted, aim.most_enlarging * np.median(records.sizes.min(1))))
    min_size = min(max(64, 32 * round(side / 32)), int(hparams.max_size))
    return hparams.model_copy(update={"min_size": min_size})


def crops_per_image(
    hparams: DetectorHyperparameters, records: BoxedImages, any_size: bool
) -> float:
    """Those of an epoch. With `any_size`, an image above the usual size gets more."""
    if not hparams.crop_size:
        return 1
    larger = max(1, _gain(records, _USUAL_LIMITS, resizing_of(hparams))) ** 2 if any_size else 1
    affordable = max(1, larger * _MOST_PIXELS_OF_CROPS / int(hparams.crop_size) ** 2)
    return min(_crops_that_cover(hparams, records), affordable)


def _crops_that_cover(hparams: Any, records: BoxedImages) -> float:
    sizes = resizing_of(hparams).apply(records.sizes)
    return float(sizes.prod(1).sum() / np.minimum(sizes, hparams.crop_size).prod(1).sum())


def extents_of(records: BoxedImages, resizing: Resizing) -> tuple[NDArray[Any], NDArray[Any]]:
    """The widths and heights in input pixels of boxes that are trained on, and their labels."""
    usable = np.flatnonzero(~(records.crowd | records.empty()))
    usable = usable[:: max(1, len(usable) // _BOXES_TO_MEASURE)]
    scales = (resizing.apply(records.sizes) / records.sizes)[records.box_images()[usable], ::-1]
    corners = records.clipped_corners()[usable]
    return (corners[:, 2:] - corners[:, :2]) * scales, records.labels[usable]


def _small_and_large(records: BoxedImages, resizing: Resizing) -> tuple[float, float]:
    """The 10th and 98th percentile of the sides. Each class weighs the same, as it does in mAP."""
    extents, labels = extents_of(records, resizing)
    sides = np.sqrt(extents.prod(1))
    order = sides.argsort(kind="stable")
    shares = (1 / np.bincount(labels)[labels[order]]).cumsum()
    small, large = sides[order[shares.searchsorted(shares[-1] * np.array([0.1, 0.98]))]]
    return small, large


def anchor_fit(
    records: BoxedImages, asked: DetectorHyperparameters, layout: AnchorLayout, problems: Problems
) -> dict[str, Any] | None:
    """Sides are the square root of an area, in the network's input pixels."""
    if (records.crowd | records.empty()).all():
        return None
    hparams = fitted(asked, records)
    extents = extents_of(records, resizing_of(hparams))[0][:, None]
    sides = np.ravel(layout.sizes(int(hparams.anchor_size)))
    anchors = np.array(
        [(side / r**0.5, side * r**0.5) for side in sides for r in layout.aspect_ratios]
    )
    overlap = np.minimum(extents, anchors).prod(2)
    best_iou = (overlap / (extents.prod(2) + anchors.prod(1) - overlap)).max(1)
    spread = np.quantile(np.sqrt(extents.prod(2)), [0.05, 0.5, 0.95]).round(1).tolist()
    unmatched = float((best_iou < 0.5).mean())
    is_adaptive = getattr(asked, "matching", None) in ("atss", "task_aligned")
    if unmatched > _MANY_UNMATCHED and asked.anchor_size != "auto" and not is_adaptive:
        message = (
            f"{unmatched:.0%} of the boxes overlap no anchor by half. "
            "Change hyperparameters.anchor_size or .min_size."
        )
        problems.warning("anchors do not fit", "", message)
    return {
        "box_sides": dict(zip(("5%", "median", "95%"), spread, strict=True)),
        "anchor_sides": [int(sides.min()), int(sides.max())],
        "share_unmatched": unmatched,
    }
