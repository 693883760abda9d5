"""Published weights of a timm model."""

from functools import partial

import timm

from detvis.nn.hub_layouts import as_backbone
from detvis.nn.timm_models import with_weights
from detvis.nn.weights import Weights, load_into, read_pretrained
from detvis.tasks.classification.models import Classifier


def load_pretrained(network: Classifier, origin: str, new_head: Weights, cache: str | None) -> None:
    weights, design = as_backbone(read_pretrained(origin, cache)), network.architecture
    head = tuple(name.removeprefix("model.") for name in network.class_head)
    create = partial(timm.create_model, **design.timm_options())
    donor = with_weights(create, design.backbone, weights, head, origin)
    load_into(network, dict(donor.state_dict(prefix="model.")) | new_head, origin)
