"""Two networks at once on one GPU. At a small batch, neither fills it alone."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from detvis.nn.compiler import is_compiling

Network = Callable[[Tensor], Tensor]

_beside = ContextVar[torch.cuda.Stream | None]("second_stream", default=None)


@contextmanager
def second_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Around a forward pass and its backward pass, which autograd runs on the same streams."""
    # DDP's nodes stay on the first stream, and `FlatGradients` relies on that.
    warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")
    main, token = torch.cuda.current_stream(stream.device), _beside.set(stream)
    stream.wait_stream(main)
    try:
        yield
    finally:
        _beside.reset(token)
        main.wait_stream(stream)


def has_second_stream() -> bool:
    return not is_compiling() and _beside.get() is not None


def side_by_side(
    first: Network, x: Tensor, second: Network, other: Tensor
) -> tuple[Tensor, Tensor]:
    """`first(x)` and `second(other)`. A network that is run twice must take the same place."""
    if not has_second_stream():
        return first(x), second(other)
    main, beside = torch.cuda.current_stream(x.device), _beside.get()
    assert beside is not None
    beside.wait_stream(main)
    with torch.cuda.stream(beside):
        result = first(x)
    results = result, second(other)
    main.wait_stream(beside)
    # Else the allocator would hand out their memory while the other stream still reads it.
    x.record_stream(beside)
    result.record_stream(main)
    return results
