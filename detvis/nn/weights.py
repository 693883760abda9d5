"""Pretrained weights by file, torchvision name or hub name. Nothing in them is executed."""

import os
import pickle
import re
from pathlib import Path

import safetensors.torch
import torch
import torchvision
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from torch import Tensor, nn

from detvis.errors import UserError, fetch_error, file_error, first_few, first_line
from detvis.system.cache import private_cache

Weights = dict[str, Tensor]

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_PRETRAINED_ADVICE = (
    "Set hyperparameters.pretrained to a hub name such as timm/resnet50.a1_in1k, a torchvision "
    "name such as ResNet50_Weights.IMAGENET1K_V2, a weights file, or null to train from scratch."
)
_HUB_FILE = "model.safetensors"


def read_pretrained(
    name: str, downloaded_path: str | None, advice: str = _PRETRAINED_ADVICE
) -> Weights:
    """With no `downloaded_path`, downloads go to each library's usual cache."""
    cache = str(private_cache(downloaded_path, "weights")) if downloaded_path else None
    path = os.path.expanduser(name)
    is_file = os.path.exists(path) or name.endswith(_FILE_SUFFIXES)
    try:
        if is_file:
            return _read_file(Path(path))
        if re.fullmatch(r"\w+_Weights\.\w+", name):
            published = torchvision.models.get_weight(name)
            return dict(
                published.get_state_dict(model_dir=cache, check_hash=True, weights_only=True)
            )
        # The hub is not asked about weights that this node has, so that no network is needed.
        for directory in (cache, None):
            if isinstance(file := try_to_load_from_cache(name, _HUB_FILE, directory), str):
                return _read_file(Path(file))
        if constants.HF_HUB_OFFLINE:
            raise FileNotFoundError("they are in no cache, and HF_HUB_OFFLINE is set")
        return _read_file(Path(hf_hub_download(name, _HUB_FILE, cache_dir=cache)))
    except pickle.UnpicklingError:
        raise UserError(
            f"{name} is not a file of plain tensors, so detvis does not open it. {advice}"
        ) from None
    except Exception as error:  # Four libraries and their HTTP clients, with no common base.
        message = f"Cannot load the weights {name}: {first_line(error)}. {advice}"
        raise (file_error if is_file else fetch_error)(error, message) from None


def load_into(model: nn.Module, weights: Weights, origin: str) -> None:
    """Load strictly except for batch norm's step counters, which only some forms of it have."""
    ours = model.state_dict()
    misfits = [
        name
        for name in sorted(ours.keys() | weights.keys())
        if not name.endswith("num_batches_tracked")
        and (name not in ours or name not in weights or ours[name].shape != weights[name].shape)
    ]
    if misfits:
        raise UserError(
            f"The weights {origin} do not fit this network, at {first_few(misfits, 3)}. Set "
            "hyperparameters.backbone, .norm and the network's other keys to what they were for."
        )
    # `ours` is the base, as it carries the versions that torchvision's loaders go by.
    ours.update({name: value for name, value in weights.items() if name in ours})
    model.load_state_dict(ours)


def under(prefix: str | tuple[str, ...], weights: Weights) -> Weights:
    return {name: value for name, value in weights.items() if name.startswith(prefix)}


def without_prefix(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): value for name, value in under(prefix, weights).items()}


def _read_file(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    saved = torch.load(path, map_location="cpu", weights_only=True)
    # torchvision's training scripts save the weights under "model".
    return dict(saved.get("model", saved))
