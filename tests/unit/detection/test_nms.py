"""The GPU's suppression kernel, run by Triton's interpreter and built for GPUs that are absent."""

import os
import subprocess
import sys

import pytest
import torch
from torchvision.ops import batched_nms

from detvis.nn import kernels
from detvis.system import hardware
from detvis.tasks.detection import nms
from tests.support import ROOT, optional


def crowded(count, groups, seed=0):
    torch.manual_seed(seed)
    boxes = (30 * torch.rand(3, count, 2, 2)).cumsum(2).flatten(2)
    usable = torch.rand(3, count) < torch.tensor([[1], [0.7], [0]])
    return boxes, torch.rand(3, count), torch.randint(groups, (3, count)), usable


def chain(count):
    """Each box suppresses the next alone, so whether the last survives depends on all before."""
    boxes = torch.arange(count)[:, None] * torch.tensor([3.0, 0, 3, 0]) + torch.tensor(
        [0, 0, 10, 9]
    )
    zeros = torch.zeros(1, count, dtype=torch.int64)
    return boxes[None], zeros.float(), zeros, zeros == 0


def hold_to_torchvision(greedy_nms, device="cpu"):
    cases = [(crowded(150, 3), 200), (crowded(150, 1), 7), (crowded(1, 1), 2), (chain(101), 101)]
    for inputs, most in cases:
        found = greedy_nms(*(tensor.to(device) for tensor in inputs), 0.5, most).cpu()
        for places, boxes, scores, groups, usable in zip(found, *inputs, strict=True):
            kept = batched_nms(boxes[usable], scores[usable], groups[usable], 0.5)[:most]
            assert places.tolist() == usable.nonzero()[kept, 0].tolist() + [-1] * (most - len(kept))


def test_the_operator_keeps_what_torchvision_keeps():
    hold_to_torchvision(nms.nms)


@pytest.mark.slow
def test_the_kernel_keeps_the_same_within_a_tile_and_across_tiles():
    optional("triton")
    code = """
from detvis.tasks.detection import nms_kernel
from tests.unit.detection.test_nms import hold_to_torchvision
for nms_kernel.TILE in (32, 256):
    hold_to_torchvision(nms_kernel.by_triton)
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize(("capability", "kind"), [(80, "fp32"), (90, "fp32"), (90, "fp64")])
def test_the_kernel_builds_for_a_gpu(capability, kind, tmp_path, monkeypatch):
    triton = optional("triton")
    from triton.backends.compiler import GPUTarget

    from detvis.tasks.detection.nms_kernel import TILE, WARPS, greedy_nms

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = [f"*{kind}", "*i32", "*i32", "i32", "i32", "fp32", "constexpr"]
    signature = dict(zip(greedy_nms.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(greedy_nms, signature, {"TILE": TILE})

    built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS})

    assert built.asm["cubin"]


def test_a_kernel_that_fails_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(hardware, "can_compile", lambda _: True)
    kernels.works.cache_clear()

    hold_to_torchvision(nms._on_gpu)

    (line,) = capsys.readouterr().err.splitlines()
    assert "NMS kernel is off" in line


@pytest.mark.gpu
def test_the_kernel_is_used_on_a_gpu():
    hold_to_torchvision(nms.nms, "cuda")
    assert kernels.works("NMS kernel", nms.agrees, torch.device("cuda", 0))
