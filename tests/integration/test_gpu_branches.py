"""The branches that only a GPU takes, inside whole networks, forward and backward.

Each case runs on a CPU under `emulate_gpu`, and on a real GPU if there is one.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext, redirect_stderr
from io import StringIO
from unittest import mock

import pytest
import torch

from detvis.nn import convolutions, norms
from detvis.tasks.classification import models
from detvis.tasks.detection import blocks, pooling
from tests.emulated_gpu import emulate_gpu
from tests.options import OPTIONS
from tests.support import flat, optional, relative_error, shallow_resnets

optional("triton")

NORMS = ("frozen", "group", "batch")
core = pytest.mark.core


def make_case(model, branches, marks=(), **hparams):
    """`branches` names those of `spy_on_branches` that a pass must take."""
    name = "-".join(map(str, [model, *hparams.values()]))
    return pytest.param(model, hparams, set(branches.split()), id=name, marks=marks)


TINY_V2 = {"backbone": "test_efficientnet", "version": "v2"}
CASES = [
    make_case("retinanet", "norm 1x1", core, backbone="resnet18", norm="group"),
    make_case("retinanet", "norm 1x1", backbone="resnet18", norm="batch"),
    make_case("retinanet", "norm 1x1 7x7 block", backbone="resnet18", norm="frozen"),
    make_case("faster_rcnn", "nms 1x1 norm", backbone="resnet50", norm="group"),
    make_case("faster_rcnn", "nms 1x1", backbone="resnet50", norm="batch"),
    make_case("faster_rcnn", "nms 1x1 7x7 block roi_align", backbone="resnet50", norm="frozen"),
    make_case("faster_rcnn", "nms norm roi_align", **TINY_V2, norm="group"),
    make_case("faster_rcnn", "nms", **TINY_V2, norm="batch"),
    make_case("faster_rcnn", "nms 1x1 roi_align", **TINY_V2, norm="frozen"),
    *(make_case("retinanet", "norm 1x1", backbone="test_resnet", norm=norm) for norm in NORMS),
    # These two have layer norm alone, which `norm` does not change.
    make_case("retinanet", "norm 1x1", backbone="test_convnext"),
    make_case("retinanet", "norm 1x1", backbone="vit_tiny_patch16_224"),
    make_case("classifier", "folding 1x1", core, norm="frozen"),
    *(make_case("classifier", "folding", core, norm=norm) for norm in NORMS[1:]),
    make_case("cyclegan", "norm 7x7", networks="post"),
    make_case("cyclegan", "norm 7x7", networks="paper"),
    make_case("cyclegan", "", core, networks="light"),
    make_case("cyclegan", "1x1", core, **OPTIONS["cyclegan"]),
]
HALF_PRECISION_BRANCHES = {"block", "roi_align"}
# Relative errors of the losses and of the gradient. Rounding to 16 bits flips some ReLUs.
TOLERANCES = {"fp32": (1e-4, 1e-3), "fp16": (5e-3, 0.15), "bf16": (0.05, 0.5)}


def spy_on_branches(stack):
    from detvis.tasks.detection import nms_kernel

    branches = {
        "norm": (norms, "fused"),
        "roi_align": (pooling.Pyramid, "_by_triton"),
        "nms": (nms_kernel, "by_triton"),
        "block": (blocks, "_activated"),
        "1x1": (convolutions, "as_matrix_product"),
        "7x7": (convolutions, "in_blocks"),
        "folding": (models, "folded_at_once"),
    }
    return {
        name: stack.enter_context(
            mock.patch.object(*target, autospec=True, side_effect=getattr(*target))
        )
        for name, target in branches.items()
    }


def run_pass(tiny, hparams, output_directory, device, device_context=nullcontext):
    """Return a training pass's losses and gradient, the branches it took, and its stderr."""
    with (
        redirect_stderr(StringIO()) as stderr,
        shallow_resnets([2, 1, 1, 1]),
        tiny.trial(output_directory, device=device, global_batch_size=1, **hparams) as trial,
        ExitStack() as stack,
    ):
        batch = trial.context.to_device(next(iter(trial.build_training_data_loader())))
        spies = spy_on_branches(stack)
        with device_context():
            losses = trial.compute_losses(batch)
            weights = [weight for weight in trial.network.parameters() if weight.requires_grad]
            gradient = flat(torch.autograd.grad(losses["loss"], weights))
    branches = {name for name, spy in spies.items() if spy.called}
    return flat(losses.values()).cpu(), gradient.cpu(), branches, stderr.getvalue()


def assert_passes_match(actual, expected, expected_branches, precision):
    (*values, branches, stderr), (*expected_values, cpu_branches, _) = actual, expected

    assert "Warning: the fast" not in stderr
    assert branches >= expected_branches
    assert not cpu_branches
    for *pair, tolerance in zip(values, expected_values, TOLERANCES[precision], strict=True):
        assert relative_error(*pair) < tolerance


@pytest.fixture(scope="module")
def interpreter_process():
    """Triton reads the variable when it is imported. One process runs each self-check once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("TRITON_INTERPRET", "1")
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
            executor.submit(int).result()
        yield executor


@pytest.mark.parametrize(("model", "hparams", "branches"), CASES)
def test_network_matches_cpu_with_emulated_gpu_branches(
    model, hparams, branches, interpreter_process, request, tmp_path
):
    tiny = request.getfixturevalue(model)
    precision = "fp16" if branches & HALF_PRECISION_BRANCHES else "fp32"
    arguments = tiny, hparams | {"precision": precision}, tmp_path, "cpu", emulate_gpu

    actual = interpreter_process.submit(run_pass, *arguments).result()

    assert_passes_match(actual, run_pass(tiny, hparams, tmp_path, "cpu"), branches, precision)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "hparams", "branches"), CASES)
def test_network_matches_cpu_on_gpu(model, hparams, branches, request, tmp_path):
    tiny = request.getfixturevalue(model)

    actual = run_pass(tiny, hparams | {"precision": "bf16"}, tmp_path, "cuda")

    assert_passes_match(actual, run_pass(tiny, hparams, tmp_path, "cpu"), branches, "bf16")
