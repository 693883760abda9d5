"""Where gradients are, and how slots average them."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from detvis.nn import kernels

BUCKET_WEIGHTS = 5_000_000


def averaged(gradients: Tensor, sent_as: torch.dtype) -> Future[Tensor]:
    """Replace flat `gradients` by their mean over all slots."""
    sent = gradients.div_(dist.get_world_size()).to(sent_as)
    summed: Future[Tensor] = dist.all_reduce(sent, async_op=True).get_future()
    return summed.then(lambda done: gradients.copy_(done.value()[0]))


def exchange_bucket(sent_as: torch.dtype, bucket: dist.GradBucket) -> Future[Tensor]:
    """A hook for DDP, which calls it during the backward pass. PyTorch's own refuses gloo."""
    return averaged(bucket.buffer(), sent_as)


class _Bucket(NamedTuple):
    weights: Sequence[Tensor]
    views: list[Tensor]  # their gradients
    flat: Tensor


class FlatGradients:
    """One buffer that stays in place, as a CUDA graph needs.

    A pass marks each bucket with an event as it is filled. So the exchange overlaps a replay,
    although no graph holds a part of it.
    """

    def __init__(self, weights: Sequence[Tensor], slots: int) -> None:
        self.weights = weights[::-1]  # About the order in which their gradients are ready.
        # Fused optimizers read several values at a time only from aligned places.
        sizes = [weight.numel() + -weight.numel() % 8 for weight in self.weights]
        self.buffer = weights[0].new_zeros(sum(sizes))
        self.views = [
            part.as_strided(weight.shape, weight.stride())
            for weight, part in zip(self.weights, self.buffer.split(sizes), strict=True)
        ]
        self.attach()
        ends, cuts = [0, *accumulate(sizes)], [0]
        for place, end in enumerate(ends):
            is_full = slots > 1 and end - ends[cuts[-1]] >= BUCKET_WEIGHTS
            if is_full or place == len(sizes):
                cuts.append(place)
        self.buckets = [
            _Bucket(self.weights[a:b], self.views[a:b], self.buffer[ends[a] : ends[b]])
            for a, b in pairwise(cuts)
        ]
        self.events: list[Any] = []
        # Events that a graph records for others to await came with torch 2.8.
        can_mark = slots > 1 and self.buffer.is_cuda and torch.__version__ >= "2.8"
        if can_mark and kernels.works("exchange of gradients", _marks_hold, self.buffer.device):
            self.events = [torch.cuda.Event(external=True) for _ in self.buckets]
            self.stream = torch.cuda.Stream(self.buffer.device, priority=-1)

    def attach(self) -> None:
        for weight, view in zip(self.weights, self.views, strict=True):
            weight.grad = view

    def add_those_of(self, loss: Tensor) -> None:
        arrived: list[dict[int, Tensor]] = [{} for _ in self.buckets]

        def add(number: int, gradients: Sequence[Tensor]) -> None:
            views = self.buckets[number].views
            torch._foreach_add_(views, list(map(_laid_like, views, gradients)))
            if self.events:
                self.events[number].record()

        def note(number: int, place: int, gradient: Tensor) -> None:
            arrived[number][place] = gradient
            if len(arrived[number]) == len(self.buckets[number].weights):
                add(number, [gradient for _, gradient in sorted(arrived[number].items())])

        with ExitStack() as hooks:
            # Hooks run on the stream of DDP's nodes, whichever one made the gradient.
            for number, bucket in enumerate(self.buckets[:-1]):
                for place, weight in enumerate(bucket.weights):
                    hooks.enter_context(weight.register_hook(partial(note, number, place)))
            found = iter(torch.autograd.grad(loss, self.weights, materialize_grads=True))
        for number, bucket in enumerate(self.buckets):
            gradients = list(islice(found, len(bucket.weights)))
            if len(arrived[number]) < len(gradients):
                add(number, gradients)

    def exchange(self, sent_as: torch.dtype, overlap: bool) -> None:
        """With `overlap`, each bucket waits only for its mark in the last `add_those_of`."""
        under_way = []
        for number, bucket in enumerate(self.buckets):
            if overlap and self.events:
                self.stream.wait_event(self.events[number])
            with torch.cuda.stream(self.stream) if overlap and self.events else nullcontext():
                under_way.append(averaged(bucket.flat, sent_as))
        for future in under_way:
            future.wait()


def _marks_hold(device: torch.device) -> bool:
    """Whether a stream that awaits a graph's event sees what each replay wrote before it."""
    graph, event = torch.cuda.CUDAGraph(), torch.cuda.Event(external=True)
    count, reader, seen = torch.zeros((), device=device), torch.cuda.Stream(device), []
    count.add_(0)  # Loads the kernel.
    torch.cuda._sleep(1)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        torch.cuda._sleep(10_000_000)  # Cycles, for a reader that does not wait to come first.
        count.add_(1)
        event.record()
    for _ in range(3):
        graph.replay()
        reader.wait_event(event)
        with torch.cuda.stream(reader):
            seen.append(count.item())
    return seen == [1, 2, 3]


def match_strides(weights: Sequence[Tensor]) -> None:
    """Give gradients their weights' strides on axes of size 1 too, where any stride would do.

    Before torch 2.4, fused optimizers refuse a difference there, and DDP warns of it.
    """
    for weight in weights:
        if 1 in weight.shape:
            weight.register_hook(partial(_laid_like, weight.detach()))


def _laid_like(weight: Tensor, gradient: Tensor) -> Tensor:
    """One gradient with other strides would make a whole list go kernel by kernel."""
    axes = zip(gradient.shape, gradient.stride(), weight.stride(), strict=True)
    if all(size == 1 or has == wanted for size, has, wanted in axes):
        return gradient.as_strided(gradient.shape, weight.stride())
    return torch.empty_strided(
        gradient.shape, weight.stride(), dtype=gradient.dtype, device=gradient.device
    ).copy_(gradient)
