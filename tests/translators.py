"""Saved CycleGAN models with random weights."""

import torch
from torch import nn

from detvis.nn.model_folder import write_model
from detvis.settings import CycleGANHyperparameters
from detvis.tasks.translation.task import CYCLEGAN
from tests.options import OPTIONS
from tests.support import new_network

PROJECTED = OPTIONS["cyclegan"]


def random_model(folder, precision="fp32", preprocessing=None, **keys):
    """It was "trained" at 256 px, and changes a picture strongly."""
    torch.manual_seed(0)
    hparams = CycleGANHyperparameters(global_batch_size=1, filters=8, n_residual_blocks=3, **keys)
    network, description = new_network(CYCLEGAN, hparams, [])
    for name, weight in network.generators.named_parameters():
        if ".last." in name or ".head.1." in name:
            nn.init.normal_(weight, std=0.03)
    description.inference["precision"] = precision
    description.preprocessing.update(preprocessing or {})
    write_model(folder / "model", description, network.state_dict())
    return folder / "model"
