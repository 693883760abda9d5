"""Which floating-point format a device trains fastest in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from torch import Tensor

Precision = Literal["fp32", "bf16", "fp16", "fp64"]


def fastest_precision(device: torch.device) -> Precision:
    """Half precision only where the hardware has it: emulated, it is several times slower."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    # torch 2.3 cannot say.
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return "bf16" if has_bf16() else "fp32"


def resumed_precision(earlier: Precision | None, device: torch.device) -> Precision:
    """What a run has used so far, if this device has it, and else the fastest."""
    fastest = fastest_precision(device)
    tensor_cores = device.type == "cuda" and fastest != "fp32"
    if earlier and (earlier in ("fp32", "fp64") or (earlier == "fp16" and tensor_cores)):
        return earlier
    return fastest


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    return torch.autocast(device.type, half) if half else nullcontext()


def computed_in(x: Tensor) -> torch.dtype:
    """What a convolution on a GPU would now cast `x` to."""
    if not torch.is_autocast_enabled():
        return x.dtype
    is_recent = hasattr(torch, "get_autocast_dtype")  # torch 2.4
    return torch.get_autocast_dtype("cuda") if is_recent else torch.get_autocast_gpu_dtype()


def widen(x: Tensor) -> Tensor:
    """To float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
