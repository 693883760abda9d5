"""`torch.compile` on regions of a step, in force only inside `compiled_regions`.

A region is a stage of a network, or a loss. One graph for the whole step would hand DDP all
gradients at once, too late to exchange them during the backward pass.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
import torch._dynamo
from torch import Tensor, nn

from detvis.errors import UserError
from detvis.system.cache import private_cache

P = ParamSpec("P")
T = TypeVar("T")

# Whether the caller is being traced. Determined's stock image may predate the public name.
is_compiling: Callable[[], bool] = (
    getattr(torch.compiler, "is_compiling", None) or torch._dynamo.is_compiling
)

_in_force = ContextVar("compiled_regions", default=False)
# Inductor's own rule keeps convolutions out of channels_last if one of them narrows its input, or
# if sizes vary. On a GPU, cuDNN then transposes every map.
_OPTIONS: dict[str, Any] = {"force_layout_optimization": True}
_DYNAMO = {
    # All modules are called through one function, and Dynamo counts graphs by function.
    "cache_size_limit": 64,
    # Regions already split the step where DDP needs it.
    "optimize_ddp": False,
}


@contextmanager
def compiled_regions(on: bool = True, forgiving: bool = False) -> Iterator[None]:
    """With `forgiving`, a region that fails to compile runs eagerly."""
    token, settings = _in_force.set(on), _DYNAMO | {"suppress_errors": forgiving}
    try:
        with torch._dynamo.config.patch(settings) if on else nullcontext():
            yield
    finally:
        _in_force.reset(token)


def region(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, as a region. A size that changes is compiled once more, as a symbol."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (_compiled(function, None) if _is_wanted() else function)(*args, **kwargs)

    return call


def make_region(module: nn.Module, any_size: bool = False) -> None:
    """With `any_size`, one graph serves feature maps of every height and width."""
    # `nn.Module.compile` fills the same attribute, which copies and pickles leave behind.
    module._compiled_call_impl = partial(_call_region, module, any_size)


def _call_region(module: nn.Module, any_size: bool, *args: Any, **kwargs: Any) -> Any:
    if not _is_wanted():
        return _call(module, *args, **kwargs)
    if any_size:
        allow_any_size(args)
    with compiled_regions(False):  # torch 2.3 traces a stock layer by calling it again.
        return _compiled(_call, False)(module, *args, **kwargs)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def allow_any_size(maps: Any) -> None:
    torch.utils._pytree.tree_map_only(Tensor, _mark_height_and_width, maps)


def _mark_height_and_width(maps: Tensor) -> None:
    for axis in (2, 3):
        torch._dynamo.maybe_mark_dynamic(maps, axis)


def _is_wanted() -> bool:
    return not is_compiling() and _in_force.get()


@cache
def _compiled(function: Callable[P, T], dynamic: bool | None) -> Callable[P, T]:
    return torch.compile(function, dynamic=dynamic, options=_OPTIONS)


def keep_kernels(downloaded_path: str | None) -> None:
    """Keep compiled kernels with the node's data, where they outlive a container."""
    # Importing torchvision fills this variable with its default.
    current = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")
    if Path(current).name.startswith("torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(private_cache(downloaded_path, "compiled"))


def keep_triton_kernels(downloaded_path: str | None) -> None:
    """Likewise for our own. Triton's default is the home folder."""
    if downloaded_path and "TRITON_CACHE_DIR" not in os.environ:
        with suppress(UserError):  # They are not worth a failure.
            os.environ["TRITON_CACHE_DIR"] = str(private_cache(downloaded_path, "triton"))
