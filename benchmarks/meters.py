"""What can be measured of a stretch of steps. Each meter fills its reading as it ends."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from benchmarks.peers import DEVICE, ON_GPU
from detvis.nn.precision import autocast, fastest_precision
from detvis.system.hardware import keep_freed_memory, peak_memory

Reading = dict[str, Any]
Meter = Callable[[], AbstractContextManager[Reading]]

_TOP_KERNELS = 25


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def stopwatch() -> Iterator[Reading]:
    reading: Reading = {}
    began = _now()
    yield reading
    # What a GPU's allocator holds, as graphs keep memory that no tensor has.
    peak = torch.cuda.max_memory_reserved() if ON_GPU else peak_memory(DEVICE)
    reading.update(seconds=_now() - began, peak_bytes=peak)


@contextmanager
def kernels() -> Iterator[Reading]:
    """The GPU's kernels by their time, or on a CPU the operators by their own."""
    reading: Reading = {}
    _now()
    with torch.profiler.profile() as profile:
        yield reading
        _now()
    rows = [
        (
            event.self_device_time_total if ON_GPU else event.self_cpu_time_total,
            event.count,
            event.key,
        )
        for event in profile.key_averages()
        if not ON_GPU or (event.device_type == DeviceType.CUDA and not event.is_user_annotation)
    ]
    reading.update(
        busy_seconds=sum(row[0] for row in rows) / 1e6,
        calls=sum(row[1] for row in rows),
        top=[(spent / 1e6, *rest) for spent, *rest in sorted(rows, reverse=True)[:_TOP_KERNELS]],
    )


@contextmanager
def arithmetic() -> Iterator[Reading]:
    """In convolutions and matrix products."""
    reading: Reading = {}
    own = {torch.ops.aten.convolution_backward: _backward_flops}
    with FlopCounterMode(display=False, custom_mapping=own) as counter:
        yield reading
    reading.update(flops=counter.get_total_flops())


def _backward_flops(gradient: Any, x: Any, weight: Any, *options: Any, **_: Any) -> int:
    """From shapes. PyTorch's own count takes no notice of groups."""
    transposed, wanted = options[4], options[7]
    return int(sum(wanted[:2]) * conv_flop_count(x, weight, gradient, transposed))


def convolution_rate() -> float:
    """Operations a second of a 3x3 convolution of 256 channels, forward and backward, at best."""
    keep_freed_memory()
    layer = torch.nn.Conv2d(256, 256, 3, padding=1, bias=False, device=DEVICE)
    x = torch.randn(256 if ON_GPU else 2, 64, 64, 256, device=DEVICE).permute(0, 3, 1, 2)
    times = []
    with autocast(fastest_precision(DEVICE), DEVICE):
        x = layer(x).detach()  # In the precision of the layers' own maps.
    for _ in range(30):
        with stopwatch() as reading, autocast(fastest_precision(DEVICE), DEVICE):
            output = layer(x.requires_grad_())
            torch.autograd.grad(output, [x, layer.weight], output)
        times.append(float(reading["seconds"]))
    return 3 * 2 * int(layer.weight.numel() * x[:, 0].numel()) / min(times)
