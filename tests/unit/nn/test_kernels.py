"""What runs on a GPU in place of PyTorch's own kernels.

With no GPU, Triton's interpreter runs the same cases, and each kernel is built for one.
"""

import inspect
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from detvis.nn import convolutions, kernels, norms
from detvis.nn.frozen_norm import fold_frozen_norms, folded_at_once, hold_constants
from detvis.tasks.classification.models import Classifier, ClassifierArchitecture
from detvis.tasks.detection import blocks, pooling
from detvis.tasks.detection.detector import resnet
from detvis.tasks.detection.pooling import Pyramid
from tests.emulated_gpu import emulate_gpu
from tests.support import ROOT, flat, optional, relative_error

# The shape, a group's channels, the slope, the border, and whether it has weights and a residual.
NORMS = [
    ((2, 40, 12, 31), 1, 0, 1, False, False),
    ((1, 4, 4, 4), 1, 1, 1, False, True),
    ((3, 8, 9, 8), 1, 0, 3, False, False),
    ((1, 16, 95, 91), 1, 0.2, 0, False, False),
    ((2, 64, 1, 2), 8, 0, 0, True, False),
    ((2, 64, 17, 9), 32, 1, 0, True, False),
]


def with_gradients(result, inputs):
    slope = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).half()
    wanted = [tensor for tensor in inputs if tensor is not None]
    return [result, *torch.autograd.grad(result, wanted, slope.to(result))]


def assert_all_close(found, expected, tolerance):
    for ours, other in zip(found, expected, strict=True):
        assert relative_error(ours.cpu().double(), other.double()) < tolerance


def hold_norm_to_pytorch(device="cpu"):
    torch.manual_seed(0)
    for shape, group, slope, pad, has_weights, has_residual in NORMS:
        count, channels, height, width = shape
        x, finish = 100 + torch.randn(shape), norms.Finish(slope, pad)
        weight, bias = torch.randn(2, channels) if has_weights else (None, None)
        padded = (count, channels, height + 2 * pad, width + 2 * pad)
        inputs = [x, weight, bias, torch.randn(padded) if has_residual else None]
        ours, wide = (
            [
                None if tensor is None else tensor.to(place, dtype).requires_grad_()
                for tensor in inputs
            ]
            for place, dtype in ((device, torch.float32), ("cpu", torch.float64))
        )
        expected = finish(F.group_norm(wide[0], channels // group, *wide[1:3]), wide[3])

        found = norms.fused(*ours, group, 1e-5, finish)

        assert_all_close(with_gradients(found, ours), with_gradients(expected, wide), 1e-4)
    assert norms.agrees(torch.device(device), torch.float16)


def hold_pooling_to_the_lookup(device="cpu"):
    torch.manual_seed(0)
    for channels, height, width in ((8, 72, 120), (272, 8, 16)):
        levels = [torch.randn(2, channels, height >> n, width >> n).half() for n in range(4)]
        levels.append(levels[-1][..., ::2, ::2])
        sides = torch.tensor([4 * width, 4 * height])
        boxes = (torch.rand(2, 7, 2, 2).sort(2).values * sides).flatten(2)
        boxes[0, :3] = torch.tensor([[0, 0, 0, 0], [0, 0, *sides], [0, 0, 900, 900]])
        ours = [level.to(device).requires_grad_() for level in levels]
        wide = [level.detach().double().requires_grad_() for level in levels]
        pyramid, plain = Pyramid(ours), Pyramid(wide)
        expected = plain._by_lookup(*plain._reads(boxes))

        found = pyramid._by_triton(*pyramid._reads(boxes.to(device)))

        assert_all_close(
            with_gradients(found, [pyramid.cells]), with_gradients(expected, [plain.cells]), 1e-3
        )
    assert pooling.agrees(torch.device(device), torch.float16)


HOLDS = [hold_norm_to_pytorch, hold_pooling_to_the_lookup]


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.slow
def test_a_kernel_is_right_in_the_interpreter(hold):
    optional("triton")
    code = f"from tests.unit.nn.test_kernels import *; {hold.__name__}()"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("hold", HOLDS)
def test_a_kernel_is_right_on_a_gpu(hold):
    hold("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "agrees",
    [norms.agrees, pooling.agrees, blocks.agrees],
    ids=lambda function: function.__module__,
)
def test_a_kernel_passes_its_own_check_in_any_mode(agrees):
    with torch.inference_mode(), torch.autocast("cuda"):
        assert kernels.works("tested", agrees, torch.device("cuda", 0), torch.bfloat16)


def test_roi_align_kernel_is_not_used_before_compute_capability_8(monkeypatch):
    pyramid = Pyramid([torch.ones(1, 8, 16 >> n, 16 >> n).half() for n in range(4)])
    monkeypatch.setattr(kernels, "works", lambda *_: pytest.fail("The kernel was tried."))

    with emulate_gpu(capability=(7, 5)):
        bins = pyramid.under(torch.tensor([[[0.0, 0, 32, 32]]]))

    assert bins.eq(1).all()


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_the_kernels_build_for_a_gpu(capability, tmp_path, monkeypatch):
    triton = optional("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    built = []

    def build(kernel, *arguments, grid, warmup, num_warps=4, **constants):
        given = inspect.signature(kernel.fn).bind(*arguments, **constants).arguments
        fixed = {name: value for name, value in given.items() if name.isupper() or value is None}
        types = {k: "constexpr" if k in fixed else mangle_type(v) for k, v in given.items()}
        source = triton.compiler.ASTSource(kernel, types, fixed)
        target = GPUTarget("cuda", capability, 32)
        built.append(triton.compile(source, target, {"num_warps": num_warps}))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(JITFunction, "run", build)

    for agrees in (norms.agrees, pooling.agrees):
        agrees(torch.device("cpu"), torch.bfloat16)

    assert len([kernel for kernel in built if kernel.asm["cubin"]]) == 10


@given(
    channels=st.sampled_from([(3, 8), (8, 1)]),
    size=st.tuples(st.integers(7, 20), st.integers(7, 40)),
    stride=st.sampled_from([1, 2]),
    padding=st.sampled_from([0, 3]),
    bias=st.booleans(),
)
def test_a_convolution_in_blocks_is_the_convolution(channels, size, stride, padding, bias):
    layer = convolutions.Conv2d(*channels, 7, stride, padding, bias=bias).double()
    x = torch.randn(2, channels[0], *size, dtype=torch.float64, requires_grad=True)
    inputs = [x, layer.weight, layer.bias]
    assert layer._gpu_kernel() is convolutions.in_blocks

    found = convolutions.in_blocks(layer, *inputs)

    assert_all_close(with_gradients(found, inputs), with_gradients(layer(x), inputs), 1e-12)


def test_a_matrix_product_takes_an_in_place_activation_without_copies():
    layer, x = convolutions.Conv2d(4, 6, 1).double(), torch.randn(2, 4, 3, 5).double()
    inputs = [x.requires_grad_(), layer.weight, layer.bias]

    found = layer._gpu_kernel()(layer, *inputs).relu_()

    assert found.grad_fn.name() == "ReluBackward0"
    assert_all_close(with_gradients(found, inputs), with_gradients(layer(x).relu(), inputs), 1e-12)


def fused_and_plain_blocks(name, device, dtype):
    """The output and gradients of a ResNet stage, both ways."""
    torch.manual_seed(0)
    stage = resnet(name, "frozen").layer2
    for buffer in stage.buffers():
        buffer.uniform_(0.5, 1)
    fold_frozen_norms(stage)
    blocks.fuse_blocks(stage)
    x = torch.randn(2, 14, 18, stage[0].conv1.in_channels).permute(0, 3, 1, 2).requires_grad_()
    expected = with_gradients(stage(x), [x, *stage.parameters()])
    stage.to(device, memory_format=torch.channels_last)
    found = x.to(device, dtype)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        for block in stage:
            found = block._in_one_pass(found)
    return with_gradients(found, [x, *stage.parameters()]), expected


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_fused_block_backward_matches_autograd_with_cudnn_replaced(name, monkeypatch):
    def add_relu(x, kernel, residual, _, *rest):
        return (F.conv2d(x, kernel, *rest) + residual).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *all_: F.conv2d(*all_).relu())
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)

    assert_all_close(*fused_and_plain_blocks(name, "cpu", torch.float32), 1e-3)
    assert blocks.agrees(torch.device("cpu"), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_cudnn_computes_fused_blocks(name):
    found, expected = fused_and_plain_blocks(name, "cuda", torch.float16)

    assert_all_close(found[:1], expected[:1], 3e-3)
    assert_all_close(found, expected, 0.1)  # Rounding flips a few ReLUs.


def test_folding_at_once_changes_no_gradient():
    torch.manual_seed(0)
    network = Classifier(ClassifierArchitecture(3, "test_efficientnet", "frozen", 32)).double()
    for buffer in network.model.buffers():
        buffer.uniform_(0.5, 1.5)
    hold_constants(network)
    images, weights = torch.randint(256, (2, 32, 32, 3)), list(network.parameters())

    with folded_at_once(network, torch.float64):
        assert sum(bool(getattr(layer, "folded", None)) for layer in network.modules()) > 5
        found = flat(with_gradients(network(images), weights))

    assert relative_error(found, flat(with_gradients(network(images), weights))) < 1e-12
