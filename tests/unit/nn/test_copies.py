"""A deep copy or a pickle of a network in training is that network, and stands on its own."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from detvis.nn.frozen_norm import fold_frozen_norms, hold_constants
from tests.support import flat

FROZEN = {"norm": "frozen"}
KEYS = {
    "retinanet": FROZEN | {"trainable_stages": 3},
    "faster_rcnn": FROZEN | {"trainable_stages": 3, "version": "v2"},
    "classifier": FROZEN | {"backbone": "mobilenetv2_035", "trainable": "head"},
    "cyclegan": {"filters": 24},
}


@torch.no_grad()
def output(network):
    images = torch.arange(64 * 64 * 3).view(1, 64, 64, 3).byte()
    if hasattr(network, "pyramid"):
        return flat(network.pyramid(images, torch.tensor([[64, 64]])))
    return flat(
        network.round_trip(images, "A")[2:] if hasattr(network, "round_trip") else network(images)
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("copy", [deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copy_follows_its_own_weights(tiny, copy, precision, tmp_path):
    with tiny.trial(tmp_path, compile=True, precision=precision, **KEYS[tiny.model]) as trial:
        network = trial.network
        before, copied = output(network), copy(network)

        assert output(copied).equal(before)
        for weight in copied.parameters():
            weight.data.zero_()  # As an average of weights is often updated.

        assert before.any()
        assert not output(copied).any()
        assert output(network).equal(before)
        assert not any(
            vars(layer).keys() & {"forward", "_conv_forward"} for layer in network.modules()
        )


def test_held_constants_give_way_to_new_weights_and_to_training():
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Conv2d(3, 4, 3), FrozenBatchNorm2d(4)).requires_grad_(False)
    ours, x = deepcopy(stock), torch.randn(1, 3, 5, 5)
    fold_frozen_norms(ours)
    for tensor in stock.state_dict().values():
        tensor.uniform_(0.5, 2)

    hold_constants(ours)
    ours.load_state_dict(stock.state_dict())
    torch.testing.assert_close(ours(x), stock(x))

    hold_constants(ours)
    torch.testing.assert_close(ours.double()(x.double()), stock.double()(x.double()))

    hold_constants(ours)
    for network in (ours, stock):
        network.requires_grad_(True)(x.double()).sum().backward()
    torch.testing.assert_close(ours[0].weight.grad, stock[0].weight.grad)
