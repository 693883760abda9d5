from types import SimpleNamespace

import torch
from torch import nn

from detvis.nn.warm_start import load_saved_weights


def test_load_saved_weights_keeps_outputs_when_saved_names_are_not_normalized():
    network = nn.Linear(1, 4, bias=False)
    description = SimpleNamespace(
        architecture={}, class_names=["sea lion", "pi\u00f1a", "k", "elk"]
    )
    saved = SimpleNamespace(
        description=SimpleNamespace(class_names=["pin\u0303a", "K", "k", "Sea_Lion "]),
        weights={"weight": torch.tensor([[1.0], [2.0], [3.0], [4.0]])},
        origin="parent",
    )

    summary = load_saved_weights(network, description, saved, {"weight": torch.zeros(4, 1)})

    assert network.weight.flatten().tolist() == [4, 1, 3, 0]
    assert summary.endswith("new classes: elk")
