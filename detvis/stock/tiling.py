"""Detection in overlapping tiles, in NumPy alone. An exported detector runs through `detect_image`.

Images are uint8 [H, W, 3], and sizes are height, width. Tiles overlap by the side of a large
object, so one that is cut by a tile's edge is whole in the next. A box belongs to the tile in whose
inner part its centre lies.
"""

import abc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]  # [N, 6]: x1, y1, x2, y2, score, class
Size = tuple[int, int]
RunModel = Callable[[NDArray[np.float32]], Sequence[Any]]

_STRIDE = 32
# An image is far larger than those of training if resizing shrinks it so much more than it
# shrinks a typical one, and a little more than all but the few largest.
_OVER_TYPICAL, _OVER_LARGEST = 1.75, 1.25
# Two tiles place a centre differently by up to this share of their overlap.
_SLACK = 0.15
_AT_THE_EDGE = 0.05  # Likewise, a share of the overlap.
_INSIDE = 0.7
# A box of the whole image accounts for the fragments in it from this fraction of the threshold.
_MIN_CONTAINER_SCORE = 0.75
_SECONDARY_SCORE_WEIGHT = 0.05


class Tiling(NamedTuple):
    """In the network's pixels, of which an image's pixel makes `scale`."""

    scale: float
    height: int  # from one tile to the next, at most
    width: int
    overlap: int


class TrainedScale(NamedTuple):
    """A model's description has these under `preprocessing.tiles`."""

    scale: float  # from the pixels of a typical training image to the network's
    height: int
    width: int
    overlap: int
    least_scale: float
    most_whole_pixels: int

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "TrainedScale":
        """Ignores other keys, which an earlier release may have stored."""
        return cls(*(keys[name] for name in cls._fields))

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.scale, self.height, self.width, self.overlap)

    def is_shrunk(self, size: Size, input_size: Size) -> bool:
        """Whether resizing to `input_size` makes objects smaller than those of training."""
        min_scale = min(self.scale / _OVER_TYPICAL, self.least_scale / _OVER_LARGEST)
        return max(input_size) / max(size) < min_scale

    def is_too_large(self, input_size: Size) -> bool:
        return math.prod(map(_pad_to_stride, input_size)) > self.most_whole_pixels


class _Span(NamedTuple):
    """A tile along one axis, in the image's pixels."""

    start: int
    end: int
    owns_from: float
    owns_to: float


class _Found(NamedTuple):
    rows: Rows
    is_cut: NDArray[np.bool_]  # by an edge of its tile that is not the image's
    is_kept: NDArray[np.bool_]


class TiledResult(NamedTuple):
    rows: Rows  # `tile_rows` with the large objects of `whole_rows`
    tile_rows: Rows
    whole_rows: Rows  # of the resized image
    tile_count: int

    def merge_scales(self, threshold: float) -> Rows:
        """The scale that finds more gives the ranking, and the other adds what that one misses.

        A plain union lowers mAP: in a photo that only has more pixels, tiles see fragments and
        noise. There, they add only high scores on empty regions, ranked just above `threshold`.
        """
        whole, tiled = self.whole_rows, self.tile_rows[self.tile_rows[:, 4] >= threshold]
        index, whole_index, shared = _find_intersections(tiled, whole)
        inner, outer = tiled[index], whole[whole_index]
        is_inside, is_same_class = 2 * shared > _get_areas(inner), inner[:, 5] == outer[:, 5]
        is_same_box = 3 * shared > _get_areas(inner) + _get_areas(outer)  # IoU above 0.5
        is_fragment = is_inside & ~is_same_box & (outer[:, 4] >= _MIN_CONTAINER_SCORE * threshold)
        objects = np.delete(tiled, index[is_fragment & is_same_class], 0)
        if _sum_evidence(objects, threshold) >= _sum_evidence(whole, threshold):
            return self.rows
        is_covered = is_fragment | (is_inside & (outer[:, 4] >= threshold))
        # Noise scores less than halfway from the threshold to the whole image's best box.
        (noise,) = np.nonzero(2 * tiled[:, 4] < threshold + whole[:, 4].max())
        dropped = np.union1d(index[is_covered], noise)
        replaced = whole_index[is_same_box & is_same_class & ~np.isin(index, dropped)]
        added = np.delete(tiled, dropped, 0)
        added[:, 4] = threshold + _SECONDARY_SCORE_WEIGHT * (added[:, 4] - threshold)
        return _sort_by_score([np.delete(whole, replaced, 0), added])


class Tiler(abc.ABC):
    """A subclass runs the network. `iou` and `any_class` are the parameters of NMS."""

    iou, any_class = 0.5, False

    @abc.abstractmethod
    def detect_crops(self, crops: Sequence[Any], size: Size) -> Iterable[Rows]:
        """Resizes each of the equally large `crops` to `size`. Boxes are in the crop's pixels."""

    def in_tiles(self, image: Any, tiling: Tiling, of_whole: Rows | None = None) -> TiledResult:
        """`of_whole` adds the objects that are too large for tiles."""
        down, across = _grid(image.shape[:2], tiling)
        tiles, overlap = list(product(down, across)), tiling.overlap / tiling.scale
        crops = [image[y.start : y.end, x.start : x.end] for y, x in tiles]
        height, width = (max(1, round(side * tiling.scale)) for side in crops[0].shape[:2])
        results = zip(tiles, self.detect_crops(crops, (height, width)), strict=True)
        parts = [_owned(_moved(rows, tile), tile, overlap) for tile, rows in results]
        for number, part in enumerate(parts):
            row, column = divmod(number, len(across))
            for y, x in ((row, column - 1), *((row - 1, column + n) for n in (-1, 0, 1))):
                if y >= 0 and 0 <= x < len(across):
                    self._drop_duplicates(part, parts[y * len(across) + x])
        tile_rows = _sort_by_score([part.rows[part.is_kept] for part in parts])
        of_whole = tile_rows[:0] if of_whole is None else of_whole
        rows = of_whole[(of_whole[:, 2:4] - of_whole[:, :2]).max(1) > overlap]
        large = _Found(rows, np.zeros(len(rows), bool), np.ones(len(rows), bool))
        for part in parts:
            self._drop_duplicates(large, part)
        rows = _sort_by_score([part.rows[part.is_kept] for part in (*parts, large)])
        return TiledResult(rows, tile_rows, of_whole, len(tiles))

    def detect_resized(
        self, image: Any, original: Size, trained: TrainedScale | None
    ) -> tuple[Rows, int]:
        """Of an image at its input size, in one pass unless it is too large for `trained`."""
        size = image.shape[0], image.shape[1]
        if trained and trained.is_too_large(size):
            rows, _, _, tile_count = self.in_tiles(image, trained.tiling._replace(scale=1))
        else:
            (rows,), tile_count = self.detect_crops([image], size), 1
        return _rescale_boxes(rows, size, original), tile_count

    def _drop_duplicates(self, one: _Found, other: _Found) -> None:
        """NMS between two tiles, which also drops a piece of an object that the other has whole."""
        a, b = np.flatnonzero(one.is_kept), np.flatnonzero(other.is_kept)
        first, second, shared = _find_intersections(one.rows[a], other.rows[b])
        a, b = a[first], b[second]
        shared *= self.any_class | (one.rows[a, 5] == other.rows[b, 5])
        area_a, area_b = _get_areas(one.rows[a]), _get_areas(other.rows[b])
        is_same = shared > self.iou * (area_a + area_b - shared)
        score_a, score_b = one.rows[a, 4], other.rows[b, 4]
        a_is_piece = one.is_cut[a] & (shared > _INSIDE * area_a) & (2 * score_b > score_a)
        b_is_piece = other.is_cut[b] & (shared > _INSIDE * area_b) & (2 * score_a > score_b)
        a_is_piece &= area_a < area_b
        b_is_piece &= area_b <= area_a
        a_loses = a_is_piece | (is_same & ~b_is_piece & (score_a <= score_b))
        one.is_kept[a[a_loses]] = False
        other.is_kept[b[(is_same | b_is_piece) & ~a_loses]] = False


def count_tiles(size: Size, tiling: Tiling) -> int:
    return math.prod(map(len, _grid(size, tiling)))


def detect_image(
    image: NDArray[np.uint8],
    run_model: RunModel,
    description: Mapping[str, Any],
) -> Rows:
    """The rows that `detvis predict` gives, from an exported model and its JSON `description`.

    `run_model` takes float32 [3, H, W] in 0 to 1 and must not resize it. It returns the boxes,
    scores and labels.
    """
    keys, size = description["preprocessing"], (image.shape[0], image.shape[1])
    scale = min(keys["min_size"] / min(size), keys["max_size"] / max(size))
    scale = scale if keys.get("upscale", True) else min(scale, 1)
    input_size = max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
    tiler = _ExportTiler(run_model, description["threshold"], description["row_limit"])
    trained = TrainedScale.from_keys(keys["tiles"])
    rows, _ = tiler.detect_resized(_resize_image(image, input_size), size, trained)
    if not trained.is_shrunk(size, input_size):
        return rows
    return tiler.in_tiles(image, trained.tiling, rows).merge_scales(description["threshold"])


class _ExportTiler(Tiler):
    def __init__(self, run_model: RunModel, threshold: float, row_limit: int) -> None:
        self.run_model, self.threshold, self.row_limit = run_model, threshold, row_limit

    def detect_crops(self, crops: Sequence[Any], size: Size) -> Iterator[Rows]:
        for crop in crops:
            pixels = _resize_image(crop, size).transpose(2, 0, 1).astype(np.float32, order="C")
            pixels /= 255
            rows = np.column_stack(list(map(np.asarray, self.run_model(pixels))))
            if (rows[:, 4] >= self.threshold).sum() >= self.row_limit:
                raise ValueError(
                    f"A pass reached the export's row_limit of {self.row_limit}. Raise "
                    "inference.max_detections in model.json, and export again."
                )
            yield _rescale_boxes(rows[rows[:, 4] > 0], size, crop.shape[:2])


def _resize_image(image: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
    """Bilinear with no antialiasing, rounded after each axis as PyTorch's uint8 kernel does."""
    for axis in (1, 0):
        length = image.shape[axis]
        positions = ((np.arange(size[axis]) + 0.5) * length / size[axis] - 0.5).clip(0, length - 1)
        lower = positions.astype(int)
        weights = np.expand_dims(positions - lower, (1 - axis, 2)).astype(np.float32)
        first, second = image.take(lower, axis), image.take(lower + 1, axis, mode="clip")
        image = (first * (1 - weights) + second * weights + 0.5).astype(np.uint8)
    return image


def _rescale_boxes(rows: Rows, size: Size, new_size: Size) -> Rows:
    scales = [new_size[1] / size[1], new_size[0] / size[0]] * 2 + [1, 1]
    return np.asarray(rows * np.array(scales, rows.dtype))


def _sort_by_score(parts: Sequence[Rows]) -> Rows:
    rows = np.concatenate(parts)
    return rows[np.argsort(-rows[:, 4], kind="stable")]


def _get_areas(rows: Rows) -> NDArray[Any]:
    return np.asarray((rows[:, 2:4] - rows[:, :2]).prod(1))


def _sum_evidence(rows: Rows, threshold: float) -> float:
    """The margins above `threshold`, weighted by side length, since noise gives small boxes."""
    return float((rows[:, 4] - threshold).clip(0) @ np.sqrt(_get_areas(rows).clip(0)))


def _find_intersections(first: Rows, second: Rows) -> list[NDArray[Any]]:
    """Indices into `first` and `second` of the boxes that intersect, and the shared areas."""
    found, step = [], 1 + 1_000_000 // max(1, len(second))  # Bounds the dense matrix.
    for start in range(0, max(1, len(first)), step):
        a, b = first[start : start + step, None], second[None]
        sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
        rows, columns = np.nonzero((sides[..., 0] > 0) & (sides[..., 1] > 0))
        found.append((start + rows, columns, sides[rows, columns].prod(1)))
    return list(map(np.concatenate, zip(*found, strict=True)))


def _pad_to_stride(side: int) -> int:
    return -(-side // _STRIDE) * _STRIDE


def _moved(rows: Rows, tile: tuple[_Span, ...]) -> Rows:
    y, x = tile
    return np.asarray(rows + np.array([x.start, y.start, x.start, y.start, 0, 0], rows.dtype))


def _grid(size: Size, tiling: Tiling) -> list[list[_Span]]:
    steps = tiling.height, tiling.width
    return [_spans(side, step, tiling) for side, step in zip(size, steps, strict=True)]


def _spans(side: int, step: int, tiling: Tiling) -> list[_Span]:
    """The fewest equal tiles that cover `side`, as large as needs no padding."""
    scaled, overlap = side * tiling.scale, tiling.overlap
    count = max(1, math.ceil((scaled - overlap) / step))
    needed = _pad_to_stride(math.ceil((scaled + (count - 1) * overlap) / count))
    length = min(side, round(needed / tiling.scale))
    starts = np.linspace(0, side - length, count).round().astype(int).tolist()
    seams = [-math.inf, *((a + length + b) / 2 for a, b in pairwise(starts)), math.inf]
    return [_Span(at, at + length, *seams[n : n + 2]) for n, at in enumerate(starts)]


def _owned(rows: Rows, tile: tuple[_Span, ...], overlap: float) -> _Found:
    is_own, is_cut = np.ones(len(rows), bool), np.zeros(len(rows), bool)
    slack, near = _SLACK * overlap, _AT_THE_EDGE * overlap
    for span, (low, high) in zip(tile, (rows.T[[1, 3]], rows.T[[0, 2]]), strict=True):
        centres = (low + high) / 2
        is_own &= (centres > span.owns_from - slack) & (centres < span.owns_to + slack)
        is_cut |= (low < span.start + near) & math.isfinite(span.owns_from)
        is_cut |= (high > span.end - near) & math.isfinite(span.owns_to)
    return _Found(rows[is_own], is_cut[is_own], is_own[is_own])
