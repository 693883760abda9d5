"""The pool of earlier generated images that the discriminators also train on.

It is split into lanes, one for each position in the global batch. A lane meets only the images at
its position, so slots exchange nothing and their number does not matter. At batch 1 this is the
paper's pool.
"""

import math

import torch
from torch import Tensor


class ReplayPool:
    def __init__(
        self, size: int, global_batch_size: int, slot_batch: tuple[int, ...], like: Tensor
    ) -> None:
        """Holds the lanes of one slot, whose batches have the shape `slot_batch`."""
        self.depth = math.ceil(size / global_batch_size)
        self.images = like.new_zeros(slot_batch[0], self.depth, *slot_batch[1:])

    def exchange(self, images: Tensor, lanes: Tensor, draws: Tensor, steps: Tensor) -> Tensor:
        """Fill each lane first; from then on, swap half of the images for older ones.

        Both are the same operations, so that one CUDA graph serves every step.
        """
        images = images.detach().to(self.images.dtype)
        if not self.depth:
            return images
        rows, filling = lanes % len(self.images), steps < self.depth
        indices = torch.where(filling, steps, (draws * 2 * self.depth).long())
        stores, indices = (indices < self.depth)[:, None, None, None], indices % self.depth
        older = self.images[rows, indices]
        self.images[rows, indices] = torch.where(stores, images, older)
        return torch.where(stores & ~filling[:, None, None, None], older, images)
