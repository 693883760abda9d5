"""Muon, against the plain iteration and against PyTorch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from detvis.tasks.detection.task import RETINANET
from detvis.training.muon import Muon, orthogonalised
from detvis.training.optimizers import build_optimizer
from tests.support import new_network, relative_error

aten = torch.ops.aten


def plainly(x):
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


@given(st.lists(st.tuples(*[st.sampled_from([3, 32, 100])] * 3), min_size=1, max_size=4))
def test_the_iteration_is_the_published_one_at_any_rank(shapes):
    torch.manual_seed(0)
    matrices = [torch.randn(rows, rank) @ torch.randn(rank, n) for rows, rank, n in shapes]

    for found, matrix in zip(orthogonalised(matrices), matrices, strict=True):
        assert relative_error(found, plainly(matrix.double())) < 0.02


class RoundToTF32(TorchDispatchMode):
    """Rounds the operands of matrix products to a 10-bit mantissa, as tensor cores do."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (aten.mm, aten.bmm, aten.baddbmm):
            rounded = ((x.view(torch.int32) + 0x1000) & ~0x1FFF for x in args[-2:])
            args = (*args[:-2], *(x.view(torch.float32) for x in rounded))
        return function(*args, **kwargs or {})


def make_decaying_matrix(row_count, column_count, exponent):
    """Return a random matrix whose singular values are `index ** -exponent`."""
    left, _, right = torch.linalg.svd(torch.randn(row_count, column_count), full_matrices=False)
    return left * torch.arange(1.0, len(right) + 1) ** -exponent @ right


def assert_matches_published_iteration(actual, matrix):
    assert torch.linalg.matrix_norm(actual, 2) < 1.25  # The exact iteration reaches 1.202.
    assert relative_error(actual, plainly(matrix.double())) < 0.05


@pytest.mark.parametrize("exponent", [0.5, 1.5, 2])
@pytest.mark.parametrize("shape", [(64, 576), (256, 2304), (96, 64)])
def test_orthogonalisation_is_stable_with_tf32_operands(shape, exponent):
    torch.manual_seed(0)
    matrix = make_decaying_matrix(*shape, exponent)

    with RoundToTF32():
        (actual,) = orthogonalised([matrix])

    assert not actual.equal(orthogonalised([matrix])[0])
    assert_matches_published_iteration(actual, matrix)


@pytest.mark.gpu
def test_orthogonalisation_is_stable_on_tf32_tensor_cores(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    torch.manual_seed(0)
    matrices = [make_decaying_matrix(size, 9 * size, 1.5) for size in (64, 64, 256)]

    results = orthogonalised([matrix.cuda() for matrix in matrices])

    for actual, matrix in zip(results, matrices, strict=True):
        assert_matches_published_iteration(actual.cpu(), matrix)


def test_a_gradient_of_zero_moves_nothing():
    assert not orthogonalised([torch.zeros(32, 40)])[0].any()


def ours(matrix, vector):
    groups = [{"params": [matrix], "orthogonal": True}, {"params": [vector]}]
    return Muon(groups, 0.01, weight_decay=0.1, fused=True)


def test_steps_are_those_of_pytorchs_muon_and_adamw():
    torch.manual_seed(0)
    start = torch.randn(32, 8, 3, 3), torch.randn(32)
    kernel, bias, matrix, vector = (x.clone() for x in (*start, start[0].flatten(1), start[1]))
    optimizers = [
        ours(kernel, bias),
        torch.optim.Muon([matrix], 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([vector], 0.01, weight_decay=0.1),
    ]
    for _ in range(4):
        kernel.grad, bias.grad = map(torch.randn_like, start)
        matrix.grad, vector.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()

    # PyTorch's iterates in bfloat16.
    assert relative_error(kernel - start[0], matrix.view_as(kernel) - start[0]) < 0.03
    torch.testing.assert_close(bias, vector)


def test_fp16s_scale_is_undone_and_an_overflow_is_skipped():
    torch.manual_seed(0)
    inputs, ends = torch.randn(3, 33, 32), []
    for scaler, steps in (
        (torch.amp.GradScaler("cpu", enabled=False), inputs),
        (torch.amp.GradScaler("cpu"), [inputs[0], inputs[0] * torch.inf, *inputs[1:]]),
    ):
        matrix, vector = (torch.ones(shape, requires_grad=True) for shape in ((32, 32), (32,)))
        optimizer = ours(matrix, vector)
        for x in steps:
            optimizer.zero_grad()
            scaler.scale((torch.cat([matrix, vector[None]]) * x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        ends.append((matrix, vector))

    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(
    ("name", "is_orthogonal", "scale"),
    [
        ("backbone.body.layer4.0.conv1.weight", False, 0.1),
        ("backbone.fpn.inner_blocks.0.0.weight", True, 1),
        ("head.regression_head.conv.0.0.weight", True, 1),
        ("head.regression_head.conv.0.1.weight", False, 1),
        ("head.classification_head.cls_logits.weight", False, 1),
    ],
)
def test_it_takes_the_hidden_layers_after_the_backbone(name, is_orthogonal, scale):
    keys = {"optimizer": "muon", "backbone": "resnet18", "backbone_lr_scale": 0.1}
    hparams = RETINANET.schema.hparams(global_batch_size=1, head_channels=64, **keys)
    network, _ = new_network(RETINANET, hparams, "abcd")

    scales, weight = network.lr_scales(hparams), network.get_parameter(name)
    groups = build_optimizer(network, hparams, True, scales, network.not_orthogonal).param_groups

    (group,) = (group for group in groups if any(w is weight for w in group["params"]))
    assert (group.get("orthogonal", False), group.get("lr_scale", 1)) == (is_orthogonal, scale)
