"""Starting a network from a saved model, whose classes may be others."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from detvis.errors import UserError, first_few
from detvis.nn.model_folder import Description, Saved
from detvis.nn.weights import Weights, load_into
from detvis.sources.class_names import match_class_names


class HeadLayout(NamedTuple):
    """A class head's outputs run by anchor, then by class, with the background's first."""

    anchors: int = 1
    background: int = 0


def load_saved_weights(
    network: nn.Module,
    description: Description,
    saved: Saved,
    new_head: Weights | None = None,
    may_differ: Collection[str] = (),
    layout: HeadLayout | None = None,
) -> str:
    """A class keeps its saved outputs, by name, or gets `new_head`'s. Returns what was taken."""
    for key, ours in description.architecture.items():
        theirs = saved.description.architecture.get(key)
        if key not in ("num_classes", *may_differ) and theirs != ours:
            raise UserError(
                f"The model to start from, {saved.origin}, has {key} {theirs}, and this config "
                f"has {ours}. Make them the same."
            )
    names, saved_names = description.class_names, saved.description.class_names
    saved_indices = match_class_names(names, saved_names)
    if names == saved_names:  # A placeholder name may occur twice.
        saved_indices = list(range(len(names)))
    head = {
        key: _merge_head(
            new, saved.weights[key], saved_indices, len(saved_names), layout or HeadLayout()
        )
        for key, new in (new_head or {}).items()
    }
    load_into(network, saved.weights | head, saved.origin)
    new_names = [name for name, index in zip(names, saved_indices, strict=True) if index is None]
    if not new_names:
        return "all weights"
    if len(new_names) == len(names):
        return "all weights but the class head, as no class name is the same"
    return f"all weights but the outputs of the new classes: {first_few(new_names)}"


def _merge_head(
    new: Tensor,
    saved: Tensor,
    saved_indices: Sequence[int | None],
    saved_class_count: int,
    layout: HeadLayout,
) -> Tensor:
    if list(saved_indices) == list(range(saved_class_count)):
        return saved
    rows = {
        row: layout.background + index
        for row, index in enumerate(saved_indices, layout.background)
        if index is not None
    }
    if not rows:
        return new
    rows |= {row: row for row in range(layout.background)}
    merged = new.cpu().reshape(layout.anchors, layout.background + len(saved_indices), -1).clone()
    by_class = saved.reshape(layout.anchors, layout.background + saved_class_count, -1)
    merged[:, list(rows)] = by_class[:, list(rows.values())].to(merged.dtype)
    return merged.reshape(new.shape)
