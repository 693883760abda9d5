"""`detvis.load`: a saved model, with no pickle and no training data."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from detvis.errors import warn
from detvis.runtime.saved_model import Location, open_model
from detvis.system.project_files import has_other_copy, project_of_model

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from detvis.tasks.predictor import Predictor


class DetectorKeywords(TypedDict, total=False):
    """Of `load`, `predict` and `evaluate`. docs/models.md describes them."""

    threshold: float | Literal["best"] | None
    nms_iou: float | None
    agnostic_nms: bool | None
    max_detections: int | None
    input_size: int | None
    tiles: bool | None
    tile_size: int | None


def load(
    model: Location,
    *,
    master: str | None = None,
    device: str | None = None,
    direction: str | None = None,
    intensity_window: tuple[int, int] | None = None,
    **options: "Unpack[DetectorKeywords]",
) -> "Predictor[Any]":
    """From a run folder, a model folder, a checkpoint, or a CycleGAN generator's file.

    With a `master`, or DET_MASTER, also from a checkpoint's UUID, or a registered NAME[:VERSION].
    `device` defaults to a GPU if there is one. `direction` is a CycleGAN's: AB, the default, or BA.
    """
    if has_other_copy(project := project_of_model(Path(model))):
        warn(f"{project} has another copy of detvis. To load with it, start Python in that folder.")
    opened = open_model(model, master)
    return opened.predictor(device, intensity_window, direction=direction, **options)
