"""What this machine has to train with."""

import ctypes
import importlib.util
import math
import os
import platform
import re
import resource
import shutil
import sys
import sysconfig
from pathlib import Path

import psutil
import torch

from detvis.errors import UserError

_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CGROUP_CPU_QUOTAS = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def cores() -> int:
    """Those that this process may use. A container's quota leaves all of the host's in view."""
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in _CGROUP_CPU_QUOTAS:
        if all(map(os.path.exists, files)):
            quota, period = " ".join(Path(file).read_text() for file in files).split()
            if quota.isdigit():  # With no quota it is "max" or -1.
                return min(seen or 1, math.ceil(int(quota) / int(period)))
    return seen or 1


def free_gpu_memory(device: torch.device) -> int:
    """In bytes. torch 2.3 refuses a device that has no index."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.mem_get_info(index)[0]


def host_memory() -> int:
    """In bytes. The total and not what is free, so that one machine always makes one plan."""
    limits = [Path(path).read_text() for path in _CGROUP_MEMORY_LIMITS if os.path.exists(path)]
    limits.append(str(resource.getrlimit(resource.RLIMIT_DATA)[0]))  # -1 if there is none
    in_force = [int(limit) for limit in limits if limit.strip().isdigit()]
    return min([int(psutil.virtual_memory().total), *in_force])


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def choose_device(name: str | None) -> torch.device:
    """By default, a GPU if there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{number}" for number in range(gpus))]
    if name and str(name) not in known:
        raise UserError(f"The device is {name}. This machine has: {', '.join(known)}.")
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    require_supported_device(device)
    return device


def require_supported_device(device: torch.device) -> None:
    """Reject a GPU that is older than all kernels of the installed PyTorch build."""
    if device.type != "cuda":
        return
    # ROCm builds list no `sm_` architecture.
    built_for = re.findall(r"sm_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    minimum = min(((int(major), int(minor)) for major, minor in built_for), default=(0, 0))
    if (capability := torch.cuda.get_device_capability(device)) < minimum:
        raise UserError(
            "The GPU has compute capability {}.{}, and torch {} needs {}.{} or later. Use a "
            "PyTorch build that supports it, such as that of Determined's default image.".format(
                *capability, torch.__version__, *minimum
            )
        )


def can_compile(device: torch.device) -> bool:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return False
    if device.type == "cuda":
        return (
            torch.cuda.get_device_capability(device) >= (7, 0)
            and importlib.util.find_spec("triton") is not None
            and shutil.which(os.environ.get("CC", "gcc")) is not None
        )
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
