"""Makes detvis take its CUDA branches on CPU tensors, in a process with TRITON_INTERPRET=1.

The dispatch code, the kernels' self-checks and autograd are the real ones. Triton's interpreter
runs the kernels, and plain operations replace cuDNN's two fused convolutions.
"""

import sys
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import torch.nn.functional as F

from detvis.tasks.detection import nms


def override_in_detvis(name, value):
    """Return a tensor property that is `value` for detvis's code, and unchanged for PyTorch's."""
    original = getattr(torch.Tensor, name)

    def get_value(tensor):
        is_detvis = sys._getframe(1).f_globals["__name__"].startswith("detvis.")
        return value if is_detvis else original.__get__(tensor)

    return property(get_value)


def convolve_add_relu(x, kernel, residual, alpha, bias, *geometry):
    return (F.conv2d(x, kernel, bias, *geometry) + alpha * residual).relu()


@contextmanager
def emulate_gpu(capability=(9, 0)):
    """CUDA's autocast appears enabled even in float32, where a comparison is much tighter."""
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def get_autocast_dtype(device):
        return get_dtype("cpu") if device == "cpu" or is_enabled("cpu") else torch.float32

    replacements = [
        (torch.Tensor, "is_cuda", override_in_detvis("is_cuda", True)),
        (torch.Tensor, "is_cpu", override_in_detvis("is_cpu", False)),
        (torch.cuda, "get_device_capability", lambda _: capability),
        (torch.cuda, "device", nullcontext),
        (torch.cuda, "device_of", nullcontext),
        (torch, "is_autocast_enabled", lambda *device: is_enabled(*device) if device else True),
        (torch, "get_autocast_dtype", get_autocast_dtype),
        (torch, "cudnn_convolution_relu", lambda *arguments: F.conv2d(*arguments).relu()),
        (torch, "cudnn_convolution_add_relu", convolve_add_relu),
        (torch.ops.detvis, "nms", nms._on_gpu),  # The operator's CUDA kernel.
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield
