"""Each speed-up leaves loss and gradients alone."""

import subprocess
import sys
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from detvis.nn import convolutions
from detvis.runtime.gradients import match_strides
from detvis.tasks.detection.group_norm import GroupNorm
from detvis.tasks.translation.layers import InstanceNorm
from tests.support import ROOT, first_step, flat, relative_error


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(16, 16, 3, 2, 1, groups=16, bias=False),
        lambda: nn.Conv2d(16, 32, 5, 2, 2, groups=4),
        lambda: nn.InstanceNorm2d(16),
    ],
    ids=["depthwise", "groups", "instance norm"],
)
@pytest.mark.parametrize("size", [(9, 12), (16, 7)])
def test_a_bf16_layer_differs_from_the_stock_one_by_rounding(make, size):
    torch.manual_seed(0)
    stock = make()
    ours = InstanceNorm() if type(stock) is nn.InstanceNorm2d else deepcopy(stock)
    if type(ours) is nn.Conv2d:
        ours.__class__ = convolutions.Conv2d
    ours.to(memory_format=torch.channels_last)
    x = (1 + torch.randn(3, *size, 16)).bfloat16().permute(0, 3, 1, 2).requires_grad_()

    with torch.autocast("cpu", torch.bfloat16):
        output = ours(x)
    expected = stock.double()(x.double())

    assert output.dtype == torch.bfloat16
    assert relative_error(output.double(), expected) < 0.01
    gradient = torch.randn_like(output)
    found = torch.autograd.grad(output, [x, *ours.parameters()], gradient)
    wanted = torch.autograd.grad(expected, [x, *stock.parameters()], gradient.double())
    for gradient_found, other in zip(found, wanted, strict=True):
        assert relative_error(gradient_found.double(), other.double()) < 0.01


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_and_keeps_losses_wide(tiny, precision, tmp_path):
    # An untrained classifier's rounding error on two images varies from 0.1 to 5% with the crops.
    # A fixed reader version keeps the crops that this tolerance was set on.
    keys = {"data.reader_version": 2, "hyperparameters.global_batch_size": 2}
    losses, gradient = first_step(tiny, tmp_path, keys, precision=precision)
    expected_losses, expected = first_step(tiny, tmp_path, keys)

    assert losses.dtype == torch.float32
    assert not losses.equal(expected_losses)
    torch.testing.assert_close(losses, expected_losses, rtol=0.02, atol=0)
    assert F.cosine_similarity(gradient, expected, dim=0) > 0.9
    assert 0.9 < gradient.norm() / expected.norm() < 1.1


def test_fp16_with_fused_sgd_survives_the_steps_that_it_skips(classifier, tmp_path):
    keys = {"optimizer": "sgd", "lr": 1e-4, "clip_grad_norm": None}
    with classifier.trial(tmp_path, precision="fp16", **keys) as trial, filled_with_nan():
        trial.stepper.scaler.load_state_dict(trial.stepper.scaler.state_dict() | {"scale": 2.0**24})
        first, batch = (
            flat(trial.network.parameters()),
            next(iter(trial.build_training_data_loader())),
        )
        trial.train_batch(batch, 0, 0)
        assert flat(trial.network.parameters()).equal(first)
        for step in range(1, 20):
            trial.train_batch(batch, 0, step)

        assert 0 < relative_error(flat(trial.network.parameters()), first) < 0.01


@contextmanager
def filled_with_nan():
    """What is allocated and never written then shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shape", [(8, 4, 1, 1), (8, 1, 3, 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_gradient_gets_the_strides_of_its_weight(shape, layout):
    weight = nn.Parameter(torch.empty(shape, memory_format=torch.channels_last))
    slope = torch.empty(shape, memory_format=layout).normal_()
    match_strides([weight])

    weight.backward(slope)

    assert weight.grad.stride() == weight.stride()
    assert weight.grad.equal(slope)


def test_cudnn_tries_its_kernels_for_training_shapes_alone(retinanet, tmp_path):
    seen = []
    with retinanet.trial(tmp_path, epochs=100_000) as trial:
        trial.network.backbone.register_forward_hook(
            lambda *_: seen.append(torch.backends.cudnn.benchmark)
        )
        trial.train_batch(next(iter(trial.build_training_data_loader())), 0, 0)
        with torch.no_grad():
            trial.evaluate_batch(next(iter(trial.build_validation_data_loader())), 0)

    assert seen == [True, False]


def test_a_torch_without_the_public_is_compiling_will_do():
    code = """
import timm, torch, torch._dynamo, torchvision
del torch.compiler.is_compiling
import model_def
from detvis.nn import compiler
assert compiler.is_compiling is torch._dynamo.is_compiling
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_group_norm_by_channel_is_group_norm():
    torch.manual_seed(0)
    norm = GroupNorm(4, 12).double()
    for weight in norm.parameters():
        nn.init.normal_(weight)
    x = (2 + torch.randn(2, 12, 5, 7, dtype=torch.float64)).requires_grad_()
    outputs, slope = (norm._by_channel(x), norm(x)), torch.randn_like(x)

    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, [x, *norm.parameters()], slope) for output in outputs)
    )
