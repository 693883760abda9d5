"""Reading a feature pyramid at chosen indices: under regions, and around cells."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from detvis.nn import kernels
from detvis.nn.compiler import is_compiling
from detvis.nn.precision import widen

POOLED_SIDE = 7
_SAMPLES_PER_BIN = 2
_FINEST_STRIDE = 4
# A region of this side is pooled from the third level, and one half as large from the second.
_CANONICAL_SIDE = 224


class Taps(NamedTuple):
    """Along one axis, the four cells that each of a region's seven bins reads."""

    cells: Tensor  # [N, R, 7, 4]
    weights: Tensor


class Pyramid:
    def __init__(self, levels: list[Tensor]) -> None:
        self.levels = levels
        # [cells, C], level by level, so that each level's gradient is one piece.
        self.cells = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in levels])
        # Filled in on the device: a copy from the host would wait.
        self.heights, self.widths = (
            torch.cat(
                [level.new_full([1], level.shape[axis], dtype=torch.int64) for level in levels]
            )
            for axis in (2, 3)
        )
        self.areas = self.heights * self.widths
        self.ends = self.areas.cumsum(0)
        self.starts = self.ends - self.areas

    def around(self, cells: Tensor, reach: int) -> tuple[Tensor, Tensor]:
        """The squares about `cells` [N, S], as [N * S, C, side, side], and what is on the map."""
        level = torch.bucketize(cells, self.ends, right=True)[..., None, None]
        start, height, width = self.starts[level], self.heights[level], self.widths[level]
        steps = torch.arange(-reach, reach + 1, device=cells.device)
        within = cells[..., None, None] - start
        rows, columns = within // width + steps[:, None], within % width + steps
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        indices = self._first_cells(level) + (rows * width + columns) * inside
        squares = F.embedding(indices, self.cells).flatten(0, 1)
        return squares.permute(0, 3, 1, 2), inside.flatten(0, 1)[:, None]

    def under(self, boxes: Tensor) -> Tensor:
        """torchvision's RoIAlign of `boxes` [N, R, 4], as [N * R, C, 7, 7].

        Each bin is a sum of 16 cells. torchvision's kernels take one channel at a time, and it
        waits for the device to sort the boxes by level.
        """
        cells = self.cells
        is_half = cells.is_cuda and cells.element_size() == 2 and not is_compiling()
        # Triton emits no tensor core instructions for earlier GPUs.
        is_usable = is_half and torch.cuda.get_device_capability(cells.device) >= (8, 0)
        fast = is_usable and kernels.works("RoIAlign kernel", agrees, cells.device, cells.dtype)
        bins = (self._by_triton if fast else self._by_lookup)(*self._reads(boxes))
        return bins.view(-1, POOLED_SIDE, POOLED_SIDE, cells.shape[1]).permute(0, 3, 1, 2)

    def _reads(self, boxes: Tensor) -> tuple[Tensor, Taps, Taps]:
        """Each region's level, rows and columns."""
        side = ((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])).sqrt()
        level = (4 + (side / _CANONICAL_SIDE).log2() + 1e-6).floor().clamp(2, 5).long() - 2
        x1, y1, x2, y2 = (boxes / (_FINEST_STRIDE << level)[..., None]).unbind(2)
        return level, _taps(y1, y2, self.heights[level]), _taps(x1, x2, self.widths[level])

    def _by_triton(self, level: Tensor, rows: Taps, columns: Taps) -> Tensor:
        from detvis.tasks.detection.pooling_kernel import Pool

        bins: Tensor = Pool.apply(self.cells, self, level, rows, columns)
        return bins

    def _by_lookup(self, level: Tensor, rows: Taps, columns: Taps) -> Tensor:
        level = level[..., None, None]
        lines = self._first_cells(level) + rows.cells * self.widths[level]
        indices = lines[:, :, :, None, :, None] + columns.cells[:, :, None, :, None, :]
        weights = rows.weights[:, :, :, None, :, None] * columns.weights[:, :, None, :, None, :]
        table, taps = widen(self.cells), (2 * _SAMPLES_PER_BIN) ** 2
        weights = weights.reshape(-1, taps).to(table.dtype)
        bins = F.embedding_bag(
            indices.view(-1, taps), table, mode="sum", per_sample_weights=weights
        )
        return bins.to(self.cells.dtype)

    def _first_cells(self, level: Tensor) -> Tensor:
        """Where each image's map of `level` [N, S, 1, 1] begins."""
        image = torch.arange(len(level), device=level.device).view(-1, 1, 1, 1)
        return self.starts[level] * len(level) + image * self.areas[level]


def _taps(low: Tensor, high: Tensor, length: Tensor) -> Taps:
    samples = POOLED_SIDE * _SAMPLES_PER_BIN
    shares = (torch.arange(samples, dtype=low.dtype, device=low.device) + 0.5) / samples
    at = low[..., None] + (high - low).clamp(min=1)[..., None] * shares
    last = length[..., None] - 1
    counts = (at <= last + 1) / _SAMPLES_PER_BIN
    at = torch.min(at, last)
    before = at.long()
    cells = torch.stack([before, torch.min(before + 1, last)], -1)
    weights = torch.stack([1 - (at - before), at - before], -1) * counts[..., None]
    return Taps(*(tensor.view(*low.shape, POOLED_SIDE, -1) for tensor in (cells, weights)))


def agrees(device: torch.device, dtype: torch.dtype) -> bool:
    rng = torch.Generator().manual_seed(0)
    levels = [torch.randn(2, 256, 40 >> n, 48 >> n, generator=rng).to(dtype) for n in range(4)]
    boxes = (150 * torch.rand(2, 12, 2, 2, generator=rng)).cumsum(2).flatten(2)
    results = []
    for index, pool in ((device, Pyramid._by_triton), (torch.device("cpu"), Pyramid._by_lookup)):
        pyramid = Pyramid([level.to(index).requires_grad_() for level in levels])
        bins = pool(pyramid, *pyramid._reads(boxes.to(index)))
        results.append([bins.float(), torch.autograd.grad(bins, pyramid.cells, bins)[0].float()])
    return kernels.are_close(*results)
