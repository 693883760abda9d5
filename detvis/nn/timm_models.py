"""What the classifier and the detectors both need of timm."""

import difflib
import logging
from collections.abc import Callable
from typing import Any
from unittest import mock

import timm

from detvis.errors import UserError
from detvis.nn.weights import Weights, under


def tagged_name(backbone: str, pretrained: str | None) -> str:
    """With the tag of the weights if that is known: the tag gives the preprocessing."""
    known, tagged = timm.list_pretrained(), str(pretrained).removeprefix("timm/")
    if backbone not in known and backbone not in timm.list_models():
        near = difflib.get_close_matches(backbone, timm.list_models(), n=1, cutoff=0)[0]
        raise UserError(f"hyperparameters.backbone: timm has no {backbone}. Did you mean {near}?")
    return tagged if tagged.startswith(f"{backbone}.") and tagged in known else backbone


def published(backbone: str) -> Any:
    """What timm knows of a model's input."""
    return timm.get_pretrained_cfg(backbone) or timm.models.PretrainedCfg()


def feature_weights(
    create: Callable[..., Any], backbone: str, weights: Weights, origin: str
) -> Weights:
    """`weights` under the names of `create`'s module, which wraps a model's feature stages."""
    source = backbone, weights, published(backbone).classifier or (), origin
    with_weights(timm.create_model, *source)  # Only the whole model is loaded strictly.
    # timm would warn of the classifier's weights, which feature stages do not use.
    with mock.patch.object(logging.getLogger("timm.models._builder"), "disabled", True):
        return dict(with_weights(create, *source).state_dict())


def with_weights(
    create: Callable[..., Any], backbone: str, weights: Weights, head: Any, origin: str
) -> Any:
    """Through timm's own loader, which renames old layouts and resizes position embeddings.

    `head` starts the names of the classifier's weights. With their class count it is strict.
    """
    classes = next((len(value) for value in under(head, weights).values() if value.dim() > 1), 0)
    overlay = {"state_dict": weights, "num_classes": classes}
    try:
        return create(
            backbone, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=classes
        )
    except (RuntimeError, KeyError):
        named = origin.removeprefix("timm/").partition(".")[0]
        theirs = named if timm.is_model(named) else "the timm model that they are for"
        raise UserError(
            f"The weights {origin} do not fit timm's {backbone}. "
            f"Set hyperparameters.backbone to {theirs}."
        ) from None
